//! `isotrain launch`.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use isotrain_comm::{Failure, Launcher};
use isotrain_core::run::AUDIT_VARIABLE;

use crate::check::VerifyingFlags;
use crate::hosts::Hosts;
use crate::recovery::RecoveryFlags;
use crate::verify::ReplayFlags;
use crate::{Outcome, again, parse_nproc, trial, usage_error};

/// The Python package's command sets it to its own interpreter.
const PYTHON_VARIABLE: &str = "ISOTRAIN_PYTHON";

#[derive(clap::Args)]
pub struct Args {
    /// Processes to start on this host
    #[arg(long, value_name = "N", value_parser = parse_nproc)]
    nproc: usize,
    #[command(flatten)]
    recovery: RecoveryFlags,
    /// Run SCRIPT as a module, as `python -m` does
    #[arg(short, long)]
    module: bool,
    /// A Python script, and its own arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "SCRIPT")]
    script: Vec<OsString>,
    #[command(flatten)]
    verifying: VerifyingFlags,
    /// Do not train. Replay the script's run, and check that it gives the recorded bits
    #[arg(long, conflicts_with = "check")]
    verify: bool,
    #[command(flatten)]
    replay: ReplayFlags,
    #[command(flatten)]
    hosts: Hosts,
}

pub fn run(args: &Args) -> Outcome {
    if let Some(outer) = args.hosts.outer_launcher(None)? {
        return Err(usage_error(format!(
            "this process is already {outer}\nhint: have that launcher start the script itself, or add --nnodes, --node-rank and --master"
        )));
    }
    let script = Path::new(&args.script[0]);
    if !args.module && !script.exists() {
        let is_number = script.to_str().is_some_and(|word| word.parse::<u64>().is_ok());
        let hint = if is_number { "\nhint: --check takes its steps as in --check=10" } else { "" };
        return Err(usage_error(format!("there is no script {}{hint}", script.display())));
    }
    if args.replay.are_given() && !args.verify {
        return Err(usage_error("--steps is for --verify. The script's own flags follow its name"));
    }
    if let Some(outcome) = args.verifying.check_if_asked(&args.hosts) {
        return outcome;
    }
    if args.verify && !trial::is_running() {
        args.hosts.refuse_several("--verify")?;
        return args.replay.replay(None, |_| again::this_command());
    }
    // Unbuffered, since ranks are killed when one fails.
    let flags = ["-u"].into_iter().chain(args.module.then_some("-m")).map(OsString::from);
    let nproc = trial::nproc(None)?.unwrap_or(args.nproc);
    let launcher = args.recovery.apply_to(args.hosts.launcher(nproc));
    let audits = args.verifying.audit_every.iter();
    let launcher = audits.fold(launcher, |own, steps| own.env(AUDIT_VARIABLE, steps.to_string()));
    run_python(launcher, flags.chain(args.script.iter().cloned()))
}

/// Starts the interpreter with these arguments, as each rank.
pub(crate) fn run_python(launcher: Launcher, args: impl IntoIterator<Item = OsString>) -> Outcome {
    // For any number of ranks, since threads change how a script's own computations round.
    let threads = env::var_os("OMP_NUM_THREADS").unwrap_or("1".into());
    launcher.env("OMP_NUM_THREADS", threads).args(args).run_program(python())
}

/// Replaces this process with the interpreter. It returns only if that fails.
pub(crate) fn become_python(args: impl IntoIterator<Item = OsString>) -> Outcome {
    let error = Command::new(python()).args(args).exec();
    Err(Failure::new(format!("cannot start Python: {error}")))
}

/// The interpreter that runs scripts.
pub(crate) fn python() -> OsString {
    env::var_os(PYTHON_VARIABLE).unwrap_or("python3".into())
}
