//! One rank's copy of the variables, its position in the run, and validation.

use std::path::Path;
use std::sync::{Arc, Mutex};

use isotrain_core::agreement::same_weights;
use isotrain_core::identity::Keys;
use isotrain_core::notice;
use isotrain_core::step::{Draws, RankReport, RestorePoint, StepControl, Totals, UnitCount};
use isotrain_torch::{Autocast, libtorch_version};
use tch::nn::{VarStore, Variables};
use tch::{Kind, Tensor};

use super::buffers::Buffers;
use super::shard::ShardRunner;
use super::values::ShardValues;
use super::{OutputCollector, ParallelOptions};
use crate::data::ShardBatch;
use crate::variables::{Flat, FlatParams, Inventory};
use crate::{
    Device, Error, Model, NamedTensors, Parameters, Precision, ProcessGroup, Result, Summary,
    files, nested,
};

#[derive(Debug)]
pub(crate) struct Replica {
    pub group: ProcessGroup,
    pub control: StepControl,
    pub device: Device,
    pub parameters: Parameters,
    pub weights: NamedTensors,
    store: Arc<Mutex<Variables>>,
    keeps_placeholders: bool,
    /// Whether gradients may leave during the backward pass. It never changes the tree's sum.
    pub(super) overlaps: bool,

    pub(super) buffers: Buffers,
    pub(super) spare_gradients: Vec<Flat>,
    /// Given while a phase or a validation batch is under way.
    pub(super) unfinished: Option<RestorePoint>,
}

/// A shard's number, and its batch if it has samples.
pub(super) type Turn<'b, B> = (usize, Option<&'b ShardBatch<B>>);

impl Replica {
    pub fn new(vs: &VarStore, group: &ProcessGroup, options: ParallelOptions) -> Result<Self> {
        group.host().setting_up(|| Self::set_up(vs, group, options))
    }

    fn set_up(vs: &VarStore, group: &ProcessGroup, options: ParallelOptions) -> Result<Self> {
        let drawn =
            Tensor::f_randint(i64::MAX, [], (Kind::Int64, tch::Device::Cpu))?.f_int64_value(&[])?;
        let mut control = StepControl::new(group.host(), options.settings, drawn as u64)?;
        tch::set_num_threads(control.settings.threads as i32);

        let inventory = Inventory::of(vs)?;
        let names = Vec::from_iter(inventory.parameters.iter().map(|(names, _)| names[0].clone()));
        control.compare_models(&inventory.describe(), &names)?;
        let device = inventory.device().unwrap_or(vs.device().into());
        prepare(device, group, &mut control)?;
        let cap = control.settings.bucket_cap_bytes();
        let mut parameters = Parameters::new(FlatParams::new(inventory.parameters, cap, device)?);
        let mut buffers = Buffers::new(
            FlatParams::new(inventory.buffers, cap, device)?,
            control.shards.local().len(),
            control.settings.broadcast_buffers,
        );
        parameters.flat.values.broadcast(group, 0)?;
        buffers.broadcast(group)?;
        let replica = Self {
            group: group.clone(),
            overlaps: gains_from_overlap(device, group, &control),
            control,
            device,
            parameters,
            weights: inventory.all,
            store: Arc::clone(&vs.variables_),
            keeps_placeholders: options.keeps_placeholders,
            buffers,
            spare_gradients: Vec::new(),
            unfinished: None,
        };
        replica.seed(Draws::Between);
        Ok(replica)
    }

    pub fn step(&self) -> u64 {
        self.control.step()
    }

    pub fn set_step(&mut self, step: u64) {
        self.control.go_to((step, 0));
        self.seed(Draws::Between);
    }

    pub fn crosses_shards(&self) -> bool {
        self.control.settings.cross_shard
    }

    fn autocast_kind(&self) -> Option<Kind> {
        match self.control.settings.precision {
            Precision::Bf16 => Some(Kind::BFloat16),
            Precision::Fp16 => Some(Kind::Half),
            _ => None,
        }
    }

