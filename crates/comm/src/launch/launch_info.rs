//! How a process learns that it is a rank, and gets the launcher's descriptors.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Pid, Signal, getppid};
use serde::{Deserialize, Serialize};

use crate::Backend;
use crate::elastic::Id;

const VARIABLE: &str = "ISOTRAIN_TICKET";

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct LaunchInfo {
    pub launcher: u32,
    pub rank: usize,
    pub world_size: usize,
    pub segment: RawFd,
    /// The read end of a pipe that closes when the launcher ends.
    pub lifeline: RawFd,
    pub backend: Backend,
    pub timeout: Duration,
    pub elastic: Option<ElasticPlace>,
}

/// What a process needs to know of a job whose ranks come and go.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct ElasticPlace {
    pub id: Id,
    /// The ranks that the segment has room for.
    #[serde(rename = "seats")]
    pub max_ranks: usize,
    /// The process's slot in the membership table, which is also the number of its device.
    #[serde(rename = "post")]
    pub slot: usize,
    pub is_newcomer: bool,
    /// The ranks that the command asks for, on all hosts.
    pub planned_ranks: usize,
}

impl LaunchInfo {
    /// Passes this to the process that `command` starts. The descriptors must stay open
    /// until then.
    pub fn give_to(self, command: &mut Command) {
        command.env(VARIABLE, serde_json::json!(self).to_string());
        let prepare = move || {
            // Covers the time until the rank watches the lifeline.
            crate::os::on_parents_death(Signal::KILL)?;
            if !self.is_for_this_process() {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            for fd in [self.segment, self.lifeline] {
                // SAFETY: the launcher keeps both descriptors open while it starts the ranks.
                fcntl_setfd(unsafe { BorrowedFd::borrow_raw(fd) }, FdFlags::empty())?;
            }
            Ok(())
        };
        // SAFETY: between fork and exec, `prepare` only makes system calls and does not allocate.
        unsafe { command.pre_exec(prepare) };
    }

    pub fn from_env() -> Option<Self> {
        let launch_info: Self = serde_json::from_str(&std::env::var(VARIABLE).ok()?).ok()?;
        // A program that a rank starts inherits the variable, but is not a rank.
        launch_info.is_for_this_process().then_some(launch_info)
    }

    fn is_for_this_process(&self) -> bool {
        Pid::as_raw(getppid()) as u32 == self.launcher
    }

    /// Takes ownership of the segment's descriptor and the lifeline's.
    pub fn take_descriptors(self) -> io::Result<[OwnedFd; 2]> {
        static TAKEN: AtomicBool = AtomicBool::new(false);
        if TAKEN.swap(true, Ordering::Relaxed) {
            return Err(io::Error::other("a rank cannot launch ranks of its own"));
        }
        // SAFETY: the parent left these two open for this call alone, and it runs only once.
        let fds = [self.segment, self.lifeline].map(|fd| unsafe { OwnedFd::from_raw_fd(fd) });
        fds.iter().try_for_each(|fd| fcntl_setfd(fd, FdFlags::CLOEXEC))?;
        Ok(fds)
    }
}
