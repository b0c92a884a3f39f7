use std::net::{SocketAddr, TcpListener};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, TryLockError};
use std::time::{Duration, Instant};
use std::{fmt, io};

use crate::activity::Activity;
use crate::call::{Call, Name, Values};
use crate::elastic::{ElasticContext, StubTransport};
use crate::net::Master;
use crate::reduction::{Plan, Reduction};
use crate::transport::{Alone, Transport};
use crate::{Backend, DType, Element, Error, ReduceOp, Result, Shards, Traffic};

/// The ranks of a job, as seen from one of them. Clones are handles to the same group.
///
/// Every rank must call the same collectives in the same order, with the same operation, size and
/// element type. If they do not, the job ends with a message that says who asked for what.
/// Reductions add in a fixed order and give every rank the same bits.
///
/// ```
/// use isotrain_comm::{Group, ReduceOp};
///
/// let group = Group::single();
/// let mut values = [1.0_f32, 2.0];
/// group.all_reduce(&mut values, ReduceOp::Mean)?;
/// assert_eq!(group.all_gather(&values)?, [1.0, 2.0]);
/// # Ok::<(), isotrain_comm::Error>(())
/// ```
#[derive(Clone)]
pub struct Group(Arc<Members>);

struct Members {
    first: Generation,
    /// Handles lend out parts of a generation for as long as they live, so none is ever freed.
    later: RwLock<Option<&'static Generation>>,
    transport: Mutex<Box<dyn Transport>>,
    /// Given if ranks may come and go.
    elastic: Option<ElasticContext>,
    activity: Arc<Activity>,
    nanoseconds: AtomicU64,
}

/// The ranks, from one change of them to the next.
struct Generation {
    number: u64,
    rank: usize,
    placement: Placement,
    over_ranks: Plan,
}

impl Generation {
    fn new(number: u64, rank: usize, placement: Placement) -> Self {
        Self { number, rank, over_ranks: Plan::over_ranks(placement.host_names.len()), placement }
    }
}

/// Where the ranks are.
pub(crate) struct Placement {
    /// Those of this host.
    pub local_ranks: Vec<usize>,
    /// By rank.
    pub host_names: Vec<String>,
    pub hosts: usize,
    pub uses_network: bool,
    pub backend: Backend,
    /// Where rank 0's host is reached.
    pub master: Master,
}

impl Placement {
    pub fn on_one_host(world_size: usize, backend: Backend) -> Self {
        Self {
            local_ranks: (0..world_size).collect(),
            host_names: vec![crate::net::host_name(); world_size],
            hosts: 1,
            uses_network: false,
            backend,
            master: Master::loopback(),
        }
    }
}

impl Group {
    /// A world of one, in which every collective works and nothing is sent.
    pub fn single() -> Self {
        Self::alone(Backend::Auto)
    }

    pub(crate) fn alone(backend: Backend) -> Self {
        Self::on_one_host((0, 1), backend, Box::new(Alone), None)
    }

    pub(crate) fn on_one_host(
        (rank, world_size): (usize, usize),
        backend: Backend,
        transport: Box<dyn Transport>,
        elastic: Option<ElasticContext>,
    ) -> Self {
        let first = Generation::new(0, rank, Placement::on_one_host(world_size, backend));
        Self::of(first, transport, elastic, Arc::default())
    }

    /// For a process that is yet to connect to the others over a network. Its host has `local` ranks.
    pub(crate) fn before_first_generation(
        (rank, world_size): (usize, usize),
        local: usize,
        backend: Backend,
        elastic: Option<ElasticContext>,
    ) -> Self {
        let local_ranks = (world_size.saturating_sub(local)..world_size).collect();
        let placement = Placement { local_ranks, ..Placement::on_one_host(world_size, backend) };
        Self::of(Generation::new(0, rank, placement), Box::new(Alone), elastic, Arc::default())
    }

    pub(crate) fn placed(
        rank: usize,
        placement: Placement,
        transport: Box<dyn Transport>,
        activity: Arc<Activity>,
    ) -> Self {
        Self::of(Generation::new(0, rank, placement), transport, None, activity)
    }

    fn of(
        first: Generation,
        transport: Box<dyn Transport>,
        elastic: Option<ElasticContext>,
        activity: Arc<Activity>,
    ) -> Self {
        let (later, nanoseconds) = Default::default();
        Self(Arc::new(Members {
            first,
            later,
            transport: transport.into(),
            elastic,
            activity,
            nanoseconds,
        }))
    }

    fn current(&self) -> &Generation {
        let later = *self.0.later.read().unwrap_or_else(PoisonError::into_inner);
        later.unwrap_or(&self.0.first)
    }

