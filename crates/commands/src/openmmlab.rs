//! `isotrain train CONFIG.py`, and `eval` and `export` for runs that Python has trained.
//!
//! These have other flags than a recipe's commands. They are checked here, and the Python package
//! gets them as JSON.

use std::ffi::OsString;
use std::path::Path;

use clap::{Parser, Subcommand};
use isotrain_core::file_names::{CONFIG_RUN_FILE, RUN_FILE};
use isotrain_recipe_core::RECIPE_FILE;
use serde::Serialize;
use serde_json::json;

use crate::check::VerifyingFlags;
use crate::hosts::{Hosts, parse_time};
use crate::recovery::RecoveryFlags;
use crate::{Outcome, again, launch, messages, parse_nproc, trial, usage_error};

#[derive(Parser)]
#[command(name = "isotrain", bin_name = "isotrain")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand, Serialize)]
#[serde(tag = "command", rename_all = "snake_case")]
enum Command {
    /// Train an OpenMMLab config of either generation, or resume that run
    Train(Box<Train>),
    /// Score a config's run on its validation data
    Eval(Eval),
    /// Write a Python run's weights for mmcv and mmengine
    Export(Export),
}

#[derive(clap::Args, Serialize)]
struct Train {
    /// A config file of mmengine or mmcv
    #[arg(value_name = "CONFIG.py")]
    config: String,
    /// The number of GPUs that the config was written for. It decides the result, and --nproc does not [default: what the config implies]
    #[arg(long, value_name = "N", value_parser = parse_nproc)]
    shards: Option<usize>,
    /// Processes to train on, on this host. The result is the same on any number [default: 1]
    #[arg(long, value_name = "N", value_parser = parse_nproc)]
    #[serde(skip)]
    nproc: Option<usize>,
    /// The run's folder. If it holds this run, the run is resumed [default: work_dirs/CONFIG]
    #[arg(long, value_name = "DIR", visible_alias = "out")]
    work_dir: Option<String>,
    /// Replace values of the config, as in --cfg-options train_cfg.max_epochs=10
    #[arg(long, value_name = "KEY=VALUE", num_args = 1.., aliases = ["options", "set"])]
    cfg_options: Vec<String>,
    /// Go on from a checkpoint that upstream's runner wrote [default: the folder's last]
    #[arg(long, value_name = "FILE.pth", num_args = 0..=1, default_missing_value = "auto", visible_aliases = ["resume-from", "auto-resume"])]
    resume: Option<String>,
    /// Start from these weights
    #[arg(long, value_name = "FILE.pth")]
    load_from: Option<String>,
    /// Train in mixed precision
    #[arg(long)]
    amp: bool,
    /// Scale the learning rate by the batch size of all shards together
    #[arg(long)]
    auto_scale_lr: bool,
    /// Do not validate
    #[arg(long)]
    no_validate: bool,
    /// Validate a config of mmaction2 0.x, which by default does not
    #[arg(long, conflicts_with = "no_validate")]
    validate: bool,
    /// The random seed [default: the config's, or 0]
    #[arg(long, value_name = "N")]
    seed: Option<u32>,
    #[command(flatten)]
    engine: Engine,
    #[command(flatten)]
    verifying: VerifyingFlags,
    #[command(flatten)]
    #[serde(skip)]
    _without_effect: WithoutEffect,
    #[command(flatten)]
    #[serde(skip)]
    recovery: RecoveryFlags,
    #[command(flatten)]
    #[serde(skip)]
    hosts: Hosts,
}

/// The keys of a config's `isotrain` dict.
#[derive(clap::Args, Serialize)]
#[command(next_help_heading = "Engine")]
struct Engine {
    /// Where the model computes: cpu, cuda, mps, npu, mlu or auto [default: auto]
    #[arg(long, value_name = "D")]
    device: Option<String>,
    /// Threads that each process computes with. The result depends on them [default: 1]
    #[arg(long, value_name = "N", value_parser = parse_nproc)]
    threads: Option<usize>,
    /// Use isotrain's faster CPU kernels, which round differently from torch's
    #[arg(long)]
    fast_kernels: bool,
    /// Split the optimizer's state and work over the processes (ZeRO-1). The result is the same
    #[arg(long)]
    split_optimizer: bool,
    /// Allow GPU kernels that do not repeat their bits, as some models need
    #[arg(long, conflicts_with = "deterministic")]
    nondeterministic: bool,
    /// Steps between isotrain's own checkpoints [default: an epoch, or 1000]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    checkpoint_every: Option<u32>,
    /// Save and stop after this time, such as 4h
    #[arg(long, value_name = "TIME", value_parser = parse_seconds)]
    time_limit: Option<f64>,
    /// Resume although the shards have changed, which changes the result
    #[arg(long = "reshard")]
    allow_reshard: bool,
    /// Resume although the data has changed or moved
    #[arg(long = "new-data")]
    allow_new_data: bool,
}

