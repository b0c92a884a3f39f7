//! Writes a run's model for other libraries.

use std::path::Path;

use isotrain::files::{save_tensors, write_atomically};
use isotrain::weights::save_pth;
use isotrain::{Error, Result, WEIGHTS_FILE};
use serde_json::{Value, json};

use crate::{ModelName, Run, TaskName, Weights};
use isotrain_recipe_core::recipe::Fitting;

const TIMM_CONFIG: &str = "config.json";

/// What [`export`] writes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExportFormat {
    /// A folder for `timm.create_model("local-dir:FOLDER", pretrained=True)`.
    Timm,
    /// A `.pth` file with `state_dict` and `meta`.
    Mmcv,
}

/// Writes a run's weights with its class names and its preprocessing.
///
/// A file that is there already is replaced only with `replace`.
pub fn export(
    run: &Run,
    weights: &Weights,
    format: ExportFormat,
    out: &Path,
    replace: bool,
) -> Result<()> {
    let files = match format {
        ExportFormat::Timm => vec![out.join(WEIGHTS_FILE), out.join(TIMM_CONFIG)],
        ExportFormat::Mmcv => vec![out.into()],
    };
    if files.iter().any(|file| {
        file.with_file_name(isotrain::RUN_FILE).exists()
            && (format == ExportFormat::Timm
                || file.extension().is_none_or(|ending| ending != "pth"))
    }) {
        return Err(Error::Setting(format!(
            "{} would be among a run's own files: choose another --out",
            out.display()
        )));
    }
    if let Some(taken) = files.iter().find(|file| !replace && file.symlink_metadata().is_ok()) {
        return Err(Error::Setting(format!(
            "{} exists\nhint: choose another --out, or pass --force",
            taken.display()
        )));
    }
    let tensors = run.checked_weights(weights)?;
    let name =
        run.recipe.model.name.ok_or_else(|| isotrain_recipe_core::data::unset("model.name"))?;
    if format == ExportFormat::Mmcv {
        let mut meta = json!({
            "CLASSES": run.classes,
            "dataset_meta": {"classes": run.classes},
            "architecture": name,
            "recipe": run.recipe.to_toml().map_err(Error::other)?,
        });
        if name.task() == TaskName::Classification {
            meta["preprocessing"] = preprocessing(run);
        }
        return save_pth(out, &tensors, &meta);
    }
    let config =
        serde_json::to_string_pretty(&timm_config(run, name)?).map_err(Error::other)? + "\n";
    std::fs::create_dir_all(out)
        .map_err(|error| Error::other(format!("cannot make {}: {error}", out.display())))?;
    save_tensors(&files[0], &tensors)?;
    write_atomically(&files[1], config.as_bytes())
}

/// In the words of timm's `pretrained_cfg`.
fn preprocessing(run: &Run) -> Value {
    let data = &run.recipe.data;
    let by_channel =
        |values: &[f64]| Vec::from_iter(values.iter().copied().cycle().take(run.input[0] as usize));
    let (crop_mode, crop_pct) = match Fitting::of(&data.val_transforms) {
        Some(Fitting::CenterCrop(share)) => ("center", share),
        Some(Fitting::Stretch) => ("squash", 1.0),
        None => {
            tracing::warn!(
                "timm cannot express `data.val_transforms`, so the export says to stretch images"
            );
            ("squash", 1.0)
        }
    };
    json!({
        "input_size": run.input,
        "interpolation": "bilinear",
        "crop_mode": crop_mode,
        "crop_pct": crop_pct,
        "mean": by_channel(&data.mean),
        "std": by_channel(&data.std),
    })
}

fn timm_config(run: &Run, name: ModelName) -> Result<Value> {
    let [channels, height, width] = run.input;
    let mut arguments = json!({"in_chans": channels});
    let (first_conv, classifier) = match name {
        _ if name == ModelName::LeNet || name.task() != TaskName::Classification => {
            return Err(Error::Setting(format!("timm has no `{name}`\nhint: use --format mmcv")));
        }
        _ if name.is_resnet() => ("conv1", "fc"),
        _ => {
            arguments["img_size"] = json!([height, width]);
            ("patch_embed.proj", "head")
        }
    };
    let mut described = preprocessing(run);
    described["fixed_input_size"] = json!(!name.takes_any_size());
    described["num_classes"] = json!(run.classes.len());
    (described["first_conv"], described["classifier"]) = (json!(first_conv), json!(classifier));
    Ok(json!({
        "architecture": name,
        "num_classes": run.classes.len(),
        "label_names": run.classes,
        "model_args": arguments,
        "pretrained_cfg": described,
    }))
}
