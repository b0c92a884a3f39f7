//! The transport of one generation of an elastic job, over a network.
//!
//! A loss can reach one host within a collective, and another only after it. So each collective is
//! followed by a barrier, and a rank that gets through that knows that all have the result. One that
//! does not tells the master how many results it has, and the least such number counts for all.

use std::io;
use std::net::TcpListener;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, PoisonError, Weak, mpsc};
use std::time::Duration;

use super::abandonable_wire::AbandonableWire;
use super::hosts::Hosts;
use super::link::{DEATH_IS_NAMED_WITHIN, await_loss, interruption};
use super::link_monitor::{self, LinkMonitor};
use super::{Backend, Cutter, Store, Traffic, Wire};
use crate::activity::Activity;
use crate::call::Call;
use crate::elastic::{ElasticContext, Networking, RankAssignment};
use crate::group::Placement;
use crate::reduction::Reduction;
use crate::shm::{Segment, SharedMemory};
use crate::transport::{Alone, Transport};
use crate::{Error, Result, notice};

const TICK: Duration = Duration::from_millis(20);
const KILL_SHOWS_WITHIN: Duration = Duration::from_secs(1);
const NAP: Duration = Duration::from_millis(2);

pub(crate) struct ElasticTransport {
    plan: Plan,
    /// Rank 0's, for the store.
    listener: Option<TcpListener>,
    /// Made by the first collective, so that a loss meanwhile is one like any other.
    connection: Option<Connection>,
    /// The collectives whose results this rank has.
    results: u64,
    loss: Option<Error>,
    watched: Arc<Watched>,
    slot: usize,
}

/// Who is to be connected, and how.
#[derive(Clone)]
struct Plan {
    segment: Arc<Segment>,
    networking: Networking,
    assignment: RankAssignment,
    rank: usize,
    /// The ranks of each host.
    hosts: Vec<Vec<usize>>,
    /// The ranks that exchange data through memory.
    nodes: Vec<Vec<usize>>,
}

struct Connection {
    transport: Box<dyn Transport>,
    _server: Option<Box<dyn Store>>,
    _link_monitor: Option<LinkMonitor>,
}

/// A leader's connections.
type Wired = (Box<dyn Wire>, Option<Box<dyn Store>>, Option<LinkMonitor>);

/// What a second thread needs, since the first may be waiting in the network library.
#[derive(Default)]
struct Watched {
    activity: Activity,
    cutter: Mutex<Option<Cutter>>,
}

fn place_in(groups: &[Vec<usize>], rank: usize) -> usize {
    groups.iter().position(|ranks| ranks.contains(&rank)).unwrap_or_default()
}

impl ElasticTransport {
    pub fn new(
        elastic: &ElasticContext,
        networking: &Networking,
        assignment: &RankAssignment,
        rank: usize,
        listener: Option<TcpListener>,
    ) -> Result<Self> {
        let ranks = 0..assignment.ranks.len();
        let on = |host| {
            Vec::from_iter(ranks.clone().filter(|&rank| assignment.ranks[rank].host == host))
        };
        let hosts = Vec::from_iter(assignment.host_names.keys().copied().map(on));
        let nodes = match networking.place.backend == Backend::Gloo || !crate::os::SHARES_MEMORY {
            true => ranks.map(|rank| vec![rank]).collect(),
            false => hosts.clone(),
        };
        if assignment.generation == 0 && hosts.len() > 1 {
            super::interface::pass_on_to_nccl(assignment.address);
        }
        let (segment, slot, watched) = (Arc::clone(&elastic.segment), elastic.slot, Arc::default());
        let seen = (Arc::downgrade(&watched), Arc::clone(&segment));
        std::thread::Builder::new()
            .name("watch".into())
            .spawn(move || watch(&seen.0, &seen.1, slot))
            .map_err(|error| Error::Broken(format!("cannot start a thread: {error}")))?;
        let (networking, assignment) = (networking.clone(), assignment.clone());
        let plan = Plan { segment, networking, assignment, rank, hosts, nodes };
        Ok(Self { plan, listener, connection: None, results: 0, loss: None, watched, slot })
    }

    pub fn placement(&self) -> Placement {
        let Plan { networking, assignment, rank, hosts, nodes, .. } = &self.plan;
        Placement {
            local_ranks: hosts[place_in(hosts, *rank)].clone(),
            host_names: assignment
                .ranks
                .iter()
                .map(|id| assignment.host_names[&id.host].clone())
                .collect(),
            hosts: hosts.len(),
            uses_network: nodes.len() > 1,
            backend: networking.place.backend,
            master: networking.place.rendezvous.master(),
        }
    }

