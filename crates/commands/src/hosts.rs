//! The flags that say where a job's ranks are, and how they reach each other.

use std::time::Duration;

use clap::ValueEnum;
use isotrain_comm::{Backend, Failure, Launcher, OuterLauncher};

use crate::usage_error;

#[derive(clap::Args)]
#[command(next_help_heading = "Hosts")]
pub struct Hosts {
    /// The number of hosts, each of which runs this command with --nproc processes
    #[arg(long, value_name = "N", requires_all = ["node_rank", "master", "nproc"], value_parser = clap::value_parser!(u16).range(1..))]
    nnodes: Option<u16>,
    /// This host's number, from 0
    #[arg(long, value_name = "I", requires = "nnodes")]
    node_rank: Option<u16>,
    /// The address of host 0. The port is 29500 unless given
    #[arg(long, value_name = "HOST[:PORT]", requires = "nnodes")]
    master: Option<String>,
    /// How the processes exchange data [default: shm within a host, gloo between hosts, nccl between GPUs]
    #[arg(long)]
    backend: Option<BackendName>,
    /// How long to wait for a process that is alive, but stopped or stuck
    #[arg(long, value_name = "TIME", default_value = "30m", value_parser = parse_time)]
    timeout: Duration,
    /// How long a host may be out of reach
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = parse_time)]
    link_timeout: Duration,
}

#[derive(Clone, Copy, ValueEnum)]
enum BackendName {
    Shm,
    Gloo,
    Nccl,
}

pub(crate) fn parse_time(text: &str) -> Result<Duration, &'static str> {
    let time = humantime::parse_duration(text).ok().filter(|time| time.as_secs() >= 1);
    time.ok_or("expected a second or more, with its unit, such as 90s or 2h")
}

impl Hosts {
    pub fn launcher(&self, nproc: usize) -> Launcher {
        let backend = self.backend.map_or(Backend::Auto, |name| match name {
            BackendName::Shm => Backend::Shm,
            BackendName::Gloo => Backend::Gloo,
            BackendName::Nccl => Backend::Nccl,
        });
        let launcher = Launcher::new(nproc)
            .backend(backend)
            .timeout(self.timeout)
            .link_timeout(self.link_timeout);
        match (self.nnodes, self.node_rank, &self.master) {
            (Some(count), Some(index), Some(master)) => {
                launcher.nodes(count.into(), index.into(), master)
            }
            _ => launcher,
        }
    }

    /// The ranks that isotrain's own launchers start together.
    pub fn ranks(&self, nproc: usize) -> usize {
        nproc * usize::from(self.nnodes.unwrap_or(1))
    }

    /// The launcher that has made this process a rank, if any. It leaves no room for `--nproc`.
    pub fn outer_launcher(&self, nproc: Option<usize>) -> Result<Option<OuterLauncher>, Failure> {
        match if self.nnodes.is_some() { None } else { OuterLauncher::detect()? } {
            Some(outer) if nproc.is_some_and(|nproc| nproc > 1) => Err(usage_error(format!(
                "this process is already {outer}\nhint: leave out --nproc, or add --nnodes, --node-rank and --master"
            ))),
            outer => Ok(outer),
        }
    }

    /// The `backend`, `timeout` and `link_timeout` of the Python package's `init`.
    pub fn python_settings(&self) -> [String; 3] {
        let backend = self.backend.and_then(|backend| backend.to_possible_value());
        let seconds = |time: Duration| time.as_secs_f64().to_string();
        let backend = backend.as_ref().map_or("auto", |backend| backend.get_name());
        [backend.into(), seconds(self.timeout), seconds(self.link_timeout)]
    }

    /// True if the user runs the command on each host, and this process is not yet a rank.
    pub fn are_started_by_hand(&self) -> bool {
        self.nnodes.is_some() && !Launcher::started_this_process()
    }

    /// For a `flag` that starts the job several times.
    pub fn refuse_several(&self, flag: &str) -> Result<(), Failure> {
        match self.is_part_of_a_job(None)? {
            true => Err(usage_error(format!(
                "{flag} starts its own processes, on one host\nhint: run it without another launcher or --nnodes. The result is the same on any ranks"
            ))),
            false => Ok(()),
        }
    }

    /// Whether some ranks may be started by others than this process.
    pub fn is_part_of_a_job(&self, nproc: Option<usize>) -> Result<bool, Failure> {
        Ok(self.outer_launcher(nproc)?.is_some() || self.nnodes.is_some_and(|count| count > 1))
    }
}
