//! `isotrain bench`.

use std::error::Error;
use std::time::{Duration, Instant};

use isotrain::tch::{Device, Kind, Tensor};
use isotrain::{Failure, ProcessGroup, ReduceOp};
use serde_json::json;

use crate::{parse_nproc, print_result};

const SIZES: [usize; 6] = [1 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 25 << 20];
/// Each size is timed in this many batches of calls, and the median batch counts.
const BATCHES: usize = 9;
const BATCH_TIME: Duration = Duration::from_millis(20);

#[derive(clap::Subcommand)]
pub enum Benchmark {
    /// Time the sum of an f32 tensor over processes, from 1 KiB to 25 MiB
    Allreduce {
        /// The number of processes
        #[arg(long, value_name = "N", default_value = "2", value_parser = parse_nproc)]
        nproc: usize,
        /// Print one JSON object a size
        #[arg(long)]
        json: bool,
    },
}

pub fn run(&Benchmark::Allreduce { nproc, json }: &Benchmark) -> Result<(), Failure> {
    isotrain::launch(nproc, |group| -> Result<(), Box<dyn Error>> {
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
    })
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
