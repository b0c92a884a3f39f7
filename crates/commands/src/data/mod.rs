//! `isotrain data`.

mod findings;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use findings::{Findings, lengths};
use indicatif::{ProgressBar, ProgressStyle};
use isotrain_comm::Failure;
use isotrain_comm::wording::count;
use isotrain_recipe_core::{Data, Recipe};

use crate::{Outcome, cores, parse_nproc, print_line, print_result, require_ending, usage_error};

const PLAIN_PROGRESS_EVERY: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct RecipeArgs {
    /// A TOML file, or a shipped recipe's name. It needs no model, but one that it has must suit the data
    recipe: PathBuf,
    /// Replace a value of the recipe, as in --set data.root=PHOTOS
    #[arg(long = "set", value_name = "KEY=VALUE", value_parser = crate::any_text())]
    overrides: Vec<String>,
}

impl RecipeArgs {
    pub fn load(&self) -> Result<Recipe, Failure> {
        Recipe::load_for_data(&self.recipe, &self.overrides).map_err(usage_error)
    }
}

#[derive(clap::Subcommand)]
pub enum Task {
    /// Read every image. Exits with 1 if one is unreadable or is in both training and validation, or if `train` would refuse the data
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
    preview.legend.iter().try_for_each(print_line)?;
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
    let findings = Findings {
        report,
        refusal: data.rehearse_training().err().map(|error| error.to_string()),
        data,
    };
    if json { findings.print_json() } else { findings.print_table() }?;
    match (findings.report.unreadable.len(), findings.report.duplicates.len(), findings.refusal) {
        (0, 0, None) => Ok(()),
        (0, 0, Some(refusal)) => Err(Failure::new(format!("training would be refused: {refusal}"))),
        (unreadable, duplicates, _) => Err(Failure::new(format!(
            "found {}, and {} also in the training set",
            count(unreadable, "unreadable image"),
            count(duplicates, "validation image")
        ))),
    }
}
