//! Sums the gradient over the network, or between devices, while a rank's last backward pass is still running.

use std::sync::mpsc;

use isotrain_torch::{Mark, SideStream};
use tch::Tensor;

use super::gradients::GradientTree;
use crate::variables::{Layout, Run};
use crate::{Device, ProcessGroup, Result};

/// Large enough to hide a message's latency, and small enough for the first to leave early.
const PIECE_BYTES: usize = 4 << 20;
/// A piece is cut into a slice for each peer, and smaller slices would be all latency.
const SLICE_BYTES: usize = 256 << 10;

/// Neighbouring parameters whose gradients leave together.
pub(super) struct Piece {
    pub run: Run,
    slots: Vec<usize>,
}

/// From the last parameter to the first, as gradients mostly arrive. All ranks have the same.
pub(super) fn pieces(group: &ProcessGroup, layout: &Layout, parameters: &[Tensor]) -> Vec<Piece> {
    let peers =
        if group.is_connected(layout.device) { group.world_size() } else { group.host().hosts() };
    let enough = PIECE_BYTES.max(peers * SLICE_BYTES);
    let (mut pieces, mut bytes) = (Vec::<Piece>::new(), 0);
    for (index, slot) in layout
        .slots
        .iter()
        .enumerate()
        .rev()
        .filter(|(index, _)| parameters[*index].requires_grad())
    {
        let adjoins = |piece: &&mut Piece| {
            (piece.run.bucket, piece.run.elements.start) == (slot.bucket, slot.elements.end)
        };
        match pieces.last_mut().filter(adjoins).filter(|_| bytes < enough) {
            Some(piece) => {
                piece.run.elements.start = slot.elements.start;
                piece.slots.push(index);
            }
            None => {
                bytes = 0;
                pieces.push(Piece {
                    run: Run { bucket: slot.bucket, elements: slot.elements.clone() },
                    slots: vec![index],
                });
            }
        }
        bytes += parameters[index].numel() * layout.buckets[slot.bucket].kind.elt_size_in_bytes();
    }
    pieces
}

/// Hands the pieces, in their order, to the thread that sums them.
struct Departures<'a> {
    tree: &'a mut GradientTree,
    waiting: &'a [Piece],
    parameters: Vec<Tensor>,
    added: Vec<bool>,
    came_twice: bool,
    leaving: mpsc::Sender<(Vec<Tensor>, Mark)>,
    device: Device,
}

impl Departures<'_> {
    fn add(&mut self, slot: usize) -> Result<()> {
        if std::mem::replace(&mut self.added[slot], true) {
            self.came_twice = true;
            return Ok(());
        }
        self.tree.add(slot, Some(self.parameters[slot].f_grad()?).filter(Tensor::defined))?;
        while let Some((piece, rest)) = self.waiting.split_first()
            && piece.slots.iter().all(|&slot| self.added[slot])
        {
            let partials = self.tree.partials(&piece.run, piece.slots.iter().copied())?;
            // If the thread has failed, it has the error.
            let _ = self.leaving.send((partials, Mark::now(self.device)?));
            self.waiting = rest;
        }
        Ok(())
    }
}

/// Runs the shard that `tree` has begun, and leaves there the undivided sum over all ranks.
///
/// Also says whether a gradient came twice, as with reentrant checkpointing. The sum then lacks
/// the second part.
pub(super) fn run_last_shard<R>(
    group: &ProcessGroup,
    tree: &mut GradientTree,
    (parameters, pieces): (&[Tensor], &[Piece]),
    shard: impl FnOnce() -> Result<R>,
) -> Result<(R, bool)> {
    let ((leaving, arriving), summing) = (mpsc::channel::<(Vec<Tensor>, Mark)>(), tree.summing());
    let device = Device::of(&parameters[0]);
    let sum = move || -> Result<Mark> {
        let _beside_the_backward_pass = SideStream::enter(device)?;
        for (mut partials, written) in arriving {
            written.follow()?;
            summing.run(group, &mut partials, 1.0)?;
        }
        Ok(Mark::now(device)?)
    };
    let compute = || -> Result<_> {
        let (own, added) =
            (parameters.iter().map(Tensor::shallow_clone).collect(), vec![false; parameters.len()]);
        let mut departures = Departures {
            tree,
            waiting: pieces,
            parameters: own,
            added,
            came_twice: false,
            leaving,
            device,
        };
        let arrived = |slot| {
            departures.add(slot).map_err(|error| isotrain_torch::Error::Tensor(error.to_string()))
        };
        let result = isotrain_torch::with_gradient_hooks(parameters, arrived, shard)??;
        for slot in (0..parameters.len()).rev() {
            if !departures.added[slot] {
                departures.add(slot)?;
            }
        }
        Ok((result, departures.came_twice))
    };
    let (summed, computed) = group.host().alongside(sum, compute);
    let computed = computed?;
    summed?.follow()?;
    Ok(computed)
}
