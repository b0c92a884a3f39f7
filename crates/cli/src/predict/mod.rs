//! `isotrain predict`.

mod spreadsheet;

use std::collections::HashSet;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use isotrain::Failure;
use isotrain::data::images::find_images;
use isotrain_comm::wording::spelled;
use isotrain_commands::print_data;
use isotrain_recipes::{Detected, Guess, Prediction, Predictor, Run, TaskName, Weights};
use serde_json::json;
use spreadsheet::as_text;

use crate::device::DeviceFlags;
use crate::{Outcome, only_for, print_line, print_result, usage_error};

const MIN_SCORE: f64 = 0.3;
/// Searching a folder passes over these, which an earlier `--draw` may have left there.
const DRAWN_ENDING: &str = ".boxes.png";

#[derive(clap::Args)]
pub struct Args {
    /// A folder that `isotrain train` wrote
    run_dir: PathBuf,
    /// Image files, or folders to search for them
    #[arg(required = true, value_name = "IMAGE")]
    images: Vec<PathBuf>,
    /// last, best, ema, or the path of a checkpoint or a file of weights
    #[arg(long, default_value = "last")]
    weights: Weights,
    /// For a classifier: how many of the likeliest classes to give [default: 1]
    #[arg(long, value_name = "K")]
    top_k: Option<NonZeroUsize>,
    /// For a detector: the lowest score of a box that is given [default: 0.3]
    #[arg(long, value_name = "S", value_parser = parse_score)]
    min_score: Option<f64>,
    /// For a detector: also write each image with its boxes, as DIR/NAME.boxes.png
    #[arg(long, value_name = "DIR")]
    draw: Option<PathBuf>,
    /// Print one JSON object an image
    #[arg(long)]
    json: bool,
    /// Print a table for a spreadsheet
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    #[command(flatten)]
    device: DeviceFlags,
}

fn parse_score(text: &str) -> Result<f64, &'static str> {
    let score = text.parse().ok().filter(|score| (0.0..=1.0).contains(score));
    score.ok_or("expected a number from 0 to 1")
}

pub fn run(args: &Args) -> Outcome {
    let mut run = Run::open(&args.run_dir, &[])?;
    let task = run.recipe.task();
    only_for(TaskName::Classification, "--top-k", &args.top_k, &run)?;
    only_for(TaskName::Detection, "--min-score", &args.min_score, &run)?;
    only_for(TaskName::Detection, "--draw", &args.draw, &run)?;
    let count = args.top_k.map_or(1, usize::from).min(run.classes.len());
    let mut files = list_files(&args.images)?;
    files.retain(|file| {
        !file.to_string_lossy().ends_with(DRAWN_ENDING) || args.images.contains(file)
    });
    crate::alone(|group| {
        run.device = args.device.open()?.for_rank(&group)?;
        let used = run.describe_weights(&args.weights);
        let predictor = Predictor::new(run, &args.weights)?;
        tracing::info!("{used}");
        let mut drawings = args.draw.as_deref().map(Drawings::new).transpose()?;
        if args.csv {
            let later = (2..=count).map(|place| format!(",label_{place},score_{place}"));
            let boxes = (task == TaskName::Detection).then(|| ",left,top,width,height".into());
            print_result(format!("path,label,score{}", String::from_iter(later.chain(boxes))))?;
        }
        let mut failures = 0;
        for file in &files {
            let path = &spelled(file);
            let line = match predictor.predict(file) {
                Ok(Prediction::Classes(guesses)) => {
                    describe_guesses(args, path, &guesses[..count])?
                }
                Ok(Prediction::Text(guess)) => describe_guesses(args, path, &[guess])?,
                Ok(Prediction::Boxes(mut boxes)) => {
                    boxes.retain(|found| found.score >= args.min_score.unwrap_or(MIN_SCORE));
                    if let Some(drawings) = &mut drawings {
                        drawings.save(file, &predictor.draw(file, &boxes)?)?;
                    }
                    describe_boxes(args, path, &boxes)?
                }
                Ok(other) => format!("{path}: {other:?}"),
                Err(error) => {
                    tracing::warn!("{error}");
                    failures += 1;
                    continue;
                }
            };
            if args.csv { print_data(&line) } else { print_line(line) }?;
        }
        match failures {
            0 => Ok(()),
            _ => {
                Err(Failure::new(format!("{failures} of {} images got no prediction", files.len())))
            }
        }
    })
}