    fn run<R>(
        &mut self,
        call: Call,
        collective: impl FnOnce(&mut dyn Transport) -> Result<R>,
    ) -> Result<R> {
        if let Some(loss) = &self.loss {
            return Err(loss.clone());
        }
        Arc::clone(&self.watched).activity.during(call, || {
            let outcome = self.connected().and_then(collective);
            self.results += u64::from(outcome.is_ok());
            let confirmed = match &outcome {
                Ok(_) => self.connected().and_then(|all| all.barrier(Call::Barrier)),
                Err(error) => Err(error.clone()),
            };
            let Err(Error::Lost(_)) = confirmed else { return confirmed.and(outcome) };
            let (confirmed, lost) = self.ask_the_master()?;
            let loss = self.loss.insert(Error::Lost(lost)).clone();
            outcome.ok().filter(|_| self.results <= confirmed).ok_or(loss)
        })
    }

    /// Returns how many collectives count, and the lost rank.
    fn ask_the_master(&self) -> Result<(u64, usize)> {
        let (segment, table) = (&self.plan.segment, self.plan.segment.table());
        table.slots[self.slot].interrupted.set(self.results);
        loop {
            if let Some(confirmed) = table.confirmed.get() {
                return Ok((confirmed, table.lost.get().unwrap_or_default() as usize));
            }
            if let Some(cause) = segment.first_cause().get() {
                return Err(Error::Broken(cause.to_string()));
            }
            std::thread::sleep(NAP);
        }
    }

    fn connected(&mut self) -> Result<&mut dyn Transport> {
        let connection = match self.connection.take() {
            Some(connection) => connection,
            None => self.connect()?,
        };
        Ok(&mut *self.connection.insert(connection).transport)
    }

    fn connect(&mut self) -> Result<Connection> {
        let Plan { segment, rank, nodes, .. } = self.plan.clone();
        let own = &nodes[place_in(&nodes, rank)];
        let local_rank = own.partition_point(|&other| other < rank);
        let local: Box<dyn Transport> = match own.len() {
            1 => Box::new(Alone),
            // The master keeps the time, since a rank here may be held up by one elsewhere.
            ranks => Box::new(SharedMemory::among(Arc::clone(&segment), (local_rank, ranks), None)),
        };
        if nodes.len() == 1 {
            return Ok(Connection { transport: local, _server: None, _link_monitor: None });
        }
        let (wire, server, link_monitor) = match local_rank {
            0 => self
                .open_wire()
                .map(|(wire, server, link_monitor)| (Some(wire), server, link_monitor))?,
            _ => (None, None, None),
        };
        *self.watched.cutter.lock().unwrap_or_else(PoisonError::into_inner) =
            wire.as_ref().map(|wire| wire.cutter());
        let transport = Box::new(Hosts::new(rank, nodes, local, wire, segment));
        Ok(Connection { transport, _server: server, _link_monitor: link_monitor })
    }

    /// On a thread that can be left behind, since the library waits a minute for a lost peer.
    fn open_wire(&mut self) -> Result<Wired> {
        let (plan, listener, (opened, opening)) =
            (self.plan.clone(), self.listener.take(), mpsc::channel());
        let open = move || drop(opened.send(plan.open_wire(listener)));
        let started = std::thread::Builder::new().name("connect".into()).spawn(open);
        let Plan { segment, networking, assignment, .. } = &self.plan;
        let outcome = match started {
            Ok(_) => loop {
                match opening.recv_timeout(TICK) {
                    Ok(outcome) => break outcome,
                    Err(mpsc::RecvTimeoutError::Timeout) => {
                        interruption(segment).map_or(Ok(()), Err)?
                    }
                    Err(error) => break Err(io::Error::other(error)),
                }
            },
            Err(error) => Err(error),
        };
        outcome.map_err(|error| {
            let error = super::with_address_hint(&error, assignment.address);
            if !assignment.new_hosts().is_empty() {
                self.blame_new_hosts(&error);
            }
            let patience = networking.place.link_timeout.saturating_add(DEATH_IS_NAMED_WITHIN);
            await_loss(segment, patience, error)
        })
    }

