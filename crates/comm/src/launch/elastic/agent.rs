//! The launcher of any host but the master's. It decides nothing, and stops without the master.

use std::io;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::local_processes::LocalProcesses;
use super::messages::{Command, Report};
use super::other_hosts::hello_of;
use super::{LOOK_EVERY, cannot_start};
use crate::net::{ControlChannel, Place, describe_loss};
use crate::{Failure, Launcher, notice};

const RETRY_EVERY: Duration = Duration::from_millis(200);
/// Beyond the link's time limit, for which the master may take this host's last command for alive.
const ANSWER_WITHIN: Duration = Duration::from_secs(30);

pub(super) fn serve(launcher: &Launcher, first: &Place) -> Result<(), Failure> {
    let (mut restarts, most) = (1..=launcher.max_restarts, launcher.max_restarts);
    loop {
        let (mut channel, address) = reach_the_master(launcher, first)?;
        let host = hello_of(launcher).host;
        let mut local = LocalProcesses::new(launcher.clone(), host, Some(first.clone()))
            .map_err(cannot_start)?;
        let outcome = follow(&mut channel, address, &mut local);
        let was_told_to_stop = local.segment.stop_state().is_requested();
        local.close();
        let loss = match outcome {
            Ok(end) => return end,
            Err(error) => describe_loss(&format!("the launcher of {}", first.rendezvous), &error),
        };
        let restart = restarts.next().filter(|_| !was_told_to_stop).ok_or(loss.clone())?;
        notice::warn(format!("{loss}\nwaiting to join the job again ({restart} of {most})"));
    }
}

/// Also returns this end's address.
fn reach_the_master(
    launcher: &Launcher,
    first: &Place,
) -> Result<(ControlChannel, IpAddr), Failure> {
    let master = first.rendezvous.master();
    let attempt = || {
        let socket = master.reach(master.port)?;
        let address = socket.local_addr()?.ip();
        let mut channel = ControlChannel::kept_alive(socket, first.link_timeout)?;
        channel.send(&hello_of(launcher))?;
        let answer = channel.receive(first.link_timeout.saturating_add(ANSWER_WITHIN));
        let silent = || io::Error::other("it is no launcher that has --min-nnodes or --min-nproc");
        match answer.ok().flatten().ok_or_else(silent)? {
            Command::End(Err(refusal)) => Ok(Err(refusal)),
            _ => io::Result::Ok(Ok((channel, address))),
        }
    };
    let (began, mut backoff) = (Instant::now(), notice::WarningBackoff::default());
    loop {
        match attempt() {
            Ok(answer) => return answer,
            Err(error) if began.elapsed() > first.join_limit() => {
                return Err(first.cannot_reach(error));
            }
            Err(error) if backoff.is_due(began.elapsed()) => {
                notice::warn(format!("waiting for {}: {error}", first.rendezvous));
            }
            Err(_) => std::thread::sleep(RETRY_EVERY),
        }
    }
}

/// Returns how this host's command is to end. It fails if the channel breaks.
fn follow(
    channel: &mut ControlChannel,
    address: IpAddr,
    local: &mut LocalProcesses,
) -> io::Result<Result<(), Failure>> {
    loop {
        let mut reports = Vec::new();
        let obeyed = match channel.receive(LOOK_EVERY)? {
            Some(Command::End(outcome)) => return Ok(outcome),
            Some(Command::Halt) => local.obey(Command::Halt).map(|()| reports.push(Report::Halted)),
            // A host on the master's own machine is reached as that is.
            Some(Command::AssignRanks(mut assignment)) if !address.is_loopback() => {
                assignment.address = address;
                local.obey(Command::AssignRanks(assignment))
            }
            Some(command) => local.obey(command),
            None => Ok(()),
        };
        match obeyed.and_then(|()| local.look()) {
            Ok(seen) => reports.extend(seen),
            Err(error) => return Ok(Err(cannot_start(error))),
        }
        // Reading a broken channel reports the error, after any last command.
        reports.iter().for_each(|report| drop(channel.send(report)));
    }
}
