//! Runs a training phase, and deals with one whose numbers are not finite.

use std::sync::Arc;

use isotrain_torch::Autocast;
use tch::Tensor;

use super::agreement::exchange;
use super::gradients::GradientTree;
use super::replica::Draws;
use super::reports::{RankReport, ShardReport};
use super::{NonFinite, Phase, Replica, overlap};
use crate::data::ShardBatch;
use crate::summary::divisor;
use crate::{Error, Model, Parameters, Result, StepInfo, StepOutput, Summary};

/// Beyond this the weights are at fault, not the batches, and skipping would go on for ever.
const MOST_SKIPS_IN_A_ROW: u32 = 30;

impl Replica {
    pub fn train<M: Model>(
        &mut self,
        model: &M,
        phase: &Phase,
        batches: &[ShardBatch<M::Batch>],
    ) -> Result<Summary> {
        self.check_inventory()?;
        self.parameters.housed.bring_home()?;
        self.buffers.bring_home()?;
        self.spare_gradients.extend(self.parameters.clear_gradient()?);
        let _resting = Resting::outside(phase, &self.parameters)?;
        self.buffers.begin_phase()?;
        let mut summary = self.sum_gradients(model, phase, batches)?;
        if summary.loss().is_finite() && self.parameters.gradient_norm()?.is_finite() {
            self.buffers.end_phase()?;
            self.skips_in_a_row = 0;
            self.scaler.iter_mut().for_each(|scaler| scaler.after_sound_phase());
        } else {
            // The buffers stay as the phase began, and no optimizer finds a gradient.
            self.spare_gradients.extend(self.parameters.clear_gradient()?);
            if !(summary.loss().is_finite()
                && self.scaler.as_mut().is_some_and(|scaler| scaler.back_off()))
            {
                self.report_non_finite(model, phase, batches)?;
                summary.means.clear();
            }
            summary.skipped = 1;
        }
        if self.options.broadcast_buffers {
            self.buffers.broadcast(&self.group)?;
        }
        self.phases += 1;
        self.seed_between();
        Ok(summary)
    }

    fn sum_gradients<M: Model>(
        &mut self,
        model: &M,
        phase: &Phase,
        batches: &[ShardBatch<M::Batch>],
    ) -> Result<Summary> {
        let spare = std::mem::take(&mut self.spare_gradients);
        let layout = Arc::clone(self.parameters.layout());
        let mut tree = GradientTree::new(self.shards, self.options.reduce, &layout, spare);
        let leaves =
            || Vec::from_iter(self.parameters.iter().map(|(_, leaf)| leaf.shallow_clone()));
        let overlap =
            self.overlaps.then(leaves).map(|leaves| (overlap::pieces(&layout, &leaves), leaves));
        let overlap = overlap.filter(|(pieces, _)| pieces.len() > 1);
        let (group, last) = (self.group.clone(), self.shards.local().end - 1);

        let (mut reports, mut sum_is_short) = (Vec::new(), false);
        for (shard, batch) in self.line_up(batches)? {
            tree.begin_shard(shard);
            let mut run = || {
                batch.map_or(Ok(ShardReport::default()), |batch| {
                    self.train_shard(model, phase, batch)
                })
            };
            if let Some((pieces, leaves)) = overlap.as_ref().filter(|_| shard == last) {
                let report;
                (report, sum_is_short) =
                    overlap::run_last_shard(&group, &mut tree, (leaves, pieces), run)?;
                reports.push(report);
                self.parameters.take_grads()?;
            } else {
                reports.push(run()?);
                let mut grads = self.parameters.take_grads()?.into_iter().enumerate();
                grads.try_for_each(|(slot, grad)| tree.add(slot, grad))?;
            }
        }
        let report = RankReport {
            position: self.position(phase),
            used: tree.used(),
            sum_is_short,
            shards: reports,
        };
        let totals = report.total(&self.group)?;
        if totals.sum_is_short {
            // A step can be repeated, since it depends on nothing that it changes.
            self.overlaps = false;
            return self.sum_gradients(model, phase, batches);
        }
        let divisor = divisor(totals.denominator) * self.loss_scale();
        let (gradient, spare) =
            tree.finish(&self.group, totals.used, overlap.is_some(), divisor)?;
        self.parameters.set_gradient(gradient)?;
        self.spare_gradients = spare;
        Ok(totals.summary)
    }

    fn position(&self, phase: &Phase) -> String {
        match *phase == Phase::default() {
            true => format!("step {}", self.step() + 1),
            false => format!("phase `{}` of step {}", phase.name, self.step() + 1),
        }
    }

    fn loss_scale(&self) -> f64 {
        self.scaler.map_or(1.0, |scaler| scaler.scale)
    }

