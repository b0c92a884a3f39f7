//! Sums the gradient over the network, or between devices, while a rank's last backward pass is still running.

use std::sync::mpsc;

use isotrain_core::step::OverlapBucket;
use isotrain_torch::{Event, SideStream};
use tch::Tensor;

use super::gradients::GradientTree;

use crate::{Device, ProcessGroup, Result};

/// Hands the buckets, in their order, to the thread that sums them.
struct BucketQueue<'a> {
    tree: &'a mut GradientTree,
    waiting: &'a [OverlapBucket],
    parameters: Vec<Tensor>,
    added: Vec<bool>,
    has_late_gradient: bool,
    sender: mpsc::Sender<(Vec<Tensor>, Event)>,
    device: Device,
}

impl BucketQueue<'_> {
    fn add(&mut self, slot: usize) -> Result<()> {
        if std::mem::replace(&mut self.added[slot], true) {
            self.has_late_gradient = true;
            return Ok(());
        }
        self.tree.add(slot, Some(self.parameters[slot].f_grad()?).filter(Tensor::defined))?;
        while let Some((bucket, rest)) = self.waiting.split_first()
            && bucket.slots.iter().all(|&slot| self.added[slot])
        {
            let partials = self.tree.partials(&bucket.span, bucket.slots.iter().copied())?;
            // If the thread has failed, it has the error.
            let _ = self.sender.send((partials, Event::now(self.device)?));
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
    (parameters, buckets): (&[Tensor], &[OverlapBucket]),
    shard: impl FnOnce() -> Result<R>,
) -> Result<(R, bool)> {
    let ((sender, receiver), summing) = (mpsc::channel::<(Vec<Tensor>, Event)>(), tree.summing());
    let device = Device::of(&parameters[0]);
    let sum = move || -> Result<Event> {
        let _beside_the_backward_pass = SideStream::enter(device)?;
        for (mut partials, written) in receiver {
            written.follow()?;
            summing.run(group, &mut partials, 1.0)?;
        }
        Ok(Event::now(device)?)
    };
    let compute = || -> Result<_> {
        let (own, added) =
            (parameters.iter().map(Tensor::shallow_clone).collect(), vec![false; parameters.len()]);
        let mut queue = BucketQueue {
            tree,
            waiting: buckets,
            parameters: own,
            added,
            has_late_gradient: false,
            sender,
            device,
        };
        let arrived = |slot| {
            queue.add(slot).map_err(|error| isotrain_torch::Error::Tensor(error.to_string()))
        };
        let result = isotrain_torch::with_gradient_hooks(parameters, arrived, shard)??;
        for slot in (0..parameters.len()).rev() {
            if !queue.added[slot] {
                queue.add(slot)?;
            }
        }
        Ok((result, queue.has_late_gradient))
    };
    let (summed, computed) = group.host().alongside(sum, compute);
    let computed = computed?;
    summed?.follow()?;
    Ok(computed)
}
