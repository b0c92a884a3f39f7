//! The life of a rank: join, work, report, exit.

use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rustix::process::{Signal, getpid, kill_process};

use super::Failure;
use super::launch_info::{ElasticPlace, LaunchInfo};
use crate::elastic::{ElasticContext, ElasticState, Networking, give_up_joining};
use crate::net::{Member, Place};
use crate::shm::{Segment, SharedMemory};
use crate::{Backend, Group, Network, catch_panic, notice};

/// The launcher sets this beside the [`LaunchInfo`] if the job has ranks elsewhere or
/// uses the network.
pub(super) const PLACE_VARIABLE: &str = "ISOTRAIN_PLACE";

/// This process as one rank of a job, from [`Launcher::join`](super::Launcher::join).
///
/// It must [`leave`](Self::leave) before it exits, or the others may take it for dead.
pub struct Rank {
    group: Group,
    supervision: Supervision,
    timeout: Option<std::time::Duration>,
}

/// What watches this rank, and is told how its work went.
enum Supervision {
    Alone,
    Supervisor(Arc<Segment>),
    ControlServer(Member),
}

impl Rank {
    pub(super) fn alone(backend: Backend) -> Self {
        Self { group: Group::alone(backend), supervision: Supervision::Alone, timeout: None }
    }

    pub(super) fn at(
        place: &Place,
        network: Option<&'static dyn Network>,
        supervisor: Option<Arc<Segment>>,
    ) -> Self {
        let (member, group) = Member::join(place, network, supervisor);
        Self {
            group,
            supervision: Supervision::ControlServer(member),
            timeout: Some(place.timeout),
        }
    }

    pub(super) fn from_launch_info(
        launch_info: LaunchInfo,
        network: Option<&'static dyn Network>,
    ) -> Self {
        let LaunchInfo { rank, world_size, backend, timeout, .. } = launch_info;
        let (segment, place) = join(launch_info).unwrap_or_else(|error| {
            let _ = writeln!(io::stderr(), "error: rank {rank} cannot join its job: {error}");
            std::process::exit(1)
        });
        super::relaunch::set_supervisor(
            &segment,
            place.as_ref().map_or(world_size, |place| place.world_size),
        );
        if let Some(place) = place.as_ref().filter(|_| launch_info.elastic.is_none()) {
            return Self::at(place, network, Some(segment));
        }
        let networking = place.clone().map(|place| Networking { place, library: network });
        let elastic = launch_info.elastic.map(
            |ElasticPlace { id, slot, is_newcomer, planned_ranks, .. }| {
                let (segment, state) = (Arc::clone(&segment), ElasticState::new(is_newcomer));
                ElasticContext { segment, id, slot, planned_ranks, timeout, networking, state }
            },
        );
        let group = match place {
            Some(place) => Group::before_first_generation(
                (place.rank, place.world_size),
                world_size,
                backend,
                elastic,
            ),
            None => {
                let transport =
                    SharedMemory::among(Arc::clone(&segment), (rank, world_size), Some(timeout));
                Group::on_one_host((rank, world_size), backend, Box::new(transport), elastic)
            }
        };
        if let Err(error) = group.start_together() {
            segment.first_cause().offer(&Failure::new(error.to_string()));
            signal_hook::low_level::exit(1)
        }
        Self { group, supervision: Supervision::Supervisor(segment), timeout: Some(timeout) }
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
        match (self.supervision, outcome) {
            (Supervision::Alone, outcome) => return outcome,
            (Supervision::ControlServer(member), outcome) => member.leave(&self.group, outcome),
            (Supervision::Supervisor(segment), Ok(())) => {
                segment.rank_states()[self.group.local_rank()].left.store(true, Ordering::Release);
                self.group.elastic().into_iter().for_each(ElasticContext::leave);
            }
            (Supervision::Supervisor(segment), Err(failure)) => {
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

fn join(launch_info: LaunchInfo) -> io::Result<(Arc<Segment>, Option<Place>)> {
    let [segment, lifeline] = launch_info.take_descriptors()?;
    let segment = Arc::new(Segment::open(
        segment,
        launch_info.elastic.map_or(launch_info.world_size, |own| own.max_ranks),
    )?);
    super::signals::share_with(Some(&segment));
    super::signals::count_as(launch_info.elastic.map_or(0, |own| own.slot));
    let watched = Arc::clone(&segment);
    std::thread::Builder::new()
        .name("lifeline".into())
        .spawn(move || die_with_launcher(lifeline.into(), &watched, launch_info.launcher))?;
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
