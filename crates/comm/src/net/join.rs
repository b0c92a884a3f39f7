//! The life of a rank that has a channel to the control server: join, work, and end with the others.

use std::fmt::Display;
use std::fs::{File, OpenOptions};
use std::io;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use rustix::process::{Resource, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use super::channel::{ControlMessage, VERSION, describe_loss};
use super::hosts::Hosts;
use super::link_monitor::{self, LinkMonitor};
use super::rendezvous::{ControlSession, find_control_server};
use super::topology::{RankInfo, Topology};
use super::watch::{Exit, Watch};
use super::{Backend, Network, Rendezvous};
use crate::group::Placement;
use crate::shm::{Segment, SharedMemory};
use crate::transport::{Alone, Transport};
use crate::{Failure, Group};

const LONGEST_JOIN: Duration = Duration::from_secs(10 * 60);
/// A rank waits this much longer than the control server, whose error message says more.
const JOIN_MARGIN: Duration = Duration::from_secs(5);

/// A rank's place in its job.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Place {
    pub rank: usize,
    pub world_size: usize,
    #[serde(rename = "meeting")]
    pub rendezvous: Rendezvous,
    pub backend: Backend,
    pub timeout: Duration,
    pub link_timeout: Duration,
}

impl Place {
    pub fn join_limit(&self) -> Duration {
        self.timeout.min(LONGEST_JOIN)
    }

    pub fn cannot_reach(&self, why: impl Display) -> Failure {
        let (rank, host, limit) = (self.rank, super::host_name(), self.join_limit());
        Failure::new(format!(
            "rank {rank} on {host} could not reach {} within {limit:?}: {why}",
            self.rendezvous
        ))
    }
}

/// A rank that has joined. If any rank fails, this process ends.
///
/// The cause then goes to the `supervisor`'s segment, or without one to standard error.
pub(crate) struct Member {
    watch: Watch,
    who: String,
    _link_monitor: Option<LinkMonitor>,
}

impl Member {
    /// Returns once all ranks have joined.
    pub fn join(
        place: &Place,
        network: Option<&'static dyn Network>,
        supervisor: Option<Arc<Segment>>,
    ) -> (Self, Group) {
        let exit = Exit(supervisor);
        let (session, topology, memory) =
            register(place, network).unwrap_or_else(|cause| exit.now(&cause, true));
        let ControlSession { channel, token, store, server } = session;
        let (rank, hosts) = (place.rank, topology.hosts());
        let who = topology.name(&[rank]);
        let cannot_join =
            |error: io::Error| Failure::new(format!("{who} cannot join its job: {error}"));

        // A node is the ranks that exchange data through memory.
        let nodes = match place.backend {
            Backend::Gloo => (0..place.world_size).map(|rank| vec![rank]).collect(),
            _ => hosts.clone(),
        };
        let node = nodes.iter().position(|ranks| ranks.contains(&rank)).unwrap_or_default();
        let segment = open_segment(&topology, &nodes[node])
            .unwrap_or_else(|error| exit.now(&cannot_join(error), true));
        let placement = Placement {
            local_ranks: hosts
                .iter()
                .find(|ranks| ranks.contains(&rank))
                .cloned()
                .unwrap_or_default(),
            host_names: topology.ranks.iter().map(|info| info.host.clone()).collect(),
            hosts: hosts.len(),
            uses_network: nodes.len() > 1,
            backend: place.backend,
            master: place.rendezvous.master(),
        };
        let outer_address = topology.outer_address;
        let leaders = Vec::from_iter(hosts.iter().map(|ranks| topology.name(&ranks[..1])));
        let watch = Watch::start(channel, place, topology, &segment, exit.clone())
            .unwrap_or_else(|error| exit.now(&cannot_join(error), true));

        let local: Box<dyn Transport> = match nodes[node].iter().position(|&other| other == rank) {
            // The watch keeps the time, since a rank here may be held up by one elsewhere.
            Some(local_rank) if nodes[node].len() > 1 => {
                Box::new(SharedMemory::new(Arc::clone(&segment), local_rank, None))
            }
            _ => Box::new(Alone),
        };
        let mut link_monitor = None;
        let connect = || -> io::Result<Box<dyn Transport>> {
            let Some((store, own)) = store.filter(|_| nodes.len() > 1) else {
                return if nodes.len() == 1 {
                    Ok(local)
                } else {
                    Err(io::Error::other(
                        "its launcher put all ranks on one host, but they cannot share memory\nhint: use --backend gloo",
                    ))
                };
            };
            let address = outer_address.filter(|_| own.is_loopback()).unwrap_or(own);
            if hosts.len() > 1 {
                super::interface::pass_on_to_nccl(address);
            }
            let hint = |error| super::with_address_hint(&error, address);
            let wire = (nodes[node][0] == rank)
                .then(|| store.connect(&token, node, nodes.len(), address).map_err(hint));
            let wire = wire.transpose()?;
            if let Some(host) =
                hosts.iter().position(|ranks| ranks[0] == rank).filter(|_| hosts.len() > 1)
            {
                let own = link_monitor::End { store: &*store, token: &token, host, address };
                let segment = Arc::clone(&segment);
                let on_cut = move |other: usize| {
                    let (first, second) = (&leaders[host.min(other)], &leaders[host.max(other)]);
                    let cause = format!("the link between {first} and {second} is cut");
                    segment.first_cause().offer(&Failure::death(cause));
                };
                link_monitor =
                    Some(own.start(hosts.len(), place.link_timeout, on_cut).map_err(hint)?);
            }
            Ok(Box::new(Hosts::new(rank, nodes, local, wire, Arc::clone(&segment))))
        };
        let group = match connect() {
            Ok(transport) => Group::placed(rank, placement, transport, watch.activity()),
            Err(error) => watch.fail(&cannot_join(error)),
        };
        if let Err(cause) = meet(&group, "the start of the job") {
            watch.fail(&cause)
        }
        drop((server, memory));
        (Self { watch, who, _link_monitor: link_monitor }, group)
    }

