//! A run's folder, as `train` leaves it.

use std::path::{Path, PathBuf};

use isotrain_core::files::{read_json, write_atomically};
use isotrain_core::{Error, Result};

use crate::data::class_names;
use crate::details::{DETAILS_FILE, RESULTS_FILE};
use crate::{Recipe, TaskName};

/// The folder in a GAN's run that holds a grid of images for each epoch.
pub const SAMPLES_FOLDER: &str = "samples";
/// The file that holds a run's resolved recipe.
pub const RECIPE_FILE: &str = "recipe.toml";
const CLASSES_FILE: &str = "classes.json";
const INPUT_FILE: &str = "input.json";

/// What is needed, beside weights, to use a trained model.
#[derive(Debug, Clone)]
pub struct RunInfo {
    pub folder: PathBuf,
    /// The resolved recipe.
    pub recipe: Recipe,
    /// The class names in the order of their numbers: for text, CTC's blank and the characters.
    pub classes: Vec<String>,
    /// The channels, height and width of the model's input.
    pub input: [i64; 3],
    /// What the data calls the classes, before `data.classes` renames them.
    pub data_classes: Vec<String>,
    /// The fingerprint of the validation images, if they were taken from the training images.
    pub held_out: Option<u64>,
    /// For `model.weights` on the hub, that name with the commit that the run started from.
    pub pinned_weights: Option<String>,
}

#[derive(serde::Serialize, serde::Deserialize)]
struct InputFile {
    shape: [i64; 3],
    data_classes: Vec<String>,
    held_out: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pinned_weights: Option<String>,
}

/// With the runs that may have been meant.
pub fn not_a_run(folder: &Path, lacked: &str) -> Error {
    if lacked == RECIPE_FILE && folder.join(isotrain_core::file_names::RUN_FILE).is_file() {
        return Error::Setting(format!(
            "{} is a run of a program's own model, which only `report`, `weights` and `export` can read",
            folder.display()
        ));
    }
    let inside = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let mut runs: Vec<_> = inside
        .chain([Path::new("runs").join(folder)])
        .filter(|path| path.join(lacked).is_file())
        .map(|path| path.display().to_string())
        .collect();
    runs.sort();
    runs.truncate(5);
    let hint =
        if runs.is_empty() { String::new() } else { format!("\nhint: try {}", runs.join(", ")) };
    Error::Setting(format!("{} is not a run's folder: it has no {lacked}{hint}", folder.display()))
}

impl RunInfo {
    /// The files that describe a run, which `train` replaces when it resumes one.
    pub const FILES: &[&str] =
        &[RECIPE_FILE, CLASSES_FILE, INPUT_FILE, DETAILS_FILE, RESULTS_FILE, SAMPLES_FOLDER];

    /// The recipe of the run in `folder`, if there is one.
    pub fn recipe_in(folder: &Path) -> Option<Recipe> {
        Recipe::load_without_data(&folder.join(RECIPE_FILE), &[]).ok()
    }

    /// Opens a run's folder, with `--set` overrides of its recipe.
    pub fn open(folder: &Path, overrides: &[String]) -> Result<Self> {
        if !folder.join(RECIPE_FILE).is_file() {
            return Err(not_a_run(folder, RECIPE_FILE));
        }
        let mut recipe = Recipe::load_without_data(&folder.join(RECIPE_FILE), overrides)?;
        // The run's own validation data would otherwise be scored in place of the new.
        let is_set =
            |key: &str| overrides.iter().any(|argument| argument.trim_start().starts_with(key));
        if !is_set("data.val_root")
            && Self::recipe_in(folder).is_some_and(|own| own.data.root != recipe.data.root)
        {
            recipe.data.val_root = None;
        }
        let classes: Vec<String> = read_json(&folder.join(CLASSES_FILE))?;
        let InputFile { shape: input, data_classes, held_out, pinned_weights } =
            read_json(&folder.join(INPUT_FILE))?;
        if (classes.is_empty() && recipe.task() != TaskName::Generation)
            || ![1, 3].contains(&input[0])
            || !input.iter().all(|side| (1..=65_536).contains(side))
        {
            return Err(Error::other(format!(
                "{}: {CLASSES_FILE} and {INPUT_FILE} do not describe a model",
                folder.display()
            )));
        }
        // Version 0.1 stored the data's own names in the order of `data.classes`, and not the model's.
        let classes = class_names::renamed(&classes, &data_classes);
        Ok(Self {
            folder: folder.into(),
            recipe,
            classes,
            input,
            data_classes,
            held_out,
            pinned_weights,
        })
    }

    pub fn write(&self) -> Result<()> {
        let classes = serde_json::to_string_pretty(&self.classes).map_err(Error::other)? + "\n";
        write_atomically(&self.folder.join(CLASSES_FILE), classes.as_bytes())?;
        let input = InputFile {
            shape: self.input,
            data_classes: self.data_classes.clone(),
            held_out: self.held_out,
            pinned_weights: self.pinned_weights.clone(),
        };
        write_atomically(
            &self.folder.join(INPUT_FILE),
            &serde_json::to_vec(&input).map_err(Error::other)?,
        )?;
        write_atomically(
            &self.folder.join(RECIPE_FILE),
            self.recipe.to_toml().map_err(Error::other)?.as_bytes(),
        )
    }
}