    pub fn autocast(&self) -> Result<Autocast> {
        Ok(Autocast::enter(self.autocast_kind(), self.device)?)
    }

    pub(super) fn shard_runner(&self, unit: UnitCount) -> ShardRunner {
        ShardRunner {
            group: self.group.clone(),
            device: self.device,
            autocast: self.autocast_kind(),
            step: self.step(),
            dim: self.control.settings.dim,
            keeps_placeholders: self.keeps_placeholders,
            crosses_shards: self.crosses_shards(),
            loss_scale: self.control.loss_scale(),
            unit,
        }
    }

    /// For a checkpoint, gives rank 0 every shard's buffers, if each keeps its own.
    pub fn gather_own_buffers(&mut self) -> Result<NamedTensors> {
        if self.control.settings.broadcast_buffers {
            return Ok(NamedTensors::new());
        }
        self.buffers.gather(&self.group)
    }

    /// Empty where the model's own buffers will do: see [`Buffers::of_shard_0`].
    pub fn buffers_of_shard_0(&mut self) -> Result<NamedTensors> {
        self.buffers.of_shard_0()
    }

    /// Takes back what [`gather_own_buffers`](Self::gather_own_buffers) gave.
    pub fn restore_own_buffers(&mut self, saved: &NamedTensors) -> Result<()> {
        self.buffers.restore(saved, self.control.shards, self.group.host().is_joining())
    }

    /// The settings that decide the result, apart from the number of shards.
    pub fn identity_settings(&self) -> Keys {
        let frozen = self.parameters.iter().filter(|(_, tensor)| !tensor.requires_grad());
        self.control.settings(frozen.count())
    }

    pub fn buffer_names(&self) -> Vec<String> {
        self.buffers.names()
    }

    /// A variable that came later would get a gradient from this rank's shards alone.
    pub(super) fn check_inventory(&self) -> Result<()> {
        let store =
            self.store.lock().map_err(|_| Error::invalid("the VarStore's lock is poisoned"))?;
        let grown = store.named_variables.len() > self.weights.len();
        match store
            .named_variables
            .keys()
            .filter(|name| grown && !self.weights.contains_key(*name))
            .min()
        {
            Some(name) => Err(Error::invalid(format!(
                "variable `{name}` was added after the model was wrapped: add all variables first"
            ))),
            None => Ok(()),
        }
    }

    pub fn check_ranks_are_equal(&self) -> Result<()> {
        let hash = |(name, tensor): (&str, &Tensor)| {
            Ok((name.into(), format!("{:016x}", nested::checksum(tensor)?)))
        };
        let hashes = self
            .parameters
            .iter()
            .filter(|_| self.group.world_size() > 1)
            .map(hash)
            .collect::<Result<_>>()?;
        Ok(same_weights(self.group.host(), &hashes)?)
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        self.check_inventory()?;
        self.check_ranks_are_equal()?;
        if self.group.rank() == 0 {
            files::save_tensors(path, &self.weights)?;
        }
        Ok(self.group.barrier()?)
    }

    /// Gathers the steps' outputs into `outputs` on rank 0, if all ranks pass it.
    pub fn validate<M: Model>(
        &mut self,
        model: &M,
        batches: &[ShardBatch<M::Batch>],
        outputs: Option<&mut OutputCollector>,
    ) -> Result<Summary> {
        self.buffers.begin_phase()?;
        self.unfinished = Some(self.control.restore_point());
        if !self.control.settings.broadcast_buffers {
            self.buffers.broadcast(&self.group)?;
        }
        let (turns, runner) = (self.line_up(batches)?, self.shard_runner(UnitCount::default()));
        let (mut values, mut local_outputs) = (Vec::new(), Vec::new());
        let step = |batch: &_| runner.validate(model, batch);
        self.take_turns(&turns, Draws::Validation, step, |_, index, result| {
            let (own, outputs) = result.unwrap_or_default();
            values.push(own);
            local_outputs.extend(turns[index].1.map(|batch| (&batch.indices[..], outputs)));
            Ok(())
        })?;
        self.buffers.discard_phase()?;
        let position = self.control.end_validation_batch();
        let summary = self.total(position, &values)?.summary;
        // Last, so that a batch which a lost rank cuts short leaves none.
        let to_all = self.control.is_elastic();
        outputs.map(|outputs| outputs.gather(&self.group, &local_outputs, to_all)).transpose()?;
        self.seed(Draws::Between);
        self.unfinished = None;
        Ok(summary)
    }

