//! Starts the ranks of one host and sees to it that they end together.
//!
//! The launcher runs this program again once for each rank, and becomes their `supervisor`. In
//! each copy the same call finds its `launch_info` in the environment, and becomes a `rank`. A process
//! that an `outer` launcher has started is a rank already.

mod elastic;
mod failure;
mod launch_info;
mod outer;
mod rank;
mod relaunch;
mod signals;
mod slurm;
mod supervisor;

use std::error::Error;
use std::ffi::OsString;
use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

pub use failure::Failure;
pub use outer::OuterLauncher;
pub use rank::Rank;
pub use relaunch::Relaunch;
pub(crate) use signals::StopState;
pub use signals::{KillDelayGuard, StopSignals};

use crate::elastic::Minimum;
use crate::net::{Master, Place, Rendezvous};
use crate::{Backend, Group, Network};
use launch_info::LaunchInfo;

/// The most ranks that one launcher starts.
pub const MAX_RANKS: usize = 1024;
const TOO_MANY: usize = MAX_RANKS + 1;

/// Runs a function on several processes, of this host or of [several](Self::nodes).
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
    nodes: Option<Nodes>,
    joins_outer: bool,
    backend: Backend,
    network: Option<&'static dyn Network>,
    link_timeout: Duration,
    timeout: Duration,
    max_restarts: usize,
    min_nproc: Option<usize>,
    min_nodes: Option<usize>,
    program: Option<PathBuf>,
    args: Option<Vec<OsString>>,
    /// `None` removes a variable.
    env: Vec<(OsString, Option<OsString>)>,
}

#[derive(Debug, Clone)]
struct Nodes {
    count: usize,
    index: usize,
    master: String,
}

impl Launcher {
    /// A launcher of `nproc` ranks on this host. Under an [`OuterLauncher`], that decides instead.
    pub fn new(nproc: usize) -> Self {
        Self {
            nproc,
            nodes: None,
            joins_outer: true,
            backend: Backend::Auto,
            network: None,
            link_timeout: Duration::from_secs(10),
            timeout: Duration::from_secs(30 * 60),
            max_restarts: 0,
            min_nproc: None,
            min_nodes: None,
            program: None,
            args: None,
            env: Vec::new(),
        }
    }

    /// Whether a launcher started this process, so that [`run`](Self::run) will make it a rank.
    pub fn started_this_process() -> bool {
        LaunchInfo::from_env().is_some()
    }

    /// Makes this host number `index` of `count`, which all run the same launch.
    ///
    /// `master` is the first one's `HOST` or `HOST:PORT`. Any [`OuterLauncher`] is then ignored.
    pub fn nodes(mut self, count: usize, index: usize, master: &str) -> Self {
        self.nodes = Some(Nodes { count, index, master: master.into() });
        self.ignore_outer_launcher()
    }

    /// Launches as if no [`OuterLauncher`] had started this process.
    pub fn ignore_outer_launcher(self) -> Self {
        Self { joins_outer: false, ..self }
    }

