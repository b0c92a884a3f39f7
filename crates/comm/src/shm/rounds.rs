//! The one way in which ranks exchange data: each fills a window, waits for the others to fill
//! theirs, and may then read them all.
//!
//! Two sets of windows are used in turn. Those of round `r` are overwritten for round `r + 2`, so
//! only after every rank has finished round `r + 1`, by when nobody reads them any more. One wait
//! a round is therefore enough.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::time::{Duration, Instant};

use super::segment::{Header, RankState, Segment};
use crate::call::{Call, describe_mismatch, name_ranks};
use crate::notice::{self, WarningBackoff};
use crate::{Error, Failure, Result, os};

/// How often a wait looks before it gives up its core.
const SPINS: usize = 200;
/// For how long a wait then yields to other threads, which is cheaper than being woken.
const YIELD_FOR: Duration = Duration::from_micros(300);
/// How long a wait sleeps before it checks whether the job is still whole.
const NAP: Duration = Duration::from_millis(50);

pub(super) struct Rounds {
    segment: Arc<Segment>,
    rank: usize,
    ranks: usize,
    timeout: Option<Duration>,
    /// The last round that all ranks have finished.
    round: u32,
    call: Call,
    calls_made: u64,
    call_checked: bool,
    broken: Option<Error>,
}

/// What the ranks wrote in the last round.
#[derive(Clone, Copy)]
pub(super) struct Received<'a> {
    segment: &'a Segment,
    ranks: usize,
    round: u32,
}

impl<'a> Received<'a> {
    pub fn from(self, rank: usize) -> &'a [u8] {
        // SAFETY: `rank` finished this round, and the window is written again only after this rank
        // has finished the next, which takes the `&mut Rounds` that `self` borrows.
        unsafe { self.segment.window((rank, self.ranks), self.round).as_ref() }
    }

    /// The length that `rank` gave to `begin`. Valid after a collective's first round.
    pub fn length(self, rank: usize) -> usize {
        header(&self.segment.rank_states()[rank], self.round).length.load(Relaxed) as usize
    }
}

fn header(rank_state: &RankState, round: u32) -> &Header {
    &rank_state.headers[round as usize % 2]
}

impl Rounds {
    /// There must be only one `Rounds` for each rank of a segment.
    pub fn new(
        segment: Arc<Segment>,
        (rank, ranks): (usize, usize),
        timeout: Option<Duration>,
    ) -> Self {
        let call = Call::Barrier;
        Self {
            segment,
            rank,
            ranks,
            timeout,
            round: 0,
            call,
            calls_made: 0,
            call_checked: true,
            broken: None,
        }
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn world_size(&self) -> usize {
        self.ranks
    }

    /// Starts a collective. Its first round checks that all ranks started the same one.
    pub fn begin(&mut self, call: Call, length: usize) -> Result<()> {
        if let Some(error) = &self.broken {
            return Err(error.clone());
        }
        (self.call, self.call_checked) = (call, false);
        self.calls_made += 1;
        let header = header(self.rank_state(), self.round.wrapping_add(1));
        for (cell, word) in header.signature.iter().zip(call.signature()) {
            cell.store(word, Relaxed);
        }
        header.length.store(length as u64, Relaxed);
        Ok(())
    }

    /// Runs a round. `write` fills this rank's window, and can read the round before.
    pub fn exchange(&mut self, write: impl FnOnce(&mut [u8], Received)) -> Result<Received<'_>> {
        if let Some(error) = &self.broken {
            return Err(error.clone());
        }
        let mut window = self.segment.window((self.rank, self.ranks), self.round.wrapping_add(1));
        // SAFETY: the window is this rank's for the round. All have finished `self.round`, so none
        // still reads this window's old contents, and none reads the new before `finish_round`.
        write(unsafe { window.as_mut() }, self.received());
        if let Err(error) = self.finish_round().and_then(|()| self.check_call()) {
            if let Error::Broken(problem) = &error {
                self.segment.first_cause().offer(&Failure::new(problem));
            }
            return Err(self.broken.insert(error).clone());
        }
        Ok(self.received())
    }

