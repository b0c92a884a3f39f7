//! The processes of one host.

use std::collections::BTreeMap;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::Child;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::messages::{Command, Exit, Report};
use super::other_hosts::hello_of;
use crate::elastic::{CANNOT_JOIN, Host, Id, MASTER, MAX_PROCESSES, MOST_GROWN, RankAssignment};
use crate::launch::launch_info::{ElasticPlace, LaunchInfo};
use crate::launch::supervisor::{apply_relaunch, start, take_relaunch};
use crate::launch::{KillDelayGuard, Launcher, free_port, signals};
use crate::net::Place;
use crate::notice;
use crate::shm::Segment;

/// Where a process believes itself to be as it starts: each is a rank and a number of ranks.
#[derive(Clone, Copy)]
struct Start {
    on_host: (usize, usize),
    in_job: (usize, usize),
    is_newcomer: bool,
}

/// It does not outlive this value.
struct Process {
    child: Child,
    segment: Arc<Segment>,
    /// Its slot in the table. It is the lowest that was free, so it also numbers the process's device.
    slot: usize,
    start: Start,
    /// The launcher's variables that it has got.
    variables: usize,
    seconds_in_collective: u64,
}

impl Drop for Process {
    fn drop(&mut self) {
        // Errors mean that the process is gone already.
        let _ = (self.child.kill(), self.child.wait());
        self.segment.stop_state().forget(self.slot);
    }
}

pub(super) struct LocalProcesses {
    launcher: Launcher,
    host: Host,
    /// Given if the ranks connect over a network.
    place: Option<Place>,
    pub segment: Arc<Segment>,
    processes: BTreeMap<Id, Process>,
    lifeline: (PipeReader, PipeWriter),
    own_port: Option<u16>,
    has_reported_end: bool,
    has_reported_stop: bool,
    has_relaunched_newcomers: bool,
}

impl LocalProcesses {
    pub fn new(launcher: Launcher, host: Host, place: Option<Place>) -> io::Result<Self> {
        let segment = Arc::new(Segment::create(launcher.nproc.max(MOST_GROWN))?);
        if host != MASTER {
            segment.stop_state().keep_requests_to_this_host();
        }
        signals::share_with(Some(&segment));
        signals::listen()?;
        Ok(Self {
            own_port: launcher.program.as_ref().map(|_| free_port()).transpose()?,
            launcher,
            host,
            place,
            segment,
            processes: BTreeMap::new(),
            lifeline: io::pipe()?,
            has_reported_end: false,
            has_reported_stop: false,
            has_relaunched_newcomers: false,
        })
    }

    pub fn obey(&mut self, command: Command) -> io::Result<()> {
        let table = self.segment.table();
        match command {
            Command::Begin(ranks) => {
                let own =
                    Vec::from_iter((0..ranks.len()).filter(|&rank| ranks[rank].host == self.host));
                for (local, &rank) in own.iter().enumerate() {
                    let (on_host, in_job) = ((local, own.len()), (rank, ranks.len()));
                    self.spawn(ranks[rank], Start { on_host, in_job, is_newcomer: false })?;
                }
            }
            Command::Add { id, world_size, settled } => {
                if self.host != MASTER && table.settled.get() != settled {
                    table.settled.set(&settled);
                }
                let all = world_size.max(2);
                let here = if self.place.is_some() { self.launcher.nproc.min(all) } else { all };
                let (on_host, in_job) = ((here - 1, here), (all - 1, all));
                self.spawn(id, Start { on_host, in_job, is_newcomer: true })?;
            }
            Command::Stop(id) => drop(self.processes.remove(&id)),
            // Any rank here may be waiting for the leader, which waits for the lost one.
            Command::MarkLost(rank) if self.place.is_some() => {
                if table.lost.get().is_none() {
                    table.lost.set(rank as u64);
                    (0..self.segment.rank_states().len())
                        .for_each(|rank| self.segment.mark_lost(rank));
                }
            }
            Command::MarkLost(rank) => self.segment.mark_lost(rank),
            Command::Confirm(collectives) => table.confirmed.set(collectives),
            Command::AssignRanks(assignment) => self.assign_ranks(&assignment)?,
            Command::Dismiss => {
                let ranks = self.processes.values().filter(|own| !own.start.is_newcomer);
                ranks.for_each(|own| table.slots[own.slot].answer());
            }
            Command::Halt => {
                self.halt();
                take_relaunch(&self.segment, &mut self.launcher);
                let was_told_to_stop = self.segment.stop_state().is_requested();
                *self = Self::new(self.launcher.clone(), self.host, self.place.clone())?;
                self.segment.stop_state().set_requested(was_told_to_stop);
            }
            Command::Say(line) => notice::info(&line),
            Command::Welcome | Command::End(_) => {}
        }
        Ok(())
    }