    /// Keeps every shard's buffers on this rank too, if the run is elastic. Every rank must call it.
    pub fn mirror_buffers(&mut self) -> Result<()> {
        if self.control.is_elastic() {
            self.buffers.mirror(&self.group, self.control.shards)?;
        }
        Ok(())
    }

    /// Before the ranks change: undoes what a loss has cut short, or else takes in hooks' changes.
    pub fn settle(&mut self) -> Result<()> {
        let Some(point) = self.unfinished.take() else { return self.buffers.begin_phase() };
        self.control.roll_back(point);
        self.buffers.rebind()?;
        self.spare_gradients.clear();
        self.parameters.clear_gradient().map(drop)
    }

    /// After that, takes the shards that `control` now has.
    pub fn deal(&mut self) -> Result<()> {
        self.overlaps = gains_from_overlap(self.device, &self.group, &self.control);
        self.buffers.deal(self.control.shards.local())
    }

    /// Waits for the values of this rank's shards, and adds up all ranks'.
    pub(super) fn total(&self, position: String, values: &[ShardValues]) -> Result<Totals> {
        let shards = values.iter().map(ShardValues::read).collect::<Result<_>>()?;
        let report = RankReport { position, shards, ..RankReport::default() };
        Ok(report.total(self.group.host())?)
    }

    pub(super) fn line_up<'b, B>(&self, batches: &'b [ShardBatch<B>]) -> Result<Vec<Turn<'b, B>>> {
        let mut rest = batches
            .iter()
            .filter(|batch| self.crosses_shards() || !batch.indices.is_empty())
            .peekable();
        let lined_up = self
            .control
            .shards
            .local()
            .map(|shard| (shard, rest.next_if(|batch| batch.shard == shard)))
            .collect();
        match rest.next() {
            None => Ok(lined_up),
            Some(stray) => Err(Error::invalid(format!(
                "rank {} runs shards {:?} once each, in order, and got a stray batch for shard {}",
                self.group.rank(),
                self.control.shards.local(),
                stray.shard
            ))),
        }
    }

    pub fn seed(&self, draws: Draws) {
        let seed = self.control.seed(draws);
        // Wrapping has shown that the device has a generator.
        let _ = Device::CPU.seed(seed).and(self.device.seed(seed));
    }
}

fn gains_from_overlap(device: Device, group: &ProcessGroup, control: &StepControl) -> bool {
    let sends_slowly = if device.is_cpu() {
        group.host().uses_network()
    } else {
        group.world_size() > 1 || group.is_connected(device)
    };
    // Layers that talk across shards need the group for themselves.
    sends_slowly && !control.settings.cross_shard
}

fn prepare(device: Device, group: &ProcessGroup, control: &mut StepControl) -> Result<()> {
    device.make_current()?;
    control.compare_devices(&device.kind(), &device.model(), libtorch_version())?;
    device.seed(0)?;
    device.choose_kernels(control.settings.deterministic);
    let detour = group.connect(device).map_err(|error| Error::Setting(error.to_string()))?;
    if let Some(why) = detour.filter(|_| group.is_master()) {
        notice::warn(format!("gradients travel through the host's memory, which is slower: {why}"));
    }

    Ok(())
}
