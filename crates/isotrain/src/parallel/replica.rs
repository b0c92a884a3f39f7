//! One rank's copy of the variables, and how a phase runs on them.

use std::path::Path;

use tch::nn::VarStore;
use tch::{Device, Tensor};
use xxhash_rust::xxh3::xxh3_64;

use super::buffers::Buffers;
use super::gradients::GradientTree;
use super::reports::{RankReport, ShardReport};
use super::{ParallelOptions, Phase, agree};
use crate::data::ShardBatch;
use crate::summary::divisor;
use crate::variables::{Flat, Housed, Inventory};
use crate::{
    Error, Model, NamedTensors, Parameters, ProcessGroup, Result, Shards, StepInfo, StepOutput,
    Summary, files, nested,
};

#[derive(Debug)]
pub(crate) struct Replica {
    pub group: ProcessGroup,
    pub shards: Shards,
    pub options: ParallelOptions,
    pub device: Device,
    pub parameters: Parameters,
    pub weights: NamedTensors,
    buffers: Buffers,
    spare_gradients: Vec<Flat>,
    step: u64,
    /// How many phases, and how many validation batches, have run since the last finished step.
    phases: u64,
    val_batches: u64,
}

/// A shard's number, and its batch if it has samples.
type Turn<'b, B> = (usize, Option<&'b ShardBatch<B>>);

/// Keeps the seeds of different uses of libtorch's generator apart.
#[derive(Clone, Copy)]
enum Draws {
    Phase(u64, usize),
    Validation(u64, usize),
    /// Whatever the caller draws between these numbers of phases and validation batches.
    Between(u64, u64),
}

impl Replica {
    pub fn new(vs: &VarStore, group: &ProcessGroup, options: ParallelOptions) -> Result<Self> {
        let shards = group
            .host()
            .shards(options.shards)
            .map_err(|error| Error::Setting(error.to_string()))?;
        if !(1..=1024).contains(&options.threads) {
            return Err(Error::Setting(format!(
                "threads must be from 1 to 1024, not {}",
                options.threads
            )));
        }
        if options.bucket_cap_mb.is_nan() || options.bucket_cap_mb <= 0.0 {
            return Err(Error::Setting(format!(
                "bucket_cap_mb must be above 0, not {}",
                options.bucket_cap_mb
            )));
        }
        tch::set_num_threads(options.threads as i32);

        let inventory = Inventory::of(vs)?;
        agree(group, "settings", &[("options".into(), format!("{options:?}"))].into())?;
        agree(group, "models", &inventory.describe())?;
        let places = inventory.parameters.iter().enumerate();
        agree(
            group,
            "models",
            &places
                .map(|(place, (names, _))| (names[0].clone(), format!("parameter number {place}")))
                .collect(),
        )?;
        if !options.broadcast_buffers && group.rank() == 0 {
            tracing::warn!(
                "broadcast_buffers is off, so the result may depend on the number of ranks"
            );
        }

        let device = inventory.device().unwrap_or(vs.device());
        let cap = (options.bucket_cap_mb * f64::from(1 << 20)) as usize;
        let mut parameters = Parameters::new(Housed::new(inventory.parameters, cap, device)?);
        let mut buffers = Buffers::new(Housed::new(inventory.buffers, cap, device)?);
        parameters.housed.values.broadcast(group)?;
        buffers.broadcast(group)?;
        let replica = Self {
            group: group.clone(),
            shards,
            options,
            device,
            parameters,
            weights: inventory.all,
            buffers,
            spare_gradients: Vec::new(),
            step: 0,
            phases: 0,
            val_batches: 0,
        };
        replica.seed_between();
        Ok(replica)
    }

    pub fn step(&self) -> u64 {
        self.step
    }

    pub fn set_step(&mut self, step: u64) {
        (self.step, self.phases, self.val_batches) = (step, 0, 0);
        self.seed_between();
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        if self.group.rank() == 0 {
            files::save_tensors(path, &self.weights)?;
        }
        Ok(self.group.barrier()?)
    }

    pub fn train<M: Model>(
        &mut self,
        model: &M,
        phase: &Phase,
        batches: &[ShardBatch<M::Batch>],
    ) -> Result<Summary> {
        self.parameters.housed.bring_home()?;
        let mut spare = std::mem::take(&mut self.spare_gradients);
        spare.extend(self.parameters.clear_gradient()?);
        let mut tree = GradientTree::new(self.shards, self.parameters.layout(), spare);
        let mut reports = Vec::new();
        let resting = Resting::outside(phase, &self.parameters)?;
        self.buffers.begin_phase()?;
        for (shard, batch) in self.line_up(batches)? {
            let report = batch.map(|batch| self.train_shard(model, phase, batch)).transpose()?;
            reports.push(report.unwrap_or_default());
            tree.add(shard, self.parameters.take_grads()?)?;
        }
        self.buffers.end_phase()?;
        drop(resting);

        let position = format!("phase `{}` of step {}", phase.name, self.step + 1);
        let totals =
            RankReport { position, used: tree.used(), shards: reports }.total(&self.group)?;
        let (gradient, spare) =
            tree.finish(&self.group, totals.used, divisor(totals.denominator))?;
        self.parameters.set_gradient(gradient)?;
        self.spare_gradients = spare;
        if self.options.broadcast_buffers {
            self.buffers.broadcast(&self.group)?;
        }
        self.phases += 1;
        self.seed_between();
        Ok(totals.summary)
    }

