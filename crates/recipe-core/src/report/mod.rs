//! One self-contained HTML page about some runs. The page's script draws it from embedded JSON.

mod logs;

use std::path::{Path, PathBuf};

use base64::Engine;
use isotrain_comm::wording::{count, spelled};
use isotrain_core::file_names::LOG_FILE;
use isotrain_core::run::where_fingerprints_part;
use isotrain_core::{Error, Result};
use isotrain_data::decode_text;
use isotrain_data::images::{Filter, Image};
use logs::Log;
use serde_json::{Value, json};

use crate::data::encode_png;
use crate::details::{BoxExample, ClassDetails, DETAILS_FILE, Mistake};
use crate::{Data, Details, RunInfo};

const THUMBNAIL: usize = 160;
const LARGEST_DRAWN_MATRIX: usize = 30;
const CONFUSED_PAIRS: usize = 20;

/// The page for runs' folders and JSON logs, of isotrain, mmcv or mmengine.
pub fn report(sources: &[PathBuf]) -> Result<String> {
    let mut runs = sources.iter().map(|source| describe(source)).collect::<Result<Vec<_>>>()?;
    let folders =
        Vec::from_iter(sources.iter().zip(&mut runs).filter(|(source, _)| source.is_dir()));
    let first = folders.first().map(|(source, _)| *source);
    for (first, (source, run)) in first.iter().cycle().zip(folders).skip(1) {
        if let Some(difference) = where_fingerprints_part([first, source])? {
            let text =
                format!("parts from {} at {difference}", spelled(first).trim_end_matches('/'));
            run["parting"] = json!({"step": difference.step, "text": text});
        }
    }
    // Without `<`, no name can close the script that holds it.
    let data = Value::from(runs).to_string().replace('<', "\\u003c");
    let page = include_str!("page.html")
        .replace("/* style */", include_str!("page.css"))
        .replace("/* script */", include_str!("page.js"));
    Ok(page.replace("/* data */", &data))
}

fn describe(source: &Path) -> Result<Value> {
    let path = if source.is_dir() { source.join(LOG_FILE) } else { source.into() };
    if source.is_dir() && !path.exists() {
        return Err(crate::run::not_a_run(source, LOG_FILE));
    }
    let wrong = |problem: String| Error::Setting(format!("{}: {problem}", path.display()));
    let bytes = std::fs::read(&path).map_err(|error| wrong(error.to_string()))?;
    let log =
        Log::read(&decode_text(&bytes).unwrap_or_else(|| String::from_utf8_lossy(&bytes).into()));
    if log.curves.is_empty() {
        return Err(wrong("this has no lines of a JSON log of isotrain, mmcv or mmengine".into()));
    }
    if let Some(first) = log.unreadable.first() {
        tracing::warn!(
            "{}: skipped {} of invalid JSON, such as line {first}",
            path.display(),
            count(log.unreadable.len(), "line")
        );
    }
    if !log.has_training {
        tracing::info!(
            "{} has no training lines, so its validations are drawn by their epoch or their number",
            path.display()
        );
    }
    let mut described = json!({"name": spelled(source).trim_end_matches('/'), "log": log});
    if let Some(recipe) = RunInfo::recipe_in(source) {
        described["settings"] = json!(recipe.values());
        described["task"] = json!(recipe.task().to_string());
    }
    if source.join(DETAILS_FILE).is_file() {
        let details = Details::read(source)?;
        if !matches!(details, Details::Text(_)) {
            let without = |error: &Error| {
                tracing::warn!(
                    "{}: the last validation is shown without pictures: {error}",
                    source.display()
                )
            };
            let images = thumbnails(&RunInfo::open(source, &[])?, &details).inspect_err(without);
            described["images"] = images.unwrap_or_default().into();
        }
        described["details"] = match details {
            Details::Classes(details) if details.classes.len() > LARGEST_DRAWN_MATRIX => {
                most_confused(&details)
            }
            details => json!(details),
        };
    }
    Ok(described)
}

/// What the page shows in place of a matrix.
fn most_confused(details: &ClassDetails) -> Value {
    let rows = (0..).zip(details.confusion.iter().flatten());
    let cells = rows
        .flat_map(|(label, row)| (0..).zip(row).map(move |(guess, &count)| [label, guess, count]));
    let pairs = cells.chain(details.confusion_pairs.iter().flatten().copied());
    let mut pairs =
        Vec::from_iter(pairs.filter(|&[label, guess, count]| label != guess && count > 0));
    pairs.sort_by_key(|&[.., count]| std::cmp::Reverse(count));
    let describe = |[label, guess, count]: [u32; 3]| {
        let (label, guess) =
            (details.classes.get(label as usize)?, details.classes.get(guess as usize)?);
        Some(json!({"label": label.name, "guess": guess.name, "count": count, "of": label.count}))
    };
    let pairs = Value::from_iter(pairs.into_iter().take(CONFUSED_PAIRS).filter_map(describe));
    json!({"class_count": details.classes.len(), "most_confused": pairs, "mistakes": details.mistakes})
}

/// A classifier's mistakes, or a detector's examples with their size and their true boxes.
fn thumbnails(run: &RunInfo, details: &Details) -> Result<Vec<Value>> {
    let changed = || Error::other("the validation data has changed");
    let val = Data::of_run(run)?.splits.val.ok_or_else(changed)?;
    let mistake = |Mistake { index, label, .. }: &Mistake| {
        let class = (*index < val.len()).then(|| val.target(*index).class()).flatten();
        if class.and_then(|class| run.classes.get(class as usize)) != Some(label) {
            return Err(changed());
        }
        Ok(data_url(&val.image(*index, run.recipe.decoding())?, THUMBNAIL)?.into())
    };
    let example = |BoxExample { index, path, .. }: &BoxExample| {
        if val.describe(*index) != *path {
            return Err(changed());
        }
        let image = val.image(*index, run.recipe.decoding())?;
        let truth = Vec::from_iter(val.target(*index).boxes().iter().map(|found| found.edges));
        Ok(json!({"url": data_url(&image, 2 * THUMBNAIL)?, "size": image.size(), "truth": truth}))
    };
    match details {
        Details::Classes(details) => details.mistakes.iter().map(mistake).collect(),
        Details::Boxes(details) => details.examples.iter().map(example).collect(),
        Details::Text(_) => Ok(Vec::new()),
    }
}

fn data_url(image: &Image, longest: usize) -> Result<String> {
    let longer = image.width().max(image.height());
    let [width, height] =
        [image.width(), image.height()].map(|side| (side * longer.min(longest) / longer).max(1));
    let png = encode_png(&image.resize(width, height, Filter::Antialiased)?)?;
    Ok(format!("data:image/png;base64,{}", base64::engine::general_purpose::STANDARD.encode(png)))
}
