//! Decides which processes are a job's ranks. It does no I/O: events go in, and orders come out.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// A host's `--node-rank`.
pub(crate) type Host = usize;

/// The host that has the run's folder, and so rank 0.
pub(crate) const MASTER: Host = 0;

/// After so many deaths at one position in the run, the cause is taken to be in the job.
const MOST_LOSSES_AT_A_POSITION: usize = 3;

/// How far a run has come: its finished steps, and its validation batches since.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct RunPosition {
    pub step: u64,
    pub val_batches: u64,
}

/// A process. No number is used twice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Id {
    pub host: Host,
    number: usize,
}

/// What a job needs in order to go on.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Minimum {
    pub ranks: usize,
    pub hosts: usize,
}

/// Why a job has less than that.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shortage {
    OnMaster,
    Hosts,
    Ranks,
}

impl Minimum {
    /// Takes each process's host.
    fn shortage(self, processes: impl IntoIterator<Item = Host>) -> Option<Shortage> {
        let processes = Vec::from_iter(processes);
        let hosts = BTreeSet::from_iter(&processes);
        match () {
            () if processes.len() < self.ranks => Some(Shortage::Ranks),
            () if !hosts.contains(&MASTER) => Some(Shortage::OnMaster),
            () => (hosts.len() < self.hosts).then_some(Shortage::Hosts),
        }
    }

    fn is_met_by(self, ranks: &[Id]) -> bool {
        self.shortage(ranks.iter().map(|id| id.host)).is_none()
    }
}

