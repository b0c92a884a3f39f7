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
use crate::hosts::Hosts;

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

/// What gives a process the instruction sets with which the run in `folder` computed a step, as far
/// as this machine has them.
pub(crate) fn variables_of_step(folder: &Path, step: u64) -> Vec<Variable> {
    let starts = Starts::read(folder);
    let machine = starts.of_step(step).and_then(|start| start.machines.first());
    machine.map(|machine| machine.variables_to_match()).unwrap_or_default()
}

pub(crate) fn set_variables(command: &mut Command, variables: &[Variable]) {
    for (name, value) in variables {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
}

/// Starts this command anew, unless it has the instruction sets of the run that it will resume.
///
/// torch's libraries choose theirs once, and may have done so already.
pub fn keep_instruction_sets(folder: &Path, hosts: &Hosts) -> Outcome {
    if Launcher::started_this_process() || isotrain_core::trial::Trial::current()?.is_some() {
        return Ok(());
    }
    let mut variables = variables_of_step(folder, u64::MAX);
    if hosts.is_part_of_a_job(None)? {
        // The user may have set it because another host cannot do more.
        variables.retain(|(name, _)| std::env::var_os(name).is_none());
    }
    // A run that has saved nothing starts anew, on any instruction sets.
    if variables.is_empty() || isotrain_core::run::identity_to_resume(folder).is_none() {
        return Ok(());
    }
    tracing::info!("going on with {}, to round as the run has so far", spell_variables(&variables));
    let mut command = this_command()?;
    set_variables(&mut command, &variables);
    Err(Failure::new(format!("cannot start the command again: {}", command.exec())))
}
