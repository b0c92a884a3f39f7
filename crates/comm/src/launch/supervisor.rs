//! The launcher's side: start the ranks, watch them, and kill all when one fails.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, waitid};

use super::launch_info::LaunchInfo;
use super::rank::PLACE_VARIABLE;
use super::{Failure, KillDelayGuard, Launcher, Relaunch, signals};
use crate::net::{Master, Place, Rendezvous, host_name};
use crate::notice;
use crate::shm::Segment;

const LOOK_EVERY: Duration = Duration::from_millis(20);
/// How long the other ranks of a host outlive a failure, so that it reaches the other hosts first.
const TELL_OTHER_HOSTS: Duration = Duration::from_millis(300);
const OTHERS_GIVE_UP_WITHIN: Duration = Duration::from_secs(10);

/// Processes that do not outlive this value.
struct Ranks(Vec<Child>);

impl Drop for Ranks {
    fn drop(&mut self) {
        // Errors mean that the process is gone already.
        self.0.iter_mut().for_each(|rank| drop(rank.kill()));
        self.0.iter_mut().for_each(|rank| drop(rank.wait()));
    }
}

pub(super) fn supervise(launcher: &Launcher) -> Result<(), Failure> {
    if let Some(minimum) = launcher.minimum() {
        return super::elastic::supervise(launcher, minimum);
    }
    let (mut launcher, mut restarts) = (launcher.clone(), 1..=launcher.max_restarts);
    let nproc = launcher.nproc;
    let cannot_start = |error| Failure::new(format!("cannot start {nproc} ranks: {error}"));
    loop {
        let segment = Arc::new(Segment::create(nproc).map_err(cannot_start)?);
        let outcome = start_and_watch(&launcher, &segment, launcher.first_place()?);
        signals::share_with(None);
        if take_relaunch(&segment, &mut launcher) {
            continue;
        }
        match outcome.map_err(cannot_start)? {
            Err(death) if death.is_death() => {
                let (restart, most) =
                    (restarts.next().ok_or(death.clone())?, launcher.max_restarts);
                notice::warn(format!("{death}\nrestarting the ranks ({restart} of {most})"));
            }
            outcome => return outcome,
        }
    }
}

/// Returns whether the ranks have asked to be started again, and gives `launcher` their variables.
pub(super) fn take_relaunch(segment: &Segment, launcher: &mut Launcher) -> bool {
    let asked = segment.relaunch().get().filter(|_| !segment.stop_state().is_requested());
    asked.is_some_and(|text| apply_relaunch(&text, launcher))
}

/// Returns false if `text` is not the JSON of a [`Relaunch`].
pub(super) fn apply_relaunch(text: &str, launcher: &mut Launcher) -> bool {
    let Ok(Relaunch { marker, variables, message }) = serde_json::from_str(text) else {
        return false;
    };
    notice::info(&message);
    let variables = variables.into_iter().chain([(marker, Some("1".into()))]);
    launcher.env.extend(variables.map(|(name, value)| (name.into(), value.map(Into::into))));
    true
}

fn start_and_watch(
    launcher: &Launcher,
    segment: &Arc<Segment>,
    first: Option<Place>,
) -> io::Result<Result<(), Failure>> {
    signals::share_with(Some(segment));
    signals::listen()?;
    let (lifeline, _open_while_we_live) = io::pipe()?;
    let mut ranks = Ranks(Vec::new());
    let own_port = launcher.program.as_ref().map(|_| super::free_port()).transpose()?;
    for rank in 0..launcher.nproc {
        let launch_info = LaunchInfo {
            launcher: std::process::id(),
            rank,
            world_size: launcher.nproc,
            segment: segment.file().as_raw_fd(),
            lifeline: lifeline.as_raw_fd(),
            backend: launcher.backend,
            timeout: launcher.timeout,
            elastic: None,
        };
        let place = first.clone().map(|first| Place { rank: first.rank + rank, ..first });
        ranks.0.push(start(launcher, launch_info, place, own_port)?);
    }
    let outcome = watch(&mut ranks, segment, first.as_ref());
    // It is the first rank that writes.
    KillDelayGuard::wait(|| matches!(ranks.0[0].try_wait(), Ok(None)));
    if outcome.is_err() && first.is_some() {
        std::thread::sleep(TELL_OTHER_HOSTS);
    }
    Ok(outcome.map_err(|cause| match cause.is_death() && segment.stop_state().is_requested() {
        // Whoever asked the job to stop wants no restart.
        true => Failure::new(cause.to_string()),
        false => cause,
    }))
}

