//! `isotrain resize`.

use std::path::PathBuf;

use crate::{Outcome, parse_nproc, print_result};

#[derive(clap::Args)]
pub struct Args {
    /// The folder of a run that is training, and was started with --min-nproc
    run_dir: PathBuf,
    /// The new number of processes
    #[arg(long, value_name = "N", value_parser = parse_nproc)]
    nproc: usize,
}

pub fn run(args: &Args) -> Outcome {
    isotrain_comm::resize(&args.run_dir, args.nproc)?;
    print_result(format!("the job has {}", isotrain_comm::wording::count(args.nproc, "rank")))
}
