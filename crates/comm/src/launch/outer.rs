//! Reads a rank's identity from the variables that another launcher has set.

use std::fmt;
use std::str::FromStr;
use std::sync::Once;

use super::Failure;
use super::slurm::{first_host, is_interactive_shell};
use crate::net::{Backend, Master, Rendezvous};
use crate::notice;

/// Ranks that are numbered beyond this are surely a mistake.
const MOST_RANKS: usize = crate::Shards::MAX;

/// torchrun, mpirun, Slurm or whatever else has started this process as one rank of a job.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct OuterLauncher {
    /// As people call it.
    pub name: &'static str,
    /// This process's.
    pub rank: usize,
    /// The number of ranks.
    pub world_size: usize,
    /// What tells the job from others, if all its ranks are on this host.
    on_one_host: Option<String>,
    master: Option<Master>,
}

type Checked<T> = Result<T, String>;

struct Variables<F>(F);

impl<F: Fn(&str) -> Option<String>> Variables<F> {
    fn text(&self, name: &str) -> Option<String> {
        self.0(name).map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
    }

    fn number<T: FromStr>(&self, name: &str) -> Checked<Option<T>> {
        let parse = |text: String| {
            text.parse()
                .map_err(|_| format!("{name} is `{text}`, which is no whole number in its range"))
        };
        self.text(name).map(parse).transpose()
    }

    fn has(&self, name: &str) -> bool {
        self.text(name).is_some()
    }

    /// In the shell of `srun -n 4 --pty bash`, no other task runs what the user types.
    ///
    /// The tasks of a further `srun` from there inherit the terminal's variable, but are no such shell.
    fn is_in_slurms_shell(&self) -> bool {
        let command =
            || std::fs::read(format!("/proc/{}/cmdline", self.text("SLURM_TASK_PID")?)).ok();
        self.has("SLURM_PTY_PORT")
            && self.text("SLURM_PROCID").is_some_and(|task| task == "0")
            && command()
                .is_none_or(|command| is_interactive_shell(&String::from_utf8_lossy(&command)))
    }