/// What torchrun sets, so that a program can also make a group of `torch.distributed`.
fn torch_variables(
    launch_info: LaunchInfo,
    place: Option<&Place>,
    own_port: u16,
) -> [(&'static str, String); 6] {
    let (rank, world_size) = place
        .map_or((launch_info.rank, launch_info.world_size), |place| (place.rank, place.world_size));
    let (host, port) = match place.map(|place| &place.rendezvous) {
        // The job itself may still need the master's own port.
        Some(Rendezvous::At(master)) if world_size > launch_info.world_size => {
            (master.host.clone(), master.port.wrapping_add(1))
        }
        _ => (Master::loopback().host, own_port),
    };
    [
        ("RANK", rank.to_string()),
        ("WORLD_SIZE", world_size.to_string()),
        ("LOCAL_RANK", launch_info.elastic.map_or(launch_info.rank, |own| own.slot).to_string()),
        ("LOCAL_WORLD_SIZE", launch_info.world_size.to_string()),
        ("MASTER_ADDR", host),
        ("MASTER_PORT", port.to_string()),
    ]
}

/// `own_port` is a free one, if the ranks are another program.
pub(super) fn start(
    launcher: &Launcher,
    launch_info: LaunchInfo,
    place: Option<Place>,
    own_port: Option<u16>,
) -> io::Result<Child> {
    let mut command =
        Command::new(launcher.program.clone().map_or_else(std::env::current_exe, Ok)?);
    command.envs(
        own_port.into_iter().flat_map(|port| torch_variables(launch_info, place.as_ref(), port)),
    );
    match &launcher.args {
        Some(args) => command.args(args),
        None => command.args(std::env::args_os().skip(1)),
    };
    for (name, value) in &launcher.env {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    match place {
        Some(place) => command.env(PLACE_VARIABLE, serde_json::to_string(&place)?),
        None => command.env_remove(PLACE_VARIABLE),
    };
    if launch_info.rank != 0 {
        command.stdin(Stdio::null());
    }
    launch_info.give_to(&mut command);
    command.spawn()
}

/// `first` is the place of this host's first rank, if other ranks may be elsewhere.
fn watch(ranks: &mut Ranks, segment: &Segment, first: Option<&Place>) -> Result<(), Failure> {
    let name = |rank: usize| match first {
        Some(first) => format!("rank {} on {}", first.rank + rank, host_name()),
        None => format!("rank {rank}"),
    };
    let mut all_stopped_for = Duration::ZERO;
    loop {
        let mut running = Vec::new();
        let mut death = None;
        for (rank, process) in ranks.0.iter_mut().enumerate() {
            match process.try_wait() {
                Ok(None) => running.push(Pid::from_child(process)),
                Ok(Some(status)) if status.success() => {
                    segment.rank_states()[rank].left.store(true, Ordering::Release);
                }
                Ok(Some(status)) => death = death.or(Some(describe_death(&name(rank), status))),
                Err(error) => death = death.or(Some(format!("cannot watch rank {rank}: {error}"))),
            }
        }
        // Read after the statuses, since a rank writes its cause before it exits.
        if let Some(cause) = segment.first_cause().get() {
            return Err(cause);
        }
        if let Some(death) = death.map(Failure::death) {
            if !segment.first_cause().offer(&death) {
                // A rank is writing an earlier cause, unless it died doing so.
                std::thread::sleep(5 * LOOK_EVERY);
            }
            return Err(segment.first_cause().get().unwrap_or(death));
        }
        if running.is_empty() {
            return Ok(());
        }
        // No rank here could then hear that the other hosts have given up.
        let all_stopped = first.is_some() && running.into_iter().all(is_stopped);
        all_stopped_for = if all_stopped { all_stopped_for + LOOK_EVERY } else { Duration::ZERO };
        if let Some(Place { timeout, .. }) = first
            .filter(|first| all_stopped_for > first.timeout.saturating_add(OTHERS_GIVE_UP_WITHIN))
        {
            return Err(Failure::new(format!("{} was stopped for more than {timeout:?}", name(0))));
        }
        std::thread::sleep(LOOK_EVERY);
    }
}

fn is_stopped(process: Pid) -> bool {
    let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    waitid(WaitId::Pid(process), options).is_ok_and(|status| status.is_some())
}

pub(super) fn describe_death(who: &str, status: ExitStatus) -> String {
    let Some(signal) = status.signal() else {
        return format!("{who} exited with status {}", status.code().unwrap_or(-1));
    };
    let hint = match signal == Signal::KILL.as_raw() {
        true => "\nhint: the kernel does this when memory runs out; `dmesg` would say so",
        false => "",
    };
    format!("{who} was killed by {}{hint}", status.to_string().replace("signal:", "signal"))
}
