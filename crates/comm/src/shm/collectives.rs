//! The collectives, as loops of rounds that each move a piece small enough to stay in cache.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::rounds::Rounds;
use super::segment::{Segment, WINDOW};
use crate::Result;
use crate::call::Call;
use crate::reduction::{BLOCK, Partial, Reduction, SpareBlocks, chunks};
use crate::transport::Transport;

/// Bytes that a rank sends in a round, where it has the choice.
const PIECE: usize = 256 << 10;
/// Up to this many bytes, every rank adds everything itself, which saves a round.
const SMALL: usize = 32 << 10;

pub(crate) struct SharedMemory {
    rounds: Rounds,
    spare: SpareBlocks,
    own_block: Vec<u64>,
}

impl SharedMemory {
    /// Without a `timeout`, it waits in silence until the segment has a first cause.
    pub fn new(segment: Arc<Segment>, rank: usize, timeout: Option<Duration>) -> Self {
        let ranks = segment.rank_states().len();
        Self::among(segment, (rank, ranks), timeout)
    }

    /// The same for a rank and a world size that need not fill the segment.
    pub fn among(segment: Arc<Segment>, place: (usize, usize), timeout: Option<Duration>) -> Self {
        Self {
            rounds: Rounds::new(segment, place, timeout),
            spare: SpareBlocks::default(),
            own_block: vec![0; BLOCK],
        }
    }

    /// Every rank sends its partial sums whole, and finishes the whole tree.
    fn reduce_everywhere(&mut self, how: Reduction, partials: &mut [&mut [u8]]) -> Result<()> {
        let rank = self.rounds.rank();
        let piece_size = whole_blocks(PIECE / how.plan.most_partials, how);
        for piece in pieces(partials[0].len(), piece_size) {
            let place = |index: usize| index * piece.len()..(index + 1) * piece.len();
            let received = self.rounds.exchange(|window, _| {
                for (index, partial) in partials.iter().enumerate() {
                    window[place(index)].copy_from_slice(&partial[piece.clone()]);
                }
            })?;
            // Reading its own window back would leave this rank sharing lines that another rank
            // is about to write. So its own values come from `partials`, a block at a time.
            let (first, others) = partials.split_at_mut(1);
            for block in chunks(piece.len(), how.block_bytes()) {
                let out = &mut first[0][piece.start..][block.clone()];
                let own_first = &mut bytemuck::cast_slice_mut(&mut self.own_block)[..out.len()];
                own_first.copy_from_slice(out);
                let input = |partial: Partial| match (partial.rank == rank, partial.index) {
                    (true, 0) => &*own_first,
                    (true, index) => &others[index - 1][piece.start..][block.clone()],
                    (false, index) => &received.from(partial.rank)[place(index)][block.clone()],
                };
                how.evaluate(out, input, &mut self.spare);
            }
        }
        Ok(())
    }

    /// Each rank finishes the tree for its slice of a piece, and the slices are gathered.
    ///
    /// A round carries the inputs of one piece and the results of the piece before.
    fn reduce_in_slices(&mut self, how: Reduction, partials: &mut [&mut [u8]]) -> Result<()> {
        let (rank, ranks) = (self.rounds.rank(), self.rounds.world_size());
        let room = WINDOW / (how.plan.most_partials + 1);
        let piece_size = whole_blocks(PIECE.max(ranks * how.block_bytes()).min(room), how);
        let slice = |piece: &Range<usize>, rank: usize| how.slice(piece.len(), ranks, rank);
        // A window holds results first, then each partial sum, all at their offsets in the piece.
        let input_at = |index: usize| (index + 1) * piece_size;

        let mut to_finish: Option<Range<usize>> = None;
        for to_send in chunks(partials[0].len(), piece_size).map(Some).chain([None]) {
            let received = self.rounds.exchange(|window, before| {
                if let Some(piece) = &to_finish {
                    let own = slice(piece, rank);
                    let input = |partial: Partial| match partial.rank == rank {
                        true => &partials[partial.index][piece.start..][own.clone()],
                        false => &before.from(partial.rank)[input_at(partial.index)..][own.clone()],
                    };
                    how.evaluate(&mut window[own.clone()], input, &mut self.spare);
                }
                let Some(piece) = &to_send else { return };
                let own = slice(piece, rank);
                for (index, partial) in partials.iter().enumerate() {
                    for foreign in [0..own.start, own.end..piece.len()] {
                        let values = &partial[piece.start..][foreign.clone()];
                        window[input_at(index)..][foreign].copy_from_slice(values);
                    }
                }
            })?;
            if let Some(piece) = std::mem::replace(&mut to_finish, to_send) {
                for owner in 0..ranks {
                    let done = slice(&piece, owner);
                    let values = &received.from(owner)[done.clone()];
                    partials[0][piece.start..][done].copy_from_slice(values);
                }
            }
        }
        Ok(())
    }
}

