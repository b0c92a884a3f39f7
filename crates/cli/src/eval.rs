//! `isotrain eval`.

use std::io::Read;
use std::path::{Path, PathBuf};

use isotrain::ProcessGroup;
use isotrain_recipes::{Details, Evaluation, Run, TaskName, Weights};
use serde_json::json;

use crate::device::DeviceFlags;
use crate::hosts::Hosts;
use crate::{Outcome, cores, only_for, parse_nproc, print_line, print_result, usage_error};

#[derive(clap::Args)]
pub struct Args {
    /// A folder that `isotrain train` wrote
    run_dir: PathBuf,
    /// last, best, ema, or the path of a checkpoint or a file of weights
    #[arg(long, default_value = "last")]
    weights: Weights,
    /// Processes to use, which changes no score [default: the GPUs, or cores / train.threads; at most train.shards]
    #[arg(long, value_name = "N", value_parser = parse_nproc)]
    nproc: Option<usize>,
    /// Replace a value of the run's recipe, as in --set data.root=TEST_SET
    #[arg(long = "set", value_name = "KEY=VALUE", value_parser = isotrain_commands::any_text())]
    overrides: Vec<String>,
    /// For a detector: also write the boxes that it found, as COCO's result JSON
    #[arg(long, value_name = "FILE.json")]
    coco_results: Option<PathBuf>,
    /// Print one JSON object, with the details
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceFlags,
    #[command(flatten)]
    hosts: Hosts,
}

pub fn run(args: &Args) -> Outcome {
    let open = || {
        let run = Run::open(&args.run_dir, &args.overrides)?;
        only_for(TaskName::Detection, "--coco-results", &args.coco_results, &run)?;
        args.coco_results.as_deref().map_or(Ok(()), check_replaceable).map(|()| run)
    };
    if args.hosts.is_part_of_a_job(args.nproc)? {
        return crate::join(
            &args.hosts,
            &args.hosts.launcher(args.nproc.unwrap_or(1)),
            open,
            |run, group| score(args, &run, group),
        );
    }
    let mut run = open()?;
    // A rank without a shard would have nothing to do.
    let requested = args.nproc.map(|nproc| nproc.min(run.recipe.shards().unwrap_or(nproc)));
    let nproc = run
        .info
        .recipe
        .settle_ranks(requested, args.device.open()?.count(), cores())
        .map_err(usage_error)?;
    isotrain::launch_with(&args.hosts.launcher(nproc), |group| score(args, &run, &group))
}

fn score(args: &Args, run: &Run, group: &ProcessGroup) -> Outcome {
    let mut run = run.clone();
    run.device = args.device.open()?.for_rank(group)?;
    let evaluation = isotrain_recipes::evaluate(&run, &args.weights, group)?;
    let Some(evaluation) = evaluation else { return Ok(()) };
    if args.json { print_json(&evaluation) } else { print_table(&evaluation) }?;
    match (&evaluation.details, &args.coco_results) {
        (Details::Boxes(details), Some(path)) => {
            details.write_coco_results(path).map_err(Into::into)
        }
        _ => Ok(()),
    }
}

/// Only earlier results are replaced, since the annotations' path is easily given by mistake.
fn check_replaceable(path: &Path) -> Outcome {
    let mut start = Vec::new();
    let _ = std::fs::File::open(path).and_then(|file| file.take(13).read_to_end(&mut start));
    match &start[..] {
        b"" | b"[]" | br#"[{"image_id":"# => Ok(()),
        _ => Err(usage_error(format!(
            "{} exists, and holds something other than results",
            path.display()
        ))),
    }
}

fn print_json(Evaluation { summary, details, .. }: &Evaluation) -> Outcome {
    let mut object = json!({"count": summary.samples(), "unreadable": summary.unreadable()});
    summary.iter().for_each(|(name, mean)| object[name] = mean.value().into());
    for (key, value) in json!(details).as_object().into_iter().flatten() {
        object[key] = value.clone();
    }
    print_result(object)
}

fn print_table(Evaluation { summary, details, .. }: &Evaluation) -> Outcome {
    print_result(format!("{summary} on {}", summary.describe_samples()))?;
    let row = |count: u32, shares: [Option<f64>; 2], name: &str| {
        let [first, second] =
            shares.map(|share| share.map_or("-".into(), |share| format!("{share:.4}")));
        print_line(format!("{count:>7}  {first:>9}  {second:>6}  {name}"))
    };
    match details {
        Details::Classes(details) => {
            print_result("\n  count  precision  recall  class")?;
            details.classes.iter().try_for_each(|class| {
                row(class.count, [class.precision, class.recall], &class.name)
            })
        }
        Details::Boxes(details) => {
            print_result("\n  boxes         ap    ap50  class")?;
            let mut present = details.classes.iter().filter(|class| class.count > 0);
            present.try_for_each(|class| row(class.count, [class.ap, class.ap50], &class.name))
        }
        Details::Text(details) if !details.mistakes.is_empty() => {
            print_result("\nthe worst mistakes:")?;
            details.mistakes.iter().try_for_each(|line| {
                print_line(format!(
                    "{}: {:?} was read as {:?}",
                    line.path, line.label, line.prediction
                ))
            })
        }
        _ => Ok(()),
    }
}
