//! The files of one checkpoint. What a release has written, every later one must read.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use isotrain_comm::Group;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::{Best, Checkpoint, Frozen, WEIGHTS, open_frozen};
use crate::agreement::exchange;
use crate::identity::Identity;
use crate::step::Scaler;
use crate::tensor::{ElementType, Named, TensorBytes};
use crate::{Error, LogBuffer, Result, Summary, files, tensor_file};

/// Version 2 has frozen or tied weights, or scored ones. Any other checkpoint is of version 1.
const VERSION: u64 = 2;
const INDEX_FILE: &str = "index.json";
const STATE_FILE: &str = "state.json";
const TENSORS_ENDING: &str = ".safetensors";

/// `state.json`. `docs/checkpoints.md` describes the fields.
#[allow(missing_docs)]
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Manifest {
    pub step: u64,
    /// With `step_in_epoch`, the data position. Both follow from `step`, unless epochs are open.
    pub epoch: u64,
    pub step_in_epoch: u64,
    /// Whether an open epoch is known to have ended.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub epoch_ended: bool,
    /// Whether `validation` is of this step.
    pub validated: bool,
    /// Whether a hook ended the run.
    pub stopped: bool,
    /// When the run first started, in seconds since 1970.
    pub started: u64,
    pub identity: Identity,
    pub metadata: serde_json::Value,
    pub optimizers: Vec<OptimizerSettings>,
    pub scaler: Option<Scaler>,
    pub best: Option<Best>,
    /// The step of the checkpoint with the best weights, if that is later than their own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub best_saved_at: Option<u64>,
    pub validation: Option<Summary>,
    pub epoch_summary: Summary,
    pub hooks: BTreeMap<String, serde_json::Value>,
    pub log_buffer: LogBuffer,
    /// The weights that are stored beside the checkpoint.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub frozen: Named<Frozen>,
    /// The weights that are stored under another name, with that name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tied: Named<String>,
}

/// What a schedule may have changed of a phase's optimizer.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct OptimizerSettings {
    pub phase: String,
    pub lr: f64,
    pub momentum: f64,
}

/// `index.json`.
#[derive(Serialize, Deserialize)]
struct Index {
    format_version: u64,
    /// Each other file's XXH3 hash of 64 bits, in hexadecimal.
    xxh3: BTreeMap<String, String>,
}

/// Why a checkpoint cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Unusable {
    #[error("{0}")]
    Damaged(String),
    /// The checkpoint may well be sound, so an older one is no substitute.
    #[error("{0}")]
    Unreadable(String),
}

pub fn is_plain(name: &str) -> bool {
    !name.is_empty()
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_".contains(letter))
}

pub fn weights_file() -> String {
    format!("{WEIGHTS}{TENSORS_ENDING}")
}

struct Hashing<'a>(&'a mut dyn Write, Xxh3);

