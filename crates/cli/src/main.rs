//! The `isotrain` command. Results go to standard output, and messages to standard error.
//!
//! Each command has a module with its `Args` and `run`, and `hosts` and `device` are shared flags.
//! `train` runs again as each rank, and finds the settled recipe through `run_folder`.

mod bench;
mod completions;
mod data;
mod device;
mod doctor;
mod eval;
mod export;
mod hosts;
mod init;
mod launch;
mod messages;
mod predict;
mod report;
mod run_folder;
mod sample;
mod train;
mod weights;

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{CommandFactory, Parser, Subcommand};
use isotrain::{Failure, Launcher, ProcessGroup};
use isotrain_recipes::{Run, TaskName};

type Outcome = Result<(), Failure>;

/// The exit status for a wrong command line or recipe, which clap uses too.
const USAGE: u8 = 2;

/// Data-parallel training with the same weights, bit for bit, on any number of processes.
#[derive(Parser)]
#[command(name = "isotrain", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Train the model of a recipe, or resume that run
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
    let cli = Cli::try_parse().unwrap_or_else(|error| with_hint_at_set(error).exit());
    messages::show_on_stderr();
    let outcome = match cli.command {
        Command::Train(args) => train::run(&args),
        Command::Init(args) => init::run(&args),
        Command::Launch(args) => launch::run(&args),
        Command::Eval(args) => eval::run(&args),
        Command::Predict(args) => predict::run(&args),
        Command::Sample(args) => sample::run(&args),
        Command::Report(args) => report::run(&args),
        Command::Export(args) => export::run(&args),
        Command::Weights(task) => weights::run(&task),
        Command::Data(task) => data::run(&task),
        Command::Bench(benchmark) => bench::run(&benchmark),
        Command::Doctor(args) => doctor::run(&args),
        Command::Completions { shell } => completions::print(shell, Cli::command()),
    };
    outcome.map_or_else(show, |()| ExitCode::SUCCESS)
}

/// Other trainers take as flags or arguments what are a recipe's keys here.
fn with_hint_at_set(mut error: clap::Error) -> clap::Error {
    let typed = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
    let is_like = |flag: &ContextValue| flag.to_string().chars().take(3).eq(typed.chars().take(3));
    let takes_keys = std::env::args_os()
        .nth(1)
        .is_some_and(|command| ["train", "eval", "data"].iter().any(|name| command == *name));
    if error.kind() == ErrorKind::UnknownArgument
        && takes_keys
        && !error.get(ContextKind::SuggestedArg).is_some_and(is_like)
    {
        let hint = match &*typed {
            "--resume" => "the same command resumes by itself",
            _ => {
                "a recipe's values are changed with --set, as in --set data.root=PHOTOS --set train.epochs=10"
            }
        };
        error.remove(ContextKind::SuggestedArg);
        error.remove(ContextKind::Usage);
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![hint.into()]));
    }
    error
}

fn show(failure: Failure) -> ExitCode {
    let label = if failure.exit_code() == isotrain::INTERRUPTED { "" } else { "error: " };
    let _ = writeln!(std::io::stderr(), "{}{label}{failure}", messages::clear_line());
    failure.exit_code().into()
}

/// Runs `work` in this process, whatever has launched it.
fn alone(work: impl FnOnce(ProcessGroup) -> Outcome) -> Outcome {
    isotrain::launch_with(&Launcher::new(1).ignore_outer_launcher(), work)
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

fn usage_error(problem: impl ToString) -> Failure {
    Failure::new(problem.to_string()).with_exit_code(USAGE)
}

/// Refuses a flag that was given for a run of another task.
fn only_for<T>(task: TaskName, flag: &str, value: &Option<T>, run: &Run) -> Outcome {
    match run.recipe.task() {
        own if own == task || value.is_none() => Ok(()),
        own => Err(usage_error(format!("{flag} is for {task}, and this is a run of {own}"))),
    }
}

/// Keeps a mistyped path from replacing a file of another kind.
fn require_ending(flag: &str, path: &Path, ending: &str) -> Outcome {
    match path.extension().is_some_and(|found| found.eq_ignore_ascii_case(ending)) {
        true => Ok(()),
        false => {
            Err(usage_error(format!("{flag} must end in .{ending}, and is {}", path.display())))
        }
    }
}

/// Prints a line of results. A reader that has left, such as `head`, is no failure.
fn print_result(line: impl std::fmt::Display) -> Outcome {
    match writeln!(std::io::stdout(), "{line}") {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(Failure::new(format!("cannot print the result: {error}")))
        }
        _ => Ok(()),
    }
}

fn parse_nproc(text: &str) -> Result<usize, String> {
    let most = isotrain::comm::MAX_RANKS;
    text.parse()
        .ok()
        .filter(|nproc| (1..=most).contains(nproc))
        .ok_or(format!("expected a number from 1 to {most}"))
}
