use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use safetensors::SafeTensors;
use serde_json::{Value, json};

use super::pytorch::{self, Packing};
use super::sharded::{self, INDEX_FILES};
use crate::checkpoint::CheckpointFiles;
use crate::file_names::{BEST_WEIGHTS_FILE, CHECKPOINTS_FOLDER, EMA_WEIGHTS_FILE, WEIGHTS_FILE};
use crate::tensor::{HostTensor, Named, TensorBytes};
use crate::{Error, Result, files, tensor_file};

/// Where mmcv, mmengine, isotrain and timm keep class names.
const CLASS_NAMES: [&str; 7] = [
    "/meta/CLASSES",
    "/meta/dataset_meta/classes",
    "/meta/dataset_meta/CLASSES",
    "/CLASSES",
    "/classes",
    "/class_names",
    "/label_names",
];

/// Saved weights, and what is known about them.
#[derive(Debug, Default)]
pub struct WeightFile {
    /// The weights.
    pub tensors: Named<HostTensor>,
    /// The key under which a PyTorch file holds them, unless it is bare.
    pub section: Option<String>,
    /// Its other keys with tensors that may be weights, such as a moving average.
    pub other_sections: Vec<String>,
    /// The file's other values, as far as JSON can hold them.
    pub meta: Value,
    /// The class names, in the order of the classifier's rows.
    pub classes: Option<Vec<String>>,
    /// The place and the type of each pickled object or tensor that was not read.
    pub passed_over: Vec<(String, String)>,
}

impl WeightFile {
    /// Reads a safetensors or PyTorch file, or the folder of a run, a checkpoint or a timm model.
    ///
    /// Of weights in several files, `path` is their index or their folder. It runs no code from the file. A `section` is the key of a PyTorch file that has the tensors.
    pub fn open(path: &Path, section: Option<&str>) -> Result<Self> {
        let folder = path.is_dir().then_some(path);
        let mut file = match folder.or_else(|| CheckpointFiles::around_partial_weights(path)) {
            Some(folder) => open_folder(folder, section),
            None => open_file(path, section),
        }?;
        if section.is_some() && file.section.as_deref() != section {
            return Err(Error::Setting(format!(
                "{}: only PyTorch files have sections",
                path.display()
            )));
        }
        file.classes = file.classes.or_else(|| class_names(&file.meta));
        Ok(file)
    }
}

/// Writes tensors as safetensors, with any class names in the header.
pub fn save_with_classes(
    path: &Path,
    tensors: &Named<impl TensorBytes>,
    classes: Option<&[String]>,
) -> Result<()> {
    let classes = classes.map(|classes| ("classes", json!(classes).to_string()));
    tensor_file::save(path, tensors, classes.as_slice())
}

fn class_names(meta: &Value) -> Option<Vec<String>> {
    let name = |name: &Value| match name {
        Value::String(name) => Some(name.clone()),
        name => name.as_i64().map(|number| number.to_string()),
    };
    let listed = |place: &&str| meta.pointer(place)?.as_array()?.iter().map(name).collect();
    let by_name = || {
        let numbers = meta.get("class_to_idx")?.as_object()?;
        let names: HashMap<_, _> =
            numbers.iter().map(|(name, number)| (number.as_u64(), name)).collect();
        (0..numbers.len() as u64)
            .map(|class| names.get(&Some(class)).map(|&name| name.clone()))
            .collect()
    };
    let numbered = || {
        let names = meta.get("id2label").or(meta.get("idx_to_class"))?.as_object()?;
        (0..names.len()).map(|class| name(names.get(&class.to_string())?)).collect()
    };
    CLASS_NAMES.iter().find_map(listed).or_else(numbered).or_else(by_name)
}

fn open_folder(folder: &Path, section: Option<&str>) -> Result<WeightFile> {
    // A killed run's newest checkpoint is newer than its file of weights.
    let files = if folder.join(CHECKPOINTS_FOLDER).is_dir() {
        CheckpointFiles::newest(folder)?
    } else if folder.join("weights.safetensors").exists() {
        Some(CheckpointFiles::open(folder)?)
    } else {
        None
    };
    if let Some(files) = files {
        let mut checkpoint = files
            .decode(HostTensor::new)
            .map_err(|error| Error::invalid(format!("{}: {error}", folder.display())))?;
        let tensors = checkpoint.take_weights();
        let meta = checkpoint.manifest.metadata;
        return Ok(WeightFile { tensors, meta, ..WeightFile::default() });
    }
    let names = [WEIGHTS_FILE, "pytorch_model.bin"].into_iter().chain(INDEX_FILES);
    match names.map(|name| folder.join(name)).find(|file| file.exists()) {
        Some(file) => open_file(&file, section),
        None => Err(Error::Setting(format!(
            "{} holds no checkpoint and no {WEIGHTS_FILE}",
            folder.display()
        ))),
    }
}

