//! The master's launcher between two starts of all ranks: it waits for hosts, and decides whether to go on.

use std::collections::BTreeSet;
use std::time::Instant;

use super::coordinator::{Coordinator, End};
use super::local_processes::LocalProcesses;
use super::messages::{Command, Report};
use super::other_hosts::{HostEvent, OtherHosts};
use super::{LOOK_EVERY, cannot_start, processes};
use crate::elastic::{Host, MASTER, Membership, Minimum, ResizeRequests, RunPosition, Shortage};
use crate::net::Place;
use crate::wording::count;
use crate::{Failure, Launcher, notice};

/// What lasts from one start to the next.
pub(super) struct Job {
    pub launcher: Launcher,
    pub minimum: Minimum,
    pub membership: Membership,
    pub local: LocalProcesses,
    /// Given if the ranks connect over a network.
    pub place: Option<Place>,
    pub hosts: OtherHosts,
    /// Hosts that have come, and have no part in the job yet.
    pub arrived: BTreeSet<Host>,
    /// Hosts that have been told to stop.
    pub leaving: BTreeSet<Host>,
    /// The most ranks that the job can have, as far as is known.
    pub shards: usize,
    pub requests: ResizeRequests,
}

pub(super) fn coordinate(
    launcher: &Launcher,
    place: Option<Place>,
    minimum: Minimum,
) -> Result<(), Failure> {
    let mut job = Job {
        hosts: OtherHosts::open(launcher, place.as_ref().map(|own| own.rendezvous.master()))?,
        local: LocalProcesses::new(launcher.clone(), MASTER, place.clone())
            .map_err(cannot_start)?,
        membership: Membership::new(launcher.nproc, minimum, launcher.max_restarts),
        launcher: launcher.clone(),
        minimum,
        place,
        arrived: BTreeSet::new(),
        leaving: BTreeSet::new(),
        shards: usize::MAX,
        requests: ResizeRequests::default(),
    };
    let outcome = job.run();
    job.local.close();
    job.hosts.present().into_iter().for_each(|host| job.hosts.dismiss(host, outcome.clone()));
    outcome
}

impl Job {
    fn run(&mut self) -> Result<(), Failure> {
        self.wait_for_hosts()?;
        let mut reason = None;
        while let Some(ranks) = self.membership.start_again() {
            if let Some(reason) = reason {
                let processes = processes(ranks.len());
                self.say(format!("{reason}\nstarting {processes} again, from the last checkpoint"));
            }
            let end = Coordinator::begin(self, ranks)
                .and_then(Coordinator::watch)
                .map_err(cannot_start)?;
            let is_told_to_stop = self.local.segment.stop_state().is_requested();
            let loss = match end {
                End::Finished(outcome) => return outcome,
                End::Relaunch if is_told_to_stop => {
                    return Err(Failure::new("stopped before the first step"));
                }
                End::Saved(failure) | End::Lost(failure) if is_told_to_stop => return Err(failure),
                End::Lost(loss) => Some(loss),
                End::Relaunch | End::Saved(_) => None,
            };
            reason = loss.as_ref().map(|loss| format!("warning: {loss}"));
            self.command_all(Command::Halt).map_err(cannot_start)?;
            self.look_at_hosts();
            if let Some(loss) = loss {
                self.make_up_for(&loss)?;
            }
        }
        Err(Failure::new("too few processes are left to start again"))
    }

    /// Fails unless the job can start again after a `loss`.
    fn make_up_for(&mut self, loss: &Failure) -> Result<(), Failure> {
        let (Minimum { ranks, hosts }, (position, times)) =
            (self.minimum, self.membership.losses());
        let when = match position {
            RunPosition { step, val_batches: 0 } => format!("at step {}", step + 1),
            RunPosition { step, val_batches } => {
                format!("after validation batch {val_batches} of step {step}")
            }
        };
        let problem = match self.membership.shortage() {
            _ if self.membership.is_hopeless() => format!(
                "ranks have died {times} times {when}, so the cause is in the job, such as a batch that needs too much memory"
            ),
            None => return Ok(()),
            Some(Shortage::Hosts | Shortage::Ranks)
                if self.lacks_hosts() && self.membership.use_a_restart() =>
            {
                self.say(format!(
                    "warning: {loss}\ntoo few are left: waiting for a host to come again"
                ));
                return self.wait_for_hosts();
            }
            Some(Shortage::Ranks) if ranks > 1 || self.hosts.expected() == 1 => {
                format!("too few are left for --min-nproc {ranks}")
            }
            Some(Shortage::Hosts) => format!("too few hosts are left for --min-nnodes {hosts}"),
            Some(_) => "no process is left on the master's host, which has the run's folder".into(),
        };
        Err(Failure::new(format!("{problem}: {loss}")))
    }

