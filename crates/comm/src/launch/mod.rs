//! Starts the ranks of one host and sees to it that they end together.
//!
//! The launcher runs this program again once for each rank, and becomes their `supervisor`. In
//! each copy the same call finds a `ticket` in the environment, and becomes a `rank`.

mod failure;
mod rank;
mod signals;
mod supervisor;
mod ticket;

use std::error::Error;
use std::ffi::OsString;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

pub use failure::Failure;
pub use rank::catch_panic;
pub use signals::StopSignals;
pub(crate) use signals::StopState;

use crate::Group;
use ticket::Ticket;

/// The most ranks that one launcher starts.
pub const MAX_RANKS: usize = 1024;

/// Runs a function on several processes of this host.
///
/// ```no_run
/// use isotrain_comm::{Launcher, ReduceOp};
///
/// Launcher::new(4).run(|group| {
///     let mut total = [group.rank() as i64];
///     group.all_reduce(&mut total, ReduceOp::Sum)
/// })?;
/// # Ok::<(), isotrain_comm::Failure>(())
/// ```
#[derive(Debug, Clone)]
pub struct Launcher {
    nproc: usize,
    timeout: Duration,
    max_restarts: usize,
    args: Option<Vec<OsString>>,
    env: Vec<(OsString, OsString)>,
}

impl Launcher {
    /// A launcher of `nproc` ranks.
    pub fn new(nproc: usize) -> Self {
        Self {
            nproc,
            timeout: Duration::from_secs(30 * 60),
            max_restarts: 0,
            args: None,
            env: Vec::new(),
        }
    }

    /// Whether a launcher started this process, so that [`run`](Self::run) will make it a rank.
    pub fn started_this_process() -> bool {
        Ticket::from_env().is_some()
    }

    /// Sets how long a rank waits for a live rank before the job ends. The default is 30 minutes.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Starts all ranks again, up to this many times, after one is killed or crashes.
    ///
    /// An error or a panic would only come again, and is not retried.
    pub fn max_restarts(mut self, max_restarts: usize) -> Self {
        self.max_restarts = max_restarts;
        self
    }

    /// Gives the ranks these arguments in place of this process's own.
    ///
    /// They must lead the program to this launch before any other. A test passes `--exact` and
    /// its own name, for example.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.args = Some(args.into_iter().map(Into::into).collect());
        self
    }

    /// Sets an environment variable for the ranks that are started.
    pub fn env(mut self, key: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.env.push((key.into(), value.into()));
        self
    }

    /// Runs `work` on every rank, and returns once all have ended.
    ///
    /// Each rank is a new run of this program, so code before this call runs in every process.
    /// Code after it runs once, in the launcher. A single rank runs in this process, unless it
    /// may be restarted.
    ///
    /// If a rank fails, panics, dies or finishes while others wait for it, all are killed and the
    /// first cause is returned. If the launcher dies, the ranks exit. SIGINT, SIGTERM and SIGUSR1
    /// end the launcher, unless a rank holds [`StopSignals`].
    pub fn run<E>(&self, work: impl FnOnce(Group) -> Result<(), E>) -> Result<(), Failure>
    where
        E: Into<Box<dyn Error>>,
    {
        let work = |group| work(group).map_err(|error| Failure::from_error(&*error.into()));
        if let Some(ticket) = Ticket::from_env() {
            rank::serve(ticket, self.timeout, work);
        }
        static LAUNCHED: AtomicBool = AtomicBool::new(false);
        let launched_before = self.args.is_none() && LAUNCHED.swap(true, Ordering::Relaxed);
        match self.nproc {
            1 if self.max_restarts == 0 => rank::catch_panic(|| work(Group::single()))?,
            1..=MAX_RANKS if launched_before => Err(Failure::new(
                "this program has launched before, and new ranks would repeat that first launch\n\
                 hint: do all the work inside one launch, or set Launcher::args",
            )),
            1..=MAX_RANKS => supervisor::supervise(self),
            nproc => Err(Failure::new(format!("nproc must be from 1 to {MAX_RANKS}, not {nproc}"))),
        }
    }
}
