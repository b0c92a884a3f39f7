//! The launchers of a job whose ranks come and go.
//!
//! Each host's launcher has its `local_processes`, which take commands and make reports: the
//! `messages`. The master's launcher is also the `coordinator`, which turns all hosts' reports into
//! the membership's events, and its orders into commands. It has a channel to each of the
//! `other_hosts`, whose launcher is only an `agent` that passes both on. `starts` has what happens
//! between one start of all ranks and the next. `stalls` finds a rank that keeps the others waiting,
//! and `broken_links` the hosts whose data no longer gets through.

mod agent;
mod broken_links;
mod coordinator;
mod local_processes;
mod messages;
mod other_hosts;
mod stalls;
mod starts;

use std::time::Duration;

use super::{Failure, Launcher};
use crate::elastic::Minimum;

const LOOK_EVERY: Duration = Duration::from_millis(10);

pub(super) fn supervise(launcher: &Launcher, minimum: Minimum) -> Result<(), Failure> {
    match launcher.first_place()? {
        Some(first) if first.rank > 0 => agent::serve(launcher, &first),
        first => starts::coordinate(launcher, first, minimum),
    }
}

fn cannot_start(error: std::io::Error) -> Failure {
    Failure::new(format!("cannot start the ranks: {error}"))
}

fn processes(number: usize) -> String {
    format!("{number} process{}", if number == 1 { "" } else { "es" })
}