impl Write for Hashing<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|&written| self.1.update(&bytes[..written]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Writes and syncs the files into an empty folder.
pub fn write(checkpoint: &Checkpoint<impl TensorBytes>, folder: &Path) -> Result<()> {
    let Manifest { frozen, tied, .. } = &checkpoint.manifest;
    let is_whole =
        frozen.is_empty() && tied.is_empty() && checkpoint.tensors(super::SCORED).is_none();
    let format_version = if is_whole { 1 } else { VERSION };
    let mut index = Index { format_version, xxh3: BTreeMap::new() };
    let mut add = |name: String, write: &dyn Fn(&mut dyn Write) -> Result<()>| {
        files::write_synced(&folder.join(&name), |file| {
            let mut file = Hashing(file, Xxh3::new());
            write(&mut file)?;
            index.xxh3.insert(name.clone(), format!("{:016x}", file.1.digest()));
            Ok(())
        })
    };
    for (name, tensors) in &checkpoint.tensors {
        add(format!("{name}{TENSORS_ENDING}"), &|file| tensor_file::write(file, tensors, &[]))?;
    }
    add(STATE_FILE.into(), &|file| Ok(file.write_all(&files::to_json(&checkpoint.manifest)?)?))?;
    files::write_synced(&folder.join(INDEX_FILE), |file| {
        Ok(file.write_all(&files::to_json(&index)?)?)
    })?;
    Ok(std::fs::File::open(folder)?.sync_all()?)
}

/// The manifest alone, and unchecked.
pub fn read_manifest(folder: &Path) -> Result<Manifest> {
    files::read_json(&folder.join(STATE_FILE))
}

/// A checkpoint's files by name, known to match their checksums, and the folder of its frozen ones.
#[derive(Debug, Default)]
pub struct CheckpointFiles(BTreeMap<String, Vec<u8>>, PathBuf);

impl CheckpointFiles {
    pub(super) fn read(folder: &Path) -> std::result::Result<Self, Unusable> {
        let read = |name: &str| {
            std::fs::read(folder.join(name)).map_err(|error| match error.kind() {
                io::ErrorKind::NotFound => Unusable::Damaged(format!("{name} is missing")),
                _ => Unusable::Unreadable(format!("cannot read {name}: {error}")),
            })
        };
        let garbled = |error| Unusable::Damaged(format!("{INDEX_FILE} is garbled ({error})"));
        let index: serde_json::Value =
            serde_json::from_slice(&read(INDEX_FILE)?).map_err(garbled)?;
        if let Some(version) = index["format_version"].as_u64().filter(|&version| version > VERSION)
        {
            return Err(Unusable::Unreadable(format!(
                "its format is version {version}, and this isotrain reads up to {VERSION}"
            )));
        }
        let Index { xxh3, .. } = serde_json::from_value(index).map_err(garbled)?;
        let known = |name: &String| {
            name == STATE_FILE || name.strip_suffix(TENSORS_ENDING).is_some_and(is_plain)
        };
        if !xxh3.keys().all(known)
            || !xxh3.contains_key(STATE_FILE)
            || !xxh3.contains_key(&weights_file())
        {
            return Err(Unusable::Damaged(format!(
                "{INDEX_FILE} does not list a checkpoint's files"
            )));
        }
        let verify = |(name, expected): (String, String)| match read(&name)? {
            bytes if format!("{:016x}", xxh3_64(&bytes)) == expected => Ok((name, bytes)),
            _ => Err(Unusable::Damaged(format!("{name} does not match its checksum"))),
        };
        let files = xxh3.into_iter().map(verify).collect::<std::result::Result<_, _>>()?;
        Ok(Self(files, folder.join("..")))
    }

    /// The checkpoint's folder, if `file` is its weights and lacks frozen or tied ones.
    pub(crate) fn around_partial_weights(file: &Path) -> Option<&Path> {
        let folder = file.parent().filter(|_| file.ends_with(weights_file()))?;
        let Manifest { frozen, tied, .. } = read_manifest(folder).ok()?;
        (!frozen.is_empty() || !tied.is_empty()).then_some(folder)
    }

    /// A checkpoint that is never written.
    pub(crate) fn in_memory(checkpoint: &Checkpoint<impl TensorBytes>) -> Result<Self> {
        let mut files =
            BTreeMap::from([(STATE_FILE.into(), files::to_json(&checkpoint.manifest)?)]);
        for (name, tensors) in &checkpoint.tensors {
            let bytes = files.entry(format!("{name}{TENSORS_ENDING}")).or_default();
            tensor_file::write(bytes, tensors, &[])?;
        }
        Ok(Self(files, PathBuf::new()))
    }

    /// Gives every rank what rank 0 has read, so that only it needs the files.
    pub(crate) fn share(files: Option<Self>, group: &Group) -> Result<Option<Self>> {
        let Self(mut files, folder) = files.unwrap_or_default();
        let names: Vec<String> =
            exchange(group, &files.keys().cloned().collect::<Vec<_>>())?.swap_remove(0);
        for name in names {
            group.broadcast_bytes(files.entry(name).or_default(), 0)?;
        }
        Ok((!files.is_empty()).then_some(Self(files, folder)))
    }

    pub(crate) fn manifest(&self) -> Result<Manifest> {
        serde_json::from_slice(&self.0[STATE_FILE])
            .map_err(|error| Error::invalid(format!("the checkpoint's {STATE_FILE}: {error}")))
    }

    /// Parses the files. `make` copies a tensor out of its type, shape and bytes.
    pub fn decode<T>(
        self,
        make: impl Fn(ElementType, &[i64], &[u8]) -> Result<T>,
    ) -> Result<Checkpoint<T>> {
        let Manifest { frozen, tied, .. } = self.manifest()?;
        let frozen = open_frozen(&self.1, &frozen)?;
        let own = safetensors::SafeTensors::deserialize(&self.0[&weights_file()])
            .map_err(Error::other)?;
        let mut further = Named::new();
        for (name, source) in frozen.keys().map(|name| (name, name)).chain(&tied) {
            let tensor = if let Some(stored) = frozen.get(source) {
                stored.read(&make)
            } else {
                tensor_file::make_from(source, &own.tensor(source).map_err(Error::other)?, &make)
            };
            further.insert(name.clone(), tensor?);
        }
        let mut checkpoint = self.decode_own(make)?;
        checkpoint.tensors.entry(WEIGHTS.into()).or_default().extend(further);
        Ok(checkpoint)
    }

    /// The same without the frozen weights, and with only one name of each tied one.
    pub fn decode_own<T>(
        mut self,
        make: impl Fn(ElementType, &[i64], &[u8]) -> Result<T>,
    ) -> Result<Checkpoint<T>> {
        let manifest = self.manifest()?;
        self.0.remove(STATE_FILE);
        let decode = |(name, bytes): (String, Vec<u8>)| {
            Ok((name.replace(TENSORS_ENDING, ""), tensor_file::decode_with(&bytes, &make)?))
        };
        Ok(Checkpoint { manifest, tensors: self.0.into_iter().map(decode).collect::<Result<_>>()? })
    }
}
