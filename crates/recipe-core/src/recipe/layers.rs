//! A recipe file and those that it `extends`, as text and as one table.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use isotrain_data::decode_text;
use toml::de::DeTable;
use toml::{Table, Value};

use super::{Recipe, RecipeError};
use crate::path_text;

pub(super) const EXTENDS: &str = "extends";
/// Keys whose values are paths. On the command line they are text, even if they look like numbers.
pub(super) const PATH_KEYS: [&str; 4] =
    ["model.weights", "data.root", "data.images", "data.val_root"];
/// Far above any recipe, and low enough to refuse a checkpoint that was named by mistake.
const MAX_BYTES: u64 = 1 << 20;
/// Pairs of keys of which a later one replaces an earlier other.
const ALTERNATIVES: [[&str; 2]; 2] = [["epochs", "steps"], ["every_epochs", "every_steps"]];

pub(super) struct Layer {
    path: PathBuf,
    text: String,
}

/// Returns the merged table, and the files from the given one to its most distant base.
pub(super) fn read(text: &str, path: &Path) -> Result<(Table, Vec<Layer>), RecipeError> {
    let mut layers = vec![Layer { path: path.into(), text: text.into() }];
    let mut tables = Vec::new();
    while let Some(layer) = layers.get(tables.len()) {
        let mut table = layer.parse()?;
        if let Some(base) = table.remove(EXTENDS) {
            let wrong = |problem: String| {
                RecipeError::new(layer.place_of(EXTENDS).unwrap_or_default(), problem)
            };
            let base = base
                .as_str()
                .ok_or_else(|| wrong(format!("`{EXTENDS}` must be a recipe's path in quotes")))?;
            let path = path_text::decode(&anchor(base, layer.folder()));
            if layers.iter().any(|seen| {
                seen.path
                    .canonicalize()
                    .is_ok_and(|seen| path.canonicalize().is_ok_and(|path| seen == path))
            }) {
                return Err(wrong(format!("`{EXTENDS}` leads back to {}", path.display())));
            }
            if layer.path.is_file() && layer.path.file_stem() != Some(base.as_ref()) {
                warn_of_unused_copy(&path, base.as_ref());
            }
            let text = read_text(&path, base.as_ref())
                .map_err(|error| wrong(format!("`{EXTENDS}`: {}: {error}", path.display())))?;
            layers.push(Layer { path, text });
        }
        tables.push(table);
    }
    Ok((tables.into_iter().rev().fold(Table::new(), merge), layers))
}

/// Sections are merged key by key. A key's value is replaced whole.
fn merge(mut base: Table, later: Table) -> Table {
    for (name, value) in later {
        match (base.get_mut(&name), value) {
            (Some(Value::Table(section)), Value::Table(keys)) => {
                keys.keys().for_each(|key| remove_alternative(section, key));
                section.extend(keys);
            }
            (_, value) => drop(base.insert(name, value)),
        }
    }
    base
}

pub(super) fn remove_alternative(section: &mut Table, key: &str) {
    for other in ALTERNATIVES.iter().filter(|pair| pair.contains(&key)).flatten() {
        section.remove(*other);
    }
}

impl Layer {
    fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    fn parse(&self) -> Result<Table, RecipeError> {
        let mut table: Table = self.text.parse().map_err(|error: toml::de::Error| {
            let number = self.line_of(error.span().unwrap_or_default().start);
            let line: String = self
                .text
                .lines()
                .nth(number - 1)
                .unwrap_or_default()
                .trim()
                .chars()
                .take(100)
                .collect();
            RecipeError::new(
                format!("{}:{number}", self.path.display()),
                format!("this is not valid TOML: {}\n    {line}", error.message()),
            )
        })?;
        for (section, key) in PATH_KEYS.iter().filter_map(|key| key.split_once('.')) {
            if let Some(Value::String(path)) =
                table.get_mut(section).and_then(|keys| keys.get_mut(key))
            {
                *path = anchor(path, self.folder());
            }
        }
        Ok(table)
    }

    fn line_of(&self, byte: usize) -> usize {
        1 + self.text.bytes().take(byte).filter(|&byte| byte == b'\n').count()
    }

    /// The file and the line, if this file sets the key.
    pub fn place_of(&self, key: &str) -> Option<String> {
        let document = DeTable::parse(&self.text).ok()?;
        let (table, name) = match key.split_once('.') {
            Some((section, name)) => (document.get_ref().get(section)?.get_ref().as_table()?, name),
            None => (document.get_ref(), key),
        };
        Some(format!("{}:{}", self.path.display(), self.line_of(table.get(name)?.span().start)))
    }
}

/// `init` writes `NAME.toml`, which the name alone does not stand for.
pub(super) fn warn_of_unused_copy(path: &Path, name: &Path) {
    let shipped = name.to_str().filter(|_| !path.is_file()).and_then(Recipe::shipped);
    let copy = || std::fs::read_to_string(path.with_extension("toml"));
    if shipped.is_some_and(|text| copy().is_ok_and(|copy| copy != text)) {
        tracing::warn!(
            "`{}` is the shipped recipe: to use your copy, name it `{0}.toml`",
            name.display()
        );
    }
}

/// Unless there is a file at `path`, the `name` that led there may be a shipped recipe's.
pub(super) fn read_text(path: &Path, name: &Path) -> io::Result<String> {
    if let Some(text) = name.to_str().filter(|_| !path.is_file()).and_then(Recipe::shipped) {
        return Ok(text);
    }
    if path.join(isotrain_core::file_names::RUN_FILE).exists() {
        return Err(io::Error::other(
            "this is a run, not a recipe\nhint: to resume it, give the same command as at its start",
        ));
    }
    if path.is_dir() {
        return Err(io::Error::other(format!(
            "this is a folder, not a recipe\nhint: for the images in it, give `finetune --set data.root={}`",
            path.display()
        )));
    }
    if !path.exists() {
        let names = Vec::from_iter(Recipe::shipped_names()).join(", ");
        return Err(io::Error::other(format!(
            "there is no such file, and the shipped recipes are {names}"
        )));
    }
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(io::Error::other("a recipe is a TOML file of at most 1 MiB"));
    }
    decode_text(&bytes).ok_or_else(|| io::Error::other("a recipe is a TOML file, saved as UTF-8"))
}

/// Makes a path absolute, so that the resolved recipe works from any folder.
pub(super) fn anchor(path: &str, base: &Path) -> String {
    let schemes = [crate::hub::SCHEME, crate::data::GENERATED_SCHEME, crate::data::SAMPLE_ROOT];
    if path.is_empty() || schemes.iter().any(|scheme| path.starts_with(scheme)) {
        return path.into();
    }
    // The shell leaves `--set data.root=~/photos` as it is.
    let path = match (path.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(path_text::decode(rest)),
        _ => base.join(path_text::decode(path)),
    };
    // A file's own name stays, since in the hub's cache its link leads away from its class names.
    let whole = match (path.parent().filter(|_| !path.is_dir()), path.file_name()) {
        (Some(folder), Some(name)) => {
            Path::new(".").join(folder).canonicalize().map(|folder| folder.join(name))
        }
        _ => path.canonicalize(),
    };
    path_text::encode(whole.or_else(|_| std::path::absolute(&path)).unwrap_or(path))
}
