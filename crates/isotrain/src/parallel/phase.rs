//! Runs a training phase, and deals with one whose numbers are not finite.

use std::sync::Arc;

use isotrain_core::divisor;
use isotrain_core::step::{Draws, OverlapBucket, RankReport, ShardFault, SumPlan};
use isotrain_torch::PendingCopy;
use tch::Tensor;

use super::gradients::GradientTree;
use super::values::ShardValues;
use super::{Phase, Replica, overlap};
use crate::data::ShardBatch;
use crate::nested::scalar;
use crate::{Error, Model, Parameters, Result, StepInfo, StepOutput, Summary};

/// A phase whose loss and gradient norm have not been read yet.
pub(crate) struct PendingPhase {
    /// The finished steps and phases before it.
    position: (u64, u64),
    name: String,
    values: Vec<ShardValues>,
    /// Complete only on the CPU. Values on a device count as zero in it.
    summary: Summary,
    norm: PendingCopy,
}

impl Replica {
    /// Leaves a phase's gradient in the parameters, unless it is not finite.
    pub fn train<M: Model>(
        &mut self,
        model: &M,
        phase: &Phase,
        batches: &[ShardBatch<M::Batch>],
    ) -> Result<Summary> {
        let _frozen = self.begin_phase(phase)?;
        let (pending, _) = self.sum_gradients(model, phase, batches)?;
        let (mut summary, is_finite) = self.read(pending)?;
        if is_finite {
            self.buffers.end_phase()?;
            self.control.accept_phase();
        } else {
            // The buffers stay as the phase began, and no optimizer finds a gradient.
            self.spare_gradients.extend(self.parameters.clear_gradient()?);
            if !self.control.skip_overflow(&mut summary) {
                self.reject(model, phase, batches, &mut summary)?;
            }
        }
        self.end_phase().map(|()| summary)
    }

    /// True if the CPU can queue the next step without reading this step's loss.
    pub fn can_run_ahead(&self) -> bool {
        // Not all versions of MPS's fused kernels can leave a step out.
        !self.device.is_cpu()
            && self.device.kind() != "mps"
            && self.control.always_stops_on_non_finite()
    }

    /// Like [`train`](Self::train), without waiting for the device. [`check`](Self::check) must follow.
    ///
    /// From a gradient that is not finite on, the device itself keeps the variables as they are.
    pub fn train_ahead<M: Model>(
        &mut self,
        model: &M,
        phase: &Phase,
        batches: &[ShardBatch<M::Batch>],
    ) -> Result<PendingPhase> {
        let _frozen = self.begin_phase(phase)?;
        let (pending, norm) = self.sum_gradients(model, phase, batches)?;
        self.buffers.end_phase_unless(&self.parameters.hold_unless_finite(&norm)?)?;
        self.end_phase().map(|()| pending)
    }

    /// Waits for a phase that ran ahead, and fails if its numbers are not finite.
    pub fn check<M: Model>(
        &mut self,
        pending: PendingPhase,
        model: &M,
        phase: &Phase,
        batches: &[ShardBatch<M::Batch>],
    ) -> Result<Summary> {
        let position = pending.position;
        let (mut summary, is_finite) = self.read(pending)?;
        if !is_finite {
            self.control.go_to(position);
            let _frozen = self.begin_phase(phase)?;
            self.reject(model, phase, batches, &mut summary)?;
        }
        Ok(summary)
    }

    fn begin_phase(&mut self, phase: &Phase) -> Result<FreezeGuard> {
        self.check_inventory()?;
        self.parameters.flat.rebind()?;
        self.buffers.rebind()?;
        self.spare_gradients.extend(self.parameters.clear_gradient()?);
        self.buffers.begin_phase()?;
        FreezeGuard::except(phase, &self.parameters)
    }

    fn end_phase(&mut self) -> Result<()> {
        if self.control.settings.broadcast_buffers {
            self.buffers.broadcast(&self.group)?;
        }
        self.control.end_phase();
        self.seed(Draws::Between);
        Ok(())
    }

    /// A phase's values, and whether its loss and its gradient are finite.
    fn read(&self, pending: PendingPhase) -> Result<(Summary, bool)> {
        let PendingPhase { name, values, summary, norm, .. } = pending;
        let summary = if self.device.is_cpu() { summary } else { self.total(name, values)? };
        let is_finite = summary.loss().is_finite() && scalar(&norm.finish()?)?.is_finite();
        Ok((summary, is_finite))
    }

    /// Also returns the gradient's norm, on the device.
    fn sum_gradients<M: Model>(
        &mut self,
        model: &M,
        phase: &Phase,
        batches: &[ShardBatch<M::Batch>],
    ) -> Result<(PendingPhase, Tensor)> {
        let (shards, reduce) = (self.control.shards, self.control.settings.reduce);
        let spare = std::mem::take(&mut self.spare_gradients);
        let layout = Arc::clone(self.parameters.layout());
        let mut tree = GradientTree::new(shards, reduce, &layout, spare);
        let overlap = self.plan_overlap();
        let group = self.group.clone();

        let mut values = Vec::new();
        let mut has_late_gradient = false;
        let placements = SumPlan::new(shards, reduce).0;
        for ((shard, batch), placement) in self.line_up(batches)?.into_iter().zip(placements) {
            tree.begin_shard(placement);
            let mut run = || {
                batch.map_or(Ok(ShardValues::default()), |batch| {
                    self.train_shard(model, phase, batch)
                })
            };
            let is_last = shard + 1 == shards.local().end;
            if let Some((leaves, buckets)) = overlap.as_ref().filter(|_| is_last) {
                let own;
                (own, has_late_gradient) =
                    overlap::run_last_shard(&group, &mut tree, (leaves, buckets), run)?;
                values.push(own);
                self.parameters.take_grads()?;
            } else {
                values.push(run()?);
                let mut grads = self.parameters.take_grads()?.into_iter().enumerate();
                grads.try_for_each(|(slot, grad)| tree.add(slot, grad))?;
            }
        }
        let report = RankReport {
            position: self.control.name_phase(&phase.name),
            used: tree.used(),
            has_late_gradient,
            shards: values.iter().map(ShardValues::peek).collect::<Result<_>>()?,
        };
        let totals = report.total(group.host())?;
        if totals.has_late_gradient {
            // A step can be repeated, since it depends on nothing that it changes.
            self.overlaps = false;
            return self.sum_gradients(model, phase, batches);
        }
        let divisor = divisor(totals.denominator) * self.control.loss_scale();
        let (gradient, spare) = tree.finish(&group, totals.used, overlap.is_some(), divisor)?;
        self.parameters.set_gradient(gradient)?;
        self.spare_gradients = spare;
        let norm = self.parameters.measure_gradient()?;
        let pending = PendingPhase {
            position: self.control.position(),
            name: report.position,
            values,
            summary: totals.summary,
            norm: PendingCopy::start(&norm)?,
        };
        Ok((pending, norm))
    }

