//! Runs a training phase.

use std::sync::Arc;

use isotrain_core::step::{Draws, OverlapBucket, RankReport, SumPlan, Totals, UnitCount};
use isotrain_torch::PendingCopy;
use tch::Tensor;

use super::digest::PendingDigest;
use super::gradients::GradientTree;
use super::replica::Turn;
use super::values::ShardValues;
use super::{Phase, Replica, Work, overlap};
use crate::cross_shard::transcript::Transcript;
use crate::nested::scalar;
use crate::{Error, Model, Parameters, Result, Summary};

/// A phase whose loss and gradient norm have not been read yet.
pub(crate) struct PendingPhase {
    /// The finished steps and phases before it.
    position: (u64, u64),
    name: String,
    values: Vec<ShardValues>,
    /// Complete only on the CPU. Values on a device count as zero in it.
    totals: Totals,
    norm: PendingCopy,
    digest: PendingDigest,
}

impl Replica {
    /// Leaves a phase's gradient in the parameters, unless it is not finite.
    pub fn train<M: Model>(&mut self, work: &Work<M>) -> Result<Summary> {
        let _frozen = self.begin_phase(work.phase)?;
        if let Some(skipped) = self.control.skipped_phase() {
            return self.end_phase().map(|()| skipped);
        }
        let (pending, _) = self.compute(work)?;
        let (mut summary, is_finite) = self.read(pending)?;
        if is_finite {
            self.buffers.end_phase(None)?;
            self.control.accept_phase();
        } else {
            // The buffers stay as the phase began, and no optimizer finds a gradient.
            self.buffers.discard_phase()?;
            self.spare_gradients.extend(self.parameters.clear_gradient()?);
            if !self.control.skip_overflow(&mut summary) {
                self.reject(work, &mut summary)?;
            }
        }
        self.end_phase().map(|()| summary)
    }

    /// True if the CPU can queue the next step without reading this step's loss.
    pub fn can_run_ahead(&self) -> bool {
        // Not all versions of MPS's fused kernels can leave a step out.
        !self.device.is_cpu()
            && self.device.kind() != "mps"
            // After a loss, a step that has been queued could not be taken back.
            && !self.group.host().is_elastic()
            && self.control.always_stops_on_non_finite()
    }

    /// Like [`train`](Self::train), without waiting for the device. [`check`](Self::check) must follow.
    ///
    /// From a gradient that is not finite on, the device itself keeps the variables as they are.
    pub fn train_ahead<M: Model>(&mut self, work: &Work<M>) -> Result<PendingPhase> {
        let _frozen = self.begin_phase(work.phase)?;
        let (pending, norm) = self.compute(work)?;
        self.buffers.end_phase(Some(&self.parameters.hold_unless_finite(&norm)?))?;
        self.end_phase().map(|()| pending)
    }

    /// Waits for a phase that ran ahead, and fails if its numbers are not finite.
    pub fn check<M: Model>(&mut self, pending: PendingPhase, work: &Work<M>) -> Result<Summary> {
        let position = pending.position;
        let (mut summary, is_finite) = self.read(pending)?;
        if !is_finite {
            self.control.go_to(position);
            let _frozen = self.begin_phase(work.phase)?;
            self.reject(work, &mut summary)?;
        }
        Ok(summary)
    }

    fn begin_phase(&mut self, phase: &Phase) -> Result<FreezeGuard> {
        self.check_inventory()?;
        self.parameters.flat.rebind()?;
        self.buffers.rebind()?;
        self.spare_gradients.extend(self.parameters.clear_gradient()?);
        self.buffers.begin_phase()?;
        self.unfinished = Some(self.control.restore_point());
        FreezeGuard::except(phase, &self.parameters)
    }

    fn end_phase(&mut self) -> Result<()> {
        if self.control.settings.broadcast_buffers {
            self.buffers.broadcast(&self.group)?;
        }
        self.mirror_buffers()?;
        self.unfinished = None;
        self.control.end_phase();
        self.seed(Draws::Between);
        Ok(())
    }

    /// A phase's values, and whether its loss and its gradient are finite.
    fn read(&mut self, pending: PendingPhase) -> Result<(Summary, bool)> {
        let PendingPhase { name, values, totals, norm, digest, .. } = pending;
        let totals = if self.device.is_cpu() { totals } else { self.total(name, &values)? };
        let is_finite = totals.summary.loss().is_finite() && scalar(&norm.finish()?)?.is_finite();
        self.control.note_phase(&totals, if is_finite { digest.read()? } else { 0 })?;
        Ok((totals.summary, is_finite))
    }