    fn received(&self) -> Received<'_> {
        Received { segment: &self.segment, ranks: self.ranks, round: self.round }
    }

    fn rank_states(&self) -> &[RankState] {
        &self.segment.rank_states()[..self.ranks]
    }

    fn rank_state(&self) -> &RankState {
        &self.segment.rank_states()[self.rank]
    }

    fn finish_round(&mut self) -> Result<()> {
        let rank_state = self.rank_state();
        // Sequential consistency with `sleep_on`: it sees the new round, or is counted here.
        rank_state.round.store(self.round.wrapping_add(1), SeqCst);
        if rank_state.sleepers.load(SeqCst) > 0 {
            os::wake_all(&rank_state.round);
        }
        (0..self.world_size()).try_for_each(|peer| self.wait_for(peer))?;
        self.round = self.round.wrapping_add(1);
        Ok(())
    }

    fn is_behind(&self, rank: usize) -> bool {
        self.segment.rank_states()[rank].round.load(Acquire) == self.round
    }

    fn wait_for(&self, peer: usize) -> Result<()> {
        for _ in 0..SPINS {
            if !self.is_behind(peer) {
                return Ok(());
            }
            std::hint::spin_loop();
        }
        let started = Instant::now();
        while self.is_behind(peer) && started.elapsed() < YIELD_FOR {
            std::thread::yield_now();
        }
        // Counting naps, not the clock, keeps a suspended and resumed job from timing out.
        let (mut waited, mut backoff) = (Duration::ZERO, WarningBackoff::default());
        while self.is_behind(peer) {
            // A rank that has died after finishing this round fails only the next, on all alike.
            if self.rank_states()[peer].is_lost.load(SeqCst) && self.is_behind(peer) {
                return Err(Error::Lost(peer));
            }
            if self.sleep_on(&self.rank_states()[peer]) {
                waited += NAP;
                self.check_job(waited, &mut backoff).map_err(Error::Broken)?;
            }
        }
        Ok(())
    }

    /// Returns whether the nap ran its full length.
    fn sleep_on(&self, rank_state: &RankState) -> bool {
        rank_state.sleepers.fetch_add(1, SeqCst);
        let ran_out = os::sleep_on(&rank_state.round, self.round, NAP);
        rank_state.sleepers.fetch_sub(1, SeqCst);
        ran_out
    }

    fn check_job(
        &self,
        waited: Duration,
        backoff: &mut WarningBackoff,
    ) -> std::result::Result<(), String> {
        if let Some(cause) = self.segment.first_cause().get() {
            return Err(cause.to_string());
        }
        let waiting = format!("rank {} waits for it in {}", self.rank, self.call);
        let rank_states = self.rank_states();
        // `left` is read first: a rank may finish this round and leave between the two loads.
        let gone = |&rank: &usize| rank_states[rank].left.load(Acquire) && self.is_behind(rank);
        if let Some(rank) = (0..rank_states.len()).find(gone) {
            return Err(format!("rank {rank} finished early, while {waiting}"));
        }
        let late: Vec<_> = (0..rank_states.len()).filter(|&rank| self.is_behind(rank)).collect();
        let Some(limit) = self.timeout.filter(|_| !late.is_empty()) else { return Ok(()) };
        if waited >= limit {
            return Err(notice::stuck(&name_ranks(&late), self.call, limit));
        }
        let is_first_to_wait = (0..self.rank).all(|rank| late.contains(&rank));
        if backoff.is_due(waited) && is_first_to_wait {
            notice::warn(notice::waiting(&name_ranks(&late), self.call, waited));
        }
        Ok(())
    }

    fn check_call(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.call_checked, true) {
            return Ok(());
        }
        let ours = self.call.signature();
        let agrees = |rank_state: &RankState| {
            header(rank_state, self.round).signature.each_ref().map(|cell| cell.load(Relaxed))
                == ours
        };
        if self.rank_states().iter().all(agrees) {
            return Ok(());
        }
        // Every rank sees a difference, so all of them come to this extra round.
        self.rank_state().call.set(&self.call.to_string());
        self.finish_round()?;
        let calls: Vec<_> =
            self.rank_states().iter().map(|rank_state| rank_state.call.get()).collect();
        Err(Error::Broken(describe_mismatch(self.calls_made, &calls)))
    }
}
