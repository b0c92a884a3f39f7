//! The part of the shared memory through which a launcher and its ranks change the group.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize};
use std::time::Duration;

use super::Waiting;
use crate::os;

/// One for each process that may live at once.
pub(crate) const POSTS: usize = 2 * crate::MAX_RANKS;

/// All zeros are a board on which no run has begun.
#[repr(C)]
pub(crate) struct Board {
    /// The run's shards, while it can go on without a rank. Otherwise 0.
    pub shards: AtomicUsize,
    /// The steps that the run has finished.
    pub step: AtomicU64,
    /// A hash of the run's identity.
    pub job: AtomicU64,
    /// The device and the inode of the run's folder, or zeros.
    pub folder: [AtomicU64; 2],
    pub wants_a_pause: AtomicBool,
    pub posts: [Post; POSTS],
}

/// A process's place in a generation.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Seating {
    pub generation: u64,
    pub rank: usize,
    pub world_size: usize,
    pub newcomers: usize,
    pub has_new_master: bool,
}

/// Where one process says that it waits, and gets its answer.
#[repr(C)]
pub(crate) struct Post {
    waiting: AtomicU8,
    /// The number of answers so far. The process sleeps on this word.
    answers: AtomicU32,
    seating: [AtomicU64; 5],
    /// True once the process has finished its work in good order.
    pub has_left: AtomicBool,
}

impl Post {
    /// Returns what to give to [`answer_after`](Self::answer_after).
    pub fn wait(&self, why: Waiting) -> u32 {
        let answers = self.answers.load(SeqCst);
        self.waiting.store(why as u8, SeqCst);
        answers
    }

    /// Sleeps for at most `time`, unless there has been a further answer.
    pub fn answer_after(&self, answers: u32, time: Duration) -> Option<Seating> {
        os::sleep_on(&self.answers, answers, time);
        (self.answers.load(Acquire) != answers).then(|| {
            let [generation, numbers @ ..] = self.seating.each_ref().map(|word| word.load(Relaxed));
            let [rank, world_size, newcomers, has_new_master] = numbers.map(|word| word as usize);
            Seating { generation, rank, world_size, newcomers, has_new_master: has_new_master != 0 }
        })
    }

    /// The launcher's side. It gives each wait once.
    pub fn take_waiting(&self) -> Option<Waiting> {
        let said = self.waiting.swap(0, SeqCst);
        let all = [Waiting::AfterLoss, Waiting::BetweenSteps, Waiting::Newcomer];
        all.into_iter().find(|&why| why as u8 == said)
    }

    pub fn answer(&self, seating: Seating) {
        let Seating { generation, rank, world_size, newcomers, has_new_master } = seating;
        let words =
            [generation, rank as u64, world_size as u64, newcomers as u64, has_new_master.into()];
        self.seating.iter().zip(words).for_each(|(cell, word)| cell.store(word, Relaxed));
        self.answers.fetch_add(1, Release);
        os::wake_all(&self.answers);
    }

    /// For the next process that gets this post.
    pub fn clear(&self) {
        self.waiting.store(0, SeqCst);
        self.has_left.store(false, SeqCst);
    }
}
