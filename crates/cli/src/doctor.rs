//! `isotrain doctor`.

use std::collections::BTreeMap;
use std::time::Instant;

use isotrain::{Failure, ProcessGroup, ReduceOp};

use crate::hosts::Hosts;
use crate::{Outcome, cores, parse_nproc, print_result};

const TEST_VALUES: usize = 1 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// Start this many processes, and check that they reach each other. Another launcher's are always checked
    #[arg(long, value_name = "N", value_parser = parse_nproc)]
    nproc: Option<usize>,
    #[command(flatten)]
    hosts: Hosts,
}

pub fn run(args: &Args) -> Outcome {
    let launcher = match args.hosts.outer_launcher(args.nproc)? {
        Some(outer) => outer.name,
        None if args.nproc.is_some() => "isotrain's own",
        None => "none",
    };
    isotrain::launch_with(&args.hosts.launcher(args.nproc.unwrap_or(1)), |group| {
        let [own, libtorch] = [env!("CARGO_PKG_VERSION"), isotrain::libtorch_version()];
        let mut lines = vec![
            format!("isotrain    {own}, on libtorch {libtorch}"),
            format!("devices     cpu: {} core(s), {}", cores(), std::env::consts::ARCH),
            "transports  shm, gloo".into(),
            format!("launcher    {launcher}"),
        ];
        if group.world_size() > 1 {
            lines.extend(check_ranks(&group).map_err(|error| Failure::new(error.to_string()))?);
        }
        group.master_only(|| print_result(lines.join("\n"))).unwrap_or(Ok(()))
    })
}

fn check_ranks(group: &ProcessGroup) -> Result<Vec<String>, Box<dyn std::error::Error>> {
    let (group, mut hosts) = (group.host(), BTreeMap::<usize, Vec<String>>::new());
    // By their first ranks, since containers may share a name.
    for (rank, first) in group.all_gather(&[group.local_ranks()[0] as i64])?.into_iter().enumerate()
    {
        hosts.entry(first as usize).or_default().push(rank.to_string());
    }
    let describe = |(first, ranks): (usize, Vec<String>)| {
        format!("host        {}: rank(s) {}", group.host_names()[first], ranks.join(", "))
    };
    let mut lines = Vec::from_iter(hosts.into_iter().map(describe));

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
