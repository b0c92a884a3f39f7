//! `isotrain bench`.

use std::error::Error;
use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use isotrain::tch::{Device, Kind, Tensor};
use isotrain::{Failure, ProcessGroup, ReduceOp};
use isotrain_comm::wording;
use isotrain_recipes::{Data, LoaderSpeed, time_loader};
use serde_json::json;

use crate::data::RecipeArgs;
use crate::hosts::Hosts;
use crate::{cores, parse_nproc, print_result};

const SIZES: [usize; 6] = [1 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 25 << 20];
/// Each size is timed in this many batches of calls, and the median batch counts.
const BATCHES: usize = 9;
const BATCH_TIME: Duration = Duration::from_millis(20);

#[derive(clap::Subcommand)]
pub enum Benchmark {
    /// Time the sum of an f32 tensor over processes, from 1 KiB to 25 MiB
    Allreduce {
        /// The number of processes on this host [default: 2]
        #[arg(long, value_name = "N", value_parser = parse_nproc)]
        nproc: Option<usize>,
        /// Print one JSON object a size
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        hosts: Hosts,
    },
    /// Time a recipe's training loader, from files to tensors, without a model
    Loader {
        #[command(flatten)]
        recipe: RecipeArgs,
        /// Loading threads [default: the cores]
        #[arg(long, value_name = "N", value_parser = parse_nproc)]
        workers: Option<usize>,
        /// How long to measure, after warming up
        #[arg(long, value_name = "S", default_value = "5")]
        seconds: NonZeroU32,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
}

pub fn run(benchmark: &Benchmark) -> Result<(), Failure> {
    match *benchmark {
        Benchmark::Allreduce { nproc, json, ref hosts } => all_reduce(hosts, nproc, json),
        Benchmark::Loader { ref recipe, workers, seconds, json } => loader(
            recipe,
            workers.unwrap_or(cores()),
            Duration::from_secs(seconds.get().into()),
            json,
        ),
    }
}

fn loader(recipe: &RecipeArgs, workers: usize, time: Duration, json: bool) -> Result<(), Failure> {
    let recipe = recipe.load()?;
    crate::alone(|group| {
        let began = Instant::now();
        let mut data = Data::open(&recipe)?;
        let index_seconds = began.elapsed().as_secs_f64();
        data.announce();
        data.share_cache(group.host())?;
        let LoaderSpeed { samples_per_s, cached, .. } = time_loader(&data, workers, time)?;
        let images = data.splits.train.len();
        print_result(match json {
            true => json!({"samples_per_s": samples_per_s, "workers": workers, "samples": images, "cached": cached, "index_seconds": index_seconds}).to_string(),
            false => format!(
                "{samples_per_s:.0} samples/s on {}; {images} images indexed in {index_seconds:.2} s, {cached} cached", wording::count(workers, "thread")
            ),
        })
    })
}

fn all_reduce(hosts: &Hosts, nproc: Option<usize>, json: bool) -> Result<(), Failure> {
    hosts.outer_launcher(nproc)?;
    isotrain::launch_with(
        &hosts.launcher(nproc.unwrap_or(2)),
        |group| -> Result<(), Box<dyn Error>> {
            for bytes in SIZES {
                let microseconds = time_all_reduce(&group, bytes)? * 1e6;
                if group.rank() == 0 && json {
                    print_result(json!({"bytes": bytes, "microseconds": microseconds}))?;
                } else if group.rank() == 0 {
                    let (kib, rate) = (bytes >> 10, bytes as f64 / microseconds / 1e3);
                    print_result(format!("{kib:>6} KiB {microseconds:>10.1} µs {rate:>7.2} GB/s"))?;
                }
            }
            Ok(())
        },
    )
}

/// Seconds a call, as the slowest rank saw it.
fn time_all_reduce(group: &ProcessGroup, bytes: usize) -> isotrain::Result<f64> {
    let mut values =
        Tensor::f_full([bytes as i64 / 4], group.rank() as f64 + 1.0, (Kind::Float, Device::Cpu))?;
    group.all_reduce(&mut values, ReduceOp::Sum)?;
    let expected = (1..=group.world_size()).sum::<usize>() as f64;
    if values.f_ne(expected)?.f_any()?.f_int64_value(&[])? != 0 {
        return Err(isotrain::Error::other(format!("the sum of {bytes} bytes is wrong")));
    }
    // Repeated sums of anything else would overflow.
    let mut values = values.f_zero_()?;
    let mut time = |calls: u64| -> isotrain::Result<f64> {
        group.barrier()?;
        let start = Instant::now();
        (0..calls).try_for_each(|_| group.all_reduce(&mut values, ReduceOp::Sum))?;
        let mut seconds = [start.elapsed().as_secs_f64() / calls as f64];
        group.host().all_reduce(&mut seconds, ReduceOp::Max)?;
        Ok(seconds[0])
    };
    let calls = ((BATCH_TIME.as_secs_f64() / time(5)?) as u64).clamp(3, 100_000);
    let mut times = (0..BATCHES).map(|_| time(calls)).collect::<isotrain::Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[BATCHES / 2])
}
