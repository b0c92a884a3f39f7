//! `--check`: tries the promises on a few steps of the user's own job.
//!
//! The job trains those steps as it was given. Each further trial replays them in another way.

mod traces;

use isotrain_comm::Failure;
use isotrain_comm::wording::count;
use isotrain_core::fingerprint::Difference;
use isotrain_core::trial::{self, Request};

use crate::hosts::Hosts;
use crate::trial::Scratch;
use crate::{Outcome, again, print_result, usage_error};

#[derive(clap::Args, serde::Serialize)]
#[command(next_help_heading = "Verifying")]
pub struct VerifyingFlags {
    /// Instead of training, check that the first STEPS steps give the same result on another number of processes, with other loader workers, and across a resume
    #[arg(long, value_name = "STEPS", num_args = 0..=1, require_equals = true, default_missing_value = "6", value_parser = clap::value_parser!(u64).range(2..))]
    #[serde(skip)]
    check: Option<u64>,
    /// Every N steps, compute a shard again on another rank, and stop if a machine has computed wrongly
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub audit_every: Option<u64>,
}

impl VerifyingFlags {
    /// With `--check`, its outcome, after which the command has nothing more to do.
    pub fn check_if_asked(&self, hosts: &Hosts) -> Option<Outcome> {
        let steps = self.check.filter(|_| !crate::trial::is_running())?;
        Some(hosts.refuse_several("--check").and_then(|()| check(steps)))
    }
}

/// A way to replay the first trial.
struct Variant {
    name: String,
    request: Request,
    /// What to do if only this one differs.
    remedy: &'static str,
}

fn variants(first: &trial::Outcome) -> Vec<Variant> {
    let same = Request { nproc: Some(first.ranks), traces: true, ..Request::default() };
    let other_ranks = if first.ranks > 1 { 1 } else { first.shards.min(2) };
    let halfway = first.after + (first.reached - first.after) / 2;
    let ranks = (other_ranks != first.ranks).then(|| Variant {
        name: format!("on {}", count(other_ranks, "rank")),
        request: Request { nproc: Some(other_ranks), ..same.clone() },
        remedy: "the job depends on its ranks. Let every rank's hooks and script make the same changes to the model, \
            and keep a step's state in the model's attributes",
    });
    let workers = Variant {
        name: "with other workers".into(),
        request: Request { changes_workers: true, ..same.clone() },
        remedy: "the data depends on the loader's workers. Seed a sample's draws with isotrain.sample_info().seed, \
            and not by the worker",
    };
    let resume = (halfway > first.after).then(|| Variant {
        name: format!("resumed after step {halfway}"),
        request: Request { from: Some(halfway + 1), ..same },
        remedy: "a checkpoint lacks some state. Keep it in the model's attributes, in a hook with state_dict and \
            load_state_dict, or in a Run's `state`",
    });
    [ranks, Some(workers), resume].into_iter().flatten().collect()
}

fn check(steps: u64) -> Outcome {
    let first = Scratch::new(
        Request { new_steps: Some(steps), traces: true, ..Request::default() },
        None,
        None,
    )?;
    let outcome = first.run(&mut again::this_command()?, true)?.map_err(|end| {
        let is_usage = end.status == Some(2);
        let failure = end.into_failure("the job fails as it is");
        if is_usage { usage_error(failure) } else { failure }
    })?;
    let messages = first.messages();
    for warning in
        messages.lines().filter(|line| line.starts_with("warning: ") || line.starts_with("hint: "))
    {
        eprintln!("{}", isotrain_comm::wording::for_terminal(warning));
    }
    let trained = count((outcome.reached - outcome.after) as usize, "step");
    print_result(format!(
        "trained {trained} in {} on {}",
        count(outcome.shards, "shard"),
        count(outcome.ranks, "rank")
    ))?;
    if outcome.shards == 1 {
        print_result("not tried on several ranks, since the job has one shard")?;
    }
    let replay = |request: Request, name: &str| -> Result<Option<(Difference, Scratch)>, Failure> {
        let scratch = Scratch::new(request, Some(&first.trial.work_dir()), None)?;
        let outcome = scratch.run(&mut again::this_command()?, true)?;
        let outcome = outcome.map_err(|end| end.into_failure(&format!("the job fails {name}")))?;
        Ok(outcome.difference.map(|difference| (difference, scratch)))
    };
    for Variant { name, request, remedy } in variants(&outcome) {
        let Some(found) = replay(request, &name)? else {
            print_result(format!("the same {name}"))?;
            continue;
        };
        // If the job differs from itself, the variant is not the cause.
        let again = Request { nproc: Some(outcome.ranks), traces: true, ..Request::default() };
        let repeated = replay(again, "when it is repeated")?;
        let is_by_chance = repeated.is_some();
        let (difference, scratch) = repeated.unwrap_or(found);
        let finding =
            traces::compare([&first.trial.traces(), &scratch.trial.traces()], &difference);
        let (name, remedy) = match is_by_chance {
            true => ("from itself when it is repeated", traces::remedy_for_chance(finding.part)),
            false => (name.as_str(), remedy),
        };
        let culprit = String::from_iter(finding.lines.iter().map(|line| format!("\n  {line}")));
        return Err(Failure::new(format!(
            "the job differs {name}, at {difference}{culprit}\nhint: {remedy}"
        )));
    }
    print_result("check passed")
}
