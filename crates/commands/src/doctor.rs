//! What `isotrain doctor` does without libtorch.

use std::collections::BTreeMap;
use std::time::Instant;

use isotrain_comm::{Failure, Group, ReduceOp};

use crate::hosts::Hosts;
use crate::{Outcome, launch, parse_nproc};

/// How many values the ranks sum.
pub const TEST_VALUES: usize = 1 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// Start this many processes, and check that they reach each other. Another launcher's are always checked
    #[arg(long, value_name = "N", value_parser = parse_nproc)]
    pub nproc: Option<usize>,
    #[command(flatten)]
    pub hosts: Hosts,
}

impl Args {
    /// The name of what starts the ranks.
    pub fn launcher_name(&self) -> Result<&'static str, Failure> {
        Ok(match self.hosts.outer_launcher(self.nproc)? {
            Some(outer) => outer.name,
            None if self.nproc.is_some() => "isotrain's own",
            None => "none",
        })
    }
}

/// Has the Python package do the checks, on the torch that is installed.
pub fn run_in_python(args: &Args, device: &str) -> Outcome {
    let mut words =
        Vec::from(["-m", "isotrain._doctor", args.launcher_name()?, device].map(Into::into));
    words.extend(args.hosts.python_settings());
    match args.nproc.filter(|_| !matches!(args.hosts.outer_launcher(args.nproc), Ok(Some(_)))) {
        Some(nproc) => args.hosts.launcher(nproc).args(words).run_program(launch::python()),
        None => launch::become_python(words.into_iter().map(Into::into)),
    }
}

/// Sums over the ranks, and returns lines that say where they are and how long it took.
pub fn check_ranks(group: &Group) -> Result<Vec<String>, Box<dyn std::error::Error>> {
    let mut hosts = BTreeMap::<usize, Vec<String>>::new();
    // By their first ranks, since containers may share a name.
    for (rank, first) in group.all_gather(&[group.local_ranks()[0] as i64])?.into_iter().enumerate()
    {
        hosts.entry(first as usize).or_default().push(rank.to_string());
    }
    let describe = |(first, ranks): (usize, Vec<String>)| {
        let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
        format!("host        {}: {noun} {}", group.host_names()[first], ranks.join(", "))
    };
    let mut lines = Vec::from_iter(hosts.into_iter().map(describe));

    if let Ok(names) = std::env::var("NCCL_SOCKET_IFNAME") {
        lines.push(format!("interface   {}, for NCCL", names.trim_start_matches('=')));
    }

    // Every pair of hosts exchanges a slice of this sum.
    let expected = (1..=group.world_size() as i64).sum::<i64>();
    let mut seconds = f64::INFINITY;
    for _ in 0..3 {
        let mut values = vec![group.rank() as i64 + 1; TEST_VALUES];
        group.barrier()?;
        let start = Instant::now();
        group.all_reduce(&mut values, ReduceOp::Sum)?;
        seconds = seconds.min(start.elapsed().as_secs_f64());
        if values.iter().any(|&value| value != expected) {
            return Err("a sum over the ranks came out wrong".into());
        }
    }
    let through = match (group.uses_network(), group.hosts() > 1) {
        (false, _) => "shared memory",
        (true, false) => "Gloo",
        (true, true) => "Gloo between the hosts",
    };
    let (ranks, mib) = (group.world_size(), (TEST_VALUES * size_of::<i64>()) >> 20);
    lines.push(format!("check       all {ranks} ranks reach each other through {through}; summing {mib} MiB takes {:.1} ms", 1e3 * seconds));
    Ok(lines)
}
