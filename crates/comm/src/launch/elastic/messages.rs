//! What the master's launcher and each host's say to each other.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::elastic::{Host, Id, RankAssignment, Waiting};
use crate::{Backend, Failure};

/// A host's first words. They must stay as they are, so that releases can say that they differ.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Hello {
    pub version: String,
    pub name: String,
    pub host: Host,
    pub hosts: usize,
    pub nproc: usize,
    pub backend: Backend,
    pub link_timeout: Duration,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) enum Command {
    /// The answer to a [`Hello`], unless that is `End`.
    Welcome,
    /// Starts the host's own of these ranks.
    Begin(Vec<Id>),
    /// Starts a newcomer. It sets itself up as the last of `world_size` ranks, with what is `settled`.
    Add {
        id: Id,
        world_size: usize,
        settled: String,
    },
    Stop(Id),
    MarkLost(usize),
    Confirm(u64),
    #[serde(rename = "Seat")]
    AssignRanks(RankAssignment),
    Dismiss,
    /// Ends all processes, and is answered with [`Report::Halted`].
    Halt,
    /// A line for the user.
    Say(String),
    /// The host's command is to end so.
    End(Result<(), Failure>),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) enum Report {
    Exited(Id, Exit),
    /// With the port that it has opened.
    Waits(Id, Waiting, u16),
    Interrupted(Id, u64),
    SecondsInCollective(Id, u64),
    Failed(Failure),
    /// The ranks have asked to be started with other variables.
    Relaunches,
    IsToldToStop,
    /// The link to that host is cut.
    CutOff(Host),
    /// In this generation, which has hosts that have just joined.
    CannotConnect(u64),
    Halted,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Exit {
    /// As `waitpid` gives it.
    pub status: i32,
    /// True if the process had finished its work in good order.
    pub has_left: bool,
}
