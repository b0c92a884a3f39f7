use isotrain_core::checkpoint::OptimizerSettings;
use isotrain_core::identity::UpdateSettings;
use isotrain_torch::PendingCopy;

use crate::data::ShardBatch;
use crate::nested::scalar;
use crate::parallel::{Fetch, Replica, Work};
use crate::{Model, Optimizer, Phase, Result, Summary};

/// The model, this rank's batches, and the way to any other shard's.
pub(super) type StepInput<'a, M> =
    (&'a M, &'a [ShardBatch<<M as Model>::Batch>], Fetch<'a, <M as Model>::Batch>);

/// One phase of a runner's step: a loss, the clipping of its gradient, and an optimizer.
///
/// Any [`Optimizer`] converts into the update of a step that has one phase.
pub struct Update {
    pub(super) phase: Phase,
    pub(crate) optimizer: Box<dyn Optimizer>,
    clip_norm: Option<f64>,
    clip_value: Option<f64>,
}

impl Update {
    /// Steps `optimizer` after `phase`.
    pub fn new(phase: Phase, optimizer: impl Optimizer + 'static) -> Self {
        Self { phase, optimizer: Box::new(optimizer), clip_norm: None, clip_value: None }
    }

    /// Limits the gradient's global norm, and logs what it was as `grad_norm`.
    pub fn clip_norm(self, max_norm: impl Into<Option<f64>>) -> Self {
        Self { clip_norm: max_norm.into(), ..self }
    }

    /// Limits each element of the gradient, before any limit on the norm.
    pub fn clip_value(self, limit: impl Into<Option<f64>>) -> Self {
        Self { clip_value: limit.into(), ..self }
    }

    pub(super) fn work<'a, M: Model>(&'a self, input: StepInput<'a, M>) -> Work<'a, M> {
        let (model, batches, fetch) = input;
        Work { model, phase: &self.phase, batches, fetch: Some(fetch) }
    }

    pub(super) fn run<M: Model>(
        &mut self,
        replica: &mut Replica,
        input: StepInput<M>,
    ) -> Result<Summary> {
        let mut summary = replica.train(&self.work(input))?;
        if summary.skipped() == 0 {
            if replica.parameters.split.is_some() && replica.group.world_size() > 1 {
                self.compare_ranks(replica)?;
            }
            note_norm(&mut summary, self.apply(replica)?)?;
        }
        Ok(summary)
    }

    /// Clips and steps. Returns the gradient's norm, if that is limited.
    pub(super) fn apply(&mut self, replica: &Replica) -> Result<Option<PendingCopy>> {
        let parameters = &replica.parameters;
        self.clip_value.map(|limit| parameters.clip_gradient_value(limit)).transpose()?;
        let norm = self.clip_norm.map(|limit| parameters.clip_to_norm(limit)).transpose()?;
        self.optimizer.step(parameters)?;
        parameters.share_updates(&replica.group)?;
        Ok(norm.as_ref().map(PendingCopy::start).transpose()?)
    }

    pub(super) fn identity_settings(&self) -> UpdateSettings {
        UpdateSettings {
            phase: self.phase.name.clone(),
            optimizer: self.optimizer.identity_settings(),
            trains: self.phase.prefixes.clone(),
            clip_value: self.clip_value,
            clip_norm: self.clip_norm,
        }
    }

    pub(crate) fn current_settings(&self) -> OptimizerSettings {
        let phase = self.phase.name.clone();
        OptimizerSettings { phase, lr: self.optimizer.lr(), momentum: self.optimizer.momentum() }
    }
}

impl<O: Optimizer + 'static> From<O> for Update {
    fn from(optimizer: O) -> Self {
        Self::new(Phase::default(), optimizer)
    }
}

pub(super) fn note_norm(summary: &mut Summary, norm: Option<PendingCopy>) -> Result<()> {
    if let Some(norm) = norm {
        summary.set("grad_norm", scalar(&norm.finish()?)?);
    }
    Ok(())
}

/// The values of a step, from each update's, and the number of its `unreadable` samples.
pub(super) fn join_phases(updates: &[Update], phases: Vec<Summary>, unreadable: usize) -> Summary {
    let names = updates.iter().map(|update| update.phase.name());
    let mut summary = Summary::of_phases(names.zip(phases).collect());
    summary.set_unreadable(unreadable);
    summary
}
