//! `isotrain export`.

use std::path::PathBuf;

use clap::ValueEnum;
use isotrain_recipes::{ExportFormat, Run, Weights};

use crate::{Outcome, print_result};

#[derive(clap::Args)]
pub struct Args {
    /// A folder that `isotrain train` wrote
    run_dir: PathBuf,
    /// What to write
    #[arg(long)]
    format: Format,
    /// The folder or the file to write
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
    /// last, best, ema, or the path of a checkpoint or a file of weights
    #[arg(long, default_value = "last")]
    weights: Weights,
    /// Replace an earlier export
    #[arg(long)]
    force: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    /// A folder with model.safetensors and config.json
    Timm,
    /// A .pth file with state_dict and meta
    Mmcv,
}

pub fn run(Args { run_dir, format, out, weights, force }: &Args) -> Outcome {
    let format = match format {
        Format::Timm => ExportFormat::Timm,
        Format::Mmcv => ExportFormat::Mmcv,
    };
    let run = Run::open(run_dir, &[])?;
    isotrain_recipes::export(&run, weights, format, out, *force)?;
    tracing::info!("{}", run.describe_weights(weights));
    print_result(format!("export: {}", out.display()))
}
