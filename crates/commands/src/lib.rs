//! The commands that need no built-in model, and so no libtorch.
//!
//! The `isotrain` binary adds the others to them. The Python package runs them alone, through
//! [`portable`]. Each command has a module with its `Args` and `run`. Results go to standard output,
//! and messages to standard error.

// The doc comments of the arguments are the command's help.
#![allow(missing_docs)]

pub mod again;
pub mod check;
pub mod completions;
pub mod data;
pub mod diff;
pub mod doctor;
pub mod hosts;
pub mod init;
pub mod launch;
pub mod messages;
pub mod openmmlab;
pub mod portable;
pub mod recovery;
pub mod report;
pub mod resize;
pub mod rewind;
pub mod trial;
pub mod verify;
pub mod weights;

use std::io::{IsTerminal, Write};
use std::path::Path;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::error::{ContextKind, ContextValue, ErrorKind};
use isotrain_comm::Failure;
use isotrain_comm::wording::{for_terminal, on_one_line};

pub type Outcome = Result<(), Failure>;

/// The exit status for a wrong command line or recipe, which clap uses too.
const USAGE: u8 = 2;

/// Other trainers take as flags or arguments what are a recipe's keys here.
pub fn with_hint_at_set(mut error: clap::Error, args: &[std::ffi::OsString]) -> clap::Error {
    let typed = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
    let is_like = |flag: &ContextValue| flag.to_string().chars().take(3).eq(typed.chars().take(3));
    let takes_keys = args
        .first()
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

/// Prints a failure, unless it has no message, and returns its exit status.
pub fn show(failure: Failure) -> u8 {
    if failure.to_string().is_empty() {
        return failure.exit_code();
    }
    let label = if failure.exit_code() == Failure::INTERRUPTED { "" } else { "error: " };
    let _ = writeln!(std::io::stderr(), "{}{label}{failure}", messages::clear_line());
    failure.exit_code()
}

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

pub fn usage_error(problem: impl ToString) -> Failure {
    Failure::new(problem.to_string()).with_exit_code(USAGE)
}

/// Keeps a mistyped path from replacing a file of another kind.
pub fn require_ending(flag: &str, path: &Path, ending: &str) -> Outcome {
    if path.extension().is_some_and(|found| found.eq_ignore_ascii_case(ending)) {
        return Ok(());
    }
    Err(usage_error(format!("{flag} must end in .{ending}, and is {}", path.display())))
}

/// Prints a line of results. A reader that has left, such as `head`, is no failure.
pub fn print_result(line: impl std::fmt::Display) -> Outcome {
    print_unchanged(for_terminal(&line.to_string()))
}

/// The same for a line with users' names in it, whose own line breaks must not show as such.
pub fn print_line(line: impl AsRef<str>) -> Outcome {
    print_unchanged(on_one_line(line.as_ref()))
}

/// The same for data that another program will read, whose control characters stay in a pipe or a file.
pub fn print_data(text: &str) -> Outcome {
    if std::io::stdout().is_terminal() { print_result(text) } else { print_unchanged(text) }
}

/// Takes an argument that may hold a path which is not UTF-8.
pub fn any_text() -> impl TypedValueParser<Value = String> {
    OsStringValueParser::new().map(isotrain_recipe_core::path_text::encode)
}

fn print_unchanged(line: impl std::fmt::Display) -> Outcome {
    match writeln!(std::io::stdout(), "{line}") {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(Failure::new(format!("cannot print the result: {error}")))
        }
        _ => Ok(()),
    }
}

pub fn parse_nproc(text: &str) -> Result<usize, String> {
    let most = isotrain_comm::MAX_RANKS;
    text.parse()
        .ok()
        .filter(|nproc| (1..=most).contains(nproc))
        .ok_or(format!("expected a number from 1 to {most}"))
}