fn list_files(paths: &[PathBuf]) -> Result<Vec<PathBuf>, Failure> {
    let mut files = Vec::new();
    for path in paths {
        let found = if path.is_dir() {
            find_images(path).map_err(usage_error)?
        } else {
            vec![path.clone()]
        };
        if found.is_empty() {
            return Err(usage_error(format!("{} holds no image", path.display())));
        }
        files.extend(found);
    }
    Ok(files)
}

fn percent(score: f64) -> String {
    format!("{:.1}%", 100.0 * score)
}

fn describe_guesses(args: &Args, path: &str, guesses: &[Guess]) -> Result<String, Failure> {
    if args.json {
        let mut line = json!({"path": path, "label": guesses[0].label, "score": guesses[0].score});
        if args.top_k.is_some_and(|count| count.get() > 1) {
            line["top_k"] = json!(guesses);
        }
        Ok(line.to_string())
    } else if args.csv {
        let cells =
            guesses.iter().flat_map(|guess| [as_text(&guess.label), format!("{:.6}", guess.score)]);
        spreadsheet::row([as_text(path)].into_iter().chain(cells))
    } else {
        let guesses =
            guesses.iter().map(|guess| format!("{} {}", guess.label, percent(guess.score)));
        Ok(format!("{path}: {}", Vec::from_iter(guesses).join(", ")))
    }
}

/// As CSV, it is a row a box, or one with just the path.
fn describe_boxes(args: &Args, path: &str, boxes: &[Detected]) -> Result<String, Failure> {
    let row = |Detected { label, score, bbox, .. }: &Detected| {
        let cells = [as_text(path), as_text(label), format!("{score:.6}")];
        spreadsheet::row(cells.into_iter().chain(bbox.map(|length| length.to_string())))
    };
    let words = |Detected { label, score, bbox: [left, top, width, height], .. }: &Detected| {
        format!("{label} {} ({width:.0} × {height:.0} at {left:.0}, {top:.0})", percent(*score))
    };
    Ok(match boxes {
        _ if args.json => {
            let (label, score) = boxes.first().map(|best| (&best.label, best.score)).unzip();
            json!({"path": path, "label": label, "score": score, "boxes": boxes}).to_string()
        }
        [] if args.csv => {
            spreadsheet::row([as_text(path)].into_iter().chain([""; 6].map(String::from)))?
        }
        _ if args.csv => boxes.iter().map(row).collect::<Result<Vec<_>, _>>()?.join("\n"),
        [] => format!("{path}: nothing"),
        _ => format!("{path}: {}", Vec::from_iter(boxes.iter().map(words)).join(", ")),
    })
}

/// The folder of `--draw`.
struct Drawings<'a> {
    folder: &'a Path,
    written: HashSet<String>,
}

impl<'a> Drawings<'a> {
    fn new(folder: &'a Path) -> Result<Self, Failure> {
        std::fs::create_dir_all(folder)
            .map_err(|error| Failure::new(format!("cannot make {}: {error}", folder.display())))?;
        Ok(Self { folder, written: HashSet::new() })
    }

    /// Images of one name from several folders are numbered.
    fn save(&mut self, image: &Path, png: &[u8]) -> Outcome {
        let stem = spelled(image.file_stem().unwrap_or_default());
        let (mut name, mut number) = (stem.clone(), 1);
        while !self.written.insert(name.clone()) {
            number += 1;
            name = format!("{stem}-{number}");
        }
        isotrain::files::write_atomically(&self.folder.join(name + DRAWN_ENDING), png)
            .map_err(Failure::from)
    }
}
