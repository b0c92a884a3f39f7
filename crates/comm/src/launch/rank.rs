//! The life of a rank: join, work, report, exit.

use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rustix::process::{Signal, getpid, kill_process};

use super::Failure;
use super::ticket::{ElasticPlace, Ticket};
use crate::elastic::{Networking, Seat, SeatState, give_up_joining};
use crate::net::{Member, Place};
use crate::shm::{Segment, SharedMemory};
use crate::{Backend, Group, Network, catch_panic, notice};

/// Set beside the ticket, if the job has more ranks than this launcher's or uses the network.
pub(super) const PLACE_VARIABLE: &str = "ISOTRAIN_PLACE";

/// This process as one rank of a job, from [`Launcher::join`](super::Launcher::join).
///
/// It must [`leave`](Self::leave) before it exits, or the others may take it for dead.
pub struct Rank {
    group: Group,
    tie: Tie,
    timeout: Option<std::time::Duration>,
}

enum Tie {
    Alone,
    Supervisor(Arc<Segment>),
    Hub(Member),
}

impl Rank {
    pub(super) fn alone(backend: Backend) -> Self {
        Self { group: Group::alone(backend), tie: Tie::Alone, timeout: None }
    }

    pub(super) fn at(
        place: &Place,
        network: Option<&'static dyn Network>,
        supervisor: Option<Arc<Segment>>,
    ) -> Self {
        let (member, group) = Member::join(place, network, supervisor);
        Self { group, tie: Tie::Hub(member), timeout: Some(place.timeout) }
    }

    pub(super) fn with_ticket(ticket: Ticket, network: Option<&'static dyn Network>) -> Self {
        let Ticket { rank, world_size, backend, timeout, .. } = ticket;
        let (segment, place) = join(ticket).unwrap_or_else(|error| {
            let _ = writeln!(io::stderr(), "error: rank {rank} cannot join its job: {error}");
            std::process::exit(1)
        });
        super::relaunch::note_supervisor(
            &segment,
            place.as_ref().map_or(world_size, |place| place.world_size),
        );
        if let Some(place) = place.as_ref().filter(|_| ticket.elastic.is_none()) {
            return Self::at(place, network, Some(segment));
        }
        let networking = place.clone().map(|place| Networking { place, library: network });
        let seat =
            ticket.elastic.map(|ElasticPlace { id, post, is_newcomer, planned_ranks, .. }| {
                let (segment, state) = (Arc::clone(&segment), SeatState::new(is_newcomer));
                Seat { segment, id, post, planned_ranks, timeout, networking, state }
            });
        let group = match place {
            Some(place) => {
                Group::before_seating((place.rank, place.world_size), world_size, backend, seat)
            }
            None => {
                let transport =
                    SharedMemory::among(Arc::clone(&segment), (rank, world_size), Some(timeout));
                Group::on_one_host((rank, world_size), backend, Box::new(transport), seat)
            }
        };
        if let Err(error) = group.start_together() {
            segment.first_cause().offer(&Failure::new(error.to_string()));
            signal_hook::low_level::exit(1)
        }
        Self { group, tie: Tie::Supervisor(segment), timeout: Some(timeout) }
    }

    /// How long the job waits for a stuck rank, unless this process is alone and has no launcher.
    pub fn timeout(&self) -> Option<std::time::Duration> {
        self.timeout
    }

    /// The job's ranks.
    pub fn group(&self) -> &Group {
        &self.group
    }

    /// Tells the job how this rank's work went.
    ///
    /// A failure is returned only if no launcher and no other rank is there to take it. Otherwise
    /// it ends all ranks, and this process with them.
    pub fn leave(self, outcome: Result<(), Failure>) -> Result<(), Failure> {
        let _ = io::stdout().flush();
        let rank = self.group.rank();
        if self.group.is_joining() {
            let why = outcome
                .map_or_else(|failure| failure.to_string(), |()| "it has started no run".into());
            give_up_joining(&why)
        }
        let together =
            |()| self.group.finish_together().map_err(|error| Failure::new(error.to_string()));
        let outcome = outcome.and_then(together);
        match (self.tie, outcome) {
            (Tie::Alone, outcome) => return outcome,
            (Tie::Hub(member), outcome) => member.leave(&self.group, outcome),
            (Tie::Supervisor(segment), Ok(())) => {
                segment.seats()[self.group.local_rank()].left.store(true, Ordering::Release);
                self.group.seat().into_iter().for_each(Seat::leave);
            }
            (Tie::Supervisor(segment), Err(failure)) => {
                let has_hosts = self.group.hosts() > 1;
                let host = if has_hosts {
                    format!(" on {}", self.group.host_names()[rank])
                } else {
                    String::new()
                };
                segment
                    .first_cause()
                    .offer(&failure.found_by(&format!("rank {rank}{host}"), has_hosts));
                // `exit` would run C++ destructors under threads that may still be computing.
                signal_hook::low_level::exit(1)
            }
        }
        Ok(())
    }

    pub(super) fn run(
        self,
        work: impl FnOnce(Group) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let outcome = catch_panic(|| work(self.group.clone())).flatten();
        self.leave(outcome)
    }
}

fn join(ticket: Ticket) -> io::Result<(Arc<Segment>, Option<Place>)> {
    let [segment, lifeline] = ticket.redeem()?;
    let segment = Arc::new(Segment::open(
        segment,
        ticket.elastic.map_or(ticket.world_size, |own| own.seats),
    )?);
    super::signals::share_with(Some(&segment));
    super::signals::count_as(ticket.elastic.map_or(0, |own| own.post));
    let watched = Arc::clone(&segment);
    std::thread::Builder::new()
        .name("lifeline".into())
        .spawn(move || die_with_launcher(lifeline.into(), &watched, ticket.launcher))?;
    // From here that thread ends the rank, and says why. A stopped rank must be woken to do so.
    crate::os::on_parents_death(Signal::CONT)?;
    let place = std::env::var(PLACE_VARIABLE).ok().map(|text| serde_json::from_str(&text));
    Ok((segment, place.transpose()?))
}

fn die_with_launcher(mut lifeline: File, segment: &Segment, launcher: u32) {
    // Nothing is ever written, so this returns when the launcher's end closes.
    let _ = io::copy(&mut lifeline, &mut io::sink());
    let failure =
        Failure::new(format!("the launcher (process {launcher}) was killed, so the ranks stop"));
    if segment.first_cause().offer(&failure) {
        notice::last_words(&failure);
    }
    // `exit` would run C++ destructors under the thread that is still computing.
    let _ = kill_process(getpid(), Signal::KILL);
}
