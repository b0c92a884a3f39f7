//! Finds where two runs part, from their folders alone.

use std::path::Path;

use serde::Serialize;

use super::Starts;
use super::rewind::skipped_steps;
use super::work_dir::stored_identity;
use crate::agreement::differences;
use crate::checkpoint::{CheckpointFiles, CheckpointStore};
use crate::file_names::{BEST_WEIGHTS_FILE, EMA_WEIGHTS_FILE, WEIGHTS_FILE};
use crate::fingerprint::{Difference, Entry, Part, Record, spelled};
use crate::tensor::HostTensor;
use crate::{Error, Result};

/// How two runs compare.
#[derive(Debug, Serialize)]
pub struct Comparison {
    /// `None` if they are equal.
    #[serde(skip)]
    pub difference: Option<Difference>,
    /// How many steps were found equal by their fingerprints.
    pub equal_steps: u64,
    /// How many checkpoints were found equal.
    pub equal_checkpoints: u64,
    /// The steps whose checkpoints differ, but were saved at different points of the step.
    pub incomparable_checkpoints: Vec<u64>,
    /// The head of both chains, if the runs are equal.
    pub fingerprint: Option<String>,
    /// The settings that differ.
    pub settings: Vec<Mismatch>,
    /// The same for the versions and machines, where the runs part or else at their end.
    pub machines: Vec<Mismatch>,
    /// For each run, the steps that one of its own resumes computed differently.
    pub repeated_differently: [Vec<Difference>; 2],
}

/// Something that differs between two runs.
#[derive(Debug, Serialize)]
#[allow(missing_docs)]
pub struct Mismatch {
    pub name: String,
    pub values: [String; 2],
}

/// Compares the runs' fingerprints, and then the checkpoints that both have of the same steps.
pub fn compare_runs(folders: [&Path; 2]) -> Result<Comparison> {
    let [first, second] = folders;
    let identities = [stored_identity(first)?, stored_identity(second)?];
    let mismatch = |[name, first, second]: [String; 3]| Mismatch { name, values: [first, second] };
    let mut found = Comparison {
        difference: None,
        equal_steps: 0,
        equal_checkpoints: 0,
        incomparable_checkpoints: Vec::new(),
        fingerprint: None,
        settings: identities[0].differences(&identities[1]).into_iter().map(mismatch).collect(),
        machines: Vec::new(),
        repeated_differently: Default::default(),
    };
    let skips = [skipped_steps(first)?, skipped_steps(second)?].map(|own| format!("{own:?}"));
    found.settings.extend(
        (skips[0] != skips[1]).then(|| Mismatch { name: "skipped steps".into(), values: skips }),
    );

    let records = [Record::read(first)?, Record::read(second)?];
    let recorded = [records[0].last_step(first), records[1].last_step(second)];
    found.compare_records(&records);
    let saved = found.compare_checkpoints(folders)?;
    let ends = [recorded[0].max(saved[0]), recorded[1].max(saved[1])];
    if found.difference.is_none() && saved == [ends[0]; 2] && ends[0] == ends[1] {
        let in_weights = |tensor| Difference::in_saved_state(ends[0], Some(tensor));
        found.difference = first_differing_weights(folders)?.map(in_weights);
    }
    if found.difference.is_none() && found.equal_steps + found.equal_checkpoints == 0 {
        return Err(Error::Setting(
            "the runs cannot be compared: they have no step's fingerprint or checkpoint in common"
                .into(),
        ));
    }
    if found.difference.is_none() && ends[0] != ends[1] {
        found.difference = Some(Difference::of(ends[0].min(ends[1]) + 1, Part::Length));
    }
    found.fingerprint.take_if(|_| found.difference.is_some() || recorded != ends);

    let step = found.difference.as_ref().map_or(u64::MAX, |difference| difference.step);
    let starts = folders.map(Starts::read);
    if let [Some(first), Some(second)] = starts.each_ref().map(|own| own.of_step(step)) {
        let (first, second) = (first.facts(), second.facts());
        let machines = differences(&first, &second).into_iter();
        found.machines =
            machines.map(|own| mismatch(<[_; 3]>::from(own).map(String::from))).collect();
    }
    found.repeated_differently = starts.map(|own| own.repeated_differently);
    Ok(found)
}

/// The first file of weights that both runs have, with other bytes.
fn first_differing_weights(folders: [&Path; 2]) -> Result<Option<String>> {
    for name in [WEIGHTS_FILE, EMA_WEIGHTS_FILE, BEST_WEIGHTS_FILE] {
        let [first, second] = folders.map(|folder| folder.join(name));
        if first.exists() && second.exists() && fs_err::read(first)? != fs_err::read(second)? {
            return Ok(Some(name.into()));
        }
    }
    Ok(None)
}

/// The first step whose fingerprints differ, if both folders have any.
pub fn where_fingerprints_part([first, second]: [&Path; 2]) -> Result<Option<Difference>> {
    let records = [Record::read(first)?, Record::read(second)?];
    Ok(common_steps(&records)
        .find_map(|(own, theirs)| own.fingerprint.differs_from(&theirs.fingerprint)))
}

fn common_steps([first, second]: &[Record; 2]) -> impl Iterator<Item = (Entry, Entry)> {
    let mut others = second.entries().peekable();
    first.entries().filter_map(move |own| {
        let step = own.fingerprint.step;
        while others.next_if(|other| other.fingerprint.step < step).is_some() {}
        Some((own, others.next_if(|other| other.fingerprint.step == step)?))
    })
}

impl Comparison {
    fn compare_records(&mut self, records: &[Record; 2]) {
        for (own, theirs) in common_steps(records) {
            self.difference = own.fingerprint.differs_from(&theirs.fingerprint);
            if self.difference.is_some() {
                break;
            }
            self.equal_steps += 1;
            self.fingerprint = (own.head == theirs.head).then(|| spelled(own.head));
        }
    }

    /// Only those before any difference so far. Returns each run's last checkpoint's step.
    fn compare_checkpoints(&mut self, folders: [&Path; 2]) -> Result<[u64; 2]> {
        let [first, second] = folders.map(|folder| CheckpointStore::new(folder).all());
        let (first, second) = (first?, second?);
        let open = |path| CheckpointFiles::open(path)?.decode_own(HostTensor::new);
        for (step, path) in &first {
            let is_due = self.difference.as_ref().is_none_or(|found| *step < found.step);
            let Some((_, other)) = second.iter().find(|(own, _)| own == step && is_due) else {
                continue;
            };
            let (own, theirs) = (open(path)?, open(other)?);
            match own.first_unlike(&theirs)? {
                None => self.equal_checkpoints += 1,
                // A validation or an epoch's end may have come between the two.
                Some(_) if own.manifest.moment() != theirs.manifest.moment() => {
                    self.incomparable_checkpoints.push(*step)
                }
                tensor => {
                    self.difference = Some(Difference::in_saved_state(*step, tensor));
                }
            }
        }
        Ok([first, second].map(|all| all.last().map_or(0, |(step, _)| *step)))
    }
}
