//! Computes shards again: for an audit, and to find why a phase's numbers are not finite.

use isotrain_core::agreement::exchange;
use isotrain_core::step::{Draws, Evidence, Recomputation, ShardResult, UnitCount};
use isotrain_torch::TensorExt;
use tch::{Kind, Tensor};

use super::digest::PendingDigest;
use super::shard::Trained;
use super::{Phase, Replica};
use crate::cross_shard::calls::RunningShard;
use crate::cross_shard::transcript::{Replies, Transcript};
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

/// A pass over this rank's shards that has left no trace.
#[derive(Default)]
struct OwnPass {
    results: Vec<ShardResult>,
    replies: Replies,
    uses_group_directly: bool,
}

/// The result of a rank that has computed another's shard, or why no rank can.
type Visit = std::result::Result<Option<ShardResult>, String>;

impl Replica {
    /// What a shard has computed, given the gradients that its backward pass has left.
    pub(super) fn result_of<B>(
        &self,
        batch: &ShardBatch<B>,
        trained: &Trained,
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
            loss: trained.values.read()?.loss(),
            gradient: digest.read()?,
            largest,
            parameter,
            sent: trained.transcript.sent.clone(),
        })
    }

    /// Computes this rank's shards, and leaves no trace. Every rank must call it.
    fn compute_own<M: Model>(&mut self, work: &Work<M>) -> Result<OwnPass> {
        let most_samples = work.batches.iter().map(|batch| batch.indices.len()).max().unwrap_or(0);
        let runner = self.shard_runner(UnitCount::of_samples(self.group.host(), most_samples)?);
        let (turns, mut pass) = (self.line_up(work.batches)?, OwnPass::default());
        // A copy, since a step may change its batch.
        let step = |batch: &ShardBatch<M::Batch>| {
            let data = map_tensors(&batch.data, |tensor| {
                Ok(if tensor.defined() { tensor.snapshot()? } else { tensor.shallow_clone() })
            })?;
            let copy = ShardBatch::new(batch.shard, batch.indices.clone(), data);
            runner.train_with(Transcript::default(), work.model, work.phase, &copy)
        };
        self.take_turns(&turns, Draws::Training, step, |replica, index, trained| {
            let grads = replica.end_shard(index, turns[index])?;
            if let Some((batch, trained)) = turns[index].1.zip(trained) {
                pass.results.push(replica.result_of(batch, &trained, &grads)?);
                pass.uses_group_directly |= trained.transcript.is_incomplete;
                pass.replies = trained.transcript.replies;
            }
            Ok(())
        })?;
        self.buffers.discard_phase().map(|()| pass)
    }

    /// Has the rank `on` compute any rank's shard, or without it all ranks. Every rank must call it.
    ///
    /// The shard's collectives get the results that they had in the `own` pass.
    fn visit<M: Model>(
        &mut self,
        work: &Work<M>,
        own: &OwnPass,
        shard: usize,
        on: Option<usize>,
    ) -> Result<Visit> {
        let group = self.group.clone();
        let Some(fetch) = work.fetch else { return Ok(Err("the loop has no loader".into())) };
        if exchange(group.host(), &own.uses_group_directly)?.contains(&true) {
            return Ok(Err("the step uses the ProcessGroup".into()));
        }
        let owner = self.control.rank_of(shard);
        let index = shard - self.control.shards.of_rank(owner).start;
        let has_own_buffers = !self.control.settings.broadcast_buffers;
        let buffers = has_own_buffers.then(|| self.buffers.copy_of_start(&group, owner, index));
        let buffers = buffers.transpose()?;
        let is_here = on.is_none_or(|rank| rank == group.rank());
        let batch = if is_here { fetch(self.step(), shard)? } else { None };
        let compute = |batch: ShardBatch<M::Batch>| {
            let runner = self.shard_runner(UnitCount::default());
            self.begin_shard(0, Draws::Training(shard))?;
            buffers.iter().try_for_each(|values| self.buffers.overwrite(values))?;
            let replay = Transcript::replaying(&own.replies)?;
            let step = || runner.train_with(replay, work.model, work.phase, &batch);
            let trained = RunningShard::run(shard, None, step);
            let grads = self.end_shard(0, (shard, Some(&batch)))?;
            self.buffers.discard_phase()?;
            self.result_of(&batch, &trained?, &grads)
        };
        let result = batch.map(compute).transpose();
        let errors = exchange(group.host(), &result.as_ref().err().map(ToString::to_string))?;
        Ok(match errors.into_iter().flatten().next() {
            Some(error) => Err(format!("shard {shard} fails there: {error}")),
            None => Ok(result?),
        })
    }

    /// One round of an audit. Returns whether the shard has been computed on other ranks.
    fn compute_for_audit<M: Model>(
        &mut self,
        work: &Work<M>,
        shard: usize,
        on: Option<usize>,
    ) -> Result<bool> {
        let is_alone = self.group.world_size() == 1;
        let needs_own_pass = self.crosses_shards() || is_alone;
        let own = if needs_own_pass { self.compute_own(work)? } else { OwnPass::default() };
        let visit = if is_alone { None } else { Some(self.visit(work, &own, shard, on)?) };
        let (mut results, mut has_moved) = (own.results, false);
        match visit {
            Some(Ok(guest)) => {
                results.extend(guest);
                has_moved = true;
            }
            Some(Err(cause)) => {
                self.control.warn_that_shards_stay(&cause);
                if !needs_own_pass {
                    results = self.compute_own(work)?.results;
                }
            }
            None => {}
        }
        results.into_iter().for_each(|result| self.control.note_result(result));
        Ok(has_moved)
    }

    /// Runs `phase` under an audit. It must note the results of the shards for which it is told to.
    pub(super) fn audited<M: Model, T>(
        &mut self,
        work: &Work<M>,
        Recomputation { shard, rank }: Recomputation,
        phase: impl FnOnce(&mut Self, &dyn Fn(usize) -> bool) -> Result<T>,
    ) -> Result<T> {
        let has_moved = self.compute_for_audit(work, shard, Some(rank))?;
        let audits_all = self.crosses_shards() || !has_moved;
        let outcome = phase(self, &|own| audits_all || own == shard)?;
        if self.control.disputed_shard()?.is_some() {
            self.buffers.discard_phase()?;
            self.spare_gradients.extend(self.parameters.clear_gradient()?);
            self.compute_for_audit(work, shard, None)?;
            self.control.verdict(&work.phase.name)?;
        }
        Ok(outcome)
    }

    /// Finds the shard or the machine at fault, so that sound steps need not look.
    pub(super) fn reject<M: Model>(&mut self, work: &Work<M>, summary: &mut Summary) -> Result<()> {
        let (own, mut guest) = (self.compute_own(work)?, None);
        if self.group.world_size() > 1
            && let Some(Recomputation { shard, rank }) =
                self.control.second_opinion(&own.results)?
        {
            guest = self.visit(work, &own, shard, Some(rank))?.unwrap_or_default();
        }
        let evidence = Evidence { own: own.results, guest, is_same_step: true };
        Ok(self.control.reject_phase(&work.phase.name, summary, &evidence)?)
    }
}
