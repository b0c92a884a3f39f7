//! Computes shards again: for an audit, and to find why a phase's numbers are not finite.

use isotrain_core::step::{Draws, Evidence, Recomputation, ShardResult, UnitCount};
use isotrain_torch::TensorExt;
use tch::{Kind, Tensor};

use super::digest::PendingDigest;
use super::values::ShardValues;
use super::{Phase, Replica};
use crate::cross_shard::calls::RunningShard;
use crate::data::ShardBatch;
use crate::nested::map_tensors;
use crate::{Model, Result, Summary};

/// Loads any shard's batch of a step, counted from 0.
pub(crate) type Fetch<'a, B> = &'a dyn Fn(u64, usize) -> Result<Option<ShardBatch<B>>>;

/// A phase, and what it computes with.
pub(crate) struct Work<'a, M: Model> {
    pub model: &'a M,
    pub phase: &'a Phase,
    /// Of this rank's shards.
    pub batches: &'a [ShardBatch<M::Batch>],
    /// A loop of the user's own has none.
    pub fetch: Option<Fetch<'a, M::Batch>>,
}

impl Replica {
    /// What a shard has computed, given the gradients that its backward pass has left.
    pub(super) fn result_of<B>(
        &self,
        batch: &ShardBatch<B>,
        values: &ShardValues,
        grads: &[Option<Tensor>],
    ) -> Result<ShardResult> {
        let (mut digest, mut largest, mut parameter) = (PendingDigest::default(), 0.0, None);
        for (grad, (name, _)) in grads.iter().zip(self.parameters.iter()) {
            let Some(grad) = grad.as_ref().filter(|grad| grad.numel() > 0) else { continue };
            let dense = grad.f_to_dense(None, false)?;
            digest.add(&dense)?;
            let magnitude = dense.f_abs()?.f_max()?.f_to_kind(Kind::Float)?.f_double_value(&[])?;
            largest = magnitude.max(largest);
            if !magnitude.is_finite() {
                parameter.get_or_insert_with(|| name.to_owned());
            }
        }
        Ok(ShardResult {
            shard: batch.shard,
            indices: batch.indices.clone(),
            loss: values.read()?.loss(),
            gradient: digest.read()?,
            largest,
            parameter,
        })
    }

    /// Computes this rank's shards, and leaves no trace. Every rank must call it.
    fn compute_own<M: Model>(&mut self, work: &Work<M>) -> Result<Vec<ShardResult>> {
        let most_samples = work.batches.iter().map(|batch| batch.indices.len()).max().unwrap_or(0);
        let runner = self.shard_runner(UnitCount::of_samples(self.group.host(), most_samples)?);
        let (turns, mut results) = (self.line_up(work.batches)?, Vec::new());
        // A copy, since a step may change its batch.
        let step = |batch: &ShardBatch<M::Batch>| {
            let data = map_tensors(&batch.data, |tensor| match tensor.defined() {
                true => Ok(tensor.snapshot()?),
                false => Ok(tensor.shallow_clone()),
            })?;
            let copy = ShardBatch::new(batch.shard, batch.indices.clone(), data);
            runner.train(work.model, work.phase, &copy)
        };
        self.take_turns(&turns, Draws::Training, step, |replica, index, trained| {
            let grads = replica.end_shard(index, turns[index])?;
            if let Some((batch, trained)) = turns[index].1.zip(trained) {
                results.push(replica.result_of(batch, &trained.values, &grads)?);
            }
            Ok(())
        })?;
        self.buffers.discard_phase().map(|()| results)
    }

    /// True if any rank can compute any shard alone, since a shard has no state but its batch.
    fn can_move_shards<M: Model>(&self, work: &Work<M>) -> bool {
        work.fetch.is_some()
            && self.group.world_size() > 1
            && !self.crosses_shards()
            && self.control.settings.broadcast_buffers
    }

    /// Computes any rank's shard here, and leaves no trace.
    fn compute_guest<M: Model>(
        &mut self,
        work: &Work<M>,
        shard: usize,
    ) -> Result<Option<ShardResult>> {
        let fetched = work.fetch.map(|fetch| fetch(self.step(), shard)).transpose()?;
        let Some(batch) = fetched.flatten() else { return Ok(None) };
        let runner = self.shard_runner(UnitCount::default());
        self.begin_shard(0, Draws::Training(shard))?;
        let trained =
            RunningShard::run(shard, None, || runner.train(work.model, work.phase, &batch))?;
        let grads = self.end_shard(0, (shard, Some(&batch)))?;
        self.buffers.discard_phase()?;
        self.result_of(&batch, &trained.values, &grads).map(Some)
    }

    /// Computes for an audit: a shard on one rank, or on all without a `rank`.
    fn compute_for_audit<M: Model>(
        &mut self,
        work: &Work<M>,
        shard: usize,
        rank: Option<usize>,
    ) -> Result<()> {
        let results = match rank {
            _ if !self.can_move_shards(work) => self.compute_own(work)?,
            Some(rank) if rank != self.group.rank() => Vec::new(),
            _ => Vec::from_iter(self.compute_guest(work, shard)?),
        };
        results.into_iter().for_each(|result| self.control.note_result(result));
        Ok(())
    }

    /// Runs `phase` under an audit. It must note the results of the shards for which it is told to.
    pub(super) fn audited<M: Model, T>(
        &mut self,
        work: &Work<M>,
        Recomputation { shard, rank }: Recomputation,
        phase: impl FnOnce(&mut Self, &dyn Fn(usize) -> bool) -> Result<T>,
    ) -> Result<T> {
        self.compute_for_audit(work, shard, Some(rank))?;
        let audits_all = !self.can_move_shards(work);
        let outcome = phase(self, &|own| audits_all || own == shard)?;
        if let Some(disputed) = self.control.disputed_shard()? {
            self.buffers.discard_phase()?;
            self.spare_gradients.extend(self.parameters.clear_gradient()?);
            self.compute_for_audit(work, disputed, None)?;
            self.control.verdict(&work.phase.name)?;
        }
        Ok(outcome)
    }

    /// Finds the shard or the machine at fault, so that sound steps need not look.
    pub(super) fn reject<M: Model>(&mut self, work: &Work<M>, summary: &mut Summary) -> Result<()> {
        let mut evidence =
            Evidence { own: self.compute_own(work)?, guest: None, is_faithful: true };
        if self.can_move_shards(work)
            && let Some(Recomputation { shard, rank }) =
                self.control.second_opinion(&evidence.own)?
            && rank == self.group.rank()
        {
            evidence.guest = self.compute_guest(work, shard)?;
        }
        Ok(self.control.reject_phase(&work.phase.name, summary, &evidence)?)
    }
}
