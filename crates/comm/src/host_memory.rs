//! Memory that the ranks of a host share for their own ends.

#![allow(unsafe_code)]

use std::ffi::OsStr;
use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicU64;

use memmap2::{MmapOptions, MmapRaw};

use crate::Group;

/// Atomic words that start as zero, and bytes that take memory only once they are written.
///
/// It has no name in any file system, and goes when the last rank drops it or dies.
#[derive(Debug)]
pub struct HostMemory {
    file: File,
    words: MmapRaw,
}

impl HostMemory {
    /// Every rank of `group` must call this, with the same number of `words`.
    pub fn new(group: &Group, words: usize) -> io::Result<Self> {
        // The others made theirs long ago, so a process that joins them has memory of its own.
        let group = &if group.is_joining() { Group::single() } else { group.clone() };
        let length = words.max(1).saturating_mul(size_of::<AtomicU64>());
        let own = (group.local_rank() == 0).then(crate::unnamed_file).transpose()?;
        own.iter().try_for_each(|(file, _)| file.set_len(length as u64))?;
        let lengths = group.all_gather(&[length as i64]).map_err(io::Error::other)?;
        if let Some(rank) = lengths.iter().position(|&theirs| theirs != lengths[0]) {
            return Err(io::Error::other(format!("ranks 0 and {rank} see different data")));
        }
        let path = own.as_ref().map_or(&[][..], |(_, path)| path.as_os_str().as_bytes());
        let paths = group.all_gather_bytes(path).map_err(io::Error::other)?;
        let file = match own {
            Some((file, _)) => file,
            None => OpenOptions::new()
                .read(true)
                .write(true)
                .open(OsStr::from_bytes(&paths[group.local_ranks()[0]]))?,
        };
        // The maker must keep its descriptor until all have opened it.
        group.barrier().map_err(io::Error::other)?;
        Ok(Self { words: MmapOptions::new().len(length).map_raw(&file)?, file })
    }

    /// The words, by which ranks tell each other which bytes are ready.
    pub fn words(&self) -> &[AtomicU64] {
        let count = self.words.len() / size_of::<AtomicU64>();
        // SAFETY: the mapping is page-aligned, lives as long as `self`, and is backed by a file
        // that never shrinks. All ranks touch it only as atomics, since the bytes lie behind it.
        unsafe { std::slice::from_raw_parts(self.words.as_ptr().cast(), count) }
    }

    /// Fills `bytes` with what was written at `place`.
    pub fn read_at(&self, place: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(bytes, place.saturating_add(self.words.len() as u64))
    }

    /// Writes `bytes` at `place`.
    pub fn write_at(&self, place: u64, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, place.saturating_add(self.words.len() as u64))
    }
}
