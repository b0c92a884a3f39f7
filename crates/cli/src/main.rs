//! The `isotrain` command. Results go to standard output, and messages to standard error.

mod bench;
mod messages;
mod run_folder;
mod train;

use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use isotrain::Failure;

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
    /// Train the model of a recipe
    Train(train::Args),
    /// Measure a part of the engine
    #[command(subcommand)]
    Bench(bench::Benchmark),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    messages::show_on_stderr();
    let outcome = match cli.command {
        Command::Train(args) => train::run(&args),
        Command::Bench(benchmark) => bench::run(&benchmark),
    };
    outcome.map_or_else(report, |()| ExitCode::SUCCESS)
}

fn report(failure: Failure) -> ExitCode {
    let _ = writeln!(std::io::stderr(), "error: {failure}");
    failure.exit_code().into()
}

fn usage_error(problem: impl ToString) -> Failure {
    Failure::new(problem.to_string()).with_exit_code(USAGE)
}

/// Prints a line of results. A reader that has left, such as `head`, is no failure.
fn print_result(line: impl std::fmt::Display) -> Result<(), Failure> {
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