    fn spawn(&mut self, id: Id, at: Start) -> io::Result<()> {
        let is_free = |slot: &usize| self.processes.values().all(|own| own.slot != *slot);
        let slot = (0..MAX_PROCESSES)
            .find(is_free)
            .ok_or_else(|| io::Error::other("there are too many"))?;
        self.segment.table().slots[slot].clear();
        let (max_ranks, is_newcomer) = (self.segment.rank_states().len(), at.is_newcomer);
        let planned_ranks = self.launcher.nproc * hello_of(&self.launcher).hosts;
        let launch_info = LaunchInfo {
            launcher: std::process::id(),
            rank: at.on_host.0,
            world_size: at.on_host.1,
            segment: self.segment.file().as_raw_fd(),
            lifeline: self.lifeline.0.as_raw_fd(),
            backend: self.launcher.backend,
            timeout: self.launcher.timeout,
            elastic: Some(ElasticPlace { id, max_ranks, slot, is_newcomer, planned_ranks }),
        };
        let (rank, world_size) = at.in_job;
        let place = self.place.clone().map(|place| Place { rank, world_size, ..place });
        let child = start(&self.launcher, launch_info, place, self.own_port)?;
        let variables = self.launcher.env.len();
        let segment = Arc::clone(&self.segment);
        let process =
            Process { child, segment, slot, start: at, variables, seconds_in_collective: 0 };
        self.processes.insert(id, process);
        Ok(())
    }

    /// No process may be in a collective.
    fn assign_ranks(&mut self, assignment: &RankAssignment) -> io::Result<()> {
        let table = self.segment.table();
        self.segment.clear_rank_states();
        [&table.lost, &table.confirmed].iter().for_each(|value| _ = value.take());
        table.assignment.set(&serde_json::to_string(assignment)?);
        for (id, process) in &mut self.processes {
            process.start.is_newcomer = !assignment.ranks.contains(id);
            if !process.start.is_newcomer {
                table.slots[process.slot].answer();
            }
        }
        Ok(())
    }

    /// Kills all processes, once any checkpoint that is being written has had its time.
    fn halt(&mut self) {
        // The oldest is rank 0, if any of them is.
        if let Some(Process { child, .. }) = self.processes.values_mut().next() {
            KillDelayGuard::wait(|| matches!(child.try_wait(), Ok(None)));
        }
        // All at once, so that none sees another's end.
        self.processes.values_mut().for_each(|own| drop(own.child.kill()));
        self.processes.clear();
    }

    /// What has happened since the last look.
    pub fn look(&mut self) -> io::Result<Vec<Report>> {
        let (segment, mut reports, mut exits) = (Arc::clone(&self.segment), Vec::new(), Vec::new());
        if segment.stop_state().is_requested()
            && !std::mem::replace(&mut self.has_reported_stop, true)
        {
            reports.push(Report::IsToldToStop);
        }
        for (&id, process) in &mut self.processes {
            exits.extend(process.child.try_wait()?.map(|status| (id, status)));
        }
        // Read after the statuses, since a rank writes its cause before it exits.
        let relaunches = segment.relaunch().get().map(|_| Report::Relaunches);
        let end = relaunches.or(segment.first_cause().get().map(Report::Failed));
        let has_ended = end.is_some();
        reports.extend(end.filter(|_| !std::mem::replace(&mut self.has_reported_end, true)));
        for (id, status) in exits {
            let Some(process) = self.processes.remove(&id) else { continue };
            let has_left = segment.table().slots[process.slot].has_left.load(SeqCst);
            match status.code() {
                Some(_) if has_ended => {}
                Some(CANNOT_JOIN) if self.has_new_variables_for(&process) => {
                    let start = process.start;
                    // This frees its slot, which the next process may take.
                    drop(process);
                    self.spawn(id, start)?;
                }
                _ => reports.push(Report::Exited(id, Exit { status: status.into_raw(), has_left })),
            }
        }
        for (&id, process) in &mut self.processes {
            let slot = &segment.table().slots[process.slot];
            reports.extend(slot.interrupted.take().map(|results| Report::Interrupted(id, results)));
            reports.extend(slot.take_waiting().map(|(why, port)| Report::Waits(id, why, port)));
            let seconds = slot.seconds_in_collective.load(SeqCst);
            if seconds != std::mem::replace(&mut process.seconds_in_collective, seconds) {
                reports.push(Report::SecondsInCollective(id, seconds));
            }
        }
        reports.extend(segment.table().cut_off.take().map(|host| Report::CutOff(host as Host)));
        reports.extend(segment.table().unconnected.take().map(Report::CannotConnect));
        Ok(reports)
    }

    /// True if this host's newcomers have asked for other variables than that one had.
    fn has_new_variables_for(&mut self, process: &Process) -> bool {
        let asked = self.segment.table().relaunch.get().filter(|_| !self.has_relaunched_newcomers);
        self.has_relaunched_newcomers |=
            asked.is_some_and(|text| apply_relaunch(&text, &mut self.launcher));
        process.start.is_newcomer && process.variables < self.launcher.env.len()
    }

    /// Ends all processes, and gives the signals back their usual effect.
    pub fn close(mut self) {
        self.halt();
        signals::share_with(None);
    }
}
