//! `isotrain diff`.

use std::path::PathBuf;

use isotrain_comm::Failure;
use isotrain_comm::wording::shown;
use isotrain_core::run::{Comparison, Mismatch, compare_runs};
use serde_json::json;

use crate::verify::{count_matches, warn_of_incomparable_checkpoints};
use crate::{Outcome, print_data, print_line, usage_error};

#[derive(clap::Args)]
pub struct Args {
    /// A run's folder
    run_a: PathBuf,
    /// The other run's folder
    run_b: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Outcome {
    // As for diff(1), 1 means only that the runs differ.
    let found = compare_runs([&args.run_a, &args.run_b]).map_err(usage_error)?;
    warn_of_incomparable_checkpoints(&found.incomparable_checkpoints);
    if args.json {
        let mut all = found.difference.as_ref().map_or(json!({"step": null}), |own| json!(own));
        all["equal"] = found.difference.is_none().into();
        for (key, value) in json!(found).as_object().into_iter().flatten() {
            all[key] = value.clone();
        }
        print_data(&all.to_string())?;
    } else {
        describe(args, &found).iter().try_for_each(print_line)?;
    }
    found.difference.map_or(Ok(()), |_| Err(Failure::new("")))
}

fn describe(args: &Args, found: &Comparison) -> Vec<String> {
    let names = [&args.run_a, &args.run_b].map(shown);
    let matching = count_matches(found.equal_steps, found.equal_checkpoints as usize);
    let mut lines = match &found.difference {
        Some(difference) => vec![
            format!("the runs part at {difference}"),
            format!("  before that, {matching} match"),
        ],
        None => vec![format!("the runs are equal: {matching} match")],
    };
    lines.extend(found.fingerprint.iter().map(|head| format!("fingerprint: {head}")));
    for (title, all) in [("settings", &found.settings), ("versions and machines", &found.machines)]
    {
        lines.extend((!all.is_empty()).then(|| format!("{title} that differ:")));
        lines.extend(all.iter().map(|Mismatch { name, values: [first, second] }| {
            format!("  `{name}` is {first} in {}, and {second} in {}", names[0], names[1])
        }));
    }
    for (name, all) in names.iter().zip(&found.repeated_differently) {
        lines.extend(all.iter().map(|own| format!("a resume of {name} did not repeat {own}")));
    }
    if let Some(difference) = found.difference.as_ref().filter(|_| found.settings.is_empty()) {
        lines.push(format!("hint: usually {}", difference.causes()));
    }
    lines
}
