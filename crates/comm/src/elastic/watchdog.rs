//! Makes a collective of another library, such as NCCL, fail as the group's own do when a rank is lost.
//!
//! Such a library may wait for ever for the lost rank, and leaves any values behind when it is aborted.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::{Cutter, Error, Group, ReduceOp, Result};

const TICK: Duration = Duration::from_millis(10);
/// The library may report a rank's death before the launcher does.
const DEATH_SHOWS_WITHIN: Duration = Duration::from_secs(5);
const LETS_GO_WITHIN: Duration = Duration::from_secs(20);
const DOES_NOT_LET_GO: &str = "the devices' back end has not let go of the last ranks";

/// A thread that aborts the library's collective once a rank is lost.
#[doc(hidden)]
pub struct AbortWatchdog {
    group: Group,
    waiting: Sender<()>,
    /// It returns whether it has aborted the collective.
    thread: JoinHandle<bool>,
}

#[doc(hidden)]
impl Group {
    /// Starts an [`AbortWatchdog`]. Call it before the library's collective.
    ///
    /// It returns `None` unless the run can survive the loss of a rank.
    pub fn start_watchdog(&self, abort: impl FnOnce() -> Cutter) -> Result<Option<AbortWatchdog>> {
        if !self.elastic().is_some_and(|elastic| elastic.state.survives_a_loss.load(Relaxed)) {
            return Ok(None);
        }
        let (group, abort, (waiting, has_returned)) =
            (self.clone(), abort(), mpsc::channel::<()>());
        let watch = move || {
            while !group.is_short_of_a_rank() {
                if has_returned.recv_timeout(TICK) != Err(RecvTimeoutError::Timeout) {
                    return false;
                }
            }
            group.abort_in_time(abort);
            if has_returned.recv_timeout(LETS_GO_WITHIN) == Err(RecvTimeoutError::Timeout) {
                group.start_again(DOES_NOT_LET_GO);
            }
            true
        };
        let thread = thread::Builder::new().name("vigil".into()).spawn(watch);
        let thread =
            thread.map_err(|error| Error::Broken(format!("cannot start a thread: {error}")))?;
        Ok(Some(AbortWatchdog { group: self.clone(), waiting, thread }))
    }

    /// If `abort` hangs, the ranks are started again.
    pub fn abort_in_time(&self, abort: Cutter) {
        let (done, is_done) = mpsc::channel();
        let _ = thread::Builder::new().name("abort".into()).spawn(move || (abort(), done.send(())));
        if is_done.recv_timeout(LETS_GO_WITHIN).is_err() {
            self.start_again(DOES_NOT_LET_GO);
        }
    }

    /// Unlike [`has_lost_a_rank`](Self::has_lost_a_rank), it needs no collective to have failed.
    fn is_short_of_a_rank(&self) -> bool {
        let states =
            self.elastic().map(|elastic| elastic.segment.rank_states()).unwrap_or_default();
        states.iter().any(|state| state.is_lost.load(SeqCst))
    }
}

impl AbortWatchdog {
    /// Every rank calls it once the collective has ended on its device, or has failed.
    ///
    /// If a loss has spoilt it on any rank, this fails on all. Another failure is the caller's to report.
    pub fn finish(self, has_succeeded: bool) -> Result<()> {
        let (Self { group, waiting, thread }, began) = (self, Instant::now());
        drop(waiting);
        let is_aborted = thread.join().unwrap_or(true);
        while !has_succeeded && !group.is_short_of_a_rank() {
            if began.elapsed() > DEATH_SHOWS_WITHIN {
                return Ok(());
            }
            thread::sleep(TICK);
        }
        let mut is_whole = [has_succeeded && !is_aborted];
        group.all_reduce(&mut is_whole, ReduceOp::Min)?;
        // The lost rank may have got through that collective, but through no other.
        if !is_whole[0] {
            group.barrier()?;
            return Err(Error::Broken("a collective between the devices was aborted".into()));
        }
        Ok(())
    }
}
