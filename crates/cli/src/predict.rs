//! `isotrain predict`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use isotrain::Failure;
use isotrain::data::images::find_images;
use isotrain_recipes::{Guess, Predictor, Run, Weights};
use serde_json::json;

use crate::{Outcome, failure, print_result, usage_error};

#[derive(clap::Args)]
pub struct Args {
    /// A folder that `isotrain train` wrote
    run_dir: PathBuf,
    /// JPEG or PNG files, or folders to search for them
    #[arg(required = true, value_name = "IMAGE")]
    images: Vec<PathBuf>,
    /// last, best, ema, or the path of a checkpoint or a safetensors file
    #[arg(long, default_value = "last")]
    weights: Weights,
    /// How many of the likeliest classes to give
    #[arg(long, value_name = "K", default_value = "1")]
    top_k: NonZeroUsize,
    /// Print one JSON object an image
    #[arg(long)]
    json: bool,
    /// Print a table for a spreadsheet
    #[arg(long, conflicts_with = "json")]
    csv: bool,
}

pub fn run(args: &Args) -> Outcome {
    let run = Run::open(&args.run_dir, &[]).map_err(failure)?;
    let (count, files) = (args.top_k.get().min(run.classes.len()), list_files(&args.images)?);
    isotrain::launch(1, |_| {
        let predictor = Predictor::new(run, &args.weights).map_err(failure)?;
        if args.csv {
            let later = (2..=count).map(|place| format!(",label_{place},score_{place}"));
            print_result(format!("path,label,score{}", later.collect::<String>()))?;
        }
        let mut failures = 0;
        for file in &files {
            match predictor.predict(file, count) {
                Ok(guesses) => print_result(format_line(args, &file.to_string_lossy(), &guesses)?)?,
                Err(error) => {
                    tracing::warn!("{error}");
                    failures += 1;
                }
            }
        }
        if failures == 0 {
            Ok(())
        } else {
            Err(Failure::new(format!(
                "{failures} of {} images could not be classified",
                files.len()
            )))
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

fn format_line(args: &Args, path: &str, guesses: &[Guess]) -> Result<String, Failure> {
    if args.json {
        let mut line = json!({"path": path, "label": guesses[0].label, "score": guesses[0].score});
        if args.top_k.get() > 1 {
            line["top_k"] = json!(guesses);
        }
        Ok(line.to_string())
    } else if args.csv {
        let cells = guesses
            .iter()
            .flat_map(|guess| [as_spreadsheet_text(&guess.label), format!("{:.6}", guess.score)]);
        let mut row = Vec::new();
        let written = csv::Writer::from_writer(&mut row)
            .write_record([as_spreadsheet_text(path)].into_iter().chain(cells));
        written.map_err(|error| Failure::new(error.to_string()))?;
        Ok(String::from_utf8_lossy(&row).trim_end_matches('\n').to_owned())
    } else {
        let guesses: Vec<_> = guesses
            .iter()
            .map(|guess| format!("{} {:.1}%", guess.label, 100.0 * guess.score))
            .collect();
        Ok(format!("{path}: {}", guesses.join(", ")))
    }
}

/// Puts an apostrophe before what a spreadsheet would run as a formula, or read as a number or date.
fn as_spreadsheet_text(name: &str) -> String {
    let trimmed = name.trim();
    let is_formula = trimmed.starts_with(['=', '+', '-', '@']) || name.starts_with(['\t', '\r']);
    let letters = trimmed.replace(|letter: char| !letter.is_alphabetic(), "").to_lowercase();
    let months = [
        "january",
        "february",
        "march",
        "april",
        "may",
        "june",
        "july",
        "august",
        "september",
        "october",
        "november",
        "december",
    ];
    let is_month = letters.len() >= 3 && months.iter().any(|month| month.starts_with(&letters));
    let is_number = trimmed.contains(|letter: char| letter.is_ascii_digit())
        && (is_month || ["", "e"].contains(&&*letters));
    let is_truth = ["true", "false"].iter().any(|word| trimmed.eq_ignore_ascii_case(word));
    if is_formula || is_number || is_truth { format!("'{name}") } else { name.into() }
}

#[cfg(test)]
mod tests {
    use super::as_spreadsheet_text;

    #[test]
    fn only_names_that_a_spreadsheet_would_change_are_marked() {
        for name in ["=1+1", " @x", "-ve", "007", "1e5", "3/4", "MARCH1", "sep-2", "TRUE"] {
            assert_eq!(as_spreadsheet_text(name), format!("'{name}"));
        }
        for name in ["rose", "T-shirt/top", "may", "7/1.png", "n01440764"] {
            assert_eq!(as_spreadsheet_text(name), name);
        }
    }
}
