//! Reads a recipe file, applies `--set`, and traces a problem back to its line or its argument.

use std::io::Read;
use std::path::Path;

use toml::de::DeTable;
use toml::{Table, Value};

use super::error::KeyProblem;
use super::{Recipe, RecipeError, suggest};

/// Far above any recipe, and low enough to refuse a checkpoint that was named by mistake.
const MAX_BYTES: u64 = 1 << 20;
/// Keys whose value on the command line is a path, even where it looks like a number.
const PATH_KEYS: [&str; 1] = ["data.root"];

impl Recipe {
    /// Reads and checks a recipe, after applying each `KEY=VALUE` of `overrides`.
    ///
    /// A relative `data.root` starts from the recipe's folder if the file gives it, and from the
    /// current folder if an override does.
    pub fn load(path: &Path, overrides: &[String]) -> Result<Self, RecipeError> {
        let text = read_text(path).map_err(|error| RecipeError::new(path.display(), error))?;
        Self::from_toml(&text, path, overrides)
    }

    /// [`load`](Self::load) for the text of the file at `path`.
    pub fn from_toml(text: &str, path: &Path, overrides: &[String]) -> Result<Self, RecipeError> {
        let origin = Origin { text, path, overrides };
        let mut table: Table = text.parse().map_err(|error: toml::de::Error| {
            let at = error.span().map(|span| span.start);
            let line =
                at.and_then(|at| text.lines().nth(origin.line_of(at) - 1)).unwrap_or_default();
            let line: String = line.trim().chars().take(100).collect();
            RecipeError::new(
                origin.in_file(at),
                format!("this is not valid TOML: {}\n    {line}", error.message()),
            )
        })?;
        if let Some(Value::String(root)) =
            table.get_mut("data").and_then(|data| data.get_mut("root"))
        {
            *root = anchor(root, path.parent().unwrap_or(path));
        }
        for argument in overrides {
            apply(&mut table, argument)
                .map_err(|problem| RecipeError::new(origin.in_argument(argument), problem))?;
        }
        let build = || {
            suggest::check_keys(&table)?;
            let recipe: Self = serde_path_to_error::deserialize(table.clone())
                .map_err(|error| suggest::explain(&error))?;
            recipe.check().map(|()| recipe)
        };
        build()
            .map_err(|KeyProblem { key, problem }| RecipeError::new(origin.of_key(&key), problem))
    }
}

/// Takes UTF-8, and the UTF-16 that some Windows editors write.
fn read_text(path: &Path) -> std::io::Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
    };
    let text = match &bytes[..] {
        all if all.len() as u64 > MAX_BYTES => {
            return Err(std::io::Error::other("a recipe is a TOML file of at most 1 MiB"));
        }
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    };
    text.ok_or_else(|| std::io::Error::other("a recipe is a TOML file, saved as UTF-8"))
}

/// Makes a path absolute, so that the resolved recipe works from any folder.
fn anchor(path: &str, base: &Path) -> String {
    if path.is_empty() {
        return String::new();
    }
    // The shell leaves `--set data.root=~/photos` as it is.
    let path = match (path.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => base.join(path),
    };
    path.canonicalize().unwrap_or(path).to_string_lossy().into_owned()
}

fn split(argument: &str) -> Option<(&str, &str)> {
    argument.split_once('=').map(|(key, value)| (key.trim(), value.trim()))
}

fn apply(table: &mut Table, argument: &str) -> Result<(), String> {
    let (key, text) = split(argument).ok_or("expected KEY=VALUE, such as train.epochs=10")?;
    let value = match text.parse() {
        Ok(Value::String(path)) if PATH_KEYS.contains(&key) => anchor(&path, Path::new("")).into(),
        _ if PATH_KEYS.contains(&key) => anchor(text, Path::new("")).into(),
        Ok(value) => value,
        // TOML wants a digit before the point.
        Err(_) => text.parse().map_or_else(|_| text.into(), Value::Float),
    };
    let (section, name) = match key.split_once('.') {
        Some((section, name)) => {
            let found = table.entry(section).or_insert_with(|| Table::new().into()).as_table_mut();
            (found.ok_or_else(|| format!("`{section}` is not a section"))?, name)
        }
        None => (table, key),
    };
    match key {
        "train.epochs" => drop(section.remove("steps")),
        "train.steps" => drop(section.remove("epochs")),
        _ => {}
    }
    section.insert(name.into(), value);
    Ok(())
}

struct Origin<'a> {
    text: &'a str,
    path: &'a Path,
    overrides: &'a [String],
}

impl Origin<'_> {
    fn line_of(&self, byte: usize) -> usize {
        1 + self.text.bytes().take(byte).filter(|&byte| byte == b'\n').count()
    }

    fn in_file(&self, byte: Option<usize>) -> String {
        let line = byte.map(|byte| format!(":{}", self.line_of(byte))).unwrap_or_default();
        format!("{}{line}", self.path.display())
    }

    fn in_argument(&self, argument: &str) -> String {
        format!("{}, --set {argument}", self.path.display())
    }

    fn of_key(&self, key: &str) -> String {
        let key = key.split('[').next().unwrap_or(key);
        let sets_key = |argument: &&String| split(argument).is_some_and(|(set, _)| set == key);
        match self.overrides.iter().rfind(sets_key) {
            Some(argument) => self.in_argument(argument),
            None => self.in_file(self.position(key)),
        }
    }

    fn position(&self, key: &str) -> Option<usize> {
        let document = DeTable::parse(self.text).ok()?;
        let (table, name) = match key.split_once('.') {
            Some((section, name)) => (document.get_ref().get(section)?.get_ref().as_table()?, name),
            None => (document.get_ref(), key),
        };
        Some(table.get(name)?.span().start)
    }
}
