//! Decides which processes are a job's ranks. It does no I/O: events go in, and orders come out.

use std::collections::{BTreeMap, BTreeSet};

/// A process. No number is used twice.
pub(crate) type Id = usize;

/// After so many losses at one step, the cause is taken to be in the job.
const MOST_LOSSES_AT_A_STEP: usize = 3;

/// Why a process waits for the next generation.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Waiting {
    /// A collective has failed, since a rank is gone.
    AfterLoss = 1,
    /// The launcher has asked for it, and the run is between two steps.
    BetweenSteps = 2,
    /// It does not have the run's state yet.
    Newcomer = 3,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Event {
    Waits(Id, Waiting),
    /// It was killed or has crashed, while the run was at this step.
    Died(Id, u64),
    /// A newcomer has ended with an error, which another would only repeat.
    CannotJoin(Id),
    Resize(usize),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Order {
    Start(Id),
    Stop(Id),
    /// Makes the collectives that wait for this rank fail.
    MarkLost(usize),
    /// These form the next generation, in this order. The last `newcomers` need the run's state.
    Seat {
        ranks: Vec<Id>,
        newcomers: usize,
        has_new_master: bool,
    },
    /// The ranks cannot go on as they are. See [`Membership::start_again`].
    GiveUp,
}

#[derive(Debug, Clone)]
pub(crate) struct Membership {
    least: usize,
    /// The number of ranks that the job is to have.
    wanted: usize,
    restarts_left: usize,
    /// The current generation, with the longest-serving first.
    ranks: Vec<Id>,
    dead: BTreeSet<Id>,
    /// Processes that are starting, or wait to be let in.
    outside: Vec<Id>,
    waiting: BTreeMap<Id, Waiting>,
    next_id: Id,
    /// The step of the last loss, and how many generations have ended there.
    losses: (u64, usize),
}

impl Membership {
    /// [`start_again`](Self::start_again) gives the first ranks.
    pub fn new(ranks: usize, least: usize, restarts: usize) -> Self {
        Self {
            least,
            wanted: ranks,
            restarts_left: restarts,
            ranks: Vec::new(),
            dead: BTreeSet::new(),
            outside: Vec::new(),
            waiting: BTreeMap::new(),
            next_id: 0,
            losses: (0, 0),
        }
    }

    /// Forgets all processes, and returns the new ones with which the job goes on, if it may.
    pub fn start_again(&mut self) -> Option<Vec<Id>> {
        if self.wanted < self.least || self.losses.1 >= MOST_LOSSES_AT_A_STEP {
            return None;
        }
        self.ranks = (0..self.wanted).map(|_| self.new_id()).collect();
        (self.dead, self.outside, self.waiting) = Default::default();
        Some(self.ranks.clone())
    }

    fn new_id(&mut self) -> Id {
        self.next_id += 1;
        self.next_id
    }

    pub fn wanted(&self) -> usize {
        self.wanted
    }

    pub fn rank_of(&self, id: Id) -> Option<usize> {
        self.ranks.iter().position(|&own| own == id)
    }

    /// The living ranks.
    pub fn survivors(&self) -> Vec<Id> {
        self.ranks.iter().copied().filter(|id| !self.dead.contains(id)).collect()
    }

    pub fn has_loss(&self) -> bool {
        !self.dead.is_empty()
    }

    /// The step at which ranks have died again and again, and how often.
    pub fn repeated_losses(&self) -> Option<(u64, usize)> {
        Some(self.losses).filter(|(_, times)| *times > 1)
    }

    /// True if the ranks are to wait after their current step.
    pub fn wants_a_pause(&self) -> bool {
        self.ranks.len() > self.wanted || !self.ready().is_empty()
    }

    fn ready(&self) -> Vec<Id> {
        self.outside.iter().copied().filter(|id| self.waiting.contains_key(id)).collect()
    }

    pub fn on(&mut self, event: Event) -> Vec<Order> {
        let mut orders = Vec::new();
        match event {
            Event::Waits(id, why) => drop(self.waiting.insert(id, why)),
            Event::Died(id, step) => {
                if self.rank_of(id).is_some() && !self.has_loss() {
                    self.losses = (step, if self.losses.0 == step { self.losses.1 + 1 } else { 1 });
                }
                let is_replaced = self.restarts_left > 0;
                if self.remove(id, &mut orders) {
                    self.restarts_left -= usize::from(is_replaced);
                    self.wanted -= usize::from(!is_replaced);
                }
            }
            Event::CannotJoin(id) => self.wanted -= usize::from(self.remove(id, &mut orders)),
            Event::Resize(ranks) => self.wanted = ranks,
        }
        let survivors = self.survivors();
        if survivors.len() < self.least || self.losses.1 >= MOST_LOSSES_AT_A_STEP {
            return vec![Order::GiveUp];
        }
        if survivors.iter().all(|id| self.waiting.contains_key(id)) {
            let Some(seating) = self.seat(&survivors, &mut orders) else {
                return vec![Order::GiveUp];
            };
            orders.push(seating);
        }
        self.balance(&mut orders);
        orders
    }

    /// Returns whether the job has one process fewer than it wants because of that.
    fn remove(&mut self, id: Id, orders: &mut Vec<Order>) -> bool {
        self.waiting.remove(&id);
        self.outside.retain(|&own| own != id);
        if let Some(rank) = self.rank_of(id) {
            self.dead.insert(id);
            orders.push(Order::MarkLost(rank));
        }
        self.survivors().len() + self.outside.len() < self.wanted
    }

    /// Once all `survivors` wait. It fails if too few of them have the run's state.
    fn seat(&mut self, survivors: &[Id], orders: &mut Vec<Order>) -> Option<Order> {
        // A newcomer whose hand-over was cut short waits for the next pause.
        let has_state = |id: &Id| self.waiting[id] != Waiting::Newcomer;
        let (mut ranks, unserved): (Vec<Id>, Vec<Id>) =
            survivors.iter().copied().partition(has_state);
        if ranks.len() < self.least {
            return None;
        }
        let is_pause =
            !self.has_loss() && ranks.iter().all(|id| self.waiting[id] == Waiting::BetweenSteps);
        self.outside.extend(unserved);
        let mut newcomers = Vec::new();
        if is_pause {
            for id in ranks.split_off(self.wanted.min(ranks.len())) {
                self.waiting.remove(&id);
                orders.push(Order::Stop(id));
            }
            newcomers = self.ready();
            self.outside.retain(|id| !newcomers.contains(id));
        }
        let has_new_master = ranks.first() != self.ranks.first();
        ranks.extend(&newcomers);
        self.waiting.retain(|id, _| !ranks.contains(id));
        self.dead.clear();
        self.ranks.clone_from(&ranks);
        Some(Order::Seat { ranks, newcomers: newcomers.len(), has_new_master })
    }

    /// Starts or stops newcomers, until the job has as many processes as it wants.
    fn balance(&mut self, orders: &mut Vec<Order>) {
        let room = self.wanted.saturating_sub(self.survivors().len());
        for id in self.outside.split_off(room.min(self.outside.len())) {
            self.waiting.remove(&id);
            orders.push(Order::Stop(id));
        }
        while self.outside.len() < room {
            let id = self.new_id();
            self.outside.push(id);
            orders.push(Order::Start(id));
        }
    }
}
