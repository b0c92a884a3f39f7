//! How ranks have their launchers start them again with other environment variables.
//!
//! torch's libraries read theirs once, long before a rank can learn what its run needs.

use std::io::{self, Write};
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};

use crate::shm::Segment;
use crate::{Error, Group, ReduceOp, Result};

/// This process's launcher, and the size of the job that it is a part of.
static SUPERVISOR: OnceLock<(Arc<Segment>, usize)> = OnceLock::new();

pub(super) fn set_supervisor(segment: &Arc<Segment>, world_size: usize) {
    SUPERVISOR.get_or_init(|| (Arc::clone(segment), world_size));
}

/// What one host's ranks are to be started with.
#[derive(Debug, Serialize, Deserialize)]
pub struct Relaunch {
    /// A variable that marks the new ranks, so that one reason leads to one more start at most.
    pub marker: String,
    /// Each with its value, or `None` to remove it.
    pub variables: Vec<(String, Option<String>)>,
    /// What the launcher tells the user.
    pub message: String,
}

impl Relaunch {
    /// Ends all ranks, and has them started again. Every rank must call it. A process that is
    /// joining a job ends alone.
    ///
    /// It returns if that cannot be done, as under another launcher than isotrain's.
    pub fn ask(&self, group: &Group) -> Result<()> {
        let text =
            serde_json::to_string(self).map_err(|error| Error::Argument(error.to_string()))?;
        let supervisor = SUPERVISOR.get().filter(|(segment, ranks)| {
            (*ranks == group.world_size() || group.is_joining())
                && segment.relaunch().has_room_for(&text)
                && std::env::var_os(&self.marker).is_none()
        });
        let mut all_can = [supervisor.is_some()];
        group.all_reduce(&mut all_can, ReduceOp::Min)?;
        let Some((segment, _)) = supervisor.filter(|_| all_can[0]) else { return Ok(()) };
        if group.is_joining() {
            segment.table().relaunch.offer(&text);
            signal_hook::low_level::exit(crate::elastic::CANNOT_JOIN)
        }
        // Each launcher must have its request before any rank ends, which it would take for a death.
        segment.relaunch().offer(&text);
        let _ = (io::stdout().flush(), group.barrier());
        signal_hook::low_level::exit(1)
    }
}
