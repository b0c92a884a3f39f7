use std::borrow::Cow;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Many strings or paths in one allocation, at 8 bytes each beyond their own.
#[derive(Debug, Default)]
pub(super) struct Strings {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Strings {
    pub fn push(&mut self, string: impl AsRef<OsStr>) {
        self.bytes.extend(string.as_ref().as_bytes());
        self.ends.push(self.bytes.len());
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn bytes(&self, index: usize) -> &[u8] {
        &self.bytes[index.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[index]]
    }

    pub fn path(&self, index: usize) -> &Path {
        Path::new(OsStr::from_bytes(self.bytes(index)))
    }

    pub fn text(&self, index: usize) -> Cow<'_, str> {
        String::from_utf8_lossy(self.bytes(index))
    }

    pub fn hash(&self) -> u64 {
        use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};
        xxh3_64_with_seed(&self.bytes, xxh3_64(bytemuck::cast_slice(&self.ends)))
    }
}
