//! Makes each step's fingerprint, writes it, and compares the steps that a resume repeats.

use std::collections::VecDeque;
use std::io::Write;
use std::path::{Path, PathBuf};

use isotrain_comm::Group;
use serde::{Deserialize, Serialize};

use super::record::{Entry, HEADER, link};
use super::{Difference, Fingerprint, Part, PhaseFingerprint, Record, shortened, spelled};
use crate::agreement::exchange;
use crate::checkpoint::Manifest;
use crate::file_names::FINGERPRINTS_FILE;
use crate::step::PhaseDigests;
use crate::{Result, notice};

const KEY: &str = "fingerprint";

/// What a loop knows of the batch of one of its shards.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ShardDigest {
    /// The shard's number.
    pub shard: usize,
    /// The sum of the hashes of the batch's tensors.
    pub digest: u64,
    /// The samples' numbers, for messages.
    pub samples: Vec<usize>,
}

/// A step's fingerprint, and the batches that went into it.
pub(crate) struct FinishedStep {
    pub fingerprint: Fingerprint,
    batches: Vec<ShardDigest>,
}

impl FinishedStep {
    pub fn differs_from(&self, recorded: &Fingerprint) -> Option<Difference> {
        let mut difference = self.fingerprint.differs_from(recorded)?;
        let shard = difference.shards.first().copied().unwrap_or(0);
        let batch = self.batches.iter().find(|batch| batch.shard == shard);
        if let Some(batch) = batch.filter(|_| difference.part == Part::Data) {
            difference.samples.clone_from(&batch.samples);
        }
        Some(difference)
    }
}

/// Every rank has one, with the same head.
pub(crate) struct Chain {
    /// The last step that it covers.
    step: u64,
    head: u64,
    file: Option<RecordFile>,
    /// The last step, and the head before it. A lost rank 0 may not have written that one.
    last: Option<(Fingerprint, u64)>,
}

impl Chain {
    /// It goes on after `step`, from the head in the `checkpoint` if that has one.
    pub fn new(step: u64, checkpoint: Option<&Manifest>) -> Result<Self> {
        let saved = checkpoint.map(|manifest| manifest.get::<String>(KEY)).transpose()?.flatten();
        let head = saved.and_then(|head| u64::from_str_radix(&head, 16).ok()).unwrap_or(0);
        Ok(Self { step, head, file: None, last: None })
    }

    /// Has this rank keep the record. Later steps in it are expected again up to `same_until`, and
    /// the others are dropped.
    pub fn keep_in(&mut self, folder: &Path, same_until: u64) -> Result<()> {
        let record = Record::read(folder)?;
        let mut entries = record.entries().peekable();
        let is_earlier = |entry: &Entry| {
            let step = entry.fingerprint.step;
            step < self.step || (step == self.step && entry.head == self.head)
        };
        let last = std::iter::from_fn(|| entries.next_if(is_earlier)).last();
        let reached = last.as_ref().map_or(0, |entry| entry.fingerprint.step);
        if reached < self.step && self.head != 0 {
            notice::warn(format!(
                "{} is damaged or incomplete, so steps {} to {} cannot be verified",
                folder.join(FINGERPRINTS_FILE).display(),
                reached + 1,
                self.step
            ));
        }
        self.file = Some(RecordFile {
            path: folder.join(FINGERPRINTS_FILE),
            length: last.map_or(0, |entry| entry.end),
            expected: entries.take_while(|entry| entry.fingerprint.step <= same_until).collect(),
            repeated: 0,
            reports_repeats: true,
            appending: None,
        });
        Ok(())
    }

    /// [`keep_in`](Self::keep_in), in place of a rank that is gone.
    pub fn take_over(&mut self, folder: &Path, same_until: u64) -> Result<()> {
        let Some((fingerprint, earlier_head)) = self.last.take() else {
            return self.keep_in(folder, same_until);
        };
        (self.step, self.head) = (self.step - 1, earlier_head);
        self.keep_in(folder, same_until)?;
        self.file.iter_mut().for_each(|file| file.reports_repeats = false);
        self.add(&FinishedStep { fingerprint, batches: Vec::new() }).map(drop)
    }

