//! Starts the `isotrain` command again, in this process's place or as its child.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;

use isotrain_comm::{Failure, Launcher};
use isotrain_core::machine::{Variable, spell_variables};
use isotrain_core::run::Starts;

use crate::Outcome;

/// The arguments, if the Python package runs the command within its interpreter.
static IN_PYTHON: OnceLock<Vec<OsString>> = OnceLock::new();

pub(crate) fn note_in_python(args: &[OsString]) {
    IN_PYTHON.get_or_init(|| args.into());
}

/// The command, without arguments.
pub(crate) fn isotrain() -> Result<Command, Failure> {
    if IN_PYTHON.get().is_none() {
        let program = std::env::current_exe();
        return program
            .map(Command::new)
            .map_err(|error| Failure::new(format!("cannot find the command: {error}")));
    }
    let mut command = Command::new(crate::launch::python());
    command.args(["-c", "from _isotrain_start import main; main()"]);
    Ok(command)
}

/// The command, with this process's arguments.
pub(crate) fn this_command() -> Result<Command, Failure> {
    let mut command = isotrain()?;
    command.args(IN_PYTHON.get().cloned().unwrap_or_else(|| std::env::args_os().skip(1).collect()));
    Ok(command)
}

/// Gives `command` the instruction sets with which the run in `folder` computed a step, as far as
/// this machine has them. Returns what that changes.
pub(crate) fn match_instruction_sets(
    command: &mut Command,
    folder: &Path,
    step: u64,
) -> Vec<Variable> {
    let starts = Starts::read(folder);
    let machine = starts.of_step(step).and_then(|start| start.machines.first());
    let variables = machine.map(|machine| machine.variables_to_match()).unwrap_or_default();
    for (name, value) in &variables {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    variables
}

/// Starts this command anew, unless it has the instruction sets of the run that it will resume.
///
/// torch's libraries choose theirs once, and may have done so already.
pub fn keep_instruction_sets(folder: &Path) -> Outcome {
    if Launcher::started_this_process() || isotrain_core::trial::Trial::current()?.is_some() {
        return Ok(());
    }
    let mut command = this_command()?;
    let variables = match_instruction_sets(&mut command, folder, u64::MAX);
    // A run that has saved nothing starts anew, on any instruction sets.
    if variables.is_empty() || isotrain_core::run::identity_to_resume(folder).is_none() {
        return Ok(());
    }
    tracing::info!("going on with {}, to round as the run has so far", spell_variables(&variables));
    Err(Failure::new(format!("cannot start the command again: {}", command.exec())))
}
