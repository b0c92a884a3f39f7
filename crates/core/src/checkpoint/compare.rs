//! Compares checkpoints with each other, and with the files of weights that are made from them.

use std::path::Path;

use super::{Checkpoint, CheckpointFiles, CheckpointStore, Frozen, SCORED, WEIGHTS, read_manifest};
use crate::file_names::{BEST_WEIGHTS_FILE, CONFIG_RUN_FILE, EMA_WEIGHTS_FILE, WEIGHTS_FILE};
use crate::tensor::{HostTensor, Named, TensorBytes};
use crate::{Result, tensor_file};

const EMA: &str = "ema";
/// The other files hold timings, paths or digests too.
const COMPARED: [&str; 7] =
    [WEIGHTS, EMA, "unlisted", "loop", "accumulated", "gradients", "shard-buffers"];

fn is_compared(file: &str) -> bool {
    COMPARED.contains(&file)
        || file.starts_with("optimizer-")
        || (file.starts_with("hook-") && !file.ends_with("-attributes"))
}

/// The first name that both have, with other bytes.
fn first_unlike<'a>(
    own: &'a Named<impl TensorBytes>,
    theirs: &Named<impl TensorBytes>,
) -> Result<Option<&'a str>> {
    // It has the plain values of a Python state, which may be timings or depend on torch's version.
    for (name, tensor) in own.iter().filter(|(name, _)| *name != "structure") {
        if let Some(theirs) = theirs.get(name)
            && theirs.bytes()? != tensor.bytes()?
        {
            return Ok(Some(name));
        }
    }
    Ok(None)
}

impl<T: TensorBytes> Checkpoint<T> {
    /// Names the first tensor that both checkpoints have, with other bytes. Weights come first.
    pub(crate) fn first_unlike(
        &self,
        other: &Checkpoint<impl TensorBytes>,
    ) -> Result<Option<String>> {
        if let Some(name) = first_unlike(self.weights(), other.weights())? {
            return Ok(Some(format!("`{name}`")));
        }
        for (file, own) in
            self.tensors.iter().filter(|(file, _)| is_compared(file) && *file != WEIGHTS)
        {
            let unlike = other.tensors(file).map(|theirs| first_unlike(own, theirs)).transpose()?;
            if let Some(name) = unlike.flatten() {
                return Ok(Some(format!("`{name}` of {file}.safetensors")));
            }
        }
        let is_unlike = |(name, own): &(&String, &Frozen)| {
            other.manifest.frozen.get(*name).is_some_and(|theirs| theirs.xxh3 != own.xxh3)
        };
        Ok(self.manifest.frozen.iter().find(is_unlike).map(|(name, _)| format!("`{name}`")))
    }
}

/// The step and the name of the first tensor in which a finished run's files of weights differ from
/// its checkpoints. A config's hooks may change the weights after the last one.
pub(crate) fn first_unlike_export(folder: &Path) -> Result<Option<(u64, String)>> {
    let kept = CheckpointStore::new(folder).all()?;
    let newest = kept.last().and_then(|(_, path)| read_manifest(path).ok());
    let Some(newest) = newest.filter(|own| own.is_last() && !folder.join(CONFIG_RUN_FILE).exists())
    else {
        return Ok(None);
    };
    let exports = [
        (WEIGHTS_FILE, Some(newest.step), WEIGHTS),
        (EMA_WEIGHTS_FILE, Some(newest.step), EMA),
        (BEST_WEIGHTS_FILE, newest.step_with_best(), WEIGHTS),
    ];
    for (file, step, source) in exports.into_iter().filter(|(file, ..)| folder.join(file).exists())
    {
        let Some((step, path)) = kept.iter().rfind(|(own, _)| Some(*own) == step) else { continue };
        let mut checkpoint = CheckpointFiles::open(path)?.decode_own(HostTensor::new)?;
        let mut expected = checkpoint.take_tensors(source).unwrap_or_default();
        let scored = checkpoint.take_tensors(SCORED).filter(|_| file == BEST_WEIGHTS_FILE);
        expected.extend(scored.unwrap_or_default());
        let Ok(found) = tensor_file::decode(&fs_err::read(folder.join(file))?) else {
            return Ok(Some((*step, format!("{file}, which cannot be read"))));
        };
        if let Some(name) = first_unlike(&expected, &found)? {
            return Ok(Some((*step, format!("`{name}` of {file}"))));
        }
    }
    Ok(None)
}