    fn lacks_hosts(&self) -> bool {
        self.hosts.present().len() + 1 < self.hosts.expected()
    }

    /// Returns once all have come, or enough and then no more within the link's time limit.
    fn wait_for_hosts(&mut self) -> Result<(), Failure> {
        let Some(place) = self.place.clone() else { return Ok(()) };
        let (began, mut backoff) = (Instant::now(), notice::WarningBackoff::default());
        let mut enough_since = None;
        while self.lacks_hosts() {
            let has_enough = self.membership.shortage().is_none();
            enough_since = enough_since.or(Some(Instant::now())).filter(|_| has_enough);
            let (present, expected) = (self.hosts.present().len() + 1, self.hosts.expected());
            let some = format!("{present} of {}", count(expected, "host"));
            if enough_since.is_some_and(|since| since.elapsed() > place.link_timeout) {
                self.say(format!("warning: starting on {some}: the others can join later"));
                break;
            } else if !has_enough && began.elapsed() > place.join_limit() {
                return Err(Failure::new(format!(
                    "only {some} came within {:?}\nhint: see that every host runs the command with the same flags, and can reach {}",
                    place.join_limit(),
                    place.rendezvous
                )));
            } else if backoff.is_due(began.elapsed()) {
                notice::warn(format!("waiting for more hosts, with {some} so far"));
            }
            std::thread::sleep(LOOK_EVERY);
            self.look_at_hosts();
        }
        Ok(())
    }

    /// While there are no ranks.
    fn look_at_hosts(&mut self) {
        for host_event in self.hosts.look() {
            match host_event {
                HostEvent::Joined(host) => _ = self.arrived.insert(host),
                HostEvent::Reported(host, Report::IsToldToStop) => {
                    self.membership.expect(host, 0);
                    self.leaving.insert(host);
                }
                HostEvent::Reported(..) => {}
                HostEvent::Lost(host, _) => {
                    self.membership.expect(host, 0);
                    self.forget(host);
                }
            }
        }
        while let Some((host, ranks)) = self.next_arrival() {
            self.membership.expect(host, ranks);
        }
        self.dismiss_idle_hosts(|job, host| job.membership.wanted_on(host) == 0);
    }

    /// A host that has come, and the number of processes that it is to have.
    pub fn next_arrival(&mut self) -> Option<(Host, usize)> {
        loop {
            let host = self.arrived.pop_first()?;
            if self.leaving.contains(&host) {
                continue;
            }
            let room = self.shards.saturating_sub(self.membership.wanted());
            if room > 0 {
                return Some((host, room.min(self.launcher.nproc)));
            }
            let problem = format!(
                "each of the job's {} has a process already\nhint: to use more, start the run with more shards",
                count(self.shards, "shard")
            );
            self.hosts.dismiss(host, Err(Failure::new(problem).with_exit_code(2)));
        }
    }

    pub fn forget(&mut self, host: Host) {
        self.arrived.remove(&host);
        self.leaving.remove(&host);
    }

    pub fn dismiss_idle_hosts(&mut self, is_idle: impl Fn(&Self, Host) -> bool) {
        for host in self.hosts.present() {
            if self.arrived.contains(&host) || !is_idle(self, host) {
                continue;
            }
            let words = match self.leaving.remove(&host) {
                true => Failure::new(
                    "this host has left the job, which goes on: run the same command again to join it",
                )
                .with_exit_code(Failure::INTERRUPTED),
                false => Failure::new(
                    "this host has no process left in the job, which goes on: the warnings above say why",
                ),
            };
            self.hosts.dismiss(host, Err(words));
        }
    }

    pub fn command(&mut self, host: Host, command: Command) -> std::io::Result<()> {
        self.hosts.send(host, &command);
        if host == MASTER { self.local.obey(command) } else { Ok(()) }
    }

    pub fn command_all(&mut self, command: Command) -> std::io::Result<()> {
        self.hosts.send_to_all(&command);
        self.local.obey(command)
    }

    /// On every host.
    pub fn say(&mut self, line: String) {
        notice::info(&line);
        self.hosts.send_to_all(&Command::Say(line));
    }
}
