//! The numbered tar or Parquet files that make up a split.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::Format;
use super::walk::{self, has_ending, name};
use crate::{Error, Result};

/// Compressed tar files count, so that they are refused and not overlooked.
pub(super) fn is_archive(file: &Path, format: Format) -> bool {
    let is_compressed_tar =
        || has_ending(file, &["gz", "xz", "zst"]) && has_ending(file.with_extension(""), &["tar"]);
    match format {
        Format::Parquet => has_ending(file, &["parquet"]),
        _ => has_ending(file, &["tar", "tgz"]) || is_compressed_tar(),
    }
}

/// Those in `folder`, and up to `depth` levels below it.
pub(super) fn archives(folder: &Path, format: Format, depth: usize) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in walk::entries(folder, |name, is_folder| is_folder || is_archive(name, format))? {
        match entry.is_dir() {
            true if depth > 0 => found.extend(archives(&entry, format, depth - 1)?),
            true => {}
            false => found.push(entry),
        }
    }
    Ok(found)
}

/// Refuses two variants of one set, and a series such as `train-00000-of-00003` with gaps.
pub(super) fn check_series(files: &[PathBuf]) -> Result<()> {
    let mut by_name = HashMap::new();
    for file in files {
        if let Some(other) = by_name.insert(name(file), file) {
            let (other, file) = (other.display(), file.display());
            return Err(Error::other(format!(
                "{other} and {file} are of two data sets\nhint: make one's folder the root"
            )));
        }
    }
    let stated = |file: &PathBuf| -> Option<usize> {
        name(file).split_once("-of-")?.1.split(['-', '.']).next()?.parse().ok()
    };
    match files.iter().find_map(|file| Some((file, stated(file)?))) {
        Some((file, count)) if count > files.len() => Err(Error::file(
            file,
            format!(
                "only {} of its {count} parts are here\nhint: fetch the others, or rename these",
                files.len()
            ),
        )),
        _ => Ok(()),
    }
}
