//! One self-contained HTML page about some runs. The page's script draws it from embedded JSON.

mod logs;

use std::path::{Path, PathBuf};

use base64::Engine;
use isotrain_comm::wording::count;
use isotrain_core::file_names::LOG_FILE;
use isotrain_core::files::read_json;
use isotrain_core::{Error, Result};
use isotrain_data::decode_text;
use isotrain_data::images::{Filter, Image};
use logs::Log;
use serde_json::{Value, json};

use crate::data::encode_png;
use crate::details::{DETAILS_FILE, Mistake};
use crate::{Data, Details, RunInfo};

const THUMBNAIL: usize = 160;

/// The page for runs' folders and JSON logs, of isotrain, mmcv or mmengine.
pub fn report(sources: &[PathBuf]) -> Result<String> {
    let runs = sources.iter().map(|source| describe(source)).collect::<Result<Vec<_>>>()?;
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
    let mut described = json!({"name": source.to_string_lossy().trim_end_matches('/'), "log": log});
    if let Some(recipe) = RunInfo::recipe_in(source) {
        described["settings"] = json!(recipe.values());
        described["task"] = json!(recipe.task().to_string());
    }
    if source.join(DETAILS_FILE).is_file() {
        let details: Details = read_json(&source.join(DETAILS_FILE))?;
        if let Details::Classes(details) = &details {
            described["images"] = thumbnails(&RunInfo::open(source, &[])?, &details.mistakes)
                .inspect_err(|error| {
                    tracing::warn!(
                        "{}: the mistakes are shown without pictures: {error}",
                        source.display()
                    )
                })
                .unwrap_or_default()
                .into();
        }
        described["details"] = json!(details);
    }
    Ok(described)
}

fn thumbnails(run: &RunInfo, mistakes: &[Mistake]) -> Result<Vec<Value>> {
    let changed = || Error::other("the validation data has changed");
    let val = Data::of_run(run)?.splits.val.ok_or_else(changed)?;
    let thumbnail = |Mistake { index, label, .. }: &Mistake| {
        let class = (*index < val.len()).then(|| val.target(*index).class()).flatten();
        if class.and_then(|class| run.classes.get(class as usize)) != Some(label) {
            return Err(changed());
        }
        Ok(data_url(&val.image(*index, run.recipe.decoding())?)?.into())
    };
    mistakes.iter().map(thumbnail).collect()
}

fn data_url(image: &Image) -> Result<String> {
    let longer = image.width().max(image.height());
    let [width, height] =
        [image.width(), image.height()].map(|side| (side * longer.min(THUMBNAIL) / longer).max(1));
    let png = encode_png(&image.resize(width, height, Filter::Antialiased)?)?;
    Ok(format!("data:image/png;base64,{}", base64::engine::general_purpose::STANDARD.encode(png)))
}
