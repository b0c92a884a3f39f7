use isotrain_torch::Reading;

use crate::data::ShardBatch;
use crate::nested::scalar;
use crate::parallel::Replica;
use crate::{Model, Optimizer, Parameters, Phase, Result, Summary};

/// One phase of a runner's step: a loss, the clipping of its gradient, and an optimizer.
///
/// Any [`Optimizer`] converts into the update of a step that has one phase.
pub struct Update {
    pub(super) phase: Phase,
    pub(super) optimizer: Box<dyn Optimizer>,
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

    pub(super) fn run<M: Model>(
        &mut self,
        replica: &mut Replica,
        model: &M,
        batch: &[ShardBatch<M::Batch>],
    ) -> Result<Summary> {
        let mut summary = replica.train(model, &self.phase, batch)?;
        if summary.skipped() == 0 {
            note_norm(&mut summary, self.apply(&replica.parameters)?)?;
        }
        Ok(summary)
    }

    /// Clips and steps. Returns the gradient's norm, if that is limited.
    pub(super) fn apply(&mut self, parameters: &Parameters) -> Result<Option<Reading>> {
        self.clip_value.map(|limit| parameters.clip_gradient_value(limit)).transpose()?;
        let norm = self.clip_norm.map(|limit| parameters.clip_to_norm(limit)).transpose()?;
        self.optimizer.step(parameters)?;
        Ok(norm.as_ref().map(Reading::start).transpose()?)
    }

    pub(super) fn describe(&self) -> String {
        let mut text = self.optimizer.describe();
        text.extend(
            self.phase.prefixes.as_ref().map(|prefixes| format!(", on {}", prefixes.join(" and "))),
        );
        text.extend(self.clip_value.map(|limit| format!(", values clipped to {limit}")));
        text.extend(self.clip_norm.map(|limit| format!(", norm clipped to {limit}")));
        text
    }
}

impl<O: Optimizer + 'static> From<O> for Update {
    fn from(optimizer: O) -> Self {
        Self::new(Phase::default(), optimizer)
    }
}

pub(super) fn note_norm(summary: &mut Summary, norm: Option<Reading>) -> Result<()> {
    if let Some(norm) = norm {
        summary.set("grad_norm", scalar(&norm.finish()?)?);
    }
    Ok(())
}

/// With several phases, each value is named `PHASE.NAME`, and `loss` is the sum of the losses.
pub(super) fn join_phases(updates: &[Update], mut summaries: Vec<Summary>) -> Summary {
    if summaries.len() == 1 {
        return summaries.remove(0);
    }
    let mut joined = Summary::default();
    let loss: f64 = summaries.iter().filter_map(|summary| summary.get("loss")).sum();
    let count = summaries.last().map_or(0, Summary::samples) as f64;
    joined.means.insert("loss".into(), crate::Mean { total: loss * count, count });
    for (update, summary) in updates.iter().zip(summaries) {
        (joined.samples, joined.skipped) = (summary.samples, joined.skipped + summary.skipped);
        joined.means.extend(
            summary
                .means
                .into_iter()
                .map(|(name, mean)| (format!("{}.{name}", update.phase.name), mean)),
        );
    }
    joined
}
