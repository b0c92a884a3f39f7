//! `isotrain verify`, and `isotrain launch --verify`.

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::process::Command;

use isotrain_comm::Failure;
use isotrain_comm::wording::{count, shown};
use isotrain_core::file_names::CONFIG_RUN_FILE;
use isotrain_core::machine::spell_variables;
use isotrain_core::trial::{self, Request};
use isotrain_recipe_core::RECIPE_FILE;

use crate::trial::Scratch;
use crate::{Outcome, again, parse_nproc, print_result, usage_error};

#[derive(clap::Args)]
pub struct Args {
    /// The run's folder. Nothing in it changes
    run_dir: PathBuf,
    /// Processes to replay on. The result is the same on any number [default: as for train]
    #[arg(long, value_name = "N", value_parser = parse_nproc, conflicts_with = "program")]
    nproc: Option<usize>,
    /// Where the model computes [default: where it was trained]
    #[arg(long, value_name = "D", conflicts_with = "program")]
    device: Option<String>,
    /// Replace a value of the run's recipe or config, as for data that has moved
    #[arg(long = "set", value_name = "KEY=VALUE", conflicts_with = "program")]
    overrides: Vec<OsString>,
    #[command(flatten)]
    replay: ReplayFlags,
    /// The command that trains the run, if it is a program of your own
    #[arg(last = true, value_name = "PROGRAM")]
    program: Vec<OsString>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Replay")]
pub struct ReplayFlags {
    /// The steps to verify, as in 120, 100-200 or 100-. The replay begins at the last checkpoint before them [default: all]
    #[arg(long, value_name = "RANGE", value_parser = parse_steps, visible_alias = "step")]
    steps: Option<RangeInclusive<u64>>,
    /// Write each shard's batch of those steps into this folder
    #[arg(long, value_name = "DIR", requires = "steps")]
    write_batches: Option<PathBuf>,
    /// Enter Python's debugger before the first of those steps, on one process
    #[arg(long, requires = "steps")]
    pdb: bool,
}

/// An open end is `u64::MAX`.
pub(crate) fn parse_steps(text: &str) -> Result<RangeInclusive<u64>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let last = if last.is_empty() { Ok(u64::MAX) } else { last.parse() };
    match (first.parse(), last) {
        (Ok(first @ 1..), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("expected a step or a range of steps, counted from 1, such as 120 or 100-200"),
    }
}

pub(crate) fn name_steps(steps: &RangeInclusive<u64>) -> String {
    match (steps.start(), steps.end()) {
        (first, last) if first == last => format!("step {first}"),
        (first, last) => format!("steps {first} to {last}"),
    }
}

/// Reads like `8 fingerprints and 1 checkpoint`.
pub(crate) fn count_matches(steps: u64, checkpoints: usize) -> String {
    format!("{} and {}", count(steps as usize, "fingerprint"), count(checkpoints, "checkpoint"))
}

pub(crate) fn warn_of_incomparable_checkpoints(steps: &[u64]) {
    for step in steps {
        tracing::warn!(
            "the checkpoints of step {step} cannot be compared: a validation or an epoch's end came between the two, and they differ"
        );
    }
}

impl ReplayFlags {
    pub fn are_given(&self) -> bool {
        self.steps.is_some()
    }

    /// Without a `source`, the program names the run's folder.
    pub(crate) fn replay(
        &self,
        source: Option<&Path>,
        program: impl FnOnce(&Path) -> Result<Command, Failure>,
    ) -> Outcome {
        let request = Request {
            from: self.steps.as_ref().map(|steps| *steps.start()),
            to: self.steps.as_ref().map(|steps| *steps.end()).filter(|&last| last < u64::MAX),
            nproc: self.pdb.then_some(1),
            pauses: self.pdb,
            ..Request::default()
        };
        let first = request.from.unwrap_or(1);
        let scratch = Scratch::new(request, source, self.write_batches.as_deref())?;
        let mut command = program(&scratch.trial.work_dir())?;
        if let Some(folder) = &self.write_batches {
            let cannot = |error| usage_error(format!("cannot make {}: {error}", shown(folder)));
            std::fs::create_dir_all(folder).map_err(cannot)?;
        }
        if let Some(source) = source {
            let variables = again::variables_of_step(source, first);
            again::set_variables(&mut command, &variables);
            if !variables.is_empty() {
                tracing::info!(
                    "replaying with {}, to round as the run did",
                    spell_variables(&variables)
                );
            }
        }
        let outcome = scratch.run(&mut command, false)?;
        conclude(
            &outcome.map_err(|end| end.into_failure("nothing was verified").with_exit_code(2))?,
        )
    }
}

fn conclude(outcome: &trial::Outcome) -> Outcome {
    let trial::Outcome { after, reached, steps_compared, checkpoints_compared, .. } = outcome;
    let matching = count_matches(*steps_compared, checkpoints_compared.len());
    if let Some(difference) = &outcome.difference {
        let machine = String::from_iter(outcome.machine.iter().map(|line| format!("\n  {line}")));
        return Err(Failure::new(format!(
            "the replay differs from the run at {difference}\n  before that, {matching} matched{machine}\nhint: usually {}",
            difference.causes()
        )));
    }
    if *steps_compared == 0 && checkpoints_compared.is_empty() {
        return Err(usage_error(
            "nothing was verified: these steps have no fingerprints and no checkpoint",
        ));
    }
    warn_of_incomparable_checkpoints(&outcome.incomparable_checkpoints);
    if outcome.last_compared < *reached {
        let unchecked = name_steps(&(outcome.last_compared + 1..=*reached));
        tracing::warn!("the run has nothing to compare with for {unchecked}");
    }
    let steps = name_steps(&(after + 1..=outcome.last_compared));
    print_result(format!(
        "verified: {steps}, on {}: {matching} match",
        count(outcome.ranks, "rank")
    ))?;
    // A replay from the start of a run that lacks some has a chain of its own.
    let head = outcome.fingerprint.as_ref().filter(|_| *steps_compared == reached - after);
    head.map_or(Ok(()), |head| print_result(format!("fingerprint: {head}")))
}

pub fn run(args: &Args) -> Outcome {
    let device = isotrain_core::run::device_of_run(&args.run_dir)?;
    args.replay.replay(Some(&args.run_dir), |work_dir| {
        if let [program, rest @ ..] = &args.program[..] {
            let mut command = Command::new(program);
            command.args(rest);
            return Ok(command);
        }
        let mut command = again::isotrain()?;
        command.arg("train").arg(args.run_dir.join(what_was_trained(&args.run_dir)?));
        command
            .arg("--out")
            .arg(work_dir)
            .args(["--device", args.device.as_ref().unwrap_or(&device)]);
        command.args(args.nproc.map(|nproc| format!("--nproc={nproc}")));
        command.args(args.overrides.iter().flat_map(|own| ["--set".as_ref(), own.as_os_str()]));
        Ok(command)
    })
}

/// The name of the run's own copy of its recipe or config.
fn what_was_trained(folder: &Path) -> Result<String, Failure> {
    if folder.join(RECIPE_FILE).is_file() {
        return Ok(RECIPE_FILE.into());
    }
    let record =
        isotrain_core::files::read_json::<serde_json::Value>(&folder.join(CONFIG_RUN_FILE));
    let config = record.ok().and_then(|record| record["config"].as_str().map(String::from));
    config.ok_or_else(|| {
        usage_error(format!(
            "{0} is the run of a program, which is needed to replay it\n\
             hint: isotrain launch --verify --nproc N SCRIPT, or isotrain verify {0} -- PROGRAM",
            shown(folder)
        ))
    })
}
