//! `isotrain rewind`.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use isotrain_comm::wording::shown;
use isotrain_core::run::{Rewound, rewind};

use crate::verify::{name_steps, parse_steps};
use crate::{Outcome, print_result};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("what").required(true).multiple(true).args(["to", "skip"]))]
pub struct Args {
    /// The folder of a run that is not training
    run_dir: PathBuf,
    /// The step of the checkpoint to go back to [default: the last before the skipped steps]
    #[arg(long, value_name = "STEP")]
    to: Option<u64>,
    /// Steps whose batches are to be skipped, as in 1200-1250. It may be given several times
    #[arg(long, value_name = "RANGE", value_parser = parse_closed_range)]
    skip: Vec<RangeInclusive<u64>>,
}

fn parse_closed_range(text: &str) -> Result<RangeInclusive<u64>, &'static str> {
    let steps = parse_steps(text)?;
    if *steps.end() < u64::MAX { Ok(steps) } else { Err("the range needs a last step") }
}

pub fn run(args: &Args) -> Outcome {
    let Rewound { step, set_aside, cancelled } = rewind(&args.run_dir, args.to, &args.skip)?;
    print_result(format!(
        "rewound to step {step}, and moved what came later to {}",
        shown(set_aside)
    ))?;
    for steps in &args.skip {
        print_result(format!("skipping {}", name_steps(steps)))?;
    }
    for steps in &cancelled {
        tracing::warn!(
            "no longer skipping {}: to keep that, rewind with this range too",
            name_steps(steps)
        );
    }
    print_result("run the job's own command again to go on")
}