    /// The parameters and their buckets, if the sum is to overlap the last backward pass.
    fn plan_overlap(&self) -> Option<(Vec<Tensor>, Vec<OverlapBucket>)> {
        if !self.overlaps {
            return None;
        }
        let leaves = Vec::from_iter(self.parameters.iter().map(|(_, leaf)| leaf.shallow_clone()));
        let is_connected = self.group.is_connected(self.device);
        let peers = if is_connected { self.group.world_size() } else { self.group.host().hosts() };
        let buckets =
            self.parameters.layout().overlap_buckets(peers, |slot| leaves[slot].requires_grad());
        (buckets.len() > 1).then_some((leaves, buckets))
    }

    fn train_shard<M: Model>(
        &mut self,
        model: &M,
        phase: &Phase,
        batch: &ShardBatch<M::Batch>,
    ) -> Result<ShardValues> {
        let (shard, samples) = (batch.shard, batch.indices.len());
        let info = StepInfo { step: self.step(), phase: &phase.name, shard, samples };
        let data = self.input(batch)?;
        self.seed(Draws::Training(shard));
        let values = tch::with_grad(|| {
            let autocast = self.autocast()?;
            let output = model.train_step(&data, &info)?;
            drop(autocast);
            let values = ShardValues::new(&output, samples)?;
            let loss_scale = self.control.loss_scale();
            backward(model, output, loss_scale, self.crosses_shards()).map(|()| values)
        })?;
        if samples == 1
            && let Some(variance) = self.buffers.spoiled_variance()?
        {
            return Err(Error::Setting(format!(
                "shard {shard} has one sample, and batch norm needs more than one value a channel for `{variance}`\n\
                 hint: raise train.batch_size or lower train.shards, so that every shard has two samples"
            )));
        }
        self.buffers.rebind()?;
        self.buffers.end_shard(shard == self.control.shards.local().start)?;
        Ok(values)
    }

    /// Finds the shard at fault by running the phase again, so that sound steps need not look.
    fn reject<M: Model>(
        &mut self,
        model: &M,
        phase: &Phase,
        batches: &[ShardBatch<M::Batch>],
        summary: &mut Summary,
    ) -> Result<()> {
        let mut faults = Vec::new();
        for batch in batches {
            let loss = self.train_shard(model, phase, batch)?.read()?.loss();
            let mut parameter = None;
            let grads = self.parameters.take_grads()?;
            for (grad, (name, _)) in grads.iter().zip(self.parameters.iter()) {
                if let Some(grad) = grad
                    && !is_finite(&grad.f_to_dense(None, false)?)?
                {
                    parameter = Some(name.to_owned());
                    break;
                }
            }
            let indices = batch.indices.clone();
            faults.push(ShardFault { shard: batch.shard, indices, loss, parameter });
        }
        Ok(self.control.reject_phase(&phase.name, summary, &faults)?)
    }
}

fn is_finite(tensor: &Tensor) -> Result<bool> {
    Ok(tensor.f_isfinite()?.f_all()?.f_int64_value(&[])? != 0)
}

fn backward(
    model: &impl Model,
    output: StepOutput,
    loss_scale: f64,
    others_wait: bool,
) -> Result<()> {
    let loss = output.loss.ok_or_else(|| Error::invalid("a training step must return a loss"))?;
    match output.loss_scale * loss_scale {
        // A constant, or a mean of nothing: this shard adds zero.
        scale if (scale == 0.0 && !others_wait) || !loss.requires_grad() => Ok(()),
        1.0 => model.backward(&loss),
        scale => model.backward(&loss.f_mul_scalar(scale)?),
    }
}

/// Parameters that need no gradient while this value lives.
struct FreezeGuard(Vec<Tensor>);

impl FreezeGuard {
    /// Freezes all parameters but those that `phase` trains.
    fn except(phase: &Phase, parameters: &Parameters) -> Result<Self> {
        let mut frozen = Self(Vec::new());
        let Some(prefixes) = &phase.prefixes else { return Ok(frozen) };
        for slot in parameters.layout().slots_outside(&phase.name, prefixes)? {
            let tensor = &parameters.flat.tensors[slot];
            if tensor.requires_grad() {
                frozen.0.push(tensor.f_set_requires_grad(false)?);
            }
        }
        Ok(frozen)
    }
}

impl Drop for FreezeGuard {
    fn drop(&mut self) {
        // Cannot fail for a tensor that needed a gradient before.
        self.0.iter().for_each(|tensor| drop(tensor.f_set_requires_grad(true)));
    }
}
