use std::fmt;

use serde::{Deserialize, Serialize};

/// What became of a key.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Outcome {
    /// Copied as it is.
    Matched,
    /// Copied into another shape of as many elements.
    Reshaped,
    /// Its leading corner was copied.
    Cropped,
    /// Changed by `LoadOptions::adapt`.
    Adapted,
    /// Some classes were copied. The others keep their initial values.
    ClassMapped {
        /// How many were copied.
        matched: usize,
        /// How many the model has.
        classes: usize,
    },
    /// The shapes do not fit, so it keeps its initial values.
    Mismatched,
    /// Only the file has it.
    Unexpected,
    /// Only the model has it, so it keeps its initial values.
    Missing,
    /// Left alone, as was asked.
    Ignored,
}

impl Outcome {
    /// Whether the model's tensor took the saved values.
    pub fn is_loaded(self) -> bool {
        self < Self::Mismatched
    }

    /// Like [`is_loaded`](Self::is_loaded), but false for a head of which no class matched.
    pub fn gave_values(self) -> bool {
        self.is_loaded() && !matches!(self, Self::ClassMapped { matched: 0, .. })
    }

    /// Whether strict loading fails on it.
    pub fn is_fault(self) -> bool {
        matches!(self, Self::Mismatched | Self::Unexpected | Self::Missing)
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ClassMapped { matched, classes } => {
                write!(f, "class-mapped ({matched} of {classes} classes)")
            }
            other => f.write_str(&format!("{other:?}").to_lowercase()),
        }
    }
}

/// A key of the model or of the file, under the model's name.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Entry {
    pub key: String,
    pub outcome: Outcome,
    /// The model's shape.
    pub expected: Option<Vec<i64>>,
    /// The file's shape.
    pub loaded: Option<Vec<i64>>,
}

/// What loading did. It prints as a count, and a table for each outcome.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoadReport {
    /// The model's keys, then those that only the file has.
    pub entries: Vec<Entry>,
    pub(super) show_matched: bool,
}

impl LoadReport {
    /// What became of one key.
    pub fn outcome(&self, key: &str) -> Option<Outcome> {
        self.entries.iter().find(|entry| entry.key == key).map(|entry| entry.outcome)
    }
}

impl fmt::Display for LoadReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut sorted: Vec<_> = self.entries.iter().collect();
        sorted.sort_by_key(|entry| entry.outcome);
        let tables = || sorted.chunk_by(|a, b| a.outcome == b.outcome);
        let counts = tables().map(|table| format!("{} {}", table.len(), table[0].outcome));
        write!(f, "{}", counts.collect::<Vec<_>>().join(", "))?;
        for table in
            tables().filter(|table| self.show_matched || table[0].outcome != Outcome::Matched)
        {
            let shape = |shape: &Option<Vec<i64>>| {
                shape.as_ref().map_or("-".into(), |shape| format!("{shape:?}"))
            };
            let cells = |entry: &&Entry| {
                [format!("  {}", entry.key), shape(&entry.expected), shape(&entry.loaded)]
            };
            let header = [table[0].outcome.to_string(), "expected".into(), "loaded".into()];
            let rows: Vec<_> = [header].into_iter().chain(table.iter().map(cells)).collect();
            let [first, second] = [0, 1].map(|at| {
                rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0).min(200)
            });
            for [key, expected, loaded] in rows {
                write!(f, "\n  {key:first$}  {expected:second$}  {loaded}")?;
            }
        }
        Ok(())
    }
}