    pub(crate) fn elastic(&self) -> Option<&ElasticContext> {
        self.0.elastic.as_ref()
    }

    pub(crate) fn enter_generation(
        &self,
        number: u64,
        rank: usize,
        placement: Placement,
        transport: Box<dyn Transport>,
    ) -> Result<()> {
        *self.transport()? = transport;
        let next = Generation::new(number, rank, placement);
        *self.0.later.write().unwrap_or_else(PoisonError::into_inner) =
            Some(Box::leak(Box::new(next)));
        Ok(())
    }

    /// How often the ranks have changed. Only an [elastic](crate::Launcher::min_nproc) job gets past 0.
    pub fn generation(&self) -> u64 {
        self.current().number
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.current().rank
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.current().placement.host_names.len()
    }

    /// This process's number among the ranks of its host.
    pub fn local_rank(&self) -> usize {
        self.local_ranks().partition_point(|&rank| rank < self.rank())
    }

    /// The ranks of this host, in order.
    pub fn local_ranks(&self) -> &[usize] {
        &self.current().placement.local_ranks
    }

    /// The number of hosts.
    pub fn hosts(&self) -> usize {
        self.current().placement.hosts
    }

    /// The name of each rank's host.
    pub fn host_names(&self) -> &[String] {
        &self.current().placement.host_names
    }

    /// Whether any data goes through a network library, and not only through shared memory.
    pub fn uses_network(&self) -> bool {
        self.current().placement.uses_network
    }

    /// What the launcher was asked for.
    pub fn backend(&self) -> Backend {
        self.current().placement.backend
    }

    /// Gives another library a place to meet. Every rank must call it.
    ///
    /// `open` gets the address of a new port on rank 0's host: first on rank 0, with its listener.
    #[doc(hidden)]
    pub fn meet_at_new_port<R>(
        &self,
        open: impl Fn(SocketAddr, Option<TcpListener>) -> io::Result<R>,
    ) -> io::Result<R> {
        let master = &self.current().placement.master;
        let (mut port, mut served) = ([0], None);
        if self.rank() == 0 {
            let listener = master.listen(0)?;
            port[0] = listener.local_addr()?.port().into();
            served = Some(open(master.reach(port[0] as u16)?.peer_addr()?, Some(listener))?);
        }
        self.broadcast::<i32>(&mut port, 0).map_err(io::Error::other)?;
        served.map_or_else(|| open(master.reach(port[0] as u16)?.peer_addr()?, None), Ok)
    }

    /// What this rank has sent through the network so far, apart from native sums.
    pub fn traffic(&self) -> Result<Traffic> {
        Ok(self.transport()?.traffic())
    }

    /// How long this rank has spent in collectives so far, waiting included.
    pub fn time_in_collectives(&self) -> Duration {
        Duration::from_nanos(self.0.nanoseconds.load(Ordering::Relaxed))
    }

    /// Replaces that time, for a caller whose collectives have run beside other work.
    #[doc(hidden)]
    pub fn set_time_in_collectives(&self, time: Duration) {
        self.0.nanoseconds.store(time.as_nanos() as u64, Ordering::Relaxed);
    }

    /// Runs `collectives` on another thread while this one does `work`, which must call none
    /// meanwhile. Only the time by which they outlast it counts as time in collectives.
    #[doc(hidden)]
    pub fn alongside<C: Send, W>(
        &self,
        collectives: impl FnOnce() -> C + Send,
        work: impl FnOnce() -> W,
    ) -> (C, W) {
        let before = self.time_in_collectives();
        std::thread::scope(|scope| {
            let (thread, worked) = (scope.spawn(collectives), work());
            let idle = Instant::now();
            let collected = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            self.set_time_in_collectives(before + idle.elapsed());
            (collected, worked)
        })
    }

