//! `isotrain data`.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use isotrain_comm::Failure;
use isotrain_comm::wording::count;
use isotrain_data::images::{CheckReport, LabelKind, Splits};
use isotrain_recipe_core::{Data, Recipe};
use serde_json::{Map, Value, json};

use crate::{Outcome, cores, parse_nproc, print_result, require_ending, usage_error};

const PLAIN_PROGRESS_EVERY: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct RecipeArgs {
    /// A TOML file, or a shipped recipe's name. Only its seed, its [data] section and its batch matter here
    recipe: PathBuf,
    /// Replace a value of the recipe, as in --set data.root=PHOTOS
    #[arg(long = "set", value_name = "KEY=VALUE")]
    overrides: Vec<String>,
}

impl RecipeArgs {
    pub fn load(&self) -> Result<Recipe, Failure> {
        Recipe::load_for_data(&self.recipe, &self.overrides).map_err(usage_error)
    }
}

#[derive(clap::Subcommand)]
pub enum Task {
    /// Read every image. Exits with 1 if one is unreadable, or is in both training and validation
    Check {
        #[command(flatten)]
        recipe: RecipeArgs,
        /// Reading threads [default: the cores]
        #[arg(long, value_name = "N", value_parser = parse_nproc)]
        workers: Option<usize>,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Draw a batch as the model would get it, with its labels and boxes
    Preview {
        #[command(flatten)]
        recipe: RecipeArgs,
        /// The picture to write
        #[arg(long, value_name = "FILE.png")]
        out: PathBuf,
        /// The step whose batch is drawn, from 1
        #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u64).range(1..))]
        step: u64,
        /// Draw a validation batch
        #[arg(long)]
        val: bool,
    },
}

pub fn run(task: &Task) -> Outcome {
    match task {
        Task::Check { recipe, workers, json } => {
            check(&recipe.load()?, workers.unwrap_or(cores()), *json)
        }
        Task::Preview { recipe, out, step, val } => preview(&recipe.load()?, out, *step, *val),
    }
}

fn preview(recipe: &Recipe, out: &Path, step: u64, val: bool) -> Outcome {
    require_ending("--out", out, "png")?;
    let data = Data::open(recipe)?;
    data.announce();
    let preview = data.preview(step - 1, val)?;
    isotrain_core::files::write_atomically(out, &preview.png)?;
    preview.legend.iter().try_for_each(print_result)?;
    print_result(format!("preview: {}", out.display()))
}

fn check(recipe: &Recipe, workers: usize, json: bool) -> Outcome {
    let data = Data::open_allowing_missing(recipe)?;
    data.announce();
    let [train, val] = lengths(&data.splits);
    let style = ProgressStyle::with_template("reading {bar:30.cyan/dim} {pos}/{len}  {eta} left");
    let bar = ProgressBar::new((train + val) as u64)
        .with_style(style.expect("a valid template").progress_chars("━╸─"));
    let shown = std::sync::Mutex::new(Instant::now());
    let tick = || {
        bar.inc(1);
        if bar.is_hidden()
            && let Ok(mut shown) = shown.try_lock()
            && shown.elapsed() >= PLAIN_PROGRESS_EVERY
        {
            *shown = Instant::now();
            tracing::info!("read {} of {} images", bar.position(), train + val);
        }
    };
    let report = data.check(workers, tick)?;
    bar.finish_and_clear();
    if json { print_json(&data.splits, &report) } else { print_table(&data.splits, &report) }?;
    match (report.unreadable.len(), report.duplicates.len()) {
        (0, 0) => Ok(()),
        (unreadable, duplicates) => Err(Failure::new(format!(
            "found {}, and {} also in the training set",
            count(unreadable, "unreadable image"),
            count(duplicates, "validation image")
        ))),
    }
}

fn lengths(splits: &Splits) -> [usize; 2] {
    [splits.train.len(), splits.val.as_ref().map_or(0, |val| val.len())]
}

/// Each problem's path and reason.
fn problems(report: &CheckReport) -> impl Iterator<Item = (&str, String)> {
    let unreadable = report.unreadable.iter().map(|image| (&*image.path, image.reason.clone()));
    unreadable.chain(report.duplicates.iter().map(|pair| {
        (&*pair.val, format!("this is a duplicate of the training image {}", pair.train))
    }))
}

fn print_json(splits: &Splits, report: &CheckReport) -> Outcome {
    let [train, val] = lengths(splits);
    let by_class = |count: fn([usize; 2]) -> usize| -> Map<_, _> {
        let classes = report.classes.iter();
        classes.map(|class| (class.name.clone(), count([class.train, class.val]).into())).collect()
    };
    let problem = |(path, reason)| json!({"path": path, "reason": reason});
    print_result(json!({
        "samples": train + val,
        "classes": by_class(|[train, val]| train + val),
        "problems": Value::from_iter(problems(report).map(problem)),
        "format": splits.format,
        "labels": splits.labels,
        "train": {"samples": train, "classes": by_class(|[train, _]| train)},
        "val": {"samples": val, "classes": by_class(|[_, val]| val), "held_out": splits.held_out},
    }))
}

fn print_table(splits: &Splits, report: &CheckReport) -> Outcome {
    let ([train, val], Splits { format, labels, .. }) = (lengths(splits), splits);
    print_result(format!(
        "{train} training and {val} validation images (format: {format}, labels: {labels})"
    ))?;
    if !report.classes.is_empty() {
        let counted = if *labels == LabelKind::Boxes { "boxes of class" } else { "class" };
        print_result(format!("\n    train      val  {counted}"))?;
    }
    for class in &report.classes {
        print_result(format!("{:>9}{:>9}  {}", class.train, class.val, class.name))?;
    }
    print_result(if problems(report).next().is_none() { "\nno problems" } else { "" })?;
    problems(report).try_for_each(|(path, reason)| print_result(format!("{path}: {reason}")))
}
