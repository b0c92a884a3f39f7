//! How tensors in the host's memory are hashed.
//!
//! A digest is the wrapping sum of hashes, so that the ranks can divide a gradient among them. Each
//! hash is seeded with the place of what it covers.

use std::ops::Range;

use isotrain_comm::Group;
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// A device condenses a tensor before the host hashes it. It adds up the bits in rows of so many words.
pub const ROW_WORDS: usize = 4096;
const PIECE_BYTES: usize = 64 << 10;

/// A part of one of several tensors.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Piece {
    /// The tensor's place in the list.
    pub tensor: usize,
    /// In that tensor.
    pub bytes: Range<usize>,
    /// For [`hash`]. It ties the piece to its place.
    pub seed: u64,
}

/// The hash of some bytes.
pub fn hash(bytes: &[u8], seed: u64) -> u64 {
    xxh3_64_with_seed(bytes, seed)
}

/// The seed for a whole tensor, which has this `place` among others.
pub fn seed_of(place: usize, shape: &[i64]) -> u64 {
    hash(bytemuck::cast_slice(shape), place as u64)
}

/// This rank's share of tensors that all ranks have, given their `lengths` in bytes.
pub fn pieces(
    lengths: impl IntoIterator<Item = usize>,
    group: &Group,
) -> impl Iterator<Item = Piece> {
    let of_tensor = |(tensor, length): (usize, usize)| {
        (0..length).step_by(PIECE_BYTES).map(move |start| Piece {
            tensor,
            bytes: start..length.min(start + PIECE_BYTES),
            seed: ((tensor as u64) << 32) + (start / PIECE_BYTES) as u64,
        })
    };
    let all = lengths.into_iter().enumerate().flat_map(of_tensor);
    all.skip(group.rank()).step_by(group.world_size())
}
