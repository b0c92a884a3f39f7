//! The master's launcher from one start of all ranks until the next: it carries out the membership's orders.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::broken_links::BrokenLinks;
use super::messages::{Command, Exit, Report};
use super::other_hosts::HostEvent;
use super::stalls::Stalls;
use super::starts::Job;
use super::{LOOK_EVERY, processes};
use crate::Failure;
use crate::call::name_ranks;
use crate::elastic::{
    CANNOT_JOIN, Event, Host, Id, LiveChanges, MASTER, MembershipTable, Order, RankAssignment,
    RunPosition, Waiting,
};
use crate::launch::supervisor::describe_death;
use crate::wording::count;

/// Another library's collective may report a rank's death before the kernel does.
const DEATH_SHOWS_WITHIN: Duration = Duration::from_millis(100);

/// How the ranks of one start have ended.
pub(super) enum End {
    Finished(Result<(), Failure>),
    /// They cannot go on from memory.
    Lost(Failure),
    /// They have saved and stopped, so that others can start.
    Saved(Failure),
    Relaunch,
}

pub(super) struct Coordinator<'a> {
    job: &'a mut Job,
    /// The ranks that this start began with.
    world_size: usize,
    next_generation: u64,
    store_ports: BTreeMap<Id, u16>,
    /// The last loss, in words.
    loss: String,
    /// Ranks that have exited with status 0.
    exited: BTreeSet<Id>,
    /// One of them that had not done its work, in words.
    finished_early: Option<String>,
    stalls: Stalls,
    broken_links: BrokenLinks,
    /// The hosts that have joined in the current generation.
    new_hosts: Vec<Host>,
    /// The first reason to end. Deaths that show soon after it are its cause.
    end: Option<(End, Instant)>,
}

impl<'a> Coordinator<'a> {
    pub fn begin(job: &'a mut Job, ranks: Vec<Id>) -> io::Result<Self> {
        let world_size = ranks.len();
        job.command_all(Command::Begin(ranks))?;
        Ok(Self {
            // Without a network, the first generation needs no rank assignment.
            next_generation: job.place.is_none().into(),
            job,
            world_size,
            store_ports: BTreeMap::new(),
            loss: String::new(),
            exited: BTreeSet::new(),
            finished_early: None,
            stalls: Stalls::default(),
            broken_links: BrokenLinks::default(),
            new_hosts: Vec::new(),
            end: None,
        })
    }

    pub fn watch(mut self) -> io::Result<End> {
        loop {
            let own =
                self.job.local.look()?.into_iter().map(|own| HostEvent::Reported(MASTER, own));
            for host_event in Vec::from_iter(own.chain(self.job.hosts.look())) {
                self.hear(host_event)?;
            }
            for host in self.broken_links.take_verdict(&self.job.hosts.present()) {
                self.drop_host(host, |who| {
                    format!("a link that carries the data of {who} is cut")
                })?;
            }
            if self.end.is_none() {
                self.follow_wishes()?;
                self.see_whether_finished();
            }
            let is_final = |(end, since): &mut (End, Instant)| {
                matches!(end, End::Finished(Ok(()))) || since.elapsed() >= DEATH_SHOWS_WITHIN
            };
            match self.end.take_if(is_final) {
                Some((end, _)) => return Ok(self.explained(end)),
                None => std::thread::sleep(LOOK_EVERY),
            }
        }
    }

    fn table(&self) -> &MembershipTable {
        self.job.local.segment.table()
    }

    fn step(&self) -> u64 {
        self.table().step.load(SeqCst)
    }

    fn end_with(&mut self, end: End) {
        self.end.get_or_insert((end, Instant::now()));
    }

    fn give_up(&mut self) {
        self.end_with(End::Lost(Failure::death(self.loss.clone())));
    }