pub(super) fn open_file(path: &Path, section: Option<&str>) -> Result<WeightFile> {
    let wrong = |problem: &str| Error::invalid(format!("{}: {problem}", path.display()));
    match path.metadata() {
        Ok(found) if found.is_file() => {}
        Ok(_) => return Err(wrong("this is not a regular file")),
        Err(error) => {
            let hint = if path.extension().is_some_and(|ending| {
                ["pth", "pt", "safetensors", "ckpt", "bin"].iter().any(|usual| ending == *usual)
            }) {
                ""
            } else {
                "\nhint: a model on the hub is written hf:owner/name"
            };
            return Err(Error::Setting(format!("{}: {error}{hint}", path.display())));
        }
    }
    let mut start = Vec::new();
    let read = File::open(path).and_then(|file| file.take(512).read_to_end(&mut start));
    read.map_err(|error| wrong(&error.to_string()))?;
    let text =
        String::from_utf8_lossy(&start).trim_start_matches('\u{FEFF}').trim_start().to_lowercase();
    let mut file = match start[..] {
        [] => Err(wrong("the file is empty")),
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => {
            read_safetensors(path).map_err(|error| wrong(&error.to_string()))
        }
        _ if sharded::is_index(path) => sharded::read(path, section),
        [b'P', b'K', 3, 4, ..] => pytorch::read(path, Packing::Zip, section),
        [0x80, 2..=5, ..] => pytorch::read(path, Packing::Legacy, section),
        _ if start.get(257..262) == Some(b"ustar") => pytorch::read(path, Packing::Tar, section),
        _ if text.starts_with("version https://git-lfs") => {
            Err(wrong("this is a Git LFS pointer, not the weights\nhint: run `git lfs pull`"))
        }
        _ if text.starts_with('<') && text.contains("html") => Err(wrong(
            "this is an HTML page, not the weights\nhint: download the file itself, not its page",
        )),
        _ if start.len() < 9 => Err(wrong("the file is truncated")),
        _ => Err(wrong("this is neither a safetensors file nor a PyTorch file")),
    }?;
    if file.tensors.is_empty() {
        let others = file
            .passed_over
            .first()
            .map(|(place, kind)| format!(" that are read: `{place}` is {kind}"));
        return Err(wrong(&format!("it holds no tensors{}", others.unwrap_or_default())));
    }
    file.classes = class_names(&file.meta).or_else(|| classes_beside(path));
    Ok(file)
}

/// Those of a run's folder or a hub model's. Only files with these folders' own names belong to them.
fn classes_beside(file: &Path) -> Option<Vec<String>> {
    let names = [WEIGHTS_FILE, BEST_WEIGHTS_FILE, EMA_WEIGHTS_FILE, "pytorch_model.bin"];
    let read = |name: &str| files::read_json::<Value>(&file.with_file_name(name)).ok();
    names.iter().chain(&INDEX_FILES).find(|name| file.ends_with(name))?;
    class_names(
        &read("classes.json")
            .map(|names| json!({"classes": names}))
            .or_else(|| read("config.json"))?,
    )
}

fn read_safetensors(path: &Path) -> Result<WeightFile> {
    let bytes = std::fs::read(path)?;
    let (_, header) = SafeTensors::read_metadata(&bytes).map_err(|error| {
        Error::invalid(format!("this safetensors file is truncated or damaged ({error})"))
    })?;
    let mut entries: Vec<_> = header.metadata().iter().flatten().collect();
    entries.sort();
    // A header holds only strings, so lists are written into them.
    let value = |text: &String| {
        serde_json::from_str(text).ok().filter(Value::is_array).unwrap_or(json!(text))
    };
    let meta = entries.into_iter().map(|(key, text)| (key.clone(), value(text))).collect();
    let mut file = WeightFile { meta, ..WeightFile::default() };
    for (name, view) in SafeTensors::deserialize(&bytes).map_err(Error::other)?.iter() {
        if tensor_file::element_type_of(name, view.dtype()).is_ok() {
            file.tensors.insert(name.into(), tensor_file::make_from(name, &view, HostTensor::new)?);
        } else {
            file.passed_over.push((name.into(), format!("a tensor of type {:?}", view.dtype())));
        }
    }
    file.passed_over.sort();
    Ok(file)
}
