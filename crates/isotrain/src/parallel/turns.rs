//! Runs a rank's shards in turn, each with its own buffers, gradients and random numbers.

use std::thread::Scope;

use isotrain_comm::catch_panic;
use isotrain_core::step::Draws;
use isotrain_torch::{Autocast, Coroutine, Progress};
use tch::Tensor;

use super::Replica;
use super::replica::Turn;
use crate::cross_shard::calls::{self, Call, Reply, RunningShard};
use crate::data::ShardBatch;
use crate::{Device, Error, Result};

const NO_CALL: &str = "no layer, and finished";

/// A shard that waits in a collective, with what it had in the process.
struct Waiting<'scope, T> {
    step: Coroutine<'scope, Call, Reply, Result<T>>,
    /// Given in training. Validation leaves the last phase's gradient alone.
    gradients: Option<Vec<Option<Tensor>>>,
    generators: [Tensor; 2],
}

/// Where a shard has got to.
enum Reached<'scope, T> {
    Call(Call, Waiting<'scope, T>),
    End(Option<T>),
}

impl Replica {
    /// Runs `step` on each batch, and then `finish` with the shard's index on this rank, in order.
    ///
    /// `finish` finds the shard's gradients and buffers in the model, and must take the gradients.
    pub(super) fn take_turns<B, T>(
        &mut self,
        turns: &[Turn<B>],
        draws: fn(usize) -> Draws,
        step: impl Fn(&ShardBatch<B>) -> Result<T>,
        mut finish: impl FnMut(&mut Self, usize, Option<T>) -> Result<()>,
    ) -> Result<()> {
        let shards = self.control.shards.count();
        if self.crosses_shards() && shards != self.group.world_size() {
            return std::thread::scope(|scope| self.interleave(scope, turns, draws, &step, finish));
        }
        for (index, &(shard, batch)) in turns.iter().enumerate() {
            self.begin_shard(index, draws(shard))?;
            let run = |batch| RunningShard::run(shard, None, || step(batch));
            finish(self, index, batch.map(run).transpose()?)?;
        }
        Ok(())
    }

    pub(super) fn begin_shard(&mut self, index: usize, draws: Draws) -> Result<()> {
        self.seed(draws);
        self.buffers.enter(index)
    }

    /// Runs each shard as far as its next collective, does that for them all, and so on.
    fn interleave<'scope, B, T: 'scope>(
        &mut self,
        scope: &'scope Scope<'scope, '_>,
        turns: &'scope [Turn<B>],
        draws: fn(usize) -> Draws,
        step: &'scope impl Fn(&ShardBatch<B>) -> Result<T>,
        mut finish: impl FnMut(&mut Self, usize, Option<T>) -> Result<()>,
    ) -> Result<()> {
        let mut waiting = Vec::from_iter(turns.iter().map(|_| None));
        let mut reply: Option<Reply> = None;
        loop {
            let mut calls: Vec<Call> = Vec::new();
            for (index, &(shard, batch)) in turns.iter().enumerate() {
                let time_in_collectives = self.group.host().time_in_collectives();
                let reached = match (waiting[index].take().zip(reply.as_ref()), batch) {
                    (Some((waiting, reply)), _) => self.resume(index, waiting, reply.copy()?),
                    (None, Some(batch)) => {
                        self.begin_shard(index, draws(shard))?;
                        self.start(scope, index, move || step(batch))
                    }
                    (None, None) => Ok(Reached::End(None)),
                };
                if self.group.host().time_in_collectives() != time_in_collectives {
                    return Err(calls::ranks_are_not_shards());
                }
                let first = turns[0].0;
                match (reached?, calls.first()) {
                    (Reached::Call(call, _), None) if index > 0 => {
                        return Err(calls::disagreement((first, NO_CALL), (shard, &call.name)));
                    }
                    (Reached::Call(call, mut paused), _) => {
                        if matches!(draws(shard), Draws::Training(_)) {
                            self.buffers.rebind()?;
                            paused.gradients = Some(self.parameters.take_grads()?);
                        }
                        self.buffers.pause(index)?;
                        calls.push(call);
                        waiting[index] = Some(paused);
                    }
                    (Reached::End(_), Some(call)) => {
                        return Err(calls::disagreement((first, &call.name), (shard, NO_CALL)));
                    }
                    (Reached::End(result), None) => finish(self, index, result)?,
                }
            }
            if calls.is_empty() {
                return Ok(());
            }
            reply = Some(calls::complete(&self.group, self.control.shards, calls)?);
        }
    }

    fn start<'scope, T: 'scope>(
        &mut self,
        scope: &'scope Scope<'scope, '_>,
        index: usize,
        step: impl FnOnce() -> Result<T> + 'scope,
    ) -> Result<Reached<'scope, T>> {
        let (shards, device, threads) = (self.control.shards, self.device, tch::get_num_threads());
        let work = move |pause| {
            device.make_current()?;
            if tch::get_num_threads() != threads {
                tch::set_num_threads(threads);
            }
            catch_panic(|| RunningShard::run(shards.local().start + index, Some(pause), step))
                .unwrap_or_else(|panic| Err(Error::invalid(panic.to_string())))
        };
        let (step, progress) = Coroutine::start(scope, work)
            .map_err(|error| Error::invalid(format!("a shard's thread cannot start: {error}")))?;
        self.leave(step, progress)
    }

    fn resume<'scope, T: 'scope>(
        &mut self,
        index: usize,
        Waiting { mut step, gradients, generators }: Waiting<'scope, T>,
        reply: Reply,
    ) -> Result<Reached<'scope, T>> {
        self.buffers.enter(index)?;
        gradients.map(|gradients| self.parameters.put_grads(gradients)).transpose()?;
        Device::CPU.set_generator_state(&generators[0])?;
        self.device.set_generator_state(&generators[1])?;
        Autocast::clear_cache();
        let progress = step.resume(reply);
        self.leave(step, progress)
    }

    fn leave<'scope, T>(
        &self,
        step: Coroutine<'scope, Call, Reply, Result<T>>,
        progress: Progress<Call, Result<T>>,
    ) -> Result<Reached<'scope, T>> {
        let call = match progress {
            Progress::Done(result) => return Ok(Reached::End(Some(result?))),
            Progress::Paused(call) => call,
        };
        let generators = [Device::CPU.generator_state()?, self.device.generator_state()?];
        Ok(Reached::Call(call, Waiting { step, gradients: None, generators }))
    }
}
