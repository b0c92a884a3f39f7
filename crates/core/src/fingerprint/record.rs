//! `fingerprints.bin`: a line that names the format, and then each step's fingerprint with the
//! chain's head after it.

use std::io::ErrorKind;
use std::path::Path;

use super::{Fingerprint, hash};
use crate::file_names::FINGERPRINTS_FILE;
use crate::{Error, Result, notice};

const NAME: &[u8] = b"isotrain fingerprints ";
pub(super) const HEADER: &[u8] = b"isotrain fingerprints 1\n";

/// A step of a record.
#[derive(Debug, Clone)]
pub(crate) struct Entry {
    pub fingerprint: Fingerprint,
    pub head: u64,
    /// Where in the file it ends.
    pub end: u64,
}

/// The bytes that a record holds for a step, and the chain's head after it.
pub(super) fn link(fingerprint: &Fingerprint, earlier_head: u64) -> Result<(Vec<u8>, u64)> {
    let mut bytes = postcard::to_stdvec(fingerprint).map_err(Error::other)?;
    let head = hash(&bytes, earlier_head);
    bytes.extend(head.to_le_bytes());
    Ok((bytes, head))
}

/// The contents of a run's file. It is empty if there is none.
pub(crate) struct Record(Vec<u8>);

impl Record {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(FINGERPRINTS_FILE);
        match fs_err::read(&path) {
            Ok(bytes) if bytes.starts_with(HEADER) => Ok(Self(bytes)),
            Ok(bytes) if bytes.starts_with(NAME) && bytes.len() >= HEADER.len() => Err(
                Error::invalid(format!("{} is from a later version of isotrain", path.display())),
            ),
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
            _ => Ok(Self(Vec::new())),
        }
    }

    /// The last step that can be read. It warns if more follows.
    pub fn last_step(&self, folder: &Path) -> u64 {
        let last = self.entries().last();
        let (step, end) =
            last.map_or((0, HEADER.len()), |own| (own.fingerprint.step, own.end as usize));
        if end < self.0.len() {
            let path = folder.join(FINGERPRINTS_FILE);
            notice::warn(format!("{} is damaged or cut short after step {step}", path.display()));
        }
        step
    }

    /// The steps in their order, up to any that is cut short or damaged. Some may be left out.
    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        let mut rest = self.0.get(HEADER.len()..).unwrap_or_default();
        let (mut last_step, mut last_head) = (0, 0);
        std::iter::from_fn(move || {
            let (fingerprint, after): (Fingerprint, _) = postcard::take_from_bytes(rest).ok()?;
            let encoded = &rest[..rest.len() - after.len()];
            let (head, after) = after.split_first_chunk()?;
            let head = u64::from_le_bytes(*head);
            // After a gap, the earlier head is unknown.
            let is_sound = match fingerprint.step.checked_sub(last_step)? {
                0 => false,
                1 => head == hash(encoded, last_head),
                _ => true,
            };
            (rest, last_step, last_head) = (after, fingerprint.step, head);
            is_sound.then(|| Entry { fingerprint, head, end: (self.0.len() - rest.len()) as u64 })
        })
        .fuse()
    }
}

/// Drops the steps that follow `last`.
pub(crate) fn cut_record(folder: &Path, last: u64) -> Result<()> {
    let record = Record::read(folder)?;
    if !record.0.is_empty() {
        let kept = record.entries().take_while(|entry| entry.fingerprint.step <= last).last();
        let file = fs_err::OpenOptions::new().write(true).open(folder.join(FINGERPRINTS_FILE))?;
        file.set_len(kept.map_or(0, |entry| entry.end))?;
        file.sync_all()?;
    }
    Ok(())
}
