//! `isotrain train`.

use std::env;
use std::path::{Path, PathBuf};

use clap::ValueEnum;
use isotrain::{Failure, Launcher, ProcessGroup, WEIGHTS_FILE};
use isotrain_recipes::Recipe;

use crate::run_folder::RunFolder;
use crate::{parse_nproc, print_result, usage_error};

/// How the launcher tells its ranks what it has settled, so that none reads the recipe file again.
const RECIPE_VARIABLE: &str = "ISOTRAIN_RESOLVED_RECIPE";
const OUT_VARIABLE: &str = "ISOTRAIN_RESOLVED_OUT";

#[derive(clap::Args)]
pub struct Args {
    /// A TOML file, such as recipes/fashion-mnist.toml
    recipe: PathBuf,
    /// Processes to train on, which never changes the result [default: cores / train.threads, at most train.shards]
    #[arg(long, value_name = "N", value_parser = parse_nproc)]
    nproc: Option<usize>,
    /// The folder for the weights and the log [default: a new one under runs/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Replace a value of the recipe, as in --set train.epochs=10
    #[arg(long = "set", value_name = "KEY=VALUE")]
    overrides: Vec<String>,
    /// Where the model computes
    #[arg(long, value_name = "D", default_value = "cpu")]
    device: Device,
    /// How the processes exchange data
    #[arg(long, default_value = "shm")]
    backend: Backend,
}

#[derive(Clone, Copy, ValueEnum)]
enum Device {
    Cpu,
}

#[derive(Clone, Copy, ValueEnum)]
enum Backend {
    Shm,
}

pub fn run(args: &Args) -> Result<(), Failure> {
    let (Device::Cpu, Backend::Shm) = (args.device, args.backend);
    if Launcher::started_this_process() {
        return isotrain::launch(1, |group| {
            let resolved = env::var(RECIPE_VARIABLE).unwrap_or_default();
            let recipe = Recipe::from_toml(&resolved, &args.recipe, &[]).map_err(usage_error)?;
            train(&recipe, &group, Path::new(&env::var_os(OUT_VARIABLE).unwrap_or_default()))
        });
    }
    let mut recipe = Recipe::load(&args.recipe, &args.overrides).map_err(usage_error)?;
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let nproc = recipe.settle_ranks(args.nproc, cores).map_err(usage_error)?;
    let out =
        args.out.as_deref().map_or_else(|| RunFolder::fresh(&args.recipe), RunFolder::named)?;
    let launcher = Launcher::new(nproc)
        .env(RECIPE_VARIABLE, recipe.to_toml().map_err(usage_error)?)
        .env(OUT_VARIABLE, &out.path);
    isotrain::launch_with(&launcher, |group| train(&recipe, &group, &out.path))
}

fn train(recipe: &Recipe, group: &ProcessGroup, out: &Path) -> Result<(), Failure> {
    let validation = isotrain_recipes::train(recipe, group, out).map_err(|error| match error {
        isotrain::Error::Setting(problem) => usage_error(problem),
        other => Failure::new(other.to_string()),
    })?;
    if group.rank() != 0 {
        return Ok(());
    }
    if let Some(summary) = validation {
        print_result(format!("validation: {summary} on {} samples", summary.samples()))?;
    }
    print_result(format!("weights: {}", out.join(WEIGHTS_FILE).display()))
}