    fn explained(&self, end: End) -> End {
        let End::Finished(Err(cause)) = end else { return end };
        let loss = &self.loss;
        match cause {
            why if why.is_death() && !loss.is_empty() => {
                End::Lost(Failure::death(format!("{why}, and {loss}")))
            }
            // The survivors' errors are its consequences.
            _ if self.job.membership.has_loss() => End::Lost(Failure::death(loss.clone())),
            why if why.is_death() => End::Lost(why),
            stop if stop.exit_code() == Failure::INTERRUPTED
                && self.job.local.segment.stop_state().is_for_a_change() =>
            {
                End::Saved(stop)
            }
            cause => End::Finished(Err(cause)),
        }
    }

    /// Reads like `ranks 2, 3 on beta and rank 4 on gamma`.
    fn name(&self, ids: &[Id]) -> String {
        let Job { membership, hosts, .. } = &*self.job;
        let of_host = |host| {
            let own = ids.iter().filter(|id| id.host == host);
            let who = match &Vec::from_iter(own.filter_map(|&id| membership.rank_of(id)))[..] {
                [] => "a process that was to join".into(),
                ranks => name_ranks(ranks),
            };
            if hosts.expected() > 1 { format!("{who} on {}", hosts.name(host)) } else { who }
        };
        let hosts = BTreeSet::from_iter(ids.iter().map(|id| id.host));
        Vec::from_iter(hosts.into_iter().map(of_host)).join(" and ")
    }

