use std::fmt;

use isotrain_comm::wording::count;
use serde::{Deserialize, Serialize};

use super::{Fingerprint, Short};

const MOST_NAMED_SHARDS: usize = 8;
const MOST_NAMED_SAMPLES: usize = 32;

/// What differs first in a step, in the order in which a step makes it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    /// The number of shards.
    Shards,
    /// A shard's batch.
    Data,
    /// A shard's loss.
    Forward,
    /// The summed gradient.
    Gradient,
    /// The number of backward passes, which is 0 in a skipped step.
    Phases,
    /// A tensor of the checkpoint after the step, or of a file of weights.
    Checkpoint,
    /// Only one of the runs has the step.
    Length,
}

/// Where two computations of a run part.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Difference {
    /// From 1.
    pub step: u64,
    /// What differs first.
    pub part: Part,
    /// The shards in which it differs. Empty if the part is not a shard's, or all of several differ.
    pub shards: Vec<usize>,
    /// From 1, if the step has several.
    pub phase: Option<usize>,
    /// The samples of the first such shard, if its data differs and they are known.
    pub samples: Vec<usize>,
    /// The first tensor of a checkpoint that differs.
    pub tensor: Option<String>,
}

impl Difference {
    pub(crate) fn of(step: u64, part: Part) -> Self {
        Self { step, part, shards: Vec::new(), phase: None, samples: Vec::new(), tensor: None }
    }

    pub(crate) fn in_saved_state(step: u64, tensor: Option<String>) -> Self {
        Self { tensor, ..Self::of(step, Part::Checkpoint) }
    }

    /// The usual causes.
    pub fn causes(&self) -> &'static str {
        match self.part {
            Part::Data => {
                "a file has changed, or the data set draws from the clock or from a generator of its own"
            }
            Part::Forward if self.step == 1 => {
                "the initial weights are not seeded, the model draws from the clock, or the machine rounds differently"
            }
            Part::Forward => {
                "the last update or a hook differed, the model draws from the clock or keeps state outside itself, or the machine rounds differently"
            }
            Part::Gradient => {
                "some values are rounded differently, by too little to show in a loss: through a layer that is not deterministic, another processor, or a faulty one"
            }
            Part::Checkpoint => {
                "the last update, a hook or a buffer differed, or a file was changed afterwards"
            }
            Part::Shards | Part::Phases | Part::Length => "the runs have other settings",
        }
    }
}

/// `None` if no shard differs, and empty if all of several do.
fn unlike(first: &[Short], second: &[Short]) -> Option<Vec<usize>> {
    let shards = Vec::from_iter((0..first.len()).filter(|&at| first.get(at) != second.get(at)));
    match shards.len() {
        0 => None,
        all @ 2.. if all == first.len() => Some(Vec::new()),
        _ => Some(shards),
    }
}

impl Fingerprint {
    pub fn differs_from(&self, other: &Self) -> Option<Difference> {
        let of = |part| Difference::of(self.step, part);
        if self.batches.len() != other.batches.len() {
            return Some(of(Part::Shards));
        }
        if let Some(shards) = unlike(&self.batches, &other.batches) {
            return Some(Difference { shards, ..of(Part::Data) });
        }
        for (number, (own, theirs)) in (1..).zip(self.phases.iter().zip(&other.phases)) {
            let phase = (self.phases.len() > 1).then_some(number);
            if let Some(shards) = unlike(&own.losses, &theirs.losses) {
                return Some(Difference { shards, phase, ..of(Part::Forward) });
            }
            if own.gradient != theirs.gradient {
                return Some(Difference { phase, ..of(Part::Gradient) });
            }
        }
        (self.phases.len() != other.phases.len()).then(|| of(Part::Phases))
    }
}

fn listed(numbers: &[usize], most: usize) -> String {
    let named = Vec::from_iter(numbers.iter().take(most).map(usize::to_string)).join(", ");
    match numbers.len().saturating_sub(most) {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shards = match &self.shards[..] {
            [] => "every shard".into(),
            [only] => format!("shard {only}"),
            several => format!("shards {}", listed(several, MOST_NAMED_SHARDS)),
        };
        write!(f, "step {}", self.step)?;
        self.phase.map_or(Ok(()), |phase| write!(f, ", phase {phase}"))?;
        match self.part {
            Part::Shards => write!(f, ": the number of shards differs"),
            Part::Data if self.samples.is_empty() => write!(f, ": the data differs in {shards}"),
            Part::Data => write!(
                f,
                ": the data differs in {shards}. Shard {} has {}: {}",
                self.shards.first().unwrap_or(&0),
                count(self.samples.len(), "sample"),
                listed(&self.samples, MOST_NAMED_SAMPLES)
            ),
            Part::Forward => write!(f, ": the forward pass differs in {shards}, on the same data"),
            Part::Gradient => write!(f, ": the gradient differs, from the same data and losses"),
            Part::Phases => {
                write!(f, ": the number of backward passes differs, as if one were skipped")
            }
            Part::Checkpoint => {
                write!(f, ": the saved state differs in {}", self.tensor.as_deref().unwrap_or("?"))
            }
            Part::Length => write!(f, ": only one of the two gets so far"),
        }
    }
}
