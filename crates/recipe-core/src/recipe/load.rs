//! Applies `--set` to a recipe's table, and traces a problem back to its line or its argument.

use std::path::Path;

use toml::{Table, Value};

use super::error::KeyProblem;
use super::layers::{self, PATH_KEYS, anchor};
use super::{Recipe, RecipeError, suggest};

/// Keys of `[schedule]` for which `"cosine"` is short for `{ type = "cosine" }`.
const CURVE_KEYS: [&str; 2] = ["lr", "momentum"];

impl Recipe {
    /// Reads and checks a recipe, after applying each `KEY=VALUE` of `overrides`.
    ///
    /// If there is no such file, `path` may be a [shipped](Self::shipped_names) recipe's name.
    /// A relative path starts from the folder of the file that gives it, or from the current
    /// folder if an override does.
    pub fn load(path: &Path, overrides: &[String]) -> Result<Self, RecipeError> {
        Self::from_toml(&read(path)?, path, overrides)
    }

    /// [`load`](Self::load) for the text of the file at `path`.
    pub fn from_toml(text: &str, path: &Path, overrides: &[String]) -> Result<Self, RecipeError> {
        Self::build(text, path, overrides, |recipe| {
            recipe.check().and_then(|()| recipe.check_data_paths())
        })
    }

    /// [`load`](Self::load) for looking at the data alone, which needs no model and no length.
    pub fn load_for_data(path: &Path, overrides: &[String]) -> Result<Self, RecipeError> {
        Self::build(&read(path)?, path, overrides, |recipe| {
            recipe.check_data().and_then(|()| recipe.check_data_paths())
        })
    }

    /// A recipe of nothing but these keys of `[data]`. Messages name the `place` that they are from.
    pub fn of_data(keys: &serde_json::Value, place: &str) -> Result<Self, RecipeError> {
        let text = toml::to_string(&serde_json::json!({"data": keys}))
            .map_err(|error| RecipeError::new(place, error))?;
        let check = |recipe: &Self| recipe.check_data().and_then(|()| recipe.check_data_paths());
        Self::build(&text, Path::new(""), &[], check).map_err(|error| error.at(place))
    }

    /// For a run whose data may be gone.
    pub fn load_without_data(path: &Path, overrides: &[String]) -> Result<Self, RecipeError> {
        Self::build(&read(path)?, path, overrides, Self::check)
    }

    fn build(
        text: &str,
        path: &Path,
        overrides: &[String],
        check: fn(&Self) -> Result<(), KeyProblem>,
    ) -> Result<Self, RecipeError> {
        let (mut table, layers) = layers::read(text, path)?;
        let in_argument = |argument: &String| format!("{}, --set {argument}", path.display());
        expand_curves(&mut table);
        for argument in overrides {
            apply(&mut table, argument)
                .map_err(|problem| RecipeError::new(in_argument(argument), problem))?;
            expand_curves(&mut table);
        }
        let build = || {
            suggest::check_keys(&table)?;
            let mut recipe: Self = serde_path_to_error::deserialize(table.clone())
                .map_err(|error| suggest::explain(&error))?;
            check(&recipe)?;
            // Defaults, which are no change when they are spelled out.
            recipe.val.every_epochs.take_if(|epochs| *epochs == 1);
            let usual = recipe.task().metrics()[0];
            recipe.val.metric.take_if(|metric| metric == usual);
            Ok(recipe)
        };
        build().map_err(|KeyProblem { key, problem }| {
            let key = outer_key(&key);
            let argument = overrides
                .iter()
                .rfind(|argument| split(argument).is_some_and(|(set, _)| outer_key(set) == key));
            let place = argument
                .map(in_argument)
                .or_else(|| layers.iter().find_map(|layer| layer.place_of(&key)));
            RecipeError::new(place.unwrap_or(path.display().to_string()), problem)
        })
    }
}

fn read(path: &Path) -> Result<String, RecipeError> {
    layers::warn_of_unused_copy(path, path);
    layers::read_text(path, path).map_err(|error| RecipeError::new(path.display(), error))
}

/// The section and its key, without a path into the key's value.
fn outer_key(key: &str) -> String {
    key.split('[').next().unwrap_or(key).split('.').take(2).collect::<Vec<_>>().join(".")
}

fn expand_curves(table: &mut Table) {
    for key in CURVE_KEYS {
        if let Some(curve) = table
            .get_mut("schedule")
            .and_then(|section| section.get_mut(key))
            .filter(|curve| curve.is_str())
        {
            *curve = Table::from_iter([("type".to_owned(), curve.clone())]).into();
        }
    }
}

fn split(argument: &str) -> Option<(&str, &str)> {
    argument.split_once('=').map(|(key, value)| (key.trim(), value.trim()))
}

fn apply(table: &mut Table, argument: &str) -> Result<(), String> {
    let (key, text) = split(argument).ok_or("expected KEY=VALUE, such as train.epochs=10")?;
    if key == layers::EXTENDS {
        return Err(format!("`{key}` belongs in a recipe file"));
    }
    let value = match text.parse() {
        Ok(Value::String(path)) if PATH_KEYS.contains(&key) => anchor(&path, Path::new("")).into(),
        _ if PATH_KEYS.contains(&key) => anchor(text, Path::new("")).into(),
        Ok(value) => value,
        // TOML wants a digit before the point.
        Err(_) => text.parse().map_or_else(|_| text.into(), Value::Float),
    };
    let (mut section, mut parts) = (table, key.splitn(3, '.').collect::<Vec<_>>());
    let name = parts.pop().unwrap_or_default();
    for part in parts {
        let inner = section.entry(part).or_insert_with(|| Table::new().into()).as_table_mut();
        section = inner.ok_or_else(|| format!("`{part}` is not a section"))?;
    }
    layers::remove_alternative(section, name);
    section.insert(name.into(), value);
    Ok(())
}
