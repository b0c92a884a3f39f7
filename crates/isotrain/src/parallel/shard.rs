//! One shard's step: its forward pass, its weight, and its backward pass.

use isotrain_core::step::UnitCount;
use isotrain_torch::{Autocast, with_backward_on_this_thread};
use tch::{Kind, Tensor};

use super::Phase;
use super::values::ShardValues;
use crate::cross_shard::calls::{RunningShard, exchange_numbers};
use crate::cross_shard::transcript::Transcript;
use crate::data::ShardBatch;
use crate::{Device, Error, Model, NamedTensors, Nested, ProcessGroup, Result, StepInfo, nested};

/// What a step needs of its replica, which may meanwhile be busy with other shards.
pub(super) struct ShardRunner {
    pub group: ProcessGroup,
    pub device: Device,
    pub autocast: Option<Kind>,
    pub step: u64,
    pub dim: usize,
    pub keeps_placeholders: bool,
    pub crosses_shards: bool,
    pub loss_scale: f64,
    pub unit: UnitCount,
}

/// A shard after its forward pass. The default is one without samples.
#[derive(Default)]
pub(super) struct Trained {
    pub values: ShardValues,
    /// What its gradient is to be multiplied by.
    pub weight: f64,
    /// The phase's unit, if gradients cross shards.
    pub unit: Option<UnitCount>,
    /// Empty unless the step was audited.
    pub transcript: Transcript,
    /// What the backward pass starts from, until that has run.
    start: Option<Tensor>,
}

impl ShardRunner {
    pub fn train<M: Model>(
        &self,
        model: &M,
        phase: &Phase,
        batch: &ShardBatch<M::Batch>,
    ) -> Result<Trained> {
        let mut trained = self.forward(model, phase, batch)?;
        trained.backward(model).map(|()| trained)
    }

    /// [`train`](Self::train), with the step's collectives passing through a `transcript`.
    pub fn train_with<M: Model>(
        &self,
        transcript: Transcript,
        model: &M,
        phase: &Phase,
        batch: &ShardBatch<M::Batch>,
    ) -> Result<Trained> {
        let (trained, transcript) =
            transcript.follow(&self.group, || self.train(model, phase, batch))?;
        Ok(Trained { transcript, ..trained })
    }

    pub fn forward<M: Model>(
        &self,
        model: &M,
        phase: &Phase,
        batch: &ShardBatch<M::Batch>,
    ) -> Result<Trained> {
        let (info, data) = (self.info(&phase.name, batch), self.input(batch)?);
        with_gradients(|| {
            let autocast = Autocast::enter(self.autocast, self.device)?;
            let output = model.train_step(&data, &info)?;
            drop(autocast);
            let values = ShardValues::new(&output, info.samples)?;
            let (to_sum, count) = (output.loss_scale, output.denominator);
            let loss =
                output.loss.ok_or_else(|| Error::invalid("a training step must return a loss"))?;

            // The backward pass starts from the mean loss, as under DDP, and the gradient is weighted
            // afterwards. Only a gradient that crosses shards must have its weight from the start.
            let unit = self.unit_among_shards(count)?;
            let (factor, weight) = match unit {
                Some(unit) => (unit.weight(to_sum), 1.0),
                None if count > 0.0 => (to_sum / count, self.unit.weight(count)),
                // A sum over nothing may still count, as a detector's background does.
                None => (1.0, self.unit.weight(to_sum)),
            };
            let start = match factor * self.loss_scale {
                _ if !loss.requires_grad() || (weight == 0.0 && !self.crosses_shards) => None,
                1.0 => Some(loss),
                scale => Some(loss.f_mul_scalar(scale)?),
            };
            Ok(Trained { values, weight, unit, start, ..Trained::default() })
        })
    }

    fn unit_among_shards(&self, count: f64) -> Result<Option<UnitCount>> {
        let running = RunningShard::current();
        if !running.is_some_and(|running| running.has_crossed_shards.get()) {
            return Ok(None);
        }
        let name = "no more layers in its forward pass".into();
        Ok(Some(UnitCount::mean_of(&exchange_numbers(&self.group, name, vec![count])?.concat())))
    }

    /// Also returns the step's outputs.
    pub fn validate<M: Model>(
        &self,
        model: &M,
        batch: &ShardBatch<M::Batch>,
    ) -> Result<(ShardValues, NamedTensors)> {
        let _no_grad = tch::no_grad_guard();
        let (info, data) = (self.info("val", batch), self.input(batch)?);
        let _autocast = Autocast::enter(self.autocast, self.device)?;
        let output = model.val_step(&data, &info)?;
        Ok((ShardValues::new(&output, info.samples)?, output.outputs))
    }

    fn info<'a, B>(&self, phase: &'a str, batch: &ShardBatch<B>) -> StepInfo<'a> {
        StepInfo { step: self.step, phase, shard: batch.shard, samples: batch.indices.len() }
    }

    /// What the model gets of a batch: on its device, and without an empty shard's placeholder.
    fn input<B: Nested>(&self, batch: &ShardBatch<B>) -> Result<B> {
        let data = nested::to_device(&batch.data, self.device)?;
        if batch.indices.is_empty() && !self.keeps_placeholders {
            // Slice the one-sample placeholder down to an empty batch.
            nested::cut(&data, 2, 1, self.dim)
        } else {
            Ok(data)
        }
    }
}

impl Trained {
    pub fn backward(&mut self, model: &impl Model) -> Result<()> {
        self.start.take().map_or(Ok(()), |start| with_gradients(|| model.backward(&start)))
    }
}

/// On a device's own thread, a backward pass that waits in a collective would hold up all shards. A
/// gradient penalty would also add in an order that depends on what that thread has run before.
fn with_gradients<T>(work: impl FnOnce() -> T) -> T {
    with_backward_on_this_thread(|| tch::with_grad(work))
}
