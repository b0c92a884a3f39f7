//! Files that are either whole or absent, whenever the process is killed.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use crate::{Error, Result, ownership};

/// The ending of a file's name until it is whole. That name also starts with a dot.
const PARTIAL: &str = ".partial";

/// Writes `bytes` beside `path`, syncs them to the disk, and only then gives them that name.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    replace(path, |file| Ok(file.write_all(bytes)?))
}

/// Reads a JSON file.
pub fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_slice(&fs_err::read(path)?)
        .map_err(|error| Error::invalid(format!("{}: {error}", path.display())))
}

pub(crate) fn to_json(value: &impl serde::Serialize) -> Result<Vec<u8>> {
    Ok((serde_json::to_string_pretty(value).map_err(Error::other)? + "\n").into_bytes())
}

pub(crate) fn replace(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    // A fixed name, so that what a killed process left is used up by the next.
    let partial = path.with_file_name(OsString::from_iter([
        ".".as_ref(),
        path.file_name().unwrap_or_default(),
        PARTIAL.as_ref(),
    ]));
    ownership::check(path)?;
    let written = write_synced(&partial, write);
    ownership::check(path)?;
    let outcome = written.and_then(|()| Ok(rename_durably(&partial, path)?));
    outcome.map_err(|error| {
        let _ = std::fs::remove_file(&partial);
        io::Error::other(format!("cannot write {}: {error}", path.display())).into()
    })
}

/// Removes what killed writes have left in a folder.
pub(crate) fn remove_partial_files(folder: &Path) -> io::Result<()> {
    for entry in folder.read_dir().into_iter().flatten() {
        let entry = entry?;
        let name = entry.file_name();
        let inner = name.as_encoded_bytes().strip_prefix(b".");
        if inner.is_some_and(|inner| inner.ends_with(PARTIAL.as_bytes()))
            && entry.file_type()?.is_file()
        {
            fs_err::remove_file(entry.path())?;
        }
    }
    Ok(())
}

pub(crate) fn write_synced(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    write(&mut file)?;
    file.flush()?;
    Ok(file.get_ref().sync_all()?)
}

/// A new name is durable only once its folder is.
pub(crate) fn rename_durably(from: &Path, to: &Path) -> io::Result<()> {
    std::fs::rename(from, to)?;
    File::open(std::path::absolute(to)?.with_file_name("."))?.sync_all()
}
