//! The flags that say how a job goes on after it has lost a process or a host.

use isotrain_comm::{Failure, Launcher, OuterLauncher};

use crate::{parse_nproc, trial, usage_error};

#[derive(clap::Args, Default)]
pub struct RecoveryFlags {
    /// Start again from the last checkpoint, up to N times, after a process is killed or crashes. With --min-nproc or --min-nnodes, replace that process alone
    #[arg(long, value_name = "N", default_value = "0")]
    max_restarts: usize,
    /// Go on without a process that is killed or crashes, to the same result, while N are left
    #[arg(long, value_name = "N", value_parser = parse_nproc)]
    min_nproc: Option<usize>,
    /// Go on without a host that is lost or told to stop, to the same result, while N are left. It joins again when its command is run again
    #[arg(long, value_name = "N", requires = "nnodes")]
    min_nnodes: Option<usize>,
}

impl RecoveryFlags {
    pub fn apply_to(&self, launcher: Launcher) -> Launcher {
        // A trial has its own number of processes.
        launcher
            .max_restarts(self.max_restarts)
            .min_nproc(self.min_nproc.filter(|_| !trial::is_running()))
            .min_nodes(self.min_nnodes)
    }

    /// For a process that `outer` has started.
    pub fn refuse_under(&self, outer: &OuterLauncher) -> Result<(), Failure> {
        let flag = if self.min_nproc.is_some() { "--min-nproc" } else { "--max-restarts" };
        if self.max_restarts > 0 || self.min_nproc.is_some() {
            return Err(usage_error(format!(
                "{flag} is for isotrain's own launcher, and this process is {outer}"
            )));
        }
        Ok(())
    }
}