    /// Sums the gradients, under an audit if one is due.
    fn compute<M: Model>(&mut self, work: &Work<M>) -> Result<(PendingPhase, Tensor)> {
        match self.control.audit() {
            Some(audit) => self
                .audited(work, audit, |own, is_audited| own.sum_gradients(work, Some(is_audited))),
            None => self.sum_gradients(work, None),
        }
    }

    /// Also returns the gradient's norm, on the device.
    fn sum_gradients<M: Model>(
        &mut self,
        work: &Work<M>,
        is_audited: Option<&dyn Fn(usize) -> bool>,
    ) -> Result<(PendingPhase, Tensor)> {
        let Work { model, phase, batches, .. } = *work;
        let (shards, reduce) = (self.control.shards, self.control.settings.reduce);
        let spare = std::mem::take(&mut self.spare_gradients);
        let layout = Arc::clone(self.parameters.layout());
        let mut tree = GradientTree::new(shards, reduce, &layout, spare);
        let overlap = self.plan_overlap().filter(|_| is_audited.is_none());
        let group = self.group.clone();

        let most_samples = batches.iter().map(|batch| batch.indices.len()).max().unwrap_or(0);
        let mut unit = UnitCount::of_samples(group.host(), most_samples)?;
        let (runner, placements) = (self.shard_runner(unit), SumPlan::new(shards, reduce).0);
        let mut turns = self.line_up(batches)?;
        let overlapped = overlap.as_ref().and_then(|plan| turns.pop().zip(Some(plan)));

        let mut values = Vec::new();
        let step = |batch: &_| match is_audited {
            Some(_) => runner.train_with(Transcript::default(), model, phase, batch),
            None => runner.train(model, phase, batch),
        };
        self.take_turns(&turns, Draws::Training, step, |replica, index, trained| {
            let trained = trained.unwrap_or_default();
            tree.begin_shard(placements[index], trained.weight);
            unit = trained.unit.unwrap_or(unit);
            let grads = replica.end_shard(index, turns[index])?;
            if let (shard, Some(batch)) = turns[index]
                && is_audited.is_some_and(|is_audited| is_audited(shard))
            {
                replica.control.note_result(replica.result_of(batch, &trained, &grads)?);
            }
            values.push(trained.values);
            grads.into_iter().enumerate().try_for_each(|(slot, grad)| tree.add(slot, grad))
        })?;
        let mut has_late_gradient = false;
        if let Some(((shard, batch), (leaves, buckets))) = overlapped {
            self.begin_shard(turns.len(), Draws::Training(shard))?;
            let forward = batch.map(|batch| runner.forward(model, phase, batch));
            let mut trained = forward.transpose()?.unwrap_or_default();
            tree.begin_shard(placements[turns.len()], trained.weight);
            let backward = || trained.backward(model);
            ((), has_late_gradient) =
                overlap::run_last_shard(&group, &mut tree, (leaves, buckets), backward)?;
            values.push(trained.values);
            self.end_shard(turns.len(), (shard, batch))?;
        }
        let report = RankReport {
            changed: Vec::new(),
            position: self.control.name_phase(&phase.name),
            used: tree.used(),
            has_late_gradient,
            shards: values.iter().map(ShardValues::peek).collect::<Result<_>>()?,
        };
        let totals = report.total(group.host())?;
        if totals.has_late_gradient {
            // A step can be repeated, since it depends on nothing that it changes.
            self.overlaps = false;
            self.buffers.discard_phase()?;
            return self.sum_gradients(work, is_audited);
        }
        let divisor = unit.divisor(totals.denominator) * self.control.loss_scale();
        let (gradient, spare) =
            tree.finish(&group, totals.used.clone(), overlap.is_some(), divisor)?;
        self.parameters.set_gradient(gradient)?;
        self.spare_gradients = spare;
        let norm = self.parameters.measure_gradient()?;
        let pending = PendingPhase {
            position: self.control.position(),
            name: report.position,
            values,
            totals,
            norm: PendingCopy::start(&norm)?,
            digest: if self.control.takes_fingerprints() {
                PendingDigest::of_gradient(&self.parameters, &group)?
            } else {
                PendingDigest::default()
            },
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

    /// Keeps a shard's buffers if they are to last, and takes its gradients.
    pub(super) fn end_shard<B>(
        &mut self,
        index: usize,
        (shard, batch): Turn<B>,
    ) -> Result<Vec<Option<Tensor>>> {
        if batch.is_some_and(|batch| batch.indices.len() == 1)
            && let Some(variance) = self.buffers.spoiled_variance()?
        {
            return Err(Error::Setting(format!(
                "shard {shard} has one sample, and batch norm needs more than one value a channel for `{variance}`\n\
                 hint: raise train.batch_size or lower train.shards, so that every shard has two samples"
            )));
        }
        self.buffers.rebind()?;
        self.buffers.end_shard(index)?;
        self.parameters.take_grads()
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
