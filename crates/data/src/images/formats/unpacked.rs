//! Copies of a file's images that can be read one by one, kept in the user's cache folder.
//!
//! A copy holds the images back to back, then the offset at which each ends, as 8 bytes.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_128;

use crate::{CACHE_FOLDER_VARIABLE, CacheLock, Error, Result, cache_folder};

pub(super) struct Unpacked {
    pub path: PathBuf,
    pub ends: Vec<u64>,
}

/// Takes the images, one after another.
pub(super) type Put<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

fn read_ends(path: &Path, count: usize) -> Option<Vec<u64>> {
    let file = File::open(path).ok()?;
    let table_at = file.metadata().ok()?.len().checked_sub(8 * count as u64)?;
    let mut ends = vec![0_u64; count];
    file.read_exact_at(bytemuck::cast_slice_mut(&mut ends), table_at).ok()?;
    (ends.is_sorted() && ends.last().copied().unwrap_or(0) == table_at).then_some(ends)
}

/// The copy of the `count` images in `source`. If there is none, `unpack` gives them.
///
/// Of processes that ask at once, one makes it while the others wait.
pub(super) fn open(
    source: &Path,
    count: usize,
    unpack: impl FnOnce(Put) -> Result<()>,
) -> Result<Unpacked> {
    let stamp = || -> io::Result<_> {
        let found = source.metadata()?;
        Ok((source.canonicalize()?, found.len(), found.mtime(), found.mtime_nsec()))
    };
    let stamp = stamp().map_err(|error| Error::file(source, error))?;
    let folder = cache_folder().join("unpacked");
    let path = folder.join(format!("{:032x}.images", xxh3_128(format!("{stamp:?}").as_bytes())));
    if let Some(ends) = read_ends(&path, count) {
        return Ok(Unpacked { path, ends });
    }
    let failed = |error: io::Error| {
        let (source, hint) =
            (source.display(), format!("set {CACHE_FOLDER_VARIABLE} to another folder"));
        Error::file(&folder, format!("cannot unpack {source} here: {error}\nhint: {hint}"))
    };
    fs::create_dir_all(&folder).map_err(failed)?;
    let lock = CacheLock::take(&path.with_extension("lock"), || ()).map_err(failed)?;
    if let Some(ends) = read_ends(&path, count) {
        return Ok(Unpacked { path, ends });
    }
    tracing::info!("unpacking the images of {} into {}", source.display(), folder.display());
    let partial = lock.partial(&path.with_extension(""), "partial");
    let write = || {
        let mut out = BufWriter::with_capacity(1 << 20, File::create(&partial).map_err(failed)?);
        let mut ends = Vec::new();
        unpack(&mut |image| {
            ends.push(ends.last().unwrap_or(&0) + image.len() as u64);
            out.write_all(image).map_err(failed)
        })?;
        if ends.len() != count {
            return Err(Error::file(
                source,
                format!("it has {count} labels for {} images", ends.len()),
            ));
        }
        out.write_all(bytemuck::cast_slice(&ends)).and_then(|()| out.flush()).map_err(failed)?;
        out.get_ref().sync_all().and_then(|()| fs::rename(&partial, &path)).map_err(failed)?;
        Ok(ends)
    };
    let ends = write().inspect_err(|_| drop(fs::remove_file(&partial)))?;
    Ok(Unpacked { path, ends })
}
