//! The `isotrain` command. Results go to standard output, and messages to standard error.
//!
//! Each command has a module with its `Args` and `run`. Those that need no libtorch are in the
//! crate `isotrain-commands`. `train` runs again as each rank, and finds the settled recipe through
//! `run_folder`.

mod bench;
mod device;
mod doctor;
mod eval;
mod export;
mod predict;
mod run_folder;
mod sample;
mod train;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use isotrain::{Failure, Launcher, ProcessGroup};
use isotrain_commands::hosts::{self, Hosts};
use isotrain_commands::{
    Outcome, completions, cores, data, diff, init, launch, messages, openmmlab, parse_nproc,
    print_line, print_result, report, require_ending, resize, rewind, show, usage_error, verify,
    weights, with_hint_at_set,
};
use isotrain_recipes::{Run, TaskName};

/// Data-parallel training with the same weights, bit for bit, on any number of processes.
#[derive(Parser)]
#[command(name = "isotrain", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Train the model of a recipe or an OpenMMLab config, or resume that run
    Train(train::Args),
    /// Copy a shipped recipe to a file, to edit it
    Init(init::Args),
    /// Run a Python script on several processes
    Launch(launch::Args),
    /// Score a run's weights on the validation data
    Eval(eval::Args),
    /// Classify images, read their text or find objects in them, with a run's weights
    Predict(predict::Args),
    /// Draw a grid of images from a GAN's run
    Sample(sample::Args),
    /// Replay a run, and check that it gives the recorded bits
    Verify(verify::Args),
    /// Name the first step at which two runs differ
    Diff(diff::Args),
    /// Take a run back to a checkpoint, and skip some batches when it resumes
    Rewind(rewind::Args),
    /// Change the number of processes of a running job
    Resize(resize::Args),
    /// Write an HTML page about one or more runs
    Report(report::Args),
    /// Write a run's model for timm, and from there ONNX, or for mmcv
    Export(export::Args),
    /// Inspect, convert or fetch weights
    #[command(subcommand)]
    Weights(weights::Task),
    /// Check or look at a recipe's data
    #[command(subcommand)]
    Data(data::Task),
    /// Measure a part of the engine
    #[command(subcommand)]
    Bench(bench::Benchmark),
    /// Show versions, devices and the launcher, and check that ranks reach each other
    Doctor(doctor::Args),
    /// Print a script with which a shell completes commands and flags
    Completions {
        /// The shell that will read it
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    let words = Vec::from_iter(std::env::args_os().skip(1));
    if let Some(outcome) = openmmlab::run_if_meant(&words) {
        return outcome.map_or_else(show, |()| 0).into();
    }
    let cli = Cli::try_parse().unwrap_or_else(|error| with_hint_at_set(error, &words).exit());
    messages::show_on_stderr();
    let outcome = match cli.command {
        Command::Train(args) => train::run(args),
        Command::Init(args) => init::run(&args),
        Command::Launch(args) => launch::run(&args),
        Command::Eval(args) => eval::run(&args),
        Command::Predict(args) => predict::run(&args),
        Command::Sample(args) => sample::run(&args),
        Command::Verify(args) => verify::run(&args),
        Command::Diff(args) => diff::run(&args),
        Command::Rewind(args) => rewind::run(&args),
        Command::Resize(args) => resize::run(&args),
        Command::Report(args) => report::run(&args),
        Command::Export(args) => export::run(&args),
        Command::Weights(task) => weights::run(&task),
        Command::Data(task) => data::run(&task),
        Command::Bench(benchmark) => bench::run(&benchmark),
        Command::Doctor(args) => doctor::run(&args),
        Command::Completions { shell } => completions::print(shell, Cli::command()),
    };
    outcome.map_or_else(show, |()| 0).into()
}

/// Joins a job of several hosts. Each rank does its own `read`, so that all hear of a mistake on
/// one host.
fn join<T>(
    hosts: &Hosts,
    launcher: &Launcher,
    read: impl Fn() -> Result<T, Failure>,
    work: impl FnOnce(T, &ProcessGroup) -> Outcome,
) -> Outcome {
    // Whoever starts hosts by hand should not have to start them all to learn of a typo.
    if hosts.are_started_by_hand()
        && let Err(mistake) = read()
    {
        tracing::warn!("{mistake}\nwaiting to tell the other hosts");
    }
    isotrain::launch_with(launcher, |group| work(read()?, &group))
}

/// Runs `work` in this process, whatever has launched it.
fn alone(work: impl FnOnce(ProcessGroup) -> Outcome) -> Outcome {
    isotrain::launch_with(&Launcher::new(1).ignore_outer_launcher(), work)
}

/// Refuses a flag that was given for a run of another task.
fn only_for<T>(task: TaskName, flag: &str, value: &Option<T>, run: &Run) -> Outcome {
    match run.recipe.task() {
        own if own == task || value.is_none() => Ok(()),
        own => Err(usage_error(format!("{flag} is for {task}, and this is a run of {own}"))),
    }
}