    /// `None` before the first step.
    pub fn head(&self) -> Option<u64> {
        (self.head != 0).then_some(self.head)
    }

    pub fn save(&self, manifest: &mut Manifest) -> Result<()> {
        self.head().map_or(Ok(()), |head| manifest.put(KEY, &spelled(head)))
    }

    /// Joins all ranks' digests of the next step. Every rank must call it.
    pub fn gather(
        &self,
        group: &Group,
        shards: usize,
        batches: Vec<ShardDigest>,
        phases: Vec<PhaseDigests>,
    ) -> Result<FinishedStep> {
        let shares = Vec::from_iter(phases.iter().map(|phase| phase.gradient_share));
        let (batches, shares): (Vec<_>, Vec<_>) =
            exchange(group, &(batches, shares))?.into_iter().unzip();
        let batches = batches.concat();
        let mut by_shard = vec![shortened(0); shards];
        for batch in batches.iter().filter(|batch| batch.shard < shards) {
            by_shard[batch.shard] = shortened(batch.digest);
        }
        let join = |(index, phase): (usize, PhaseDigests)| {
            let shares = shares.iter().filter_map(|of_rank| of_rank.get(index));
            PhaseFingerprint {
                losses: phase.losses.into_iter().map(shortened).collect(),
                gradient: shares.copied().fold(0, u64::wrapping_add).to_le_bytes(),
            }
        };
        let phases = phases.into_iter().enumerate().map(join).collect();
        let fingerprint = Fingerprint { step: self.step + 1, batches: by_shard, phases };
        Ok(FinishedStep { fingerprint, batches })
    }

    /// Returns how the step differs from its record, if a resume has repeated it.
    pub fn add(&mut self, step: &FinishedStep) -> Result<Option<Difference>> {
        self.last = Some((step.fingerprint.clone(), self.head));
        let bytes;
        (bytes, self.head) = link(&step.fingerprint, self.head)?;
        self.step += 1;
        self.file.as_mut().map_or(Ok(None), |file| file.add(step, self.head, &bytes))
    }
}

struct RecordFile {
    path: PathBuf,
    /// The bytes that hold the steps so far.
    length: u64,
    /// The steps that follow there. They stay in the file as long as they come again.
    expected: VecDeque<Entry>,
    repeated: u64,
    reports_repeats: bool,
    appending: Option<fs_err::File>,
}

impl RecordFile {
    fn add(&mut self, step: &FinishedStep, head: u64, bytes: &[u8]) -> Result<Option<Difference>> {
        let number = step.fingerprint.step;
        let recorded = self.expected.pop_front().filter(|entry| entry.fingerprint.step == number);
        if let Some(same) = recorded.as_ref().filter(|entry| entry.head == head) {
            (self.length, self.repeated) = (same.end, self.repeated + 1);
            if self.expected.is_empty() && self.reports_repeats {
                notice::info(match self.repeated {
                    1 => format!("step {number} was repeated, and matches its record"),
                    count => format!(
                        "steps {} to {number} were repeated, and match their record",
                        number + 1 - count
                    ),
                });
            }
            return Ok(None);
        }
        self.expected.clear();
        let file = match &mut self.appending {
            Some(file) => file,
            None => {
                crate::ownership::check(&self.path)?;
                let mut file =
                    fs_err::OpenOptions::new().append(true).create(true).open(&self.path)?;
                file.set_len(self.length)?;
                file.write_all(if self.length == 0 { HEADER } else { &[] })?;
                self.appending.insert(file)
            }
        };
        // Unbuffered, so that a killed run leaves the steps that its resume will repeat.
        file.write_all(bytes)?;
        Ok(recorded.and_then(|entry| step.differs_from(&entry.fingerprint)))
    }
}
