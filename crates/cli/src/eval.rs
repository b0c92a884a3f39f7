//! `isotrain eval`.

use std::path::PathBuf;

use isotrain_recipes::{Evaluation, Run, Weights};
use serde_json::json;

use crate::{Outcome, cores, failure, parse_nproc, print_result, usage_error};

#[derive(clap::Args)]
pub struct Args {
    /// A folder that `isotrain train` wrote
    run_dir: PathBuf,
    /// last, best, ema, or the path of a checkpoint or a safetensors file
    #[arg(long, default_value = "last")]
    weights: Weights,
    /// Processes to use, which changes no score [default: cores / train.threads, at most train.shards]
    #[arg(long, value_name = "N", value_parser = parse_nproc)]
    nproc: Option<usize>,
    /// Replace a value of the run's recipe, as in --set data.root=TEST_SET
    #[arg(long = "set", value_name = "KEY=VALUE")]
    overrides: Vec<String>,
    /// Print one JSON object, with the confusion matrix
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Outcome {
    let mut run = Run::open(&args.run_dir, &args.overrides).map_err(failure)?;
    // A rank without a shard would have nothing to do.
    let requested = args.nproc.map(|nproc| nproc.min(run.recipe.shards().unwrap_or(nproc)));
    let nproc = run.recipe.settle_ranks(requested, cores()).map_err(usage_error)?;
    isotrain::launch(nproc, |group| {
        match isotrain_recipes::evaluate(&run, &args.weights, &group).map_err(failure)? {
            Some(evaluation) if args.json => print_json(&evaluation),
            Some(evaluation) => print_table(&evaluation),
            None => Ok(()),
        }
    })
}

fn print_json(Evaluation { summary, details, .. }: &Evaluation) -> Outcome {
    let mut object = json!({"count": summary.samples(), "unreadable": summary.unreadable()});
    summary.iter().for_each(|(name, mean)| object[name] = mean.value().into());
    (object["classes"], object["confusion"]) = (json!(details.classes), json!(details.confusion));
    print_result(object)
}

fn print_table(Evaluation { summary, details, .. }: &Evaluation) -> Outcome {
    print_result(format!(
        "{summary} on {}\n\n  count  precision  recall  class",
        summary.describe_samples()
    ))?;
    details.classes.iter().try_for_each(|class| {
        let [precision, recall] = [class.precision, class.recall]
            .map(|share| share.map_or("-".into(), |share| format!("{share:.4}")));
        print_result(format!("{:>7}  {precision:>9}  {recall:>6}  {}", class.count, class.name))
    })
}
