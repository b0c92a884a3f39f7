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
use crate::elastic::{CANNOT_JOIN, Host, Id, Lineup, MASTER, MOST_GROWN, POSTS};
use crate::launch::supervisor::{apply_relaunch, start, take_relaunch};
use crate::launch::ticket::{ElasticPlace, Ticket};
use crate::launch::{Launcher, Reprieve, free_port, signals};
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
    /// The lowest that was free, so it also numbers the process's device.
    post: usize,
    start: Start,
    /// The launcher's variables that it has got.
    variables: usize,
    seconds_in_collective: u64,
}

impl Drop for Process {
    fn drop(&mut self) {
        // Errors mean that the process is gone already.
        let _ = (self.child.kill(), self.child.wait());
        self.segment.stop_state().forget(self.post);
    }
}

pub(super) struct Crew {
    launcher: Launcher,
    host: Host,
    /// Given if the ranks meet over a network.
    place: Option<Place>,
    pub segment: Arc<Segment>,
    processes: BTreeMap<Id, Process>,
    lifeline: (PipeReader, PipeWriter),
    own_port: Option<u16>,
    has_reported_end: bool,
    has_reported_stop: bool,
    has_relaunched_newcomers: bool,
}

impl Crew {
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
        let board = self.segment.board();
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
                if self.host != MASTER && board.settled.get() != settled {
                    board.settled.set(&settled);
                }
                let all = world_size.max(2);
                let here = if self.place.is_some() { self.launcher.nproc.min(all) } else { all };
                let (on_host, in_job) = ((here - 1, here), (all - 1, all));
                self.spawn(id, Start { on_host, in_job, is_newcomer: true })?;
            }
            Command::Stop(id) => drop(self.processes.remove(&id)),
            // Any rank here may be waiting for the leader, which waits for the lost one.
            Command::MarkLost(rank) if self.place.is_some() => {
                if board.lost.get().is_none() {
                    board.lost.set(rank as u64);
                    (0..self.segment.seats().len()).for_each(|seat| self.segment.mark_lost(seat));
                }
            }
            Command::MarkLost(rank) => self.segment.mark_lost(rank),
            Command::Confirm(collectives) => board.confirmed.set(collectives),
            Command::Seat(lineup) => self.seat(&lineup)?,
            Command::Dismiss => {
                let ranks = self.processes.values().filter(|own| !own.start.is_newcomer);
                ranks.for_each(|own| board.posts[own.post].answer());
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
        let is_free = |post: &usize| self.processes.values().all(|own| own.post != *post);
        let post =
            (0..POSTS).find(is_free).ok_or_else(|| io::Error::other("there are too many"))?;
        self.segment.board().posts[post].clear();
        let (seats, is_newcomer) = (self.segment.seats().len(), at.is_newcomer);
        let planned_ranks = self.launcher.nproc * hello_of(&self.launcher).hosts;
        let ticket = Ticket {
            launcher: std::process::id(),
            rank: at.on_host.0,
            world_size: at.on_host.1,
            segment: self.segment.file().as_raw_fd(),
            lifeline: self.lifeline.0.as_raw_fd(),
            backend: self.launcher.backend,
            timeout: self.launcher.timeout,
            elastic: Some(ElasticPlace { id, seats, post, is_newcomer, planned_ranks }),
        };
        let (rank, world_size) = at.in_job;
        let place = self.place.clone().map(|place| Place { rank, world_size, ..place });
        let child = start(&self.launcher, ticket, place, self.own_port)?;
        let variables = self.launcher.env.len();
        let segment = Arc::clone(&self.segment);
        let process =
            Process { child, segment, post, start: at, variables, seconds_in_collective: 0 };
        self.processes.insert(id, process);
        Ok(())
    }

    /// No process may be in a collective.
    fn seat(&mut self, lineup: &Lineup) -> io::Result<()> {
        let board = self.segment.board();
        self.segment.clear_seats();
        [&board.lost, &board.confirmed].iter().for_each(|slot| _ = slot.take());
        board.lineup.set(&serde_json::to_string(lineup)?);
        for (id, process) in &mut self.processes {
            process.start.is_newcomer = !lineup.ranks.contains(id);
            if !process.start.is_newcomer {
                board.posts[process.post].answer();
            }
        }
        Ok(())
    }

    /// Kills all processes, once any checkpoint that is being written has had its time.
    fn halt(&mut self) {
        // The oldest is rank 0, if any of them is.
        if let Some(Process { child, .. }) = self.processes.values_mut().next() {
            Reprieve::wait(|| matches!(child.try_wait(), Ok(None)));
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
            let has_left = segment.board().posts[process.post].has_left.load(SeqCst);
            match status.code() {
                Some(_) if has_ended => {}
                Some(CANNOT_JOIN) if self.has_new_variables_for(&process) => {
                    let start = process.start;
                    // Its post may be the next one's.
                    drop(process);
                    self.spawn(id, start)?;
                }
                _ => reports.push(Report::Exited(id, Exit { status: status.into_raw(), has_left })),
            }
        }
        for (&id, process) in &mut self.processes {
            let post = &segment.board().posts[process.post];
            reports.extend(post.interrupted.take().map(|results| Report::Interrupted(id, results)));
            reports.extend(post.take_waiting().map(|(why, port)| Report::Waits(id, why, port)));
            let seconds = post.seconds_in_collective.load(SeqCst);
            if seconds != std::mem::replace(&mut process.seconds_in_collective, seconds) {
                reports.push(Report::SecondsInCollective(id, seconds));
            }
        }
        reports.extend(segment.board().cut_off.take().map(|host| Report::CutOff(host as Host)));
        reports.extend(segment.board().unconnected.take().map(Report::CannotConnect));
        Ok(reports)
    }

    /// True if this host's newcomers have asked for other variables than that one had.
    fn has_new_variables_for(&mut self, process: &Process) -> bool {
        let asked = self.segment.board().relaunch.get().filter(|_| !self.has_relaunched_newcomers);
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