    /// The launcher, and its variables for the rank and the world size.
    ///
    /// The innermost comes first: Slurm may start mpirun, and either may start torchrun.
    fn innermost(&self) -> Option<(&'static str, [&'static str; 2])> {
        let plain = ["RANK", "WORLD_SIZE"];
        let several = |name| self.text(name).is_some_and(|count| count != "1");
        Some(match () {
            () if self.has("TORCHELASTIC_RUN_ID") => ("torchrun", plain),
            () if self.has("RANK") && several("WORLD_SIZE") => ("RANK and WORLD_SIZE", plain),
            () if self.has("OMPI_COMM_WORLD_SIZE") => {
                ("Open MPI", ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"])
            }
            () if self.has("MPI_LOCALNRANKS") => ("MPICH", ["PMI_RANK", "PMI_SIZE"]),
            // A batch script has SLURM_PROCID too, but only srun makes a step.
            () if several("SLURM_STEP_NUM_TASKS") && !self.is_in_slurms_shell() => {
                ("Slurm", ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"])
            }
            () => return None,
        })
    }

    fn job_on_one_host(&self, launcher: &str, world_size: usize) -> Checked<Option<String>> {
        let all_here = |name| Ok::<_, String>(self.number(name)? == Some(world_size));
        let slurm_step =
            || Some(format!("{}.{}", self.text("SLURM_JOB_ID")?, self.text("SLURM_STEP_ID")?));
        let job = match launcher {
            "torchrun" | "RANK and WORLD_SIZE" if all_here("LOCAL_WORLD_SIZE")? => {
                self.text("MASTER_PORT")
            }
            // The user's own, who may have put each rank in a container.
            _ if self.has("MASTER_ADDR") => None,
            "Open MPI" if all_here("OMPI_COMM_WORLD_LOCAL_SIZE")? => {
                self.text("PMIX_NAMESPACE").or(self.text("OMPI_MCA_ess_base_jobid"))
            }
            "MPICH" if all_here("MPI_LOCALNRANKS")? => hydra_process(),
            "Slurm" if self.number("SLURM_STEP_NUM_NODES")? == Some(1) => slurm_step(),
            _ => None,
        };
        Ok(job.map(|job| format!("{launcher} {job}")))
    }

    fn master(&self, launcher: &str) -> Checked<Option<Master>> {
        let nodes = self.text(if launcher == "Slurm" {
            "SLURM_STEP_NODELIST"
        } else {
            "SLURM_JOB_NODELIST"
        });
        let host = match (self.text("MASTER_ADDR"), nodes) {
            (Some(host), _) if host.matches(':').count() == 1 => {
                return Err(format!("MASTER_ADDR is `{host}`, but a port belongs in MASTER_PORT"));
            }
            (Some(host), _) => host,
            (None, Some(nodes)) => first_host(&nodes).ok_or(format!(
                "cannot read Slurm's list of nodes `{nodes}`\nhint: set MASTER_ADDR"
            ))?,
            (None, None) => return Ok(None),
        };
        // Jobs that share a node get ports of their own, below those that the kernel hands out.
        let by_job = self.number::<u64>("SLURM_JOB_ID")?.map(|job| {
            let step =
                self.number::<u64>("SLURM_STEP_ID").ok().flatten().filter(|_| launcher == "Slurm");
            20_000 + ((job % 1000) * 10 + step.unwrap_or(0) % 10) as u16
        });
        let port = self.number::<std::num::NonZeroU16>("MASTER_PORT")?.map(u16::from).or(by_job);
        let is_served =
            self.text("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|text| text == "True");
        Ok(Some(Master { host, port: port.unwrap_or(Master::USUAL_PORT), is_served }))
    }

    fn read(&self) -> Checked<Option<OuterLauncher>> {
        let Some((name, variables)) = self.innermost() else {
            if self.has("MASTER_ADDR") && self.has("WORLD_SIZE") && !self.has("RANK") {
                static ONCE: Once = Once::new();
                ONCE.call_once(|| {
                    notice::warn(
                        "WORLD_SIZE is set without RANK, so this process joins no job".into(),
                    )
                });
            }
            return Ok(None);
        };
        let required = |variable| {
            self.number::<usize>(variable)?.ok_or(format!("{name} should have set {variable}"))
        };
        let [rank, world_size] = [required(variables[0])?, required(variables[1])?];
        if rank >= world_size || world_size > MOST_RANKS {
            let [of_rank, of_size] = variables;
            return Err(format!(
                "{of_rank} is {rank}, and must be below {of_size}, which is {world_size} and at most {MOST_RANKS}"
            ));
        }
        let on_one_host = self.job_on_one_host(name, world_size)?;
        Ok(Some(OuterLauncher { name, rank, world_size, on_one_host, master: self.master(name)? }))
    }
}

/// MPICH names its job in no variable, but its ranks on a host descend from one process.
fn hydra_process() -> Option<String> {
    let field = |process: &str, name: &str| {
        let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        status.lines().find_map(|line| Some(line.strip_prefix(name)?.trim().to_owned()))
    };
    let mut ancestors =
        std::iter::successors(field("self", "PPid:"), |process| field(process, "PPid:"));
    ancestors.find(|process| field(process, "Name:").is_some_and(|name| name.starts_with("hydra")))
}

impl OuterLauncher {
    /// Looks at this process's environment. One task of Slurm's is no rank, and may launch its own.
    pub fn detect() -> Result<Option<Self>, Failure> {
        Variables(|name: &str| std::env::var(name).ok())
            .read()
            .map_err(|problem| Failure::new(problem).with_exit_code(2))
    }

    /// A rank of a job that the program has put together itself. Rank 0 listens at `master`.
    ///
    /// If all ranks are on this host, `on_one_host` tells their job from others, and no port is opened.
    #[doc(hidden)]
    pub fn new(
        name: &'static str,
        (rank, world_size): (usize, usize),
        master: &str,
        on_one_host: Option<String>,
    ) -> Result<Self, Failure> {
        match Master::parse(master) {
            Some(master) if rank < world_size && world_size <= MOST_RANKS => {
                Ok(Self { name, rank, world_size, on_one_host, master: Some(master) })
            }
            _ => Err(Failure::new(format!(
                "there can be no rank {rank} of {world_size}, with rank 0 at `{master}`"
            ))
            .with_exit_code(2)),
        }
    }

    /// A text that is equal for processes that count as being on one host.
    #[doc(hidden)]
    pub fn machine() -> String {
        format!("{} {}", crate::net::host_name(), crate::os::machine())
    }

    pub(super) fn rendezvous(&self, backend: Backend) -> Result<Rendezvous, Failure> {
        match (&self.on_one_host, &self.master) {
            (Some(job), _) if backend != Backend::Gloo && crate::os::SHARES_MEMORY => {
                Ok(Rendezvous::OnHost(job.clone()))
            }
            (_, Some(master)) => Ok(Rendezvous::At(master.clone())),
            (_, None) => {
                let how = match self.name {
                    "Open MPI" => ", as in `mpirun -x MASTER_ADDR=HOST`",
                    "MPICH" => ", as in `mpiexec -genv MASTER_ADDR HOST`",
                    _ => "",
                };
                let problem = format!(
                    "{self} does not know where rank 0 is\nhint: set MASTER_ADDR to its host{how}"
                );
                Err(Failure::new(problem).with_exit_code(2))
            }
        }
    }
}

impl fmt::Display for OuterLauncher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {} (from {})", self.rank, self.world_size, self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &str) -> Checked<Option<(String, String)>> {
        let find = |name: &str| {
            variables
                .split(' ')
                .find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
        };
        let describe = |found: OuterLauncher| {
            let rendezvous = found
                .rendezvous(Backend::Auto)
                .map_or_else(|error| error.to_string(), |rendezvous| rendezvous.to_string());
            (found.to_string(), rendezvous)
        };
        Ok(Variables(find).read()?.map(describe))
    }

    const STEP: &str = "SLURM_JOB_ID=71234 SLURM_STEP_ID=2 SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_STEP_NUM_NODES=4 \
                        SLURM_STEP_NODELIST=gpu[08-10,12] SLURM_JOB_NODELIST=gpu[07-12]";

    #[test]
    fn the_innermost_launcher_gives_the_rank_and_the_way_to_rank_0() {
        for (variables, identity, rendezvous) in [
            ("", "rank 5 of 8 (from Slurm)", "rank 0 at gpu08, port 22342"),
            ("SLURM_STEP_NUM_NODES=1", "rank 5 of 8 (from Slurm)", "rank 0 on this host"),
            (
                "MASTER_ADDR=ib0 MASTER_PORT=7 SLURM_STEP_NUM_NODES=1",
                "rank 5 of 8 (from Slurm)",
                "rank 0 at ib0, port 7",
            ),
            ("PMI_RANK=5 PMI_SIZE=8", "rank 5 of 8 (from Slurm)", "rank 0 at gpu08, port 22342"),
            (
                "PMI_RANK=1 PMI_SIZE=4 MPI_LOCALNRANKS=2",
                "rank 1 of 4 (from MPICH)",
                "rank 0 at gpu07, port 22340",
            ),
            (
                "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3",
                "rank 2 of 3 (from Open MPI)",
                "rank 0 at gpu07, port 22340",
            ),
            (
                "TORCHELASTIC_RUN_ID=x RANK=9 WORLD_SIZE=16 LOCAL_WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=1",
                "rank 9 of 16 (from torchrun)",
                "rank 0 at a, port 1",
            ),
        ] {
            assert_eq!(
                read(&format!("{variables} {STEP}")),
                Ok(Some((identity.into(), rendezvous.into()))),
                "{variables}"
            );
        }
    }

    #[test]
    fn a_batch_script_or_a_single_task_is_no_rank() {
        for variables in [
            "",
            "SLURM_PROCID=0 SLURM_NTASKS=8",
            "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1",
            "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=40405",
            "RANK=0 WORLD_SIZE=1",
            "RANK=general",
        ] {
            assert_eq!(read(variables), Ok(None), "{variables}");
        }
    }

    #[test]
    fn a_task_that_is_no_shell_is_a_rank_although_it_has_a_terminal() {
        let task = format!("SLURM_PROCID=0 SLURM_PTY_PORT=1 SLURM_TASK_PID={}", std::process::id());
        assert_eq!(read(&format!("{task} {STEP}")).unwrap().unwrap().0, "rank 0 of 8 (from Slurm)");
        for shell in ["/usr/bin/bash\0", "-zsh\0", "bash\0--login\0-i\0", "tmux\0"] {
            assert!(is_interactive_shell(shell), "{shell}");
        }
        for other in ["bash\0job.sh\0", "sh\0-lc\0isotrain train x\0", "./train\0"] {
            assert!(!is_interactive_shell(other), "{other}");
        }
    }

    #[test]
    fn wrong_variables_are_named() {
        for (variables, start) in [
            ("RANK=2 WORLD_SIZE=2", "RANK is 2, and must be below WORLD_SIZE"),
            ("RANK=-1 WORLD_SIZE=2", "RANK is `-1`"),
            ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=70000", "MASTER_PORT is `70000`"),
            ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a:7", "MASTER_ADDR is `a:7`"),
            ("OMPI_COMM_WORLD_SIZE=2", "Open MPI should have set OMPI_COMM_WORLD_RANK"),
        ] {
            assert!(read(variables).unwrap_err().starts_with(start), "{variables}");
        }
        let (_, problem) = read("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2").unwrap().unwrap();
        assert!(problem.ends_with("`mpirun -x MASTER_ADDR=HOST`"), "{problem}");
    }
}
