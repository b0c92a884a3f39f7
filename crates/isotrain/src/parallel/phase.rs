//! Runs a training phase, and deals with one whose numbers are not finite.

use std::sync::Arc;

use isotrain_torch::{Autocast, Reading};
use tch::Tensor;

use super::agreement::exchange;
use super::gradients::GradientTree;
use super::replica::Draws;
use super::reports::{RankReport, ShardReport};
use super::{NonFinite, Phase, Replica, overlap};
use crate::data::ShardBatch;
use crate::nested::scalar;
use crate::summary::divisor;
use crate::{Error, Model, Parameters, Result, StepInfo, StepOutput, Summary};

/// Beyond this the weights are at fault, not the batches, and skipping would go on for ever.
const MOST_SKIPS_IN_A_ROW: u32 = 30;

/// A phase whose numbers the host has not looked at.
pub(crate) struct Unchecked {
    /// The finished steps and phases before it.
    position: (u64, u64),
    report: RankReport,
    /// As far as it was known without waiting for a device.
    summary: Summary,
    norm: Reading,
}

impl Replica {
    pub fn train<M: Model>(
        &mut self,
        model: &M,
        phase: &Phase,
        batches: &[ShardBatch<M::Batch>],
    ) -> Result<Summary> {
        let _resting = self.begin_phase(phase)?;
        let (unchecked, _) = self.sum_gradients(model, phase, batches)?;
        let (mut summary, is_sound) = self.read(unchecked)?;
        if is_sound {
            self.buffers.end_phase()?;
            self.skips_in_a_row = 0;
            self.scaler.iter_mut().for_each(|scaler| scaler.after_sound_phase());
        } else {
            // The buffers stay as the phase began, and no optimizer finds a gradient.
            self.spare_gradients.extend(self.parameters.clear_gradient()?);
            if !(summary.loss().is_finite()
                && self.scaler.as_mut().is_some_and(|scaler| scaler.back_off()))
            {
                self.report_non_finite(model, phase, batches, summary.loss())?;
                summary.means.clear();
            }
            summary.skipped = 1;
        }
        self.end_phase().map(|()| summary)
    }

    /// Whether nothing that the host decides depends on a phase's numbers, but for ending the run.
    pub fn can_run_ahead(&self) -> bool {
        // Not all versions of MPS's fused kernels can leave a step out.
        !self.device.is_cpu()
            && self.device.kind() != "mps"
            && self.scaler.is_none()
            && self.options.non_finite == NonFinite::Stop
    }

    /// Like [`train`](Self::train), without waiting for the device. [`check`](Self::check) must follow.
    ///
    /// From a gradient that is not finite on, the device itself keeps the variables as they are.
    pub fn train_ahead<M: Model>(
        &mut self,
        model: &M,
        phase: &Phase,
        batches: &[ShardBatch<M::Batch>],
    ) -> Result<Unchecked> {
        let _resting = self.begin_phase(phase)?;
        let (unchecked, norm) = self.sum_gradients(model, phase, batches)?;
        self.buffers.end_phase_unless(&self.parameters.hold_unless_finite(&norm)?)?;
        self.end_phase().map(|()| unchecked)
    }

    /// Waits for a phase that ran ahead, and fails if its numbers are not finite.
    pub fn check<M: Model>(
        &mut self,
        unchecked: Unchecked,
        model: &M,
        phase: &Phase,
        batches: &[ShardBatch<M::Batch>],
    ) -> Result<Summary> {
        let (step, phases) = unchecked.position;
        let (summary, is_sound) = self.read(unchecked)?;
        if !is_sound {
            self.set_step(step);
            self.phases = phases;
            let _resting = self.begin_phase(phase)?;
            self.report_non_finite(model, phase, batches, summary.loss())?;
        }
        Ok(summary)
    }

    fn begin_phase(&mut self, phase: &Phase) -> Result<Resting> {
        self.check_inventory()?;
        self.parameters.housed.bring_home()?;
        self.buffers.bring_home()?;
        self.spare_gradients.extend(self.parameters.clear_gradient()?);
        self.buffers.begin_phase()?;
        Resting::outside(phase, &self.parameters)
    }

    fn end_phase(&mut self) -> Result<()> {
        if self.options.broadcast_buffers {
            self.buffers.broadcast(&self.group)?;
        }
        self.phases += 1;
        self.seed_between();
        Ok(())
    }

    /// A phase's values, and whether its loss and its gradient are finite.
    fn read(&self, Unchecked { report, summary, norm, .. }: Unchecked) -> Result<(Summary, bool)> {
        let summary = if self.device.is_cpu() { summary } else { report.read(&self.group)? };
        let is_sound = summary.loss().is_finite() && scalar(&norm.finish()?)?.is_finite();
        Ok((summary, is_sound))
    }

    /// Also returns the gradient's norm, on the device.
    fn sum_gradients<M: Model>(
        &mut self,
        model: &M,
        phase: &Phase,
        batches: &[ShardBatch<M::Batch>],
    ) -> Result<(Unchecked, Tensor)> {
        let spare = std::mem::take(&mut self.spare_gradients);
        let layout = Arc::clone(self.parameters.layout());
        let mut tree = GradientTree::new(self.shards, self.options.reduce, &layout, spare);
        let leaves =
            || Vec::from_iter(self.parameters.iter().map(|(_, leaf)| leaf.shallow_clone()));
        let overlap = self
            .overlaps
            .then(leaves)
            .map(|leaves| (overlap::pieces(&self.group, &layout, &leaves), leaves));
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
        let (position, norm) = ((self.step(), self.phases), self.parameters.measure_gradient()?);
        Ok((
            Unchecked { position, report, summary: totals.summary, norm: Reading::start(&norm)? },
            norm,
        ))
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
            let autocast = Autocast::enter(self.options.precision, self.device)?;
            let output = model.train_step(&data, &info)?;
            drop(autocast);
            let report = ShardReport::new(&output, samples)?;
            backward(model, output, self.loss_scale(), self.options.cross_shard).map(|()| report)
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
        total_loss: f64,
    ) -> Result<()> {
        let mut findings = Vec::new();
        for batch in batches {
            let loss = self.train_shard(model, phase, batch)?.loss()?;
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
            [] if total_loss.is_finite() => "the gradient overflows".to_owned(),
            [] => format!("the loss is {total_loss}"),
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
