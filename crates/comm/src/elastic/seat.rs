//! A rank's side of a group whose ranks come and go.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use super::{Board, Waiting};
use crate::shm::{Segment, SharedMemory};
use crate::{Error, Failure, Group, Result};

/// The exit status of a newcomer that has failed before it had the run's state.
pub(crate) const CANNOT_JOIN: i32 = 76;
const NAP: Duration = Duration::from_millis(50);

pub(crate) struct Seat {
    segment: Arc<Segment>,
    post: usize,
    timeout: Duration,
    pub has_lost_a_rank: AtomicBool,
    /// True for a newcomer, until it has the run's state.
    is_joining: AtomicBool,
    /// True while its collectives reach no other process.
    pub is_alone: AtomicBool,
    pub is_engines_turn: AtomicBool,
}

impl Seat {
    pub fn new(segment: Arc<Segment>, post: usize, timeout: Duration, is_newcomer: bool) -> Self {
        let [is_joining, is_alone] = [is_newcomer; 2].map(AtomicBool::new);
        let (has_lost_a_rank, is_engines_turn) = Default::default();
        Self { segment, post, timeout, has_lost_a_rank, is_joining, is_alone, is_engines_turn }
    }

    /// Says that this process's exit is no loss.
    pub fn leave(&self) {
        self.segment.board().posts[self.post].has_left.store(true, SeqCst);
    }
}

/// What a new generation has brought.
#[derive(Debug, Clone, Copy, Default)]
pub struct Regrouped {
    /// How many of the last ranks need the run's state.
    pub newcomers: usize,
    /// True if rank 0 is another process than before.
    pub has_new_master: bool,
}

/// The engine's side of `--min-nproc`.
#[doc(hidden)]
impl Group {
    fn board(&self) -> Option<&Board> {
        self.seat().map(|seat| seat.segment.board())
    }

    /// True if its launcher lets it go on without a rank.
    pub fn is_elastic(&self) -> bool {
        self.seat().is_some()
    }

    /// True if a collective has failed for that. All do, until [`regroup`](Self::regroup).
    pub fn has_lost_a_rank(&self) -> bool {
        self.seat().is_some_and(|seat| seat.has_lost_a_rank.load(Relaxed))
    }

    /// True in a process that was started to join a running job, until it has.
    pub fn is_joining(&self) -> bool {
        self.seat().is_some_and(|seat| seat.is_joining.load(Relaxed))
    }

    /// Says whether a joining process's collectives are the engine's, which are then answered as if
    /// all ranks agreed with it. Returns what was said before.
    pub fn set_engines_turn(&self, is_engines: bool) -> bool {
        self.seat().is_some_and(|seat| seat.is_engines_turn.swap(is_engines, Relaxed))
    }

    /// Runs a part of the engine's set-up. See [`set_engines_turn`](Self::set_engines_turn).
    pub fn setting_up<R>(&self, work: impl FnOnce() -> R) -> R {
        let before = self.set_engines_turn(true);
        let result = work();
        self.set_engines_turn(before);
        result
    }

    /// A newcomer has received the run's state, and loads it while the others wait.
    pub fn step_aside(&self) {
        self.seat().iter().for_each(|seat| seat.is_alone.store(true, Relaxed));
    }

    /// It has loaded that, and is a rank like any other.
    pub fn finish_joining(&self) {
        if let Some(seat) = self.seat() {
            seat.is_alone.store(false, Relaxed);
            seat.is_joining.store(false, Relaxed);
        }
    }

    /// Tells the launcher that a run of so many `shards` now survives a loss. `job` is a hash of it.
    pub fn announce_run(&self, shards: usize, job: u64, folder: Option<(u64, u64)>) {
        if let Some(board) = self.board() {
            let (device, inode) = folder.unwrap_or_default();
            board.job.store(job, SeqCst);
            board.folder[0].store(device, SeqCst);
            board.folder[1].store(inode, SeqCst);
            board.shards.store(shards, SeqCst);
        }
    }

    /// The hash of the run that was announced last.
    pub fn announced_job(&self) -> Option<u64> {
        self.board().map(|board| board.job.load(SeqCst))
    }

    /// From here on, a loss makes the launcher start the other ranks again.
    pub fn withdraw_run(&self) {
        self.board().iter().for_each(|board| board.shards.store(0, SeqCst));
    }

    /// Lets the launcher see whether the job gets anywhere between two losses.
    pub fn announce_step(&self, step: u64) {
        if let Some(board) = self.board().filter(|_| !self.is_joining()) {
            board.step.store(step, Relaxed);
        }
    }

    /// True if the launcher wants to let ranks in or out. The ranks must agree before they act.
    pub fn is_asked_to_pause(&self) -> bool {
        self.board().is_some_and(|board| board.wants_a_pause.load(Relaxed))
    }

    /// Waits for the next generation, and takes this process's place in it.
    ///
    /// If that has no place for it, the launcher ends the process meanwhile.
    pub fn regroup(&self, why: Waiting) -> Result<Regrouped> {
        let seat = self.seat().ok_or(Error::Argument("the group's ranks are fixed".into()))?;
        let (post, mut waited) = (&seat.segment.board().posts[seat.post], Duration::ZERO);
        let answers = post.wait(why);
        let seating = loop {
            if let Some(seating) = post.answer_after(answers, NAP) {
                break seating;
            }
            // A newcomer waits for as long as a step or a validation takes.
            waited += if why == Waiting::Newcomer { Duration::ZERO } else { NAP };
            if waited >= seat.timeout {
                let stuck = crate::notice::stuck("a rank", "the change of ranks", seat.timeout);
                seat.segment.first_cause().offer(&Failure::new(stuck));
            }
            if let Some(cause) = seat.segment.first_cause().get() {
                seat.has_lost_a_rank.store(false, Relaxed);
                return Err(Error::Broken(cause.to_string()));
            }
        };
        let place = (seating.rank, seating.world_size);
        let transport = SharedMemory::among(Arc::clone(&seat.segment), place, Some(seat.timeout));
        self.enter_generation(seating.generation, place, Box::new(transport))?;
        seat.has_lost_a_rank.store(false, Relaxed);
        seat.is_alone.store(false, Relaxed);
        Ok(Regrouped { newcomers: seating.newcomers, has_new_master: seating.has_new_master })
    }

    /// Has the launcher start the ranks again, since they cannot go on from memory.
    pub fn start_again(&self, why: &str) -> ! {
        if let Some(seat) = self.seat() {
            seat.segment.first_cause().offer(&Failure::death(why.into()));
        }
        signal_hook::low_level::exit(1)
    }
}