/// Upstream's flags for what isotrain always does, or decides for itself.
#[derive(clap::Args)]
struct WithoutEffect {
    #[arg(long, hide = true)]
    deterministic: bool,
    #[arg(long, hide = true, alias = "diff_seed")]
    diff_seed: bool,
    #[arg(long, hide = true)]
    no_pin_memory: bool,
    #[arg(long, hide = true)]
    no_persistent_workers: bool,
    #[arg(long, hide = true, value_parser = ["none", "pytorch", "slurm", "mpi"])]
    launcher: Option<String>,
    #[arg(long, hide = true, alias = "local_rank")]
    local_rank: Option<usize>,
    #[arg(long, hide = true, aliases = ["gpu-id", "gpu-ids"], value_parser = refuse_gpus)]
    gpus: Option<usize>,
}

#[derive(clap::Args, Serialize)]
struct Eval {
    /// A folder that `isotrain train CONFIG.py` wrote
    run_dir: String,
    /// last, best, or the path of a .pth or a file of weights
    #[arg(long, default_value = "last")]
    weights: String,
    /// Processes to use [default: 1]
    #[arg(long, value_name = "N", value_parser = parse_nproc)]
    #[serde(skip)]
    nproc: Option<usize>,
    /// Replace values of the run's config
    #[arg(long, value_name = "KEY=VALUE", num_args = 1.., alias = "set")]
    cfg_options: Vec<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Where the model computes: cpu, cuda, mps, npu, mlu or auto [default: auto]
    #[arg(long, value_name = "D")]
    device: Option<String>,
    #[command(flatten)]
    #[serde(skip)]
    hosts: Hosts,
}

#[derive(clap::Args, Serialize)]
struct Export {
    /// The folder of a Python script's or a config's run
    run_dir: String,
    /// What to write: a .pth file with state_dict and meta
    #[arg(long, value_parser = ["mmcv"])]
    format: String,
    /// The file to write
    #[arg(long, value_name = "PATH")]
    out: String,
    /// last, best, ema, or the path of a checkpoint or a file of weights
    #[arg(long, default_value = "last")]
    weights: String,
    /// Replace an earlier export
    #[arg(long)]
    force: bool,
}

fn parse_seconds(text: &str) -> Result<f64, &'static str> {
    parse_time(text).map(|time| time.as_secs_f64())
}

fn refuse_gpus(_: &str) -> Result<usize, &'static str> {
    Err("say how many GPUs the job is for with --shards, and choose one with --device cuda:INDEX")
}

/// Runs a command line, without the program's name, if it names a config or a Python run.
pub fn run_if_meant(words: &[OsString]) -> Option<Outcome> {
    let (command, rest) = words.split_first()?;
    let is_meant = match command.to_str()? {
        "train" => rest.iter().any(is_config),
        "eval" => rest.iter().any(|word| Path::new(word).join(CONFIG_RUN_FILE).exists()),
        "export" => rest.iter().map(Path::new).any(is_python_run),
        _ => false,
    };
    is_meant.then(|| {
        let cli = Cli::parse_from(["isotrain".into()].into_iter().chain(words.iter().cloned()));
        messages::show_on_stderr();
        run(&cli.command)
    })
}

/// A value of `--set` may end in `.py` too.
fn is_config(word: &OsString) -> bool {
    let path = Path::new(word);
    path.extension().is_some_and(|ending| ending == "py")
        && (path.is_file() || !word.as_encoded_bytes().contains(&b'='))
}

fn is_python_run(folder: &Path) -> bool {
    folder.join(RUN_FILE).exists() && !folder.join(RECIPE_FILE).exists()
}

fn run(command: &Command) -> Outcome {
    let python_args = |hosts: Option<&Hosts>| {
        let request = json!({"flags": command, "init": hosts.map(Hosts::python_settings)});
        ["-u", "-m", "isotrain._openmmlab", &request.to_string()].map(OsString::from)
    };
    let (hosts, nproc, recovery) = match command {
        Command::Train(train) if !Path::new(&train.config).is_file() => {
            return Err(usage_error(format!("there is no config {}", train.config)));
        }
        Command::Train(train) => {
            if let Some(outcome) = train.verifying.check_if_asked(&train.hosts) {
                return outcome;
            }
            train
                .work_dir
                .iter()
                .try_for_each(|own| again::keep_instruction_sets(own.as_ref(), &train.hosts))?;
            (&train.hosts, trial::nproc(train.nproc)?, &train.recovery)
        }
        Command::Eval(eval) => (&eval.hosts, eval.nproc, &RecoveryFlags::default()),
        Command::Export(_) => return launch::become_python(python_args(None)),
    };
    match hosts.outer_launcher(nproc)? {
        Some(outer) => recovery
            .refuse_under(&outer)
            .and_then(|()| launch::become_python(python_args(Some(hosts)))),
        None => {
            let launcher = recovery.apply_to(hosts.launcher(nproc.unwrap_or(1)));
            launch::run_python(launcher, python_args(Some(hosts)))
        }
    }
}
