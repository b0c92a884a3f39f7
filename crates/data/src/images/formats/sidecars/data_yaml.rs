//! Ultralytics' `data.yaml`: the class names, and where each split's images are.

use std::path::{Path, PathBuf};

use serde_norway::Value;

use super::super::labels::{class_name, composed};
use super::super::walk::{self, has_ending, name};
use super::super::{SourceOptions, find_images};
use crate::{Error, Result};

const MOST_BYTES: u64 = 1 << 24;
const SPLIT_KEYS: [&[&str]; 3] = [&["train"], &["val", "valid", "validation"], &["test"]];

pub(super) struct DataYaml {
    pub path: PathBuf,
    pub names: Vec<String>,
    pub has_key_points: bool,
    keys: Value,
}

pub(in super::super) fn is_yaml(file: &Path) -> bool {
    has_ending(file, &["yaml", "yml"])
}

fn text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        Value::Bool(truth) => Some(truth.to_string()),
        _ => None,
    }
}

/// From a list, or from a table by number.
fn names_in(names: &Value) -> Option<Vec<String>> {
    let names: Option<Vec<_>> = match names {
        Value::Sequence(list) => list.iter().map(text).collect(),
        Value::Mapping(table) => {
            let of = |class: usize| {
                table.get(Value::from(class)).or_else(|| table.get(class.to_string()))
            };
            (0..table.len()).map(|class| text(of(class)?)).collect()
        }
        _ => None,
    };
    Some(names?.iter().map(|name| composed(&class_name(name))).collect())
}

/// The path from the first of `bases` that has it. It may be another machine's, or start one folder
/// too far up, as Roboflow's do. Then its leading parts are dropped.
fn resolve(path: &str, bases: &[PathBuf]) -> Option<PathBuf> {
    let path = path.trim().replace('\\', "/");
    let is_absolute = path.starts_with('/') || path.get(1..3) == Some(":/");
    let parts = Vec::from_iter(path.split('/').filter(|part| !part.is_empty()));
    let from = |start: usize| {
        bases.iter().map(|base| base.join(parts[start..].join("/"))).find(|found| found.exists())
    };
    let upwards = parts.iter().take_while(|part| **part == "..").count();
    match () {
        () if is_absolute && Path::new(&path).exists() => Some(path.as_str().into()),
        () if is_absolute => (1..parts.len()).find_map(from),
        // Beside the file first, since the folder above may hold another set's `train`.
        () => from(upwards).or_else(|| from(0)),
    }
}

impl DataYaml {
    /// The file at `root`, or the one in that folder which names classes.
    pub fn at(root: &Path, options: &SourceOptions) -> Result<Option<Self>> {
        if !root.is_dir() {
            return Self::read(root, options).map(Some);
        }
        let files = walk::entries(root, |name, is_folder| !is_folder && is_yaml(name))?;
        let is_usual =
            |file: &&PathBuf| ["data", "dataset"].contains(&&*name(&file.with_extension("")));
        if let Some(usual) = files.iter().find(is_usual) {
            return Self::read(usual, options).map(Some);
        }
        let mut found = files.iter().filter_map(|file| Self::read(file, options).ok());
        match (found.next(), found.next()) {
            (Some(first), Some(second)) => Err(Error::file(
                root,
                format!(
                    "both {} and {} name classes\nhint: make one of them the root",
                    name(&first.path),
                    name(&second.path)
                ),
            )),
            (only, _) => Ok(only),
        }
    }

    fn read(path: &Path, options: &SourceOptions) -> Result<Self> {
        let wrong = |problem: &str| Error::file(path, problem);
        if path.metadata().is_ok_and(|found| found.len() > MOST_BYTES) {
            return Err(wrong("YOLO's YAML file must be at most 16 MiB"));
        }
        let keys: Value = serde_norway::from_str(&options.text_file(path).read()?)
            .map_err(|error| wrong(&format!("this is not valid YAML: {error}")))?;
        let count = keys["nc"].as_u64().map(|count| count as usize);
        let names = match (&keys["names"], count) {
            (Value::Null, Some(count @ ..=100_000)) => {
                (0..count).map(|class| class.to_string()).collect()
            }
            (names, _) => names_in(names).ok_or_else(|| {
                wrong("YOLO's `names` must be a list, or a table by the numbers from 0")
            })?,
        };
        if let Some(count) = count.filter(|&count| count != names.len()) {
            return Err(wrong(&format!("`nc` is {count}, but there are {} `names`", names.len())));
        }
        let path = std::path::absolute(path).map_err(|error| Error::file(path, error))?;
        Ok(Self { path, names, has_key_points: !keys["kpt_shape"].is_null(), keys })
    }

    /// Where paths start: at `path`, which is from the file's folder or the one above, or else at the file.
    fn bases(&self) -> Vec<PathBuf> {
        let near = Vec::from_iter(self.path.ancestors().skip(1).take(2).map(Path::to_owned));
        let named = text(&self.keys["path"]).and_then(|path| {
            let as_written = near[0].join(&path);
            if as_written.is_dir() { as_written.canonicalize().ok() } else { resolve(&path, &near) }
        });
        named.into_iter().chain([near[0].clone()]).collect()
    }

    /// Each split's images, unless it has only the names.
    pub fn images(&self, options: &SourceOptions) -> Result<Option<[Vec<PathBuf>; 3]>> {
        let (bases, mut splits) = (self.bases(), <[Vec<PathBuf>; 3]>::default());
        for (images, keys) in splits.iter_mut().zip(SPLIT_KEYS) {
            let Some(key) = keys.iter().find(|key| !self.keys[**key].is_null()) else { continue };
            let given =
                self.keys[*key].as_sequence().cloned().unwrap_or(vec![self.keys[*key].clone()]);
            for place in given.iter().filter_map(text).filter(|place| !place.is_empty()) {
                match resolve(&place, &bases) {
                    Some(folder) if folder.is_dir() => images.extend(find_images(&folder)?),
                    Some(list) => images.extend(listed_in(&list, &bases, options)?),
                    // Roboflow names a test split that it has not written.
                    None if *key == "test" => {}
                    None => {
                        return Err(Error::file(
                            &self.path,
                            format!("`{key}` is {place}, which does not exist"),
                        ));
                    }
                }
            }
        }
        Ok((!self.keys["train"].is_null()).then_some(splits))
    }
}

/// The images of a text file with a path on each line.
fn listed_in(list: &Path, bases: &[PathBuf], options: &SourceOptions) -> Result<Vec<PathBuf>> {
    let bases =
        Vec::from_iter(list.parent().map(Path::to_owned).into_iter().chain(bases.iter().cloned()));
    let mut images = Vec::new();
    for line in options.text_file(list).lines()? {
        match line? {
            (_, path) if path.trim().is_empty() => {}
            (number, path) => images.push(match resolve(&path, &bases) {
                Some(image) => image,
                None if options.allow_missing => bases[0].join(path.trim()),
                None => return Err(Error::line(list, number, format!("there is no file {path}"))),
            }),
        }
    }
    Ok(images)
}
