//! The control server: a thread of rank 0 that admits the ranks, and then relays their messages.

use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use super::channel::{ControlChannel, ControlMessage, VERSION, describe_loss, ready};
use super::rendezvous::Listener;
use super::topology::{RankInfo, Topology};
use super::{Backend, Place};
use crate::call::name_ranks;
use crate::{Failure, notice};

const TICK: Duration = Duration::from_millis(100);
/// How long ranks may still come to hear why the job cannot start.
const LINGER: Duration = Duration::from_secs(3);
/// A waiting rank says so every second.
const STILL_WAITING: Duration = Duration::from_secs(3);

struct Member {
    channel: ControlChannel,
    /// Unset until it has said hello.
    info: Option<RankInfo>,
    waiting: Option<Instant>,
    done: bool,
}

struct ControlServer {
    place: Place,
    token: String,
    /// Rank 0 is the first, and once all have joined the others follow in order.
    members: Vec<Member>,
    outer_address: Option<IpAddr>,
}

/// A cause, and the ranks that cannot report it.
type Ending = (Failure, Vec<usize>);

pub(super) fn serve(listener: Listener, own: ControlChannel, token: String, place: Place) {
    let mut server = ControlServer { place, token, members: Vec::new(), outer_address: None };
    server.add(own);
    let last = match server
        .admit(listener)
        .map_err(|cause| (cause, Vec::new()))
        .and_then(|topology| server.relay(topology))
    {
        Ok(()) => ControlMessage::Done,
        Err((cause, silent)) => ControlMessage::Failed { cause, silent },
    };
    server.tell_all(&last);
}

fn broken(error: io::Error) -> Failure {
    Failure::new(format!("rank 0 cannot listen to the other ranks: {error}"))
}

impl ControlServer {
    fn add(&mut self, channel: ControlChannel) {
        self.members.push(Member { channel, info: None, waiting: None, done: false });
    }

    /// Rank 0 hears last, since it ends this thread's process.
    ///
    /// Errors are ignored here, because the next read of a broken channel reports them.
    fn tell_all(&mut self, message: &ControlMessage) {
        self.members.iter_mut().rev().for_each(|member| drop(member.channel.send(message)));
    }

    fn missing(&self) -> Vec<usize> {
        let mut missing = vec![true; self.place.world_size];
        self.members
            .iter()
            .flat_map(|member| &member.info)
            .for_each(|info| missing[info.rank] = false);
        (0..missing.len()).filter(|&rank| missing[rank]).collect()
    }

    fn admit(&mut self, listener: Listener) -> Result<Topology, Failure> {
        let (began, limit) = (Instant::now(), self.place.join_limit());
        let mut backoff = notice::WarningBackoff::default();
        let mut refusal: Option<(Failure, Instant)> = None;
        loop {
            let channels = self.members.iter().map(|member| member.channel.as_fd());
            let sockets = Vec::from_iter(channels.chain([listener.as_fd()]));
            let listener_index = self.members.len();
            for at in ready(&sockets, TICK).map_err(broken)?.into_iter().rev() {
                if at == listener_index {
                    let Some((channel, address)) =
                        listener.accept(self.place.link_timeout).map_err(broken)?
                    else {
                        continue;
                    };
                    self.outer_address = self.outer_address.or(address);
                    self.add(channel);
                } else if let Err(cause) = self.greet(at) {
                    refusal.get_or_insert((cause, Instant::now()));
                }
            }
            let (missing, waited) = (self.missing(), began.elapsed());
            match &refusal {
                Some((cause, since)) if missing.is_empty() || since.elapsed() > LINGER => {
                    return Err(cause.clone());
                }
                None if missing.is_empty() => return self.topology(),
                None if waited > limit => {
                    return Err(Failure::new(format!(
                        "{} of {} did not join within {limit:?}\nhint: see that every host runs the command, and can reach {}",
                        name_ranks(&missing),
                        self.place.world_size,
                        self.place.rendezvous
                    )));
                }
                _ if backoff.is_due(waited) => {
                    notice::warn(format!("waiting for {} to join", name_ranks(&missing)))
                }
                _ => {}
            }
        }
    }