    /// Overrides the transport that would follow from where the ranks are.
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend, ..self }
    }

    /// Sets the library that connects hosts. `isotrain::launch_with` does.
    #[doc(hidden)]
    pub fn network(self, network: &'static dyn Network) -> Self {
        Self { network: Some(network), ..self }
    }

    /// Sets how long a host may be out of reach before the job ends. The default is 10 seconds.
    pub fn link_timeout(self, link_timeout: Duration) -> Self {
        Self { link_timeout, ..self }
    }

    /// Sets how long a rank waits for a live rank before the job ends. The default is 30 minutes.
    ///
    /// Ranks must also join within this time, and within 10 minutes.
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

    /// Has the job go on while this many ranks live. See `docs/elastic.md`.
    ///
    /// Each of the [`max_restarts`](Self::max_restarts) then replaces one rank.
    pub fn min_nproc(self, min_nproc: impl Into<Option<usize>>) -> Self {
        Self { min_nproc: min_nproc.into(), ..self }
    }

    /// Has the job go on while this many of its [`nodes`](Self::nodes) have a rank, the first among them.
    ///
    /// A host joins again when it launches again. See `docs/elastic.md`.
    pub fn min_nodes(self, min_nodes: impl Into<Option<usize>>) -> Self {
        Self { min_nodes: min_nodes.into(), ..self }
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
        self.env.push((key.into(), Some(value.into())));
        self
    }

    /// Runs `work` on every rank, and returns once all have ended.
    ///
    /// Each rank is a new run of this program, so code before this call runs in every process.
    /// Code after it runs once, in the launcher. A single rank runs in this process, unless it
    /// may be restarted.
    ///
    /// If a rank fails, panics, dies or finishes while others wait for it, all are killed and the
    /// first cause is returned. If the launcher dies, the ranks exit. SIGINT, SIGTERM, SIGUSR1 and
    /// SIGHUP end the launcher, unless a rank holds [`StopSignals`].
    ///
    /// Under an [`OuterLauncher`], this process is the rank, and only rank 0 returns. After a
    /// failure none does: a rank of each host prints the cause, and all exit with its status.
    pub fn run<E>(&self, work: impl FnOnce(Group) -> Result<(), E>) -> Result<(), Failure>
    where
        E: Into<Box<dyn Error>>,
    {
        let work = |group| work(group).map_err(|error| Failure::from_error(&*error.into()));
        if let Some(launch_info) = LaunchInfo::from_env() {
            Rank::from_launch_info(launch_info, self.network).run(work)?;
            std::process::exit(0)
        }
        static LAUNCHED: AtomicBool = AtomicBool::new(false);
        let launched_before = self.args.is_none() && LAUNCHED.swap(true, Ordering::Relaxed);
        let outer = if self.joins_outer { OuterLauncher::detect()? } else { None };
        let is_alone = match &outer {
            Some(outer) => outer.world_size == 1,
            None => {
                (self.nproc, self.node_count(), self.max_restarts) == (1, 1, 0)
                    && self.minimum().is_none()
            }
        };
        match (outer, self.nproc) {
            _ if is_alone => Rank::alone(self.backend).run(work),
            (None, 0 | TOO_MANY..) => self.check_nproc(),
            _ if launched_before => Err(Failure::new(
                "this program has launched before, and new ranks would repeat that first launch\n\
                 hint: do all the work inside one launch, or set Launcher::args",
            )),
            (None, _) => self.check_nproc().and_then(|()| supervisor::supervise(self)),
            (Some(outer), _) => {
                self.join_under(&outer)?.run(work)?;
                if outer.rank == 0 { Ok(()) } else { std::process::exit(0) }
            }
        }
    }

    /// Like [`run`](Self::run), but the ranks run `program` with the [`args`](Self::args).
    ///
    /// Each can [`join`](Self::join) the job, and also finds the variables that torchrun sets.
    #[doc(hidden)]
    pub fn run_program(mut self, program: impl Into<PathBuf>) -> Result<(), Failure> {
        self.check_nproc()?;
        self.program = Some(program.into());
        self.args.get_or_insert_default();
        supervisor::supervise(&self)
    }

    /// Makes this process the rank that a launcher started it as, or else a world of one.
    ///
    /// It is for a program whose work is no single function, such as an interpreter.
    #[doc(hidden)]
    pub fn join(&self) -> Result<Rank, Failure> {
        if let Some(launch_info) = LaunchInfo::from_env() {
            return Ok(Rank::from_launch_info(launch_info, self.network));
        }
        let outer = if self.joins_outer { OuterLauncher::detect()? } else { None };
        outer.map_or(Ok(Rank::alone(self.backend)), |outer| self.join_under(&outer))
    }

    /// [`join`](Self::join), as the rank that `outer` says.
    #[doc(hidden)]
    pub fn join_under(&self, outer: &OuterLauncher) -> Result<Rank, Failure> {
        if outer.world_size == 1 {
            return Ok(Rank::alone(self.backend));
        }
        let place = self.place(outer.rank, outer.world_size, outer.rendezvous(self.backend)?);
        Ok(Rank::at(&place, self.network, None))
    }

    fn node_count(&self) -> usize {
        self.nodes.as_ref().map_or(1, |nodes| nodes.count)
    }

    /// Given if the job is to go on without a rank or a host.
    fn minimum(&self) -> Option<Minimum> {
        self.min_nproc.or(self.min_nodes).map(|_| Minimum {
            ranks: self.min_nproc.unwrap_or(1),
            hosts: self.min_nodes.unwrap_or(self.node_count()),
        })
    }

    fn check_nproc(&self) -> Result<(), Failure> {
        let (nproc, nodes) = (self.nproc, self.node_count());
        if !(1..=MAX_RANKS).contains(&nproc) {
            return Err(Failure::new(format!("nproc must be from 1 to {MAX_RANKS}, not {nproc}")));
        }
        let wrong = |problem: String| Err(Failure::new(problem).with_exit_code(2));
        let ranks = nproc.saturating_mul(nodes);
        match (self.min_nproc, self.min_nodes) {
            (Some(least), _) if !(1..=ranks).contains(&least) => {
                wrong(format!("--min-nproc must be from 1 to the job's {ranks}, not {least}"))
            }
            (_, Some(least)) if !(1..=nodes).contains(&least) => {
                wrong(format!("--min-nnodes must be from 1 to the job's {nodes}, not {least}"))
            }
            _ if self.minimum().is_some() && nodes > 1 && self.backend == Backend::Shm => {
                wrong("several hosts cannot share memory\nhint: leave out --backend".into())
            }
            _ => Ok(()),
        }
    }

    fn place(&self, rank: usize, world_size: usize, rendezvous: Rendezvous) -> Place {
        let Self { backend, timeout, link_timeout, .. } = *self;
        Place { rank, world_size, rendezvous, backend, timeout, link_timeout }
    }

    /// That of this host's first rank, unless the supervisor's own memory is all that the job needs.
    fn first_place(&self) -> Result<Option<Place>, Failure> {
        let wrong = |problem: String| Failure::new(problem).with_exit_code(2);
        let (count, index, master) = match &self.nodes {
            Some(Nodes { count, index, .. }) if index >= count => {
                return Err(wrong(format!(
                    "there is no node {index} among {count}: they count from 0"
                )));
            }
            Some(Nodes { count, .. }) if *count > crate::Shards::MAX / self.nproc => {
                return Err(wrong(format!(
                    "a job has at most {} ranks, not {count} × {}",
                    crate::Shards::MAX,
                    self.nproc
                )));
            }
            Some(Nodes { count: count @ 2.., index, master }) => (*count, *index, master.clone()),
            _ if self.backend == Backend::Gloo || !crate::os::SHARES_MEMORY => {
                let port = free_port()
                    .map_err(|error| Failure::new(format!("cannot find a free port: {error}")))?;
                (1, 0, format!("{}:{port}", Ipv4Addr::LOCALHOST))
            }
            _ => return Ok(None),
        };
        let parsed = Master::parse(&master).ok_or_else(|| {
            wrong(format!("the master must be HOST or HOST:PORT, not `{master}`"))
        })?;
        Ok(Some(self.place(index * self.nproc, count * self.nproc, Rendezvous::At(parsed))))
    }
}

fn free_port() -> std::io::Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port())
}