    /// Returns once all ranks have succeeded.
    ///
    /// The group lives on meanwhile, since closing its connections would look like a death.
    pub fn leave(self, group: &Group, outcome: Result<(), Failure>) {
        let outcome = outcome.map_err(|cause| cause.found_by(&self.who, group.hosts() > 1));
        // A collective, so that a rank that leaves early is a mismatch like any other.
        match outcome.and_then(|()| meet(group, "the end of its work")) {
            Ok(()) => self.watch.finish(),
            Err(cause) => self.watch.fail(&cause),
        }
    }
}

fn meet(group: &Group, name: &str) -> Result<(), Failure> {
    group.meet(name).map_err(|error| Failure::new(error.to_string()))
}

/// Says hello to the control server, and waits for the topology.
fn register(
    place: &Place,
    network: Option<&'static dyn Network>,
) -> Result<(ControlSession, Topology, File), Failure> {
    // Rank 0 has a few sockets for each rank. If the limit stays, running out is reported.
    let files = getrlimit(Resource::Nofile);
    let _ =
        setrlimit(Resource::Nofile, rustix::process::Rlimit { current: files.maximum, ..files });

    // On a thread, since whatever else listens at the master's address may never answer.
    let ((found, finding), own) = (mpsc::channel(), place.clone());
    let failed = |error: io::Error| {
        Failure::new(format!("rank {} cannot join its job: {error}", place.rank))
    };
    std::thread::Builder::new()
        .spawn(move || found.send(find_control_server(&own, network)).is_ok())
        .map_err(failed)?;
    let patience = place.join_limit() + JOIN_MARGIN;
    let mut session =
        finding.recv_timeout(patience).map_err(|_| place.cannot_reach("it does not answer"))??;

    let (memory, path) = crate::unnamed_file().map_err(failed)?;
    let info = RankInfo::new(place, path);
    let hello = ControlMessage::Hello {
        token: session.token.clone(),
        version: VERSION.into(),
        who: format!("rank {} on {}", info.rank, info.host),
        info: serde_json::json!(info),
    };
    let lost = |error| describe_loss(&place.rendezvous.to_string(), &error);
    session.channel.send(&hello).map_err(lost)?;
    let began = std::time::Instant::now();
    while began.elapsed() < patience {
        match session.channel.receive(Duration::from_secs(1)).map_err(lost)? {
            Some(ControlMessage::Topology(topology)) => return Ok((session, topology, memory)),
            Some(ControlMessage::Failed { cause, .. }) => return Err(cause),
            _ => {}
        }
    }
    Err(place.cannot_reach("it does not answer"))
}

fn open_segment(topology: &Topology, ranks: &[usize]) -> io::Result<Arc<Segment>> {
    let path = &topology.ranks[ranks[0]].memory;
    let file = OpenOptions::new().read(true).write(true).open(path).map_err(|error| {
        io::Error::other(format!(
            "cannot open the memory of rank {}: {error}\nhint: use --backend gloo",
            ranks[0]
        ))
    })?;
    Segment::lay_out(file.into(), ranks.len()).map(Arc::new)
}
