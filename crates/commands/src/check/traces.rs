//! Names what differs first within a shard's step, from the traces that the Python loop writes.

use std::collections::HashSet;
use std::path::Path;

use isotrain_comm::wording::on_one_line;
use isotrain_core::files::read_json;
use isotrain_core::fingerprint::{Difference, Part};
use serde::Deserialize;

const MOST_NAMED: usize = 3;

/// Names with their digests.
type Digests = Vec<(String, u64)>;

/// `python/isotrain/_runner/tracing.py` writes one for each shard of a step.
#[derive(Default, Deserialize)]
struct Trace {
    samples: Digests,
    /// Parameters, buffers and attributes, as the shard's step begins.
    state: Digests,
    /// Their outputs, in the order in which they were made.
    modules: Digests,
    gradients: Digests,
}

fn unlike<'a>(first: &'a Digests, second: &'a Digests) -> impl Iterator<Item = &'a str> {
    first.iter().zip(second).filter(|(own, theirs)| own != theirs).map(|(own, _)| own.0.as_str())
}

/// What the traces show of a difference.
pub(super) struct Finding {
    /// It may be the forward pass although the losses are equal, since a loss has few digits.
    pub part: Part,
    /// For a message. There are none for a loop that leaves no traces.
    pub lines: Vec<String>,
}

impl Trace {
    fn unlike_module(&self, other: &Self) -> Option<String> {
        let (own, theirs) =
            self.modules.iter().zip(&other.modules).find(|(own, theirs)| own != theirs)?;
        let [own, theirs] = [own, theirs].map(|(name, _)| on_one_line(name));
        Some(match own == theirs {
            true => format!("the first output to differ is that of {own}"),
            false => format!("the modules run in another order: {theirs} comes in place of {own}"),
        })
    }

    fn unlike_state(&self, other: &Self) -> Option<String> {
        let theirs = HashSet::<_>::from_iter(&other.state);
        let own = self.state.iter().filter(|own| !theirs.contains(own)).take(MOST_NAMED);
        let names = Vec::from_iter(own.map(|(name, _)| format!("`{}`", on_one_line(name))));
        (!names.is_empty())
            .then(|| format!("already different as the step begins: {}", names.join(", ")))
    }

    fn compare(&self, other: &Self, part: Part) -> Option<Finding> {
        let found = |part, line: String| Finding { part, lines: vec![line] };
        let forward = |line: String| Finding {
            part: Part::Forward,
            lines: self.unlike_state(other).into_iter().chain([line]).collect(),
        };
        match (part, self.unlike_module(other)) {
            (Part::Data, _) => unlike(&self.samples, &other.samples)
                .next()
                .map(on_one_line)
                .map(|sample| found(part, format!("the first to differ is {sample}"))),
            (Part::Forward | Part::Gradient, Some(line)) => Some(forward(line)),
            (Part::Forward, None) => {
                Some(forward("no module's output differs, so look at the step's own code".into()))
            }
            // A backward pass goes from the last parameter to the first.
            (Part::Gradient, None) => {
                unlike(&self.gradients, &other.gradients).last().map(|name| {
                    found(
                        part,
                        format!(
                            "the last parameter whose gradient differs is `{}`",
                            on_one_line(name)
                        ),
                    )
                })
            }
            _ => None,
        }
    }
}

pub(super) fn compare(folders: [&Path; 2], difference: &Difference) -> Finding {
    let of_shard = |shard: usize| {
        let name = format!("{}-{shard}.json", difference.step);
        let [first, second] = folders.map(|folder| read_json::<Trace>(&folder.join(&name)).ok());
        Some(first?.compare(&second?, difference.part))
    };
    let shards = difference.shards.first().copied().unwrap_or(0)..;
    let found = shards.map_while(of_shard).flatten().min_by_key(|own| own.part != Part::Forward);
    found.unwrap_or(Finding { part: difference.part, lines: Vec::new() })
}

/// What to do about a job that differs each time that it runs.
pub(super) fn remedy_for_chance(part: Part) -> &'static str {
    match part {
        Part::Data => {
            "draw from the global generators of torch, NumPy or Python, or from isotrain.sample_info().seed, \
             and not from the clock or an unseeded generator. Sort any list of files"
        }
        Part::Forward => {
            "call torch.manual_seed before the model is built. In a step, draw from the global generators of \
             torch, NumPy or Python, and not from the clock or an unseeded generator. Sort a set before \
             going through it"
        }
        Part::Gradient => {
            "an operation's backward pass is not deterministic: torch.use_deterministic_algorithms may name it"
        }
        _ => "a hook or the optimizer draws from the clock or an unseeded generator",
    }
}
