//! The part of the shared memory through which a launcher and its ranks change the group.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU16, AtomicU32, AtomicU64, AtomicUsize};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Host, Id, Waiting};
use crate::os;
use crate::shm::{Request, Text};

/// The most processes that may be alive at once on a host. Each has a [`ProcessSlot`].
pub(crate) const MAX_PROCESSES: usize = 2 * crate::MAX_RANKS;

/// An all-zero table means that no run has begun. Pages that are never touched cost nothing.
#[repr(C)]
pub(crate) struct MembershipTable {
    /// The run's shards, from its first step to its last. Otherwise 0.
    pub shards: AtomicUsize,
    /// That run's [`LiveChanges`].
    live_changes: AtomicU8,
    /// The steps that the run has finished.
    pub step: AtomicU64,
    /// The validation batches that it has finished since.
    pub val_batches: AtomicU64,
    /// The device and the inode of the run's folder, or zeros.
    pub folder: [AtomicU64; 2],
    pub wants_a_pause: AtomicBool,
    /// Over a network, the first rank that this generation has lost.
    pub lost: AtomicOption,
    /// After that, how many of its collectives have succeeded on all survivors.
    pub confirmed: AtomicOption,
    /// A host that the data of this one no longer reaches.
    pub cut_off: AtomicOption,
    /// A generation in which this host could not connect to the others.
    pub unconnected: AtomicOption,
    /// The JSON of the [`Relaunch`](crate::Relaunch) that this host's newcomers ask for.
    pub relaunch: Request,
    /// What rank 0 has settled for all ranks, as a JSON object.
    pub settled: Text<{ 16 << 20 }>,
    /// The JSON of the current [`RankAssignment`].
    pub assignment: Text<{ 4 << 20 }>,
    pub slots: [ProcessSlot; MAX_PROCESSES],
}

/// The changes of its ranks that a run can follow in memory. Any other needs a new start.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[repr(u8)]
pub enum LiveChanges {
    /// Not one.
    None,
    /// It goes on without any rank but 0, and lets none in.
    Shrinking,
    /// Any.
    All,
}

impl MembershipTable {
    pub fn announce_run(&self, shards: usize, changes: LiveChanges) {
        self.live_changes.store(changes as u8, SeqCst);
        self.shards.store(shards, SeqCst);
    }

    /// Given while a run is training.
    pub fn live_changes(&self) -> Option<LiveChanges> {
        let all = [LiveChanges::None, LiveChanges::Shrinking, LiveChanges::All];
        let is_training = self.shards.load(SeqCst) > 0;
        all.get(usize::from(self.live_changes.load(SeqCst))).copied().filter(|_| is_training)
    }
}

/// An atomic `Option<u64>`, whose zero bytes mean `None`.
#[repr(C)]
pub(crate) struct AtomicOption(AtomicU64);

impl AtomicOption {
    pub fn set(&self, number: u64) {
        self.0.store(number.saturating_add(1), SeqCst);
    }

    pub fn get(&self) -> Option<u64> {
        self.0.load(SeqCst).checked_sub(1)
    }

    pub fn take(&self) -> Option<u64> {
        self.0.swap(0, SeqCst).checked_sub(1)
    }
}

/// The processes that form a generation, in rank order, and the address at which they connect.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct RankAssignment {
    pub generation: u64,
    pub ranks: Vec<Id>,
    /// How many of the last ranks need the run's state.
    pub newcomers: usize,
    pub has_new_master: bool,
    pub host_names: BTreeMap<Host, String>,
    /// Where rank 0 serves this generation's store.
    pub store_port: u16,
    /// By which the other hosts reach this one.
    pub address: IpAddr,
}

impl RankAssignment {
    /// The hosts that have only newcomers.
    pub fn new_hosts(&self) -> Vec<Host> {
        let old = &self.ranks[..self.ranks.len() - self.newcomers];
        let is_new = |host: &Host| old.iter().all(|id| id.host != *host);
        self.host_names.keys().copied().filter(is_new).collect()
    }
}

/// One process's entry in the table. The process says here that it waits, and the launcher answers.
#[repr(C)]
pub(crate) struct ProcessSlot {
    waiting: AtomicU8,
    /// The port on which it would serve a store, if it became rank 0.
    port: AtomicU16,
    /// The number of answers so far. The process sleeps on this word.
    answers: AtomicU32,
    /// The collectives whose results it had when a loss reached it.
    pub interrupted: AtomicOption,
    /// For how long it has been in one collective over a network.
    pub seconds_in_collective: AtomicU64,
    /// True once the process has finished its work in good order.
    pub has_left: AtomicBool,
}

impl ProcessSlot {
    /// Returns what to give to [`is_answered`](Self::is_answered).
    pub fn wait(&self, why: Waiting, port: u16) -> u32 {
        let answers = self.answers.load(SeqCst);
        self.port.store(port, SeqCst);
        self.waiting.store(why as u8, SeqCst);
        answers
    }

    /// Sleeps for at most `time`, unless there has been a further answer.
    pub fn is_answered(&self, answers: u32, time: Duration) -> bool {
        os::sleep_on(&self.answers, answers, time);
        self.answers.load(Acquire) != answers
    }

    /// The launcher's side. It gives each wait once, with its port.
    pub fn take_waiting(&self) -> Option<(Waiting, u16)> {
        use Waiting::{AfterLoss, AtEnd, AtStart, BetweenSteps, Newcomer};
        let said = self.waiting.swap(0, SeqCst);
        let all = [AfterLoss, BetweenSteps, Newcomer, AtStart, AtEnd];
        all.into_iter().find(|&why| why as u8 == said).map(|why| (why, self.port.load(SeqCst)))
    }

    pub fn answer(&self) {
        self.answers.fetch_add(1, Release);
        os::wake_all(&self.answers);
    }

    /// Resets the slot for the next process that gets it.
    pub fn clear(&self) {
        self.waiting.store(0, SeqCst);
        self.interrupted.take();
        self.seconds_in_collective.store(0, SeqCst);
        self.has_left.store(false, SeqCst);
    }
}