    /// The others were connected until they came, and go on without them.
    fn blame_new_hosts(&self, error: &io::Error) {
        let Plan { segment, assignment, .. } = &self.plan;
        // A process that has died would explain the error.
        for _ in 0..KILL_SHOWS_WITHIN.as_millis() / TICK.as_millis() {
            if interruption(segment).is_some() {
                return;
            }
            std::thread::sleep(TICK);
        }
        notice::warn(format!("cannot connect the hosts from {}: {error}", super::host_name()));
        segment.table().unconnected.set(assignment.generation);
    }
}

impl Plan {
    fn open_wire(&self, listener: Option<TcpListener>) -> io::Result<Wired> {
        let Self {
            segment,
            networking: Networking { place, library },
            assignment,
            rank,
            hosts,
            nodes,
        } = self;
        let library = library.ok_or_else(|| io::Error::other(super::NEEDS_A_LIBRARY))?;
        let server = listener.map(|listener| library.serve_store(listener)).transpose()?;
        let probe = place.rendezvous.master().reach(assignment.store_port)?;
        let store = library.open_store(probe.peer_addr()?, None)?;
        let (token, address) = (assignment.generation.to_string(), assignment.address);
        let wire = store.connect(&token, place_in(nodes, *rank), nodes.len(), address)?;
        let wire = Box::new(AbandonableWire::new(wire, Arc::clone(segment))?);

        let (host, segment) = (place_in(hosts, *rank), Arc::clone(segment));
        let numbers = Vec::from_iter(assignment.host_names.keys().copied());
        let on_cut = move |other: usize| {
            let table = segment.table();
            // The launcher takes one at a time.
            while table.cut_off.get().is_some() {
                std::thread::sleep(NAP);
            }
            table.cut_off.set(numbers[other] as u64);
        };
        let own = link_monitor::End { store: &*store, token: &token, host, address };
        let start = || own.start(hosts.len(), place.link_timeout, on_cut);
        let link_monitor = (hosts.len() > 1 && hosts[host][0] == *rank).then(start).transpose()?;
        Ok((wire, server, link_monitor))
    }
}

/// After a loss it ends the library's waits. It also tells the launcher how long the rank has waited.
fn watch(watched: &Weak<Watched>, segment: &Segment, slot: usize) {
    // Counting ticks, not the clock, keeps a suspended and resumed job from timing out.
    let (table, mut seen, mut waited) = (segment.table(), None, Duration::ZERO);
    while let Some(watched) = watched.upgrade() {
        if table.lost.get().is_some() {
            let cutter = watched.cutter.lock().unwrap_or_else(PoisonError::into_inner).take();
            cutter.into_iter().for_each(|cut| cut());
        }
        let current = watched.activity.current();
        waited = if current.is_some() && current == seen { waited + TICK } else { Duration::ZERO };
        seen = current;
        table.slots[slot].seconds_in_collective.store(waited.as_secs(), SeqCst);
        drop(watched);
        std::thread::sleep(TICK);
    }
}

impl Transport for ElasticTransport {
    fn barrier(&mut self, call: Call) -> Result<()> {
        self.run(call, |all| all.barrier(call))
    }

    fn broadcast(&mut self, call: Call, data: &mut [u8], root: usize) -> Result<()> {
        self.run(call, |all| all.broadcast(call, data, root))
    }

    fn all_gather(&mut self, call: Call, input: &[u8], output: &mut [u8]) -> Result<()> {
        self.run(call, |all| all.all_gather(call, input, output))
    }

    fn gather_bytes(&mut self, call: Call, input: &[u8], receives: bool) -> Result<Vec<Vec<u8>>> {
        self.run(call, |all| all.gather_bytes(call, input, receives))
    }

    fn all_reduce(&mut self, call: Call, how: Reduction, partials: &mut [&mut [u8]]) -> Result<()> {
        self.run(call, |all| all.all_reduce(call, how, partials))
    }

    fn sum_natively(&mut self, call: Call, how: Reduction, values: &mut [u8]) -> Result<()> {
        self.run(call, |all| all.sum_natively(call, how, values))
    }

    fn reduce_scatter(
        &mut self,
        call: Call,
        how: Reduction,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<()> {
        self.run(call, |all| all.reduce_scatter(call, how, input, output))
    }

    fn traffic(&self) -> Traffic {
        self.connection.as_ref().map(|own| own.transport.traffic()).unwrap_or_default()
    }
}