    /// Deals `count` shards to the ranks.
    pub fn shards(&self, count: usize) -> Result<Shards> {
        Shards::new(count, self.rank(), self.world_size())
    }

    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.run(Call::Barrier, |transport, call| transport.barrier(call))
    }

    /// A barrier that all ranks must call by the same name, which a mismatch then shows.
    pub fn meet(&self, name: &str) -> Result<()> {
        self.run(Call::NamedBarrier(Name::new(name)), |transport, call| transport.barrier(call))
    }

    /// Replaces `values` with those of rank `root`.
    pub fn broadcast<T: Element>(&self, values: &mut [T], root: usize) -> Result<()> {
        T::edit_bytes(values, |bytes| self.broadcast_raw(T::DTYPE, bytes, root))
    }

    /// Replaces each value with its reduction over the ranks.
    pub fn all_reduce<T: Element>(&self, values: &mut [T], op: ReduceOp) -> Result<()> {
        T::edit_bytes(values, |bytes| self.all_reduce_raw(T::DTYPE, bytes, op))
    }

    /// Returns the values of all ranks, one rank after another.
    pub fn all_gather<T: Element>(&self, values: &[T]) -> Result<Vec<T>> {
        let mut gathered = vec![T::default(); values.len() * self.world_size()];
        T::edit_bytes(&mut gathered, |out| self.all_gather_raw(T::DTYPE, T::bytes(values), out))?;
        Ok(gathered)
    }

    /// Reduces `values` over the ranks, cuts the result into equal shares and returns this rank's.
    pub fn reduce_scatter<T: Element>(&self, values: &[T], op: ReduceOp) -> Result<Vec<T>> {
        let mut share = vec![T::default(); values.len() / self.world_size()];
        T::edit_bytes(&mut share, |out| {
            self.reduce_scatter_raw(T::DTYPE, T::bytes(values), out, op)
        })?;
        Ok(share)
    }

    /// Replaces `bytes` with those of rank `root`, whatever their length.
    pub fn broadcast_bytes(&self, bytes: &mut Vec<u8>, root: usize) -> Result<()> {
        let mut length = [bytes.len() as i64];
        self.broadcast(&mut length, root)?;
        bytes.resize(length[0] as usize, 0);
        self.broadcast(bytes, root)
    }

    /// Gives rank `root` every rank's bytes, whose lengths may differ. Other ranks get `None`.
    pub fn gather_bytes(&self, bytes: &[u8], root: usize) -> Result<Option<Vec<Vec<u8>>>> {
        self.check_root(root)?;
        let (call, receives) = (Call::GatherBytes { root: Some(root) }, root == self.rank());
        let gathered =
            self.run(call, |transport, call| transport.gather_bytes(call, bytes, receives))?;
        Ok(receives.then_some(gathered))
    }

    /// Gives every rank every rank's bytes, whose lengths may differ.
    pub fn all_gather_bytes(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.run(Call::GatherBytes { root: None }, |transport, call| {
            transport.gather_bytes(call, bytes, true)
        })
    }

    /// Finishes a floating-point sum over `shards` shards and divides it by `divisor`.
    ///
    /// `partials` holds one sum for each of this rank's [`Shards::subtrees`], and the result
    /// replaces the first. Its bits do not depend on the number of ranks.
    #[doc(hidden)]
    pub fn sum_shards(
        &self,
        shards: usize,
        dtype: DType,
        partials: &mut [&mut [u8]],
        divisor: f64,
    ) -> Result<()> {
        let dealt = self.check_partials(shards, dtype, partials.iter().map(|sum| sum.len()))?;
        partials.iter().try_for_each(|partial| values(dtype, partial).map(drop))?;
        let call = Call::SumShards { values: values(dtype, partials[0])?, shards };
        let plan = Plan::new(&dealt, self.world_size());
        let how = Reduction { plan: &plan, dtype, op: ReduceOp::Sum, divisor: Some(divisor) };
        self.run(call, |transport, call| transport.all_reduce(call, how, partials))
    }

    /// Checks the arguments of [`sum_shards`](Self::sum_shards), given each partial sum's length.
    #[doc(hidden)]
    pub fn check_partials(
        &self,
        shards: usize,
        dtype: DType,
        lengths: impl Iterator<Item = usize>,
    ) -> Result<Shards> {
        if !dtype.is_float() {
            return Err(Error::MeanOf(dtype));
        }
        let (dealt, lengths) = (self.shards(shards)?, Vec::from_iter(lengths));
        let expected = dealt.subtrees(self.rank()).len();
        if lengths.len() != expected || lengths.iter().any(|&length| length != lengths[0]) {
            let problem = format!("sum_shards needs {expected} partial sums of one length");
            return Err(Error::Argument(problem));
        }
        Ok(dealt)
    }

    /// Adds floating-point values over the ranks in the network library's own order, and divides
    /// them by `divisor`. The bits depend on the number of ranks, and on where they are.
    #[doc(hidden)]
    pub fn sum_natively(&self, dtype: DType, data: &mut [u8], divisor: f64) -> Result<()> {
        let call = Call::NativeSum { values: values(dtype, data)? };
        let how = Reduction { divisor: Some(divisor), ..self.over_ranks(dtype, ReduceOp::Mean)? };
        self.run(call, |transport, call| transport.sum_natively(call, how, data))
    }

    /// [`broadcast`](Self::broadcast) for a type known only at run time.
    #[doc(hidden)]
    pub fn broadcast_raw(&self, dtype: DType, data: &mut [u8], root: usize) -> Result<()> {
        self.check_root(root)?;
        let call = Call::Broadcast { values: values(dtype, data)?, root };
        self.run(call, |transport, call| transport.broadcast(call, data, root))
    }

    /// [`all_reduce`](Self::all_reduce) for a type known only at run time.
    #[doc(hidden)]
    pub fn all_reduce_raw(&self, dtype: DType, data: &mut [u8], op: ReduceOp) -> Result<()> {
        let call = Call::AllReduce { values: values(dtype, data)?, op };
        self.run(call, |transport, call| {
            transport.all_reduce(call, self.over_ranks(dtype, op)?, &mut [data])
        })
    }

    /// [`all_gather`](Self::all_gather) for a type known only at run time.
    #[doc(hidden)]
    pub fn all_gather_raw(&self, dtype: DType, input: &[u8], output: &mut [u8]) -> Result<()> {
        self.check_share(values(dtype, input)?, values(dtype, output)?)?;
        let call = Call::AllGather { values: values(dtype, input)? };
        self.run(call, |transport, call| transport.all_gather(call, input, output))
    }

    /// [`reduce_scatter`](Self::reduce_scatter) for a type known only at run time.
    #[doc(hidden)]
    pub fn reduce_scatter_raw(
        &self,
        dtype: DType,
        input: &[u8],
        output: &mut [u8],
        op: ReduceOp,
    ) -> Result<()> {
        self.check_share(values(dtype, output)?, values(dtype, input)?)?;
        let call = Call::ReduceScatter { values: values(dtype, input)?, op };
        self.run(call, |transport, call| {
            transport.reduce_scatter(call, self.over_ranks(dtype, op)?, input, output)
        })
    }

    fn over_ranks(&self, dtype: DType, op: ReduceOp) -> Result<Reduction<'_>> {
        let divisor = (op == ReduceOp::Mean).then_some(self.world_size() as f64);
        if divisor.is_some() && !dtype.is_float() {
            return Err(Error::MeanOf(dtype));
        }
        Ok(Reduction { plan: &self.current().over_ranks, dtype, op, divisor })
    }

    fn check_root(&self, root: usize) -> Result<()> {
        match self.world_size() {
            ranks if root < ranks => Ok(()),
            ranks => Err(Error::Argument(format!("there is no rank {root} among {ranks}"))),
        }
    }

    fn check_share(&self, share: Values, whole: Values) -> Result<()> {
        match self.world_size() {
            ranks if share.count * ranks == whole.count => Ok(()),
            ranks => {
                Err(Error::Argument(format!("{whole} is not {ranks} equal shares of {share}")))
            }
        }
    }

    fn run<R>(
        &self,
        call: Call,
        collective: impl FnOnce(&mut dyn Transport, Call) -> Result<R>,
    ) -> Result<R> {
        if let Some(elastic) =
            self.elastic().filter(|elastic| elastic.state.is_alone.load(Ordering::Relaxed))
        {
            let is_engines = elastic.state.is_engines_turn.load(Ordering::Relaxed);
            return collective(&mut StubTransport { ranks: self.world_size(), is_engines }, call);
        }
        let (start, mut transport) = (Instant::now(), self.transport()?);
        let result = self.0.activity.during(call, || collective(&mut **transport, call));
        self.0.nanoseconds.fetch_add(start.elapsed().as_nanos() as u64, Ordering::Relaxed);
        if let (Err(Error::Lost(_)), Some(elastic)) = (&result, self.elastic()) {
            elastic.state.has_lost_a_rank.store(true, Ordering::Relaxed);
        }
        result
    }

    fn transport(&self) -> Result<MutexGuard<'_, Box<dyn Transport>>> {
        self.0.transport.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => Error::Argument(
                "two threads called collectives at once, so the ranks cannot agree on their order"
                    .into(),
            ),
            TryLockError::Poisoned(_) => Error::Broken("an earlier collective panicked".into()),
        })
    }
}

fn values(dtype: DType, bytes: &[u8]) -> Result<Values> {
    let size = dtype.size();
    let aligned = bytes.is_empty() || bytes.as_ptr().addr().is_multiple_of(size);
    if !aligned || !bytes.len().is_multiple_of(size) {
        let problem = format!("these {} bytes are not whole, aligned {dtype} values", bytes.len());
        return Err(Error::Argument(problem));
    }
    Ok(Values { dtype, count: bytes.len() / size })
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Group(rank {} of {})", self.rank(), self.world_size())
    }
}