    fn train_shard<M: Model>(
        &mut self,
        model: &M,
        phase: &Phase,
        batch: &ShardBatch<M::Batch>,
    ) -> Result<ShardReport> {
        let (shard, samples) = (batch.shard, batch.indices.len());
        let info = StepInfo { step: self.step(), phase: &phase.name, shard, samples };
        let data = self.input(batch)?;
        self.seed(Draws::Phase(self.phases, shard));
        let report = tch::with_grad(|| {
            let autocast = Autocast::enter(self.options.precision);
            let output = model.train_step(&data, &info)?;
            drop(autocast);
            let report = ShardReport::new(&output, samples)?;
            backward(output, self.loss_scale(), self.options.cross_shard).map(|()| report)
        })?;
        if samples == 1
            && let Some(variance) = self.buffers.spoiled_variance()?
        {
            return Err(Error::Setting(format!(
                "shard {shard} has one sample, and batch norm needs more than one value a channel for `{variance}`\n\
                 hint: raise train.batch_size or lower train.shards, so that every shard has two samples"
            )));
        }
        self.buffers.bring_home()?;
        self.buffers.end_shard(shard == self.shards.local().start)?;
        Ok(report)
    }

    /// Finds the shard at fault by running the phase again, so that sound steps need not look.
    fn report_non_finite<M: Model>(
        &mut self,
        model: &M,
        phase: &Phase,
        batches: &[ShardBatch<M::Batch>],
    ) -> Result<()> {
        let mut findings = Vec::new();
        for batch in batches {
            let loss = self.train_shard(model, phase, batch)?.loss();
            let mut what = (!loss.is_finite()).then(|| format!("the loss is {loss}"));
            for (grad, (name, _)) in
                self.parameters.take_grads()?.iter().zip(self.parameters.iter())
            {
                if let Some(grad) = grad
                    && what.is_none()
                    && !is_finite(&grad.f_to_dense(None, false)?)?
                {
                    what = Some(format!("the gradient of `{name}` is not finite"));
                }
            }
            findings.extend(what.map(|what| {
                format!("{what} in shard {}, on samples {:?}", batch.shard, batch.indices)
            }));
        }
        let findings = exchange(&self.group, &findings)?.concat();
        let finding = match &findings[..] {
            [] => "the gradient overflows".to_owned(),
            [only] => only.clone(),
            [first, others @ ..] => {
                format!("{first}, and {} more shard(s) went wrong", others.len())
            }
        };
        let message = format!("{}: {finding}", self.position(phase));
        self.skips_in_a_row += 1;
        if self.skips_in_a_row > MOST_SKIPS_IN_A_ROW {
            return Err(Error::NonFinite(format!(
                "{message}, after {MOST_SKIPS_IN_A_ROW} skips in a row"
            )));
        }
        if self.options.non_finite == NonFinite::Stop {
            return Err(Error::NonFinite(message));
        }
        self.group.master_only(|| crate::notice::warn(format!("skipped {message}")));
        Ok(())
    }
}

fn is_finite(tensor: &Tensor) -> Result<bool> {
    Ok(tensor.f_isfinite()?.f_all()?.f_int64_value(&[])? != 0)
}

fn backward(output: StepOutput, loss_scale: f64, others_wait: bool) -> Result<()> {
    let loss = output.loss.ok_or_else(|| Error::invalid("a training step must return a loss"))?;
    match output.loss_scale * loss_scale {
        // A constant, or a mean of nothing: this shard adds zero.
        scale if (scale == 0.0 && !others_wait) || !loss.requires_grad() => Ok(()),
        1.0 => Ok(loss.f_backward()?),
        scale => Ok(loss.f_mul_scalar(scale)?.f_backward()?),
    }
}

/// Parameters that need no gradient while this value lives.
struct Resting(Vec<Tensor>);

impl Resting {
    fn outside(phase: &Phase, parameters: &Parameters) -> Result<Self> {
        let mut resting = Self(Vec::new());
        let Some(prefixes) = &phase.prefixes else { return Ok(resting) };
        let slots = &parameters.layout().slots;

        if let Some(prefix) =
            prefixes.iter().find(|prefix| !slots.iter().any(|slot| slot.starts_with(prefix)))
        {
            return Err(Error::Setting(format!(
                "phase `{}` trains `{prefix}`, but no parameter's name starts so",
                phase.name
            )));
        }
        for (slot, tensor) in slots.iter().zip(&parameters.housed.tensors) {
            if tensor.requires_grad() && !prefixes.iter().any(|prefix| slot.starts_with(prefix)) {
                resting.0.push(tensor.f_set_requires_grad(false)?);
            }
        }
        Ok(resting)
    }
}

impl Drop for Resting {
    fn drop(&mut self) {
        // Cannot fail for a tensor that needed a gradient before.
        self.0.iter().for_each(|tensor| drop(tensor.f_set_requires_grad(true)));
    }
}
