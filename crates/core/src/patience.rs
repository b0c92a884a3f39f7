//! Lets some ranks do long work while the others wait, without being taken for stuck.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use isotrain_comm::{Group, ReduceOp};

use crate::{Error, Result, notice};

/// Well below the shortest timeout, which is a second.
const BEAT: Duration = Duration::from_millis(200);
const FIRST_REMINDER: Duration = Duration::from_secs(300);

/// A thread that keeps meeting the other ranks' until all have finished their work.
///
/// Every rank must start one, and call no collective until it has finished it.
pub struct Heartbeat {
    working: Sender<()>,
    thread: JoinHandle<Result<()>>,
}

impl Heartbeat {
    /// `work` is for a reminder, as in "computing the metrics".
    pub fn start(group: &Group, work: String) -> Result<Self> {
        let (group, (working, finished)) = (group.clone(), mpsc::channel());
        let beat = move || {
            let (began, mut reminder) = (Instant::now(), FIRST_REMINDER);
            loop {
                let is_busy = finished.recv_timeout(BEAT) == Err(RecvTimeoutError::Timeout);
                if is_busy && began.elapsed() > reminder {
                    let (rank, minutes) = (group.rank(), reminder.as_secs() / 60);
                    notice::info(format!("rank {rank} has been {work} for {minutes} minutes"));
                    reminder *= 2;
                }
                let mut any_is_busy = [is_busy];
                group.all_reduce(&mut any_is_busy, ReduceOp::Max)?;
                if !any_is_busy[0] {
                    return Ok(());
                }
            }
        };
        Ok(Self { working, thread: thread::Builder::new().name("heartbeat".into()).spawn(beat)? })
    }

    /// Returns once every rank has called it.
    pub fn finish(self) -> Result<()> {
        drop(self.working);
        self.thread.join().map_err(|_| Error::invalid("the heartbeat's thread panicked"))?
    }
}
