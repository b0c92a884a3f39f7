//! Digests of every training step, in a chain. See `docs/verifying.md`.
//!
//! A loop hashes its shards' batches and its [`pieces`] of the summed gradient. `chain` joins all
//! ranks' digests into a step's fingerprint, `record` is their file, and a [`Difference`] says where
//! two fingerprints part.

mod chain;
mod difference;
mod digest;
mod record;

pub use chain::ShardDigest;
pub(crate) use chain::{Chain, FinishedStep};
pub use difference::{Difference, Part};
pub use digest::{Piece, ROW_WORDS, hash, pieces, seed_of};
pub(crate) use record::{Entry, Record, cut_record};
use serde::{Deserialize, Serialize};

/// A shard's digest, as it is stored. Bytes, since the encoding would lengthen a random number.
type Short = [u8; 4];

fn shortened(digest: u64) -> Short {
    (digest as u32).to_le_bytes()
}

/// What a step was given, and what it computed. Nothing in it depends on the ranks.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Fingerprint {
    /// From 1.
    pub step: u64,
    /// One for each shard.
    batches: Vec<Short>,
    phases: Vec<PhaseFingerprint>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct PhaseFingerprint {
    /// One for each shard.
    losses: Vec<Short>,
    gradient: [u8; 8],
}

/// The head of a chain, as logs and messages show it.
pub fn spelled(head: u64) -> String {
    format!("{head:016x}")
}