    /// Reads from a member while ranks are still joining. Drops it if it is no rank of this job.
    fn greet(&mut self, at: usize) -> Result<(), Failure> {
        let (version, who, info) = match self.members[at].channel.receive(Duration::ZERO) {
            Ok(None) => return Ok(()),
            Ok(Some(ControlMessage::Hello { token, version, who, info }))
                if token == self.token =>
            {
                (version, who, info)
            }
            other => {
                let Some(RankInfo { rank, host, .. }) = self.members.remove(at).info else {
                    return Ok(());
                };
                let error = other.err().unwrap_or(io::ErrorKind::InvalidData.into());
                return Err(describe_loss(&format!("rank {rank} on {host}"), &error));
            }
        };
        let Place { world_size, backend, .. } = self.place;
        let problem = match serde_json::from_value::<RankInfo>(info) {
            _ if version != VERSION => format!(
                "the versions differ: rank 0 runs isotrain {VERSION}, and {who} runs {version}"
            ),
            Err(error) => format!("{who} runs another build of isotrain than rank 0: {error}"),
            Ok(info) if info.world_size != world_size || info.rank >= world_size => format!(
                "rank 0 expects {world_size} ranks, and {who} expects {}\nhint: give every host the same --nnodes and --nproc",
                info.world_size
            ),
            Ok(info) if info.backend != backend => {
                format!("{who} has another --backend than rank 0")
            }
            Ok(info) => match self
                .members
                .iter()
                .flat_map(|member| &member.info)
                .find(|other| other.rank == info.rank)
            {
                Some(other) => format!(
                    "there are two of rank {}, on {} and on {}\nhint: give each host its own --node-rank, and each job its own port",
                    info.rank, other.host, info.host
                ),
                None => {
                    self.members[at].info = Some(info);
                    return Ok(());
                }
            },
        };
        Err(Failure::new(problem))
    }

    fn topology(&mut self) -> Result<Topology, Failure> {
        self.members.retain(|member| member.info.is_some());
        self.members.sort_by_key(|member| member.info.as_ref().map(|info| info.rank));
        let ranks = self.members.iter().filter_map(|member| member.info.clone()).collect();
        let topology = Topology { ranks, outer_address: self.outer_address };
        match &topology.hosts()[..] {
            [_, other, ..] if self.place.backend == Backend::Shm => Err(Failure::new(format!(
                "{} and {} cannot share memory\nhint: leave out --backend",
                topology.name(&[0]),
                topology.name(&other[..1])
            ))),
            _ => Ok(topology),
        }
    }

    /// Returns once all ranks are done.
    fn relay(&mut self, topology: Topology) -> Result<(), Ending> {
        self.tell_all(&ControlMessage::Topology(topology.clone()));
        while !self.members.iter().all(|member| member.done) {
            let sockets = Vec::from_iter(self.members.iter().map(|member| member.channel.as_fd()));
            for rank in
                ready(&sockets, STILL_WAITING).map_err(|error| (broken(error), Vec::new()))?
            {
                let lost = |error| (describe_loss(&topology.name(&[rank]), &error), vec![rank]);
                while let Some(message) =
                    self.members[rank].channel.receive(Duration::ZERO).map_err(lost)?
                {
                    match message {
                        ControlMessage::Failed { cause, silent } => return Err((cause, silent)),
                        ControlMessage::Done => self.members[rank].done = true,
                        ControlMessage::Waiting => self.answer(rank).map_err(lost)?,
                        _ => {}
                    }
                }
            }
        }
        Ok(())
    }

    fn answer(&mut self, rank: usize) -> io::Result<()> {
        self.members[rank].waiting = Some(Instant::now());
        let is_late = |&rank: &usize| {
            let Member { waiting, done, .. } = &self.members[rank];
            !done && waiting.is_none_or(|said| said.elapsed() > STILL_WAITING)
        };
        let late = (0..self.members.len()).filter(is_late).collect();
        self.members[rank].channel.send(&ControlMessage::Late(late))
    }
}
