//! The `isotrain` command of an installation without the recipes' engine.

use std::ffi::OsString;

use clap::{CommandFactory, Parser, Subcommand};

use crate::{
    again, completions, data, diff, doctor, init, launch, messages, openmmlab, report, resize,
    rewind, show, usage_error, verify, weights, with_hint_at_set,
};

/// The commands that run a built-in model.
const ENGINE_COMMANDS: [&str; 6] = ["train", "eval", "predict", "sample", "export", "bench"];

/// Data-parallel training with the same weights, bit for bit, on any number of processes.
#[derive(Parser)]
#[command(name = "isotrain", bin_name = "isotrain", version)]
#[command(after_help = "train takes an OpenMMLab config: see `isotrain train CONFIG.py --help`. \
    eval and export take the folder of such a run, and export that of any Python run.\n\n\
    With a recipe, train, eval, predict, sample, export and bench need the recipes' engine, \
    which this installation lacks. Run one to see how to get it.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a Python script on several processes
    Launch(launch::Args),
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
    /// Inspect, convert or fetch weights
    #[command(subcommand)]
    Weights(weights::Task),
    /// Check or look at a recipe's data
    #[command(subcommand)]
    Data(data::Task),
    /// Copy a shipped recipe to a file, to edit it
    Init(init::Args),
    /// Show versions, devices and the launcher, and check that ranks reach each other
    Doctor {
        /// The device to check: cpu, cuda, mps, npu, mlu or auto, with or without :INDEX
        #[arg(long, value_name = "D", default_value = "cpu")]
        device: String,
        #[command(flatten)]
        args: doctor::Args,
    },
    /// Print a script with which a shell completes commands and flags
    Completions {
        /// The shell that will read it
        shell: clap_complete::Shell,
    },
}

/// Runs a command line without the program's name, and returns the exit status.
///
/// `without_engine` says why the recipes' engine is missing, and how to get it.
pub fn main(args: &[OsString], without_engine: &str) -> u8 {
    again::note_in_python(args);
    if let Some(outcome) = openmmlab::run_if_meant(args) {
        return outcome.map_or_else(show, |()| 0);
    }
    let named = args.iter().find(|word| *word != "help").and_then(|word| word.to_str());
    if let Some(command) = named.filter(|command| ENGINE_COMMANDS.contains(command)) {
        let of_configs = match command {
            "train" => "\nhint: an OpenMMLab config needs none: `isotrain train CONFIG.py --help`",
            _ => "",
        };
        return show(usage_error(format!(
            "`isotrain {command}` needs the recipes' engine, {without_engine}{of_configs}"
        )));
    }
    let words = ["isotrain".into()].into_iter().chain(args.iter().cloned());
    let cli =
        Cli::try_parse_from(words).unwrap_or_else(|error| with_hint_at_set(error, args).exit());
    messages::show_on_stderr();
    let outcome = match cli.command {
        Command::Launch(args) => launch::run(&args),
        Command::Verify(args) => verify::run(&args),
        Command::Diff(args) => diff::run(&args),
        Command::Rewind(args) => rewind::run(&args),
        Command::Resize(args) => resize::run(&args),
        Command::Report(args) => report::run(&args),
        Command::Weights(task) => weights::run(&task),
        Command::Data(task) => data::run(&task),
        Command::Init(args) => init::run(&args),
        Command::Doctor { device, args } => doctor::run_in_python(&args, &device),
        Command::Completions { shell } => completions::print(shell, Cli::command()),
    };
    outcome.map_or_else(show, |()| 0)
}
