//! Rank 0's thread that admits the ranks, and then tells all what it hears from one.

use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use super::line::{Line, Note, VERSION, describe_loss, ready};
use super::rendezvous::Door;
use super::roster::{Card, Roster};
use super::{Backend, Place};
use crate::call::name_ranks;
use crate::{Failure, notice};

const TICK: Duration = Duration::from_millis(100);
/// How long ranks may still come to hear why the job cannot start.
const LINGER: Duration = Duration::from_secs(3);
/// A waiting rank says so every second.
const STILL_WAITING: Duration = Duration::from_secs(3);

struct Member {
    line: Line,
    /// Unset until it has said hello.
    card: Option<Card>,
    waiting: Option<Instant>,
    done: bool,
}

struct Hub {
    place: Place,
    token: String,
    /// Rank 0 is the first, and once all have joined the others follow in order.
    members: Vec<Member>,
    outer_address: Option<IpAddr>,
}

/// A cause, and the ranks that cannot report it.
type Ending = (Failure, Vec<usize>);

pub(super) fn serve(door: Door, own: Line, token: String, place: Place) {
    let mut hub = Hub { place, token, members: Vec::new(), outer_address: None };
    hub.add(own);
    let last = match hub
        .admit(door)
        .map_err(|cause| (cause, Vec::new()))
        .and_then(|roster| hub.relay(roster))
    {
        Ok(()) => Note::Done,
        Err((cause, silent)) => Note::Failed { cause, silent },
    };
    hub.tell_all(&last);
}

fn broken(error: io::Error) -> Failure {
    Failure::new(format!("rank 0 cannot listen to the other ranks: {error}"))
}

impl Hub {
    fn add(&mut self, line: Line) {
        self.members.push(Member { line, card: None, waiting: None, done: false });
    }

    /// Rank 0 hears last, since it ends this thread's process. A broken line shows when it is read.
    fn tell_all(&mut self, note: &Note) {
        self.members.iter_mut().rev().for_each(|member| drop(member.line.send(note)));
    }

    fn missing(&self) -> Vec<usize> {
        let mut missing = vec![true; self.place.world_size];
        self.members
            .iter()
            .flat_map(|member| &member.card)
            .for_each(|card| missing[card.rank] = false);
        (0..missing.len()).filter(|&rank| missing[rank]).collect()
    }

    fn admit(&mut self, door: Door) -> Result<Roster, Failure> {
        let (began, limit) = (Instant::now(), self.place.join_limit());
        let mut reminders = notice::Reminders::default();
        let mut refusal: Option<(Failure, Instant)> = None;
        loop {
            let lines = self.members.iter().map(|member| member.line.as_fd());
            let sockets = Vec::from_iter(lines.chain([door.as_fd()]));
            let at_door = self.members.len();
            for at in ready(&sockets, TICK).map_err(broken)?.into_iter().rev() {
                if at == at_door {
                    let Some((line, address)) =
                        door.accept(self.place.link_timeout).map_err(broken)?
                    else {
                        continue;
                    };
                    self.outer_address = self.outer_address.or(address);
                    self.add(line);
                } else if let Err(cause) = self.greet(at) {
                    refusal.get_or_insert((cause, Instant::now()));
                }
            }
            let (missing, waited) = (self.missing(), began.elapsed());
            match &refusal {
                Some((cause, since)) if missing.is_empty() || since.elapsed() > LINGER => {
                    return Err(cause.clone());
                }
                None if missing.is_empty() => return self.roster(),
                None if waited > limit => {
                    return Err(Failure::new(format!(
                        "{} of {} did not join within {limit:?}\nhint: see that every host runs the command, and can reach {}",
                        name_ranks(&missing),
                        self.place.world_size,
                        self.place.meeting
                    )));
                }
                _ if reminders.is_due(waited) => {
                    notice::warn(format!("waiting for {} to join", name_ranks(&missing)))
                }
                _ => {}
            }
        }
    }

    /// Reads from a member that has come before the roster. One that is no rank of this job is dropped.
    fn greet(&mut self, at: usize) -> Result<(), Failure> {
        let (version, who, card) = match self.members[at].line.receive(Duration::ZERO) {
            Ok(None) => return Ok(()),
            Ok(Some(Note::Hello { token, version, who, card })) if token == self.token => {
                (version, who, card)
            }
            other => {
                let Some(Card { rank, host, .. }) = self.members.remove(at).card else {
                    return Ok(());
                };
                let error = other.err().unwrap_or(io::ErrorKind::InvalidData.into());
                return Err(describe_loss(&format!("rank {rank} on {host}"), &error));
            }
        };
        let Place { world_size, backend, .. } = self.place;
        let problem = match serde_json::from_value::<Card>(card) {
            _ if version != VERSION => format!(
                "the versions differ: rank 0 runs isotrain {VERSION}, and {who} runs {version}"
            ),
            Err(error) => format!("{who} runs another build of isotrain than rank 0: {error}"),
            Ok(card) if card.world_size != world_size || card.rank >= world_size => format!(
                "rank 0 expects {world_size} ranks, and {who} expects {}\nhint: give every host the same --nnodes and --nproc",
                card.world_size
            ),
            Ok(card) if card.backend != backend => {
                format!("{who} has another --backend than rank 0")
            }
            Ok(card) => match self
                .members
                .iter()
                .flat_map(|member| &member.card)
                .find(|other| other.rank == card.rank)
            {
                Some(other) => format!(
                    "there are two of rank {}, on {} and on {}\nhint: give each host its own --node-rank, and each job its own port",
                    card.rank, other.host, card.host
                ),
                None => {
                    self.members[at].card = Some(card);
                    return Ok(());
                }
            },
        };
        Err(Failure::new(problem))
    }

    fn roster(&mut self) -> Result<Roster, Failure> {
        self.members.retain(|member| member.card.is_some());
        self.members.sort_by_key(|member| member.card.as_ref().map(|card| card.rank));
        let cards = self.members.iter().filter_map(|member| member.card.clone()).collect();
        let roster = Roster { cards, outer_address: self.outer_address };
        match &roster.hosts()[..] {
            [_, other, ..] if self.place.backend == Backend::Shm => Err(Failure::new(format!(
                "{} and {} cannot share memory\nhint: leave out --backend",
                roster.name(&[0]),
                roster.name(&other[..1])
            ))),
            _ => Ok(roster),
        }
    }

    /// Returns once all ranks are done.
    fn relay(&mut self, roster: Roster) -> Result<(), Ending> {
        self.tell_all(&Note::Roster(roster.clone()));
        while !self.members.iter().all(|member| member.done) {
            let sockets = Vec::from_iter(self.members.iter().map(|member| member.line.as_fd()));
            for rank in
                ready(&sockets, STILL_WAITING).map_err(|error| (broken(error), Vec::new()))?
            {
                let lost = |error| (describe_loss(&roster.name(&[rank]), &error), vec![rank]);
                while let Some(note) =
                    self.members[rank].line.receive(Duration::ZERO).map_err(lost)?
                {
                    match note {
                        Note::Failed { cause, silent } => return Err((cause, silent)),
                        Note::Done => self.members[rank].done = true,
                        Note::Waiting => self.answer(rank).map_err(lost)?,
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
        self.members[rank].line.send(&Note::Late(late))
    }
}