    fn hear(&mut self, host_event: HostEvent) -> io::Result<()> {
        let (host, report) = match host_event {
            HostEvent::Joined(host) => {
                self.job.arrived.insert(host);
                return Ok(());
            }
            HostEvent::Lost(host, loss) => return self.on_lost_host(host, &loss),
            HostEvent::Reported(host, report) => (host, report),
        };
        match report {
            Report::Exited(id, exit) if self.job.membership.is_alive(id) => {
                self.on_exit(id, exit)?
            }
            Report::Waits(id, why, port) if self.end.is_none() => {
                self.store_ports.insert(id, port);
                self.tell(Event::Waits(id, why))?;
            }
            Report::Interrupted(id, results) => self.tell(Event::Interrupted(id, results))?,
            Report::SecondsInCollective(id, seconds) => {
                let (mut stalls, waited) =
                    (std::mem::take(&mut self.stalls), Duration::from_secs(seconds));
                let (ranks, limit) = (self.job.membership.survivors(), self.job.launcher.timeout);
                if let Err(stuck) = stalls.record((id, waited), &ranks, limit, |ids| self.name(ids))
                {
                    self.end_with(End::Finished(Err(stuck)));
                }
                self.stalls = stalls;
            }
            Report::Failed(cause) => self.end_with(End::Finished(Err(cause))),
            Report::Relaunches => self.end_with(End::Relaunch),
            Report::IsToldToStop if host != MASTER => {
                self.job.leaving.insert(host);
                self.tell(Event::Leaves(host))?;
            }
            Report::CutOff(other) => self.broken_links.record(host, other),
            Report::CannotConnect(generation) if generation + 1 == self.next_generation => {
                for host in std::mem::take(&mut self.new_hosts) {
                    self.drop_host(host, |who| format!("the network does not let {who} join"))?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// `why` gets the host's name.
    fn drop_host(&mut self, host: Host, why: impl FnOnce(String) -> String) -> io::Result<()> {
        if !self.job.hosts.present().contains(&host) {
            return Ok(());
        }
        let loss = Failure::new(why(format!("host {host} ({})", self.job.hosts.name(host))));
        self.job.hosts.dismiss(host, Err(loss.clone()));
        self.on_lost_host(host, &loss)
    }

    fn on_lost_host(&mut self, host: Host, loss: &Failure) -> io::Result<()> {
        self.job.forget(host);
        let is_running = |id: &Id| id.host == host && !self.exited.contains(id);
        if self.job.membership.survivors().iter().any(is_running) {
            return self.on_loss(loss.to_string(), Event::HostLost(host));
        }
        self.job.say(format!("warning: {loss}"));
        if self.exited.is_empty() {
            return self.tell(Event::HostLost(host));
        }
        // Its ranks have finished, and the others may too.
        self.job.membership.expect(host, 0);
        Ok(())
    }

    fn on_exit(&mut self, id: Id, Exit { status, has_left }: Exit) -> io::Result<()> {
        let (status, who) = (ExitStatus::from_raw(status), self.name(&[id]));
        let position =
            RunPosition { step: self.step(), val_batches: self.table().val_batches.load(SeqCst) };
        let (death, died) = (describe_death(&who, status), Event::Died(id, position));
        match (self.job.membership.rank_of(id), status.code()) {
            (Some(rank), Some(0)) => {
                self.exited.insert(id);
                match self.job.place {
                    None => self.job.local.segment.rank_states()[rank].left.store(true, SeqCst),
                    Some(_) => {
                        self.finished_early =
                            self.finished_early.take().or((!has_left).then_some(who))
                    }
                }
            }
            (Some(_), Some(_)) if has_left => {
                self.end_with(End::Finished(Err(Failure::new(death))))
            }
            (Some(_), Some(CANNOT_JOIN)) => {
                self.on_loss(format!("{who} could not join"), Event::CannotJoin(id))?
            }
            (Some(_), _) => self.on_loss(death, died)?,
            (None, Some(CANNOT_JOIN)) => self.tell(Event::CannotJoin(id))?,
            (None, code) => {
                self.job.say(format!("warning: {death}"));
                self.tell(if code.is_some() { Event::CannotJoin(id) } else { died })?;
            }
        }
        Ok(())
    }

    fn on_loss(&mut self, words: String, event: Event) -> io::Result<()> {
        // Once the ranks are ending, further deaths only follow from the first.
        if self.end.is_none() || !self.job.membership.has_loss() {
            self.loss = words;
        }
        let is_rank_0 = |id| self.job.membership.rank_of(id) == Some(0);
        let needed = match event {
            Event::Died(id, _) if is_rank_0(id) => LiveChanges::All,
            _ => LiveChanges::Shrinking,
        };
        if self.table().live_changes() < Some(needed) {
            self.give_up();
        }
        self.tell(event)
    }

    fn see_whether_finished(&mut self) {
        let membership = &self.job.membership;
        if membership.survivors().iter().all(|id| self.exited.contains(id)) {
            return if membership.has_loss() {
                self.give_up()
            } else {
                self.end_with(End::Finished(Ok(())))
            };
        }
        // Ranks that never join, as those of a script without isotrain, may end when they like.
        if let Some(who) = self.finished_early.as_ref().filter(|_| !self.store_ports.is_empty()) {
            let problem = format!("{who} finished early, while the others wait for it");
            self.end_with(End::Finished(Err(Failure::new(problem))));
        }
    }

    /// Lets hosts in, and follows `isotrain resize`.
    fn follow_wishes(&mut self) -> io::Result<()> {
        if let Some(changes) = self.table().live_changes() {
            self.job.shards = self.table().shards.load(SeqCst);
            while let Some((host, ranks)) = self.job.next_arrival() {
                self.tell(Event::Resize(host, ranks))?;
            }
            if let Some(ranks) = self.next_resize() {
                self.tell(Event::Resize(MASTER, ranks))?;
            }
            let stop = self.job.local.segment.stop_state();
            let needs_new_start = match changes {
                LiveChanges::None => !self.job.membership.is_settled(),
                LiveChanges::Shrinking => self.job.membership.is_growing(),
                LiveChanges::All => false,
            };
            if needs_new_start && stop.request_for_a_change() {
                let now = processes(self.job.membership.wanted());
                self.job.say(format!("saving, in order to start again on {now}"));
            }
            self.answer_resize();
        }
        self.job.dismiss_idle_hosts(|job, host| job.membership.is_idle(host));
        Ok(())
    }

    fn tell(&mut self, event: Event) -> io::Result<()> {
        let had_loss = self.job.membership.has_loss()
            || matches!(event, Event::Died(..) | Event::HostLost(..));
        let orders = self.job.membership.on(event);
        if self.end.is_some() {
            return Ok(());
        }
        // Before any rank goes on, which would otherwise pause again.
        self.table().wants_a_pause.store(self.job.membership.wants_a_pause(), SeqCst);
        let refuses_newcomers =
            self.table().live_changes().is_some_and(|own| own < LiveChanges::All);
        for order in orders {
            let stop = self.job.local.segment.stop_state();
            match order {
                Order::Start(_) if stop.is_requested() || refuses_newcomers => {}
                Order::Start(id) => {
                    let (world_size, settled) = (self.world_size, self.table().settled.get());
                    self.job.command(id.host, Command::Add { id, world_size, settled })?;
                }
                Order::Stop(id) => self.job.command(id.host, Command::Stop(id))?,
                Order::MarkLost(rank) => self.job.command_all(Command::MarkLost(rank))?,
                Order::Confirm(collectives) => {
                    self.job.command_all(Command::Confirm(collectives))?
                }
                Order::AssignRanks { ranks, newcomers, has_new_master } => {
                    if !matches!(event, Event::Waits(_, Waiting::AtStart)) {
                        self.announce(&ranks, had_loss);
                    }
                    self.assign_ranks(ranks, newcomers, has_new_master)?;
                }
                Order::Dismiss => self.job.command_all(Command::Dismiss)?,
                Order::SaveAndStop => {
                    stop.set_requested(true);
                    self.job.say(
                        "too few would be left without a host that is told to stop, so all stop"
                            .into(),
                    );
                }
                Order::GiveUp => self.give_up(),
            }
        }
        Ok(())
    }

    fn announce(&mut self, ranks: &[Id], had_loss: bool) {
        let hosts = BTreeSet::from_iter(ranks.iter().map(|id| id.host)).len();
        let mut line =
            format!("going on after step {}, on {}", self.step(), processes(ranks.len()));
        if self.job.hosts.expected() > 1 {
            line += &format!(" of {}", count(hosts, "host"));
        }
        if let Some(loss) = self.loss.lines().next().filter(|_| had_loss) {
            line = format!("warning: {loss}: {line}");
        }
        self.job.say(line);
    }

    fn assign_ranks(
        &mut self,
        ranks: Vec<Id>,
        newcomers: usize,
        has_new_master: bool,
    ) -> io::Result<()> {
        let assignment = RankAssignment {
            generation: self.next_generation,
            newcomers,
            has_new_master,
            host_names: ranks.iter().map(|id| (id.host, self.job.hosts.name(id.host))).collect(),
            store_port: self.store_ports[&ranks[0]],
            address: self.job.hosts.own_address(),
            ranks,
        };
        (self.next_generation, self.new_hosts) = (self.next_generation + 1, assignment.new_hosts());
        self.job.command_all(Command::AssignRanks(assignment))
    }

    fn next_resize(&mut self) -> Option<usize> {
        let folder = self.table().folder.each_ref().map(|word| word.load(SeqCst));
        let Job { requests, minimum, local, hosts, shards, .. } = &mut *self.job;
        let (ranks, max_ranks) = (requests.next(folder)?, local.segment.rank_states().len());
        let problem = match ranks {
            _ if hosts.expected() > 1 => {
                "the job is on several hosts\nhint: start or stop the command of a host".into()
            }
            _ if ranks < minimum.ranks => {
                format!("the job was started with --min-nproc {}", minimum.ranks)
            }
            _ if ranks > *shards => {
                format!("the job has {}, and every process needs one", count(*shards, "shard"))
            }
            _ if ranks > max_ranks => format!("the job can grow to {max_ranks} processes at most"),
            _ => return Some(ranks),
        };
        requests.answer(&problem);
        None
    }

    fn answer_resize(&mut self) {
        let Job { requests, membership, .. } = &mut *self.job;
        match requests.asked() {
            Some(ranks) if ranks != membership.wanted() => {
                requests.answer("a process has died or could not join: the job's messages say why");
            }
            Some(_) if membership.is_settled() => requests.answer(""),
            _ => {}
        }
    }
}