    fn train_shard<M: Model>(
        &mut self,
        model: &M,
        phase: &Phase,
        batch: &ShardBatch<M::Batch>,
    ) -> Result<ShardReport> {
        let (shard, samples) = (batch.shard, batch.indices.len());
        let info = StepInfo { step: self.step, phase: &phase.name, shard, samples };
        let data = nested::to_device(&batch.data, self.device)?;
        self.seed(Draws::Phase(self.phases, shard));
        let report = tch::with_grad(|| {
            let output = model.train_step(&data, &info)?;
            let report = ShardReport::new(&output, samples)?;
            backward(output).map(|()| report)
        })?;
        if samples == 1
            && let Some(variance) = self.buffers.spoiled_variance()?
        {
            return Err(Error::Setting(format!(
                "shard {shard} has one sample, and batch norm needs more than one value a channel for `{variance}`\n\
                 hint: raise train.batch_size or lower train.shards, so that every shard has two samples"
            )));
        }
        self.buffers.end_shard(shard == self.shards.local().start)?;
        Ok(report)
    }

    pub fn validate<M: Model>(
        &mut self,
        model: &M,
        batches: &[ShardBatch<M::Batch>],
    ) -> Result<Summary> {
        if !self.options.broadcast_buffers {
            self.buffers.broadcast(&self.group)?;
        }
        let _no_grad = tch::no_grad_guard();
        let mut reports = Vec::new();
        self.buffers.begin_phase()?;
        for (shard, batch) in self.line_up(batches)? {
            let Some(batch) = batch else {
                reports.push(ShardReport::default());
                continue;
            };
            let info =
                StepInfo { step: self.step, phase: "val", shard, samples: batch.indices.len() };
            let data = nested::to_device(&batch.data, self.device)?;
            self.seed(Draws::Validation(self.val_batches, shard));
            reports.push(ShardReport::new(&model.val_step(&data, &info)?, info.samples)?);
            self.buffers.end_shard(false)?;
        }
        self.val_batches += 1;
        self.seed_between();
        let position = format!("validation batch {} after step {}", self.val_batches, self.step);
        Ok(RankReport { position, used: Vec::new(), shards: reports }.total(&self.group)?.summary)
    }

    fn line_up<'b, B>(&self, batches: &'b [ShardBatch<B>]) -> Result<Vec<Turn<'b, B>>> {
        let mut rest = batches.iter().filter(|batch| !batch.indices.is_empty()).peekable();
        let lined_up = self
            .shards
            .local()
            .map(|shard| (shard, rest.next_if(|batch| batch.shard == shard)))
            .collect();
        match rest.next() {
            None => Ok(lined_up),
            Some(stray) => Err(Error::invalid(format!(
                "rank {} runs shards {:?} once each, in order, and got a stray batch for shard {}",
                self.group.rank(),
                self.shards.local(),
                stray.shard
            ))),
        }
    }

    /// Without this the generator would be left as the rank's last shard had it.
    fn seed_between(&self) {
        self.seed(Draws::Between(self.phases, self.val_batches));
    }

    fn seed(&self, draws: Draws) {
        let [kind, first, second] = match draws {
            Draws::Phase(phase, shard) => [0, phase, shard as u64],
            Draws::Validation(batch, shard) => [1, batch, shard as u64],
            Draws::Between(phases, val_batches) => [2, phases, val_batches],
        };
        // A hash, since the CPU generator ignores a seed's high 32 bits.
        let key = [self.options.seed, self.step, kind, first, second].map(u64::to_le_bytes);
        tch::manual_seed(xxh3_64(key.as_flattened()) as i64);
    }
}

fn backward(output: StepOutput) -> Result<()> {
    let loss = output.loss.ok_or_else(|| Error::invalid("a training step must return a loss"))?;
    match output.loss_scale {
        // A constant, or a mean of nothing: this shard adds zero.
        scale if scale == 0.0 || !loss.requires_grad() => Ok(()),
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
        let matches =
            |names: &[String], prefix: &String| names.iter().any(|name| name.starts_with(prefix));
        if let Some(prefix) =
            prefixes.iter().find(|prefix| !slots.iter().any(|slot| matches(&slot.names, prefix)))
        {
            return Err(Error::Setting(format!(
                "phase `{}` trains `{prefix}`, but no parameter's name starts so",
                phase.name
            )));
        }
        for (slot, tensor) in slots.iter().zip(&parameters.housed.tensors) {
            if tensor.requires_grad() && !prefixes.iter().any(|prefix| matches(&slot.names, prefix))
            {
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