impl Transport for SharedMemory {
    fn barrier(&mut self, call: Call) -> Result<()> {
        self.rounds.begin(call, 0)?;
        self.rounds.exchange(|_, _| ()).map(drop)
    }

    fn broadcast(&mut self, call: Call, data: &mut [u8], root: usize) -> Result<()> {
        self.rounds.begin(call, 0)?;
        let sends = self.rounds.rank() == root;
        for piece in pieces(data.len(), PIECE) {
            let piece = &mut data[piece];
            if sends {
                self.rounds.exchange(|window, _| put(window, piece))?;
            } else {
                let received = self.rounds.exchange(|_, _| ())?;
                piece.copy_from_slice(&received.from(root)[..piece.len()]);
            }
        }
        Ok(())
    }

    fn all_gather(&mut self, call: Call, input: &[u8], output: &mut [u8]) -> Result<()> {
        self.rounds.begin(call, 0)?;
        let ranks = self.rounds.world_size();
        for piece in pieces(input.len(), PIECE) {
            let received = self.rounds.exchange(|window, _| put(window, &input[piece.clone()]))?;
            for rank in 0..ranks {
                let values = &received.from(rank)[..piece.len()];
                put(&mut output[rank * input.len() + piece.start..], values);
            }
        }
        Ok(())
    }

    fn gather_bytes(&mut self, call: Call, input: &[u8], receives: bool) -> Result<Vec<Vec<u8>>> {
        self.rounds.begin(call, input.len())?;
        let ranks = self.rounds.world_size();
        let mut gathered = vec![Vec::new(); if receives { ranks } else { 0 }];
        let mut lengths = Vec::new();
        let mut sent = 0;
        loop {
            let piece = |length: usize| length.min(sent)..length.min(sent + PIECE);
            let received =
                self.rounds.exchange(|window, _| put(window, &input[piece(input.len())]))?;
            if sent == 0 {
                lengths.extend((0..ranks).map(|rank| received.length(rank)));
            }
            for (rank, bytes) in gathered.iter_mut().enumerate() {
                bytes.extend_from_slice(&received.from(rank)[..piece(lengths[rank]).len()]);
            }
            sent += PIECE;
            if lengths.iter().all(|&length| length <= sent) {
                return Ok(gathered);
            }
        }
    }

    fn all_reduce(&mut self, call: Call, how: Reduction, partials: &mut [&mut [u8]]) -> Result<()> {
        self.rounds.begin(call, 0)?;
        // Between two ranks, slicing moves as many bytes and adds a copy.
        if self.rounds.world_size() == 2 || partials[0].len() <= SMALL {
            self.reduce_everywhere(how, partials)
        } else {
            self.reduce_in_slices(how, partials)
        }
    }

    fn reduce_scatter(
        &mut self,
        call: Call,
        how: Reduction,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<()> {
        self.rounds.begin(call, 0)?;
        let (rank, ranks, share) = (self.rounds.rank(), self.rounds.world_size(), output.len());
        let piece_size = (PIECE / ranks).next_multiple_of(64);
        for piece in pieces(share, piece_size) {
            let received = self.rounds.exchange(|window, _| {
                for owner in 0..ranks {
                    put(&mut window[owner * piece_size..], &input[owner * share..][piece.clone()]);
                }
            })?;
            let sent_here = |partial: Partial| &received.from(partial.rank)[rank * piece_size..];
            how.evaluate(&mut output[piece], sent_here, &mut self.spare);
        }
        Ok(())
    }
}

/// Like `chunks`, but nothing is still one piece: every collective needs a round to be checked in.
fn pieces(total: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    chunks(total, size).chain((total == 0).then_some(0..0))
}

fn whole_blocks(bytes: usize, how: Reduction) -> usize {
    (bytes / how.block_bytes()).max(1) * how.block_bytes()
}

fn put(target: &mut [u8], values: &[u8]) {
    target[..values.len()].copy_from_slice(values);
}
