//! A process's state in an elastic job, and how it waits for its rank in the next generation.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use super::{Id, MASTER, MembershipTable, ProcessSlot, RankAssignment, Waiting};
use crate::group::Placement;
use crate::net::{ElasticTransport, Place};
use crate::shm::{Segment, SharedMemory};
use crate::transport::Transport;
use crate::{Backend, Error, Failure, Network, Result, notice};

/// The exit status of a newcomer that does not fit the job.
pub(crate) const CANNOT_JOIN: i32 = 76;
const NAP: Duration = Duration::from_millis(50);

/// Ends a newcomer, in a way that does not have the launcher start another.
pub(crate) fn give_up_joining(why: &str) -> ! {
    notice::warn(format!("a new process cannot join the job, which goes on without it: {why}"));
    signal_hook::low_level::exit(CANNOT_JOIN)
}

/// What a process needs in order to connect to the others over a network.
#[derive(Clone)]
pub(crate) struct Networking {
    /// Its rank and world size are those that the process has started with.
    pub place: Place,
    pub library: Option<&'static dyn Network>,
}

pub(crate) struct ElasticContext {
    pub segment: Arc<Segment>,
    pub id: Id,
    pub slot: usize,
    pub planned_ranks: usize,
    pub timeout: Duration,
    pub networking: Option<Networking>,
    pub state: ElasticState,
}

#[derive(Default)]
pub(crate) struct ElasticState {
    /// True while a run is training that can go on without a rank.
    pub survives_a_loss: AtomicBool,
    pub has_lost_a_rank: AtomicBool,
    /// True for a newcomer, until it has the run's state.
    pub is_joining: AtomicBool,
    /// True while its collectives reach no other process.
    pub is_alone: AtomicBool,
    pub is_engines_turn: AtomicBool,
    pub has_begun_a_run: AtomicBool,
}

impl ElasticState {
    pub fn new(is_newcomer: bool) -> Self {
        Self { is_joining: is_newcomer.into(), is_alone: is_newcomer.into(), ..Self::default() }
    }
}

/// This process's rank and transport in a new generation.
pub(super) struct GenerationSetup {
    pub assignment: RankAssignment,
    pub rank: usize,
    pub placement: Placement,
    pub transport: Box<dyn Transport>,
}

impl ElasticContext {
    pub fn table(&self) -> &MembershipTable {
        self.segment.table()
    }

    fn slot(&self) -> &ProcessSlot {
        &self.table().slots[self.slot]
    }

    /// Says that this process's exit is no loss.
    pub fn leave(&self) {
        self.slot().has_left.store(true, SeqCst);
    }

    /// Returns once the launcher answers. If that has no place for the process, it ends it instead.
    pub(super) fn wait(&self, why: Waiting, port: u16) -> Result<()> {
        let (answers, mut waited) = (self.slot().wait(why, port), Duration::ZERO);
        while !self.slot().is_answered(answers, NAP) {
            // A newcomer waits for as long as a step or a validation takes.
            waited += if why == Waiting::Newcomer { Duration::ZERO } else { NAP };
            if waited >= self.timeout {
                let point = match why {
                    Waiting::AtStart => "the start of the job",
                    _ => "the change of ranks",
                };
                let stuck = notice::stuck("a rank", point, self.timeout);
                self.segment.first_cause().offer(&Failure::new(stuck));
            }
            if let Some(cause) = self.segment.first_cause().get() {
                self.state.has_lost_a_rank.store(false, Relaxed);
                return Err(Error::Broken(cause.to_string()));
            }
        }
        Ok(())
    }

    pub(super) fn join_next_generation(
        &self,
        why: Waiting,
        backend: Backend,
    ) -> Result<GenerationSetup> {
        // Any process of the master's host may become rank 0, and the others must know its port.
        let on_master = self.networking.as_ref().filter(|_| self.id.host == MASTER);
        let listen = |own: &Networking| {
            let listener = own.place.rendezvous.master().listen(0)?;
            std::io::Result::Ok((listener.local_addr()?.port(), listener))
        };
        let cannot_listen = |error| Error::Broken(format!("cannot open a port: {error}"));
        let (port, listener) = on_master.map(listen).transpose().map_err(cannot_listen)?.unzip();
        self.wait(why, port.unwrap_or(0))?;

        let unreadable = || Error::Broken("the launcher's list of ranks cannot be read".into());
        let assignment: RankAssignment =
            serde_json::from_str(&self.table().assignment.get()).map_err(|_| unreadable())?;
        let rank = assignment.ranks.iter().position(|&id| id == self.id).ok_or_else(unreadable)?;
        let (placement, transport): (_, Box<dyn Transport>) = match &self.networking {
            Some(networking) => {
                let listener = listener.filter(|_| rank == 0);
                let transport =
                    ElasticTransport::new(self, networking, &assignment, rank, listener)?;
                (transport.placement(), Box::new(transport))
            }
            None => {
                let (segment, ranks) = (Arc::clone(&self.segment), assignment.ranks.len());
                let transport = SharedMemory::among(segment, (rank, ranks), Some(self.timeout));
                (Placement::on_one_host(ranks, backend), Box::new(transport))
            }
        };
        Ok(GenerationSetup { assignment, rank, placement, transport })
    }
}
