//! `starts.jsonl`: a line for each start of a run that trained, and for each repeated step that
//! came out differently.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::agreement::Description;
use crate::file_names::STARTS_FILE;
use crate::fingerprint::Difference;
use crate::machine::Machine;
use crate::{Error, Result};

/// One start of the program.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Start {
    /// The steps that were finished before it.
    pub(crate) step: u64,
    /// In seconds since 1970.
    pub(crate) wall_time: u64,
    /// A hash of the run's identity. It changes when the run grows, or gets other shards or data.
    pub(crate) job: String,
    pub(crate) ranks: usize,
    /// Rank 0's comes first.
    pub machines: Vec<Machine>,
}

impl Start {
    /// Its hosts and what decides their rounding, each with all values that occur.
    pub(crate) fn facts(&self) -> Description {
        let mut values = BTreeMap::<&str, BTreeSet<&str>>::new();
        for machine in &self.machines {
            values.entry("host").or_default().insert(&machine.host);
            for (name, value) in &machine.rounding {
                values.entry(name).or_default().insert(value);
            }
        }
        let join =
            |(name, all): (&str, _)| (name.into(), Vec::<&str>::from_iter(all).join(" and "));
        values.into_iter().map(join).collect()
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Event {
    Start(Start),
    RepeatedDifferently(Difference),
}

impl Event {
    pub fn append_to(&self, folder: &Path) -> Result<()> {
        let path = folder.join(STARTS_FILE);
        crate::ownership::check(&path)?;
        let is_cut =
            fs_err::read(&path).is_ok_and(|old| old.last().is_some_and(|&end| end != b'\n'));
        let line = serde_json::to_string(self).map_err(Error::other)?;
        let mut file = fs_err::OpenOptions::new().append(true).create(true).open(path)?;
        file.write_all(format!("{}{line}\n", if is_cut { "\n" } else { "" }).as_bytes())?;
        Ok(file.sync_all()?)
    }
}

/// What a run's folder says of its starts. It is empty for a run that has no such file.
#[derive(Debug, Default)]
pub struct Starts {
    /// Without those whose steps a later one has all taken again.
    lasting: Vec<Start>,
    pub(crate) repeated_differently: Vec<Difference>,
}

impl Starts {
    /// Lines that cannot be read are passed over.
    pub fn read(folder: &Path) -> Self {
        let (bytes, mut starts) =
            (std::fs::read(folder.join(STARTS_FILE)).unwrap_or_default(), Self::default());
        let lines = bytes.split(|&byte| byte == b'\n');
        for event in lines.filter_map(|line| serde_json::from_slice(line).ok()) {
            match event {
                Event::Start(start) => {
                    starts.lasting.retain(|earlier| earlier.step < start.step);
                    starts.lasting.push(start);
                }
                Event::RepeatedDifferently(found) => starts.repeated_differently.push(found),
            }
        }
        starts
    }

    /// The start that computed a step, counted from 1.
    pub fn of_step(&self, step: u64) -> Option<&Start> {
        self.lasting.iter().rfind(|start| start.step < step).or(self.lasting.first())
    }

    /// The latest.
    pub fn last(&self) -> Option<&Start> {
        self.lasting.last()
    }

    /// The last step up to which this `job` has computed all that follow `step`.
    pub(crate) fn same_job_until(&self, step: u64, job: &str) -> u64 {
        let first = self.lasting.iter().rposition(|start| start.step <= step);
        let Some(first) = first else { return step };
        self.lasting[first..].iter().find(|start| start.job != job).map_or(u64::MAX, |own| own.step)
    }

    /// The steps that were finished when the run's identity last changed, or 0.
    pub(crate) fn last_change(&self) -> u64 {
        let change = self.lasting.array_windows().rfind(|[before, after]| before.job != after.job);
        change.map_or(0, |[_, after]| after.step)
    }
}
