//! The launcher's side: start the ranks, watch them, and kill all when one fails.

use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use rustix::process::Signal;

use super::ticket::Ticket;
use super::{Failure, Launcher, signals};
use crate::shm::Segment;

const LOOK_EVERY: Duration = Duration::from_millis(20);

/// Processes that do not outlive this value.
struct Ranks(Vec<Child>);

impl Drop for Ranks {
    fn drop(&mut self) {
        // Errors mean that the process is gone already.
        self.0.iter_mut().for_each(|rank| drop(rank.kill()));
        self.0.iter_mut().for_each(|rank| drop(rank.wait()));
    }
}

/// How one start of the ranks ended.
enum Ending {
    Finished,
    /// A rank said why the job cannot go on.
    Failed(Failure),
    /// A rank's process ended without a word.
    Died(Failure),
}

pub(super) fn supervise(launcher: &Launcher) -> Result<(), Failure> {
    let mut restarts = 1..=launcher.max_restarts;
    loop {
        let ending = start_and_watch(launcher);
        signals::share_with(None);
        let cannot_start =
            |error| Failure::new(format!("cannot start {} ranks: {error}", launcher.nproc));
        match ending.map_err(cannot_start)? {
            Ending::Finished => return Ok(()),
            Ending::Failed(failure) => return Err(failure),
            Ending::Died(death) => {
                let (restart, most) =
                    (restarts.next().ok_or(death.clone())?, launcher.max_restarts);
                let _ = writeln!(
                    io::stderr(),
                    "warning: {death}\nrestarting the ranks ({restart} of {most})"
                );
            }
        }
    }
}

fn start_and_watch(launcher: &Launcher) -> io::Result<Ending> {
    let segment = Arc::new(Segment::create(launcher.nproc)?);
    signals::share_with(Some(&segment));
    signals::listen()?;
    let (lifeline, _open_while_we_live) = io::pipe()?;
    let mut ranks = Ranks(Vec::new());
    for rank in 0..launcher.nproc {
        let ticket = Ticket {
            launcher: std::process::id(),
            rank,
            world_size: launcher.nproc,
            segment: segment.file().as_raw_fd(),
            lifeline: lifeline.as_raw_fd(),
        };
        ranks.0.push(start(launcher, ticket)?);
    }
    Ok(match watch(&mut ranks, &segment) {
        Ending::Died(death) if segment.stop_state().is_requested() => Ending::Failed(death),
        ending => ending,
    })
}

fn start(launcher: &Launcher, ticket: Ticket) -> io::Result<Child> {
    let mut command = Command::new(std::env::current_exe()?);
    match &launcher.args {
        Some(args) => command.args(args),
        None => command.args(std::env::args_os().skip(1)),
    };
    command.envs(launcher.env.iter().cloned());
    if ticket.rank != 0 {
        command.stdin(Stdio::null());
    }
    ticket.give_to(&mut command);
    command.spawn()
}

fn watch(ranks: &mut Ranks, segment: &Segment) -> Ending {
    loop {
        let mut running = false;
        let mut death = None;
        for (rank, process) in ranks.0.iter_mut().enumerate() {
            match process.try_wait() {
                Ok(None) => running = true,
                Ok(Some(status)) if status.success() => {
                    segment.seats()[rank].left.store(true, Ordering::Release);
                }
                Ok(Some(status)) => death = death.or(Some(describe_death(rank, status))),
                Err(error) => death = death.or(Some(format!("cannot watch rank {rank}: {error}"))),
            }
        }
        // Read after the statuses, since a rank writes its cause before it exits.
        if let Some(cause) = segment.first_cause().get() {
            return Ending::Failed(cause);
        }
        if let Some(death) = death.map(Failure::new) {
            if segment.first_cause().offer(&death) {
                return Ending::Died(death);
            }
            // A rank is writing an earlier cause, unless it died doing so.
            std::thread::sleep(5 * LOOK_EVERY);
            return segment.first_cause().get().map_or(Ending::Died(death), Ending::Failed);
        }
        if !running {
            return Ending::Finished;
        }
        std::thread::sleep(LOOK_EVERY);
    }
}

fn describe_death(rank: usize, status: ExitStatus) -> String {
    let Some(signal) = status.signal() else {
        return format!("rank {rank} exited with status {}", status.code().unwrap_or(-1));
    };
    let hint = match signal == Signal::KILL.as_raw() {
        true => "\nhint: the kernel does this when memory runs out; `dmesg` would say so",
        false => "",
    };
    format!("rank {rank} was killed by {}{hint}", status.to_string().replace("signal:", "signal"))
}