/// Why a process waits for the next generation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[repr(u8)]
pub enum Waiting {
    /// A collective has failed, since a rank is gone.
    AfterLoss = 1,
    /// The launcher has asked for it, and the run is between two steps.
    BetweenSteps = 2,
    /// It does not have the run's state yet.
    Newcomer = 3,
    /// The process is about to connect to the others over a network, for the first time.
    AtStart = 4,
    /// It has done its work, and its exit would close connections that others may still read.
    AtEnd = 5,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Event {
    Waits(Id, Waiting),
    /// A loss has reached it over a network, when it had the results of so many collectives.
    Interrupted(Id, u64),
    /// It was killed or has crashed.
    Died(Id, RunPosition),
    /// A newcomer has ended with an error, which another would only repeat.
    CannotJoin(Id),
    /// A host is to have so many processes.
    Resize(Host, usize),
    /// A host has been told to stop.
    Leaves(Host),
    /// A host is down or cut off.
    HostLost(Host),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Order {
    Start(Id),
    Stop(Id),
    /// Makes the collectives that wait for this rank fail.
    MarkLost(usize),
    /// So many of this generation's collectives have succeeded on all survivors, and no others.
    Confirm(u64),
    /// These form the next generation, in this order. The last `newcomers` need the run's state.
    AssignRanks {
        ranks: Vec<Id>,
        newcomers: usize,
        has_new_master: bool,
    },
    /// All ranks have done their work, and may exit.
    Dismiss,
    /// Too few would be left without a host that has been told to stop.
    SaveAndStop,
    /// The ranks cannot go on as they are. See [`Membership::start_again`].
    GiveUp,
}

#[derive(Debug, Clone)]
pub(crate) struct Membership {
    minimum: Minimum,
    /// The number of ranks that each host is to have.
    wanted: BTreeMap<Host, usize>,
    restarts_left: usize,
    /// The current generation. Of a host's ranks, the longest-serving come first.
    ranks: Vec<Id>,
    dead: BTreeSet<Id>,
    /// Processes that are starting, or wait to be let in.
    outside: Vec<Id>,
    waiting: BTreeMap<Id, Waiting>,
    interrupted: BTreeMap<Id, u64>,
    next_number: usize,
    /// When a rank last died, and how many generations have ended then.
    losses: (RunPosition, usize),
}

impl Membership {
    /// The master's host has so many `ranks`. [`start_again`](Self::start_again) gives the first.
    pub fn new(ranks: usize, minimum: Minimum, restarts: usize) -> Self {
        Self {
            minimum,
            wanted: [(MASTER, ranks)].into(),
            restarts_left: restarts,
            ranks: Vec::new(),
            dead: BTreeSet::new(),
            outside: Vec::new(),
            waiting: BTreeMap::new(),
            interrupted: BTreeMap::new(),
            next_number: 0,
            losses: Default::default(),
        }
    }

    /// Forgets all processes, and returns the new ones with which the job goes on, if it may.
    pub fn start_again(&mut self) -> Option<Vec<Id>> {
        if self.shortage().is_some() || self.is_hopeless() {
            return None;
        }
        self.ranks = self.wanted_hosts().into_iter().map(|host| self.new_id(host)).collect();
        (self.dead, self.outside, self.waiting, self.interrupted) = Default::default();
        Some(self.ranks.clone())
    }

    /// Sets a host's processes for the next [`start_again`](Self::start_again).
    pub fn expect(&mut self, host: Host, ranks: usize) {
        self.wanted.insert(host, ranks);
    }

    /// Returns false if none is left.
    pub fn use_a_restart(&mut self) -> bool {
        let has_one = self.restarts_left > 0;
        self.restarts_left -= usize::from(has_one);
        has_one
    }

    fn new_id(&mut self, host: Host) -> Id {
        self.next_number += 1;
        Id { host, number: self.next_number }
    }

    /// The host of each process that the job is to have.
    fn wanted_hosts(&self) -> Vec<Host> {
        self.wanted.iter().flat_map(|(&host, &ranks)| std::iter::repeat_n(host, ranks)).collect()
    }

    pub fn wanted_on(&self, host: Host) -> usize {
        self.wanted.get(&host).copied().unwrap_or(0)
    }

    pub fn wanted(&self) -> usize {
        self.wanted.values().sum()
    }

    /// What a new start would lack.
    pub fn shortage(&self) -> Option<Shortage> {
        self.minimum.shortage(self.wanted_hosts())
    }

    /// True if ranks have died so often at one position in the run that they would again.
    pub fn is_hopeless(&self) -> bool {
        self.losses.1 >= MOST_LOSSES_AT_A_POSITION
    }

    /// When a rank last died, and how often ranks have died then.
    pub fn losses(&self) -> (RunPosition, usize) {
        self.losses
    }

    pub fn rank_of(&self, id: Id) -> Option<usize> {
        self.ranks.iter().position(|&own| own == id)
    }

    /// The living ranks.
    pub fn survivors(&self) -> Vec<Id> {
        self.ranks.iter().copied().filter(|id| !self.dead.contains(id)).collect()
    }

    fn processes_on(&self, host: Host) -> Vec<Id> {
        let all = self.survivors().into_iter().chain(self.outside.iter().copied());
        all.filter(|id| id.host == host).collect()
    }

    /// True if a host has no process, and is to get none.
    pub fn is_idle(&self, host: Host) -> bool {
        self.wanted_on(host) == 0 && self.processes_on(host).is_empty()
    }

    pub fn has_loss(&self) -> bool {
        !self.dead.is_empty()
    }

    /// True if there are processes that are yet to be let in.
    pub fn is_growing(&self) -> bool {
        !self.outside.is_empty()
    }

    /// True if the ranks are those that the job is to have.
    pub fn is_settled(&self) -> bool {
        !self.is_growing() && self.survivors().len() == self.wanted()
    }

    /// True if the ranks are to wait after their current step.
    pub fn wants_a_pause(&self) -> bool {
        !self.surplus(&self.survivors()).is_empty() || !self.ready().is_empty()
    }

    /// The youngest of each host that has more than it is to have.
    fn surplus(&self, processes: &[Id]) -> Vec<Id> {
        let mut counts = BTreeMap::new();
        let mut is_surplus = |id: &Id| {
            let count = counts.entry(id.host).or_insert(0);
            *count += 1;
            *count > self.wanted_on(id.host)
        };
        processes.iter().copied().filter(|id| is_surplus(id)).collect()
    }

    fn ready(&self) -> Vec<Id> {
        self.outside.iter().copied().filter(|id| self.waiting.contains_key(id)).collect()
    }

    pub fn on(&mut self, event: Event) -> Vec<Order> {
        let mut orders = Vec::new();
        self.record(event, &mut orders);
        let survivors = self.survivors();
        if !self.minimum.is_met_by(&survivors) || self.is_hopeless() {
            return vec![Order::GiveUp];
        }
        // One that waits has seen its last collective confirmed, so all have that one's result.
        let has_stopped = |id| self.interrupted.contains_key(id) || self.waiting.contains_key(id);
        if survivors.iter().all(has_stopped) {
            orders.extend(
                std::mem::take(&mut self.interrupted).into_values().min().map(Order::Confirm),
            );
        }
        if survivors.iter().all(|id| self.waiting.get(id) == Some(&Waiting::AtEnd)) {
            self.waiting.retain(|id, _| !survivors.contains(id));
            orders.push(Order::Dismiss);
        } else if survivors.iter().all(|id| self.waiting.contains_key(id)) {
            let Some(assignment) = self.assign_ranks(&survivors, &mut orders) else {
                return vec![Order::GiveUp];
            };
            orders.push(assignment);
        }
        self.balance(&mut orders);
        orders
    }

    fn record(&mut self, event: Event, orders: &mut Vec<Order>) {
        match event {
            // Another host's report may cross the order that has ended its process.
            Event::Waits(id, _)
            | Event::Interrupted(id, _)
            | Event::Died(id, _)
            | Event::CannotJoin(id)
                if !self.is_alive(id) => {}
            Event::Waits(id, why) => drop(self.waiting.insert(id, why)),
            Event::Interrupted(id, collectives) => drop(self.interrupted.insert(id, collectives)),
            Event::Died(id, position) => {
                self.count_loss(id, position);
                if self.remove(id, orders) && !self.use_a_restart() {
                    self.expect(id.host, self.wanted_on(id.host) - 1);
                }
            }
            Event::CannotJoin(id) => {
                if self.remove(id, orders) {
                    self.expect(id.host, self.wanted_on(id.host) - 1);
                }
            }
            Event::Resize(host, ranks) => self.expect(host, ranks),
            Event::Leaves(host) => {
                let mut staying = self.survivors();
                staying.retain(|id| id.host != host && self.wanted_on(id.host) > 0);
                match self.minimum.is_met_by(&staying) {
                    true => self.expect(host, 0),
                    false => orders.push(Order::SaveAndStop),
                }
            }
            Event::HostLost(host) => {
                for id in self.processes_on(host) {
                    self.remove(id, orders);
                }
                self.expect(host, 0);
            }
        }
    }

    /// True until it has died, or has been stopped.
    pub fn is_alive(&self, id: Id) -> bool {
        (self.ranks.contains(&id) && !self.dead.contains(&id)) || self.outside.contains(&id)
    }

    fn count_loss(&mut self, id: Id, position: RunPosition) {
        if self.rank_of(id).is_some() && !self.has_loss() {
            self.losses = (position, if self.losses.0 == position { self.losses.1 + 1 } else { 1 });
        }
    }

    /// Returns whether its host has one process fewer than it is to have because of that.
    fn remove(&mut self, id: Id, orders: &mut Vec<Order>) -> bool {
        self.waiting.remove(&id);
        self.interrupted.remove(&id);
        self.outside.retain(|&own| own != id);
        if let Some(rank) = self.rank_of(id) {
            self.dead.insert(id);
            orders.push(Order::MarkLost(rank));
        }
        self.processes_on(id.host).len() < self.wanted_on(id.host)
    }

    /// Once all `survivors` wait. It fails if too few of them have the run's state.
    fn assign_ranks(&mut self, survivors: &[Id], orders: &mut Vec<Order>) -> Option<Order> {
        // A newcomer whose hand-over was cut short waits for the next pause.
        let has_state = |id: &Id| self.waiting[id] != Waiting::Newcomer;
        let (mut ranks, unserved): (Vec<Id>, Vec<Id>) =
            survivors.iter().copied().partition(has_state);
        let is_pause =
            !self.has_loss() && ranks.iter().all(|id| self.waiting[id] == Waiting::BetweenSteps);
        let leaving = if is_pause { self.surplus(&ranks) } else { Vec::new() };
        ranks.retain(|id| !leaving.contains(id));
        if !self.minimum.is_met_by(&ranks) {
            return None;
        }
        self.stop(leaving, orders);
        self.outside.extend(unserved);
        let newcomers = if is_pause { self.ready() } else { Vec::new() };
        self.outside.retain(|id| !newcomers.contains(id));
        // The master's come first, and neighbours add their shards without the network.
        ranks.sort_by_key(|id| id.host);
        let has_new_master = ranks.first() != self.ranks.first();
        ranks.extend(&newcomers);
        self.waiting.retain(|id, _| !ranks.contains(id));
        self.dead.clear();
        self.ranks.clone_from(&ranks);
        Some(Order::AssignRanks { ranks, newcomers: newcomers.len(), has_new_master })
    }

    fn stop(&mut self, processes: Vec<Id>, orders: &mut Vec<Order>) {
        self.waiting.retain(|id, _| !processes.contains(id));
        self.outside.retain(|id| !processes.contains(id));
        orders.extend(processes.into_iter().map(Order::Stop));
    }

    /// Starts or stops newcomers, until each host has as many processes as it is to have.
    fn balance(&mut self, orders: &mut Vec<Order>) {
        let all = [self.survivors(), self.outside.clone()].concat();
        let mut surplus = self.surplus(&all);
        surplus.retain(|id| self.outside.contains(id));
        self.stop(surplus, orders);
        let mut lacking = self.wanted.clone();
        for id in all {
            lacking.entry(id.host).and_modify(|ranks| *ranks = ranks.saturating_sub(1));
        }
        for host in lacking.into_iter().flat_map(|(host, ranks)| std::iter::repeat_n(host, ranks)) {
            let id = self.new_id(host);
            self.outside.push(id);
            orders.push(Order::Start(id));
        }
    }
}
