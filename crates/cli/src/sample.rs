//! `isotrain sample`.

use std::path::PathBuf;

use isotrain_recipes::{Run, Weights};

use crate::{Outcome, print_result, require_ending};

#[derive(clap::Args)]
pub struct Args {
    /// A folder that `isotrain train` wrote
    run_dir: PathBuf,
    /// The picture to write
    #[arg(long, value_name = "FILE.png")]
    out: PathBuf,
    /// How many images the grid has
    #[arg(long, value_name = "N", default_value = "64", value_parser = clap::value_parser!(u16).range(1..=4096))]
    count: u16,
    /// Decides the images. With 0, they are those of each epoch's grid
    #[arg(long, value_name = "S", default_value = "0")]
    seed: u64,
    /// last, ema, or the path of a checkpoint or a file of weights [default: ema if the run has it, or else last]
    #[arg(long)]
    weights: Option<Weights>,
}

pub fn run(args: &Args) -> Outcome {
    require_ending("--out", &args.out, "png")?;
    let run = Run::open(&args.run_dir, &[])?;
    crate::alone(|_| {
        let grid =
            isotrain_recipes::sample(&run, args.weights.as_ref(), args.count.into(), args.seed);
        isotrain::files::write_atomically(&args.out, &grid?)?;
        print_result(format!("samples: {}", args.out.display()))
    })
}
