//! Images that lie inside larger files.

use std::fs::File;
use std::io::ErrorKind::UnexpectedEof;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::catalog::Store;
use super::strings::Strings;
use crate::images::Stored;
use crate::images::decode::MAX_FILE_BYTES;
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Archives {
    archives: Vec<Archive>,
    /// Each image's offset and length.
    spans: Vec<(u64, u64)>,
    /// Empty if the images are known by their rows.
    pub names: Strings,
}

struct Archive {
    /// The user's file.
    shown: PathBuf,
    /// The one that holds the bytes.
    stored: PathBuf,
    first: usize,
}

impl Archives {
    /// Starts the archive to which the next images belong.
    pub fn begin(&mut self, shown: &Path, stored: &Path) {
        let first = self.spans.len();
        self.archives.push(Archive { shown: shown.into(), stored: stored.into(), first });
    }

    pub fn push(&mut self, offset: u64, length: u64) {
        self.spans.push((offset, length));
    }

    fn archive_of(&self, index: usize) -> &Archive {
        &self.archives[self.archives.partition_point(|archive| archive.first <= index) - 1]
    }
}

impl Store for Archives {
    fn read(&self, index: usize) -> Result<Stored> {
        let (path, (offset, length)) = (&self.archive_of(index).stored, self.spans[index]);
        if length > MAX_FILE_BYTES {
            return Err(Error::unreadable(self.describe(index), "an image must be at most 2 GiB"));
        }
        let mut bytes = vec![0; length as usize];
        // Opened each time, since there may be more archives than a process can keep open.
        File::open(path).and_then(|file| file.read_exact_at(&mut bytes, offset)).map_err(
            |error| match error.kind() {
                UnexpectedEof => {
                    Error::file(path, "this file has been truncated since the run began")
                }
                _ => Error::file(path, error),
            },
        )?;
        Ok(Stored::Encoded(bytes))
    }

    fn describe(&self, index: usize) -> String {
        let Archive { shown, first, .. } = self.archive_of(index);
        match self.name(index) {
            Some(_) => format!("{}, {}", shown.display(), self.names.text(index)),
            None => format!("{}, row {}", shown.display(), index - first),
        }
    }

    fn fingerprint(&self) -> u64 {
        let add = |hash, (_, length): &(u64, u64)| xxh3_64_with_seed(&length.to_le_bytes(), hash);
        self.spans.iter().fold(self.names.hash(), add)
    }

    fn name(&self, index: usize) -> Option<&[u8]> {
        (index < self.names.len()).then(|| self.names.bytes(index))
    }
}
