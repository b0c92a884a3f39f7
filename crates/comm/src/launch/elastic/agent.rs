//! The launcher of any host but the master's. It decides nothing, and stops without the master.

use std::io;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::crew::Crew;
use super::messages::{Command, Report};
use super::other_hosts::hello_of;
use super::{LOOK_EVERY, cannot_start};
use crate::net::{Line, Place, describe_loss};
use crate::{Failure, Launcher, notice};

const RETRY_EVERY: Duration = Duration::from_millis(200);
/// Beyond the link's time limit, for which the master may take this host's last command for alive.
const ANSWER_WITHIN: Duration = Duration::from_secs(30);

pub(super) fn serve(launcher: &Launcher, first: &Place) -> Result<(), Failure> {
    let (mut restarts, most) = (1..=launcher.max_restarts, launcher.max_restarts);
    loop {
        let (mut line, address) = reach_the_master(launcher, first)?;
        let host = hello_of(launcher).host;
        let mut crew =
            Crew::new(launcher.clone(), host, Some(first.clone())).map_err(cannot_start)?;
        let outcome = follow(&mut line, address, &mut crew);
        let was_told_to_stop = crew.segment.stop_state().is_requested();
        crew.close();
        let loss = match outcome {
            Ok(end) => return end,
            Err(error) => describe_loss(&format!("the launcher of {}", first.meeting), &error),
        };
        let restart = restarts.next().filter(|_| !was_told_to_stop).ok_or(loss.clone())?;
        notice::warn(format!("{loss}\nwaiting to join the job again ({restart} of {most})"));
    }
}

/// Also returns this end's address.
fn reach_the_master(launcher: &Launcher, first: &Place) -> Result<(Line, IpAddr), Failure> {
    let master = first.meeting.master();
    let attempt = || {
        let socket = master.reach(master.port)?;
        let address = socket.local_addr()?.ip();
        let mut line = Line::kept_alive(socket, first.link_timeout)?;
        line.send(&hello_of(launcher))?;
        let answer = line.receive(first.link_timeout.saturating_add(ANSWER_WITHIN));
        let silent = || io::Error::other("it is no launcher that has --min-nnodes or --min-nproc");
        match answer.ok().flatten().ok_or_else(silent)? {
            Command::End(Err(refusal)) => Ok(Err(refusal)),
            _ => io::Result::Ok(Ok((line, address))),
        }
    };
    let (began, mut reminders) = (Instant::now(), notice::Reminders::default());
    loop {
        match attempt() {
            Ok(answer) => return answer,
            Err(error) if began.elapsed() > first.join_limit() => {
                return Err(first.cannot_reach(error));
            }
            Err(error) if reminders.is_due(began.elapsed()) => {
                notice::warn(format!("waiting for {}: {error}", first.meeting));
            }
            Err(_) => std::thread::sleep(RETRY_EVERY),
        }
    }
}

/// Returns how this host's command is to end. It fails if the line does.
fn follow(line: &mut Line, address: IpAddr, crew: &mut Crew) -> io::Result<Result<(), Failure>> {
    loop {
        let mut reports = Vec::new();
        let obeyed = match line.receive(LOOK_EVERY)? {
            Some(Command::End(outcome)) => return Ok(outcome),
            Some(Command::Halt) => crew.obey(Command::Halt).map(|()| reports.push(Report::Halted)),
            // A host on the master's own machine is reached as that is.
            Some(Command::Seat(mut lineup)) if !address.is_loopback() => {
                lineup.address = address;
                crew.obey(Command::Seat(lineup))
            }
            Some(command) => crew.obey(command),
            None => Ok(()),
        };
        match obeyed.and_then(|()| crew.look()) {
            Ok(seen) => reports.extend(seen),
            Err(error) => return Ok(Err(cannot_start(error))),
        }
        // A broken line shows when it is read, after any last command.
        reports.iter().for_each(|report| drop(line.send(report)));
    }
}
