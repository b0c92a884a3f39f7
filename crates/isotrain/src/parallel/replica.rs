//! One rank's copy of the variables, its position in the run, and validation.

use std::path::Path;
use std::sync::{Arc, Mutex};

use isotrain_torch::{Autocast, Precision};
use tch::nn::{VarStore, Variables};
use tch::{Kind, Tensor};
use xxhash_rust::xxh3::xxh3_64;

use super::buffers::Buffers;

use super::reports::{RankReport, ShardReport};
use super::{Outputs, ParallelOptions, Reduce, Scaler, agree, exchange};
use crate::data::ShardBatch;

use crate::nested::Nested;
use crate::variables::{Description, Flat, Housed, Inventory};
use crate::{
    Device, Error, Mode, Model, NamedTensors, Parameters, ProcessGroup, Result, Shards, StepInfo,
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
    store: Arc<Mutex<Variables>>,
    seed: u64,
    pub(super) skips_in_a_row: u32,
    /// Whether gradients may leave during the backward pass. It never changes the tree's sum.
    pub(super) overlaps: bool,
    pub scaler: Option<Scaler>,
    pub(super) buffers: Buffers,
    pub(super) spare_gradients: Vec<Flat>,
    step: u64,
    /// How many phases, and how many validation batches, have run since the last finished step.
    pub(super) phases: u64,
    val_batches: u64,
}

/// A shard's number, and its batch if it has samples.
pub(super) type Turn<'b, B> = (usize, Option<&'b ShardBatch<B>>);

/// Keeps the seeds of different uses of libtorch's generator apart.
#[derive(Clone, Copy)]
pub(super) enum Draws {
    Phase(u64, usize),
    Validation(u64, usize),
    /// Whatever the caller draws between these numbers of phases and validation batches.
    Between(u64, u64),
    /// What hooks draw before a step or a validation. A resume must find the same.
    Before(Mode),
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
            crate::notice::warn(
                "broadcast_buffers is off, so the result may depend on the number of ranks",
            );
        }

        if options.reduce == Reduce::Native && group.rank() == 0 {
            crate::notice::warn(
                "gradients are added natively, so the result depends on the ranks and their hosts",
            );
        }

        let drawn =
            Tensor::f_randint(i64::MAX, [], (Kind::Int64, tch::Device::Cpu))?.f_int64_value(&[])?;
        let seed = options.seed.unwrap_or(exchange(group, &drawn)?[0] as u64);
        let device = inventory.device().unwrap_or(vs.device().into());
        prepare(device, group, &options)?;
        let cap = (options.bucket_cap_mb * f64::from(1 << 20)) as usize;
        let mut parameters = Parameters::new(Housed::new(inventory.parameters, cap, device)?);
        let mut buffers = Buffers::new(Housed::new(inventory.buffers, cap, device)?);
        parameters.housed.values.broadcast(group)?;
        buffers.broadcast(group)?;
        let sends_slowly = match device.is_cpu() {
            true => group.host().uses_network(),
            false => group.world_size() > 1 || group.is_connected(device),
        };
        let replica = Self {
            group: group.clone(),
            shards,
            // Layers that talk across shards need the group for themselves.
            overlaps: sends_slowly && !options.cross_shard,
            scaler: (options.precision == Precision::Fp16).then(Scaler::default),
            options,
            device,
            parameters,
            weights: inventory.all,
            store: Arc::clone(&vs.variables_),
            seed,
            buffers,
            spare_gradients: Vec::new(),
            skips_in_a_row: 0,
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

    /// Gives every rank rank 0's buffers, if training does not.
    pub fn share_buffers(&mut self) -> Result<()> {
        if self.options.broadcast_buffers { Ok(()) } else { self.buffers.broadcast(&self.group) }
    }

    /// The settings that decide the result, apart from the number of shards.
    pub fn describe(&self) -> Description {
        let ParallelOptions { threads, broadcast_buffers, bucket_cap_mb, precision, .. } =
            &self.options;
        let frozen = self.parameters.iter().filter(|(_, tensor)| !tensor.requires_grad()).count();
        let entries = [
            ("seed", self.seed.to_string()),
            ("threads", threads.to_string()),
            ("broadcast_buffers", broadcast_buffers.to_string()),
            ("bucket_cap_mb", bucket_cap_mb.to_string()),
            ("precision", serde_json::json!(precision).as_str().unwrap_or_default().into()),
            ("frozen parameters", frozen.to_string()),
        ];
        let reduce = (self.options.reduce == Reduce::Native).then(|| ("reduce", "native".into()));
        entries.into_iter().chain(reduce).map(|(name, value)| (name.into(), value)).collect()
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
        agree(&self.group, "weights", &hashes).map_err(|error| match error {
            Error::Invalid(difference) => Error::invalid(format!("{difference} (as checksums)\nhint: every rank must make the same updates, a step must change no parameter, and all variables must be wrapped")),
            other => other,
        })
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
        outputs: Option<&mut Outputs>,
    ) -> Result<Summary> {
        self.share_buffers()?;
        let mut local_outputs = Vec::new();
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
            let data = self.input(batch)?;
            self.seed(Draws::Validation(self.val_batches, shard));
            let _autocast = Autocast::enter(self.options.precision, self.device)?;
            let output = model.val_step(&data, &info)?;
            reports.push(ShardReport::new(&output, info.samples)?);
            local_outputs.push((&batch.indices[..], output.outputs));
            self.buffers.end_shard(false)?;
        }
        outputs.map(|outputs| outputs.gather(&self.group, &local_outputs)).transpose()?;
        self.val_batches += 1;
        self.seed_between();
        let position = format!("validation batch {} after step {}", self.val_batches, self.step);
        RankReport { position, used: Vec::new(), sum_is_short: false, shards: reports }
            .read(&self.group)
    }

    /// What the model gets of a batch: on its device, and without an empty shard's stand-in.
    pub(super) fn input<B: Nested>(&self, batch: &ShardBatch<B>) -> Result<B> {
        let data = nested::to_device(&batch.data, self.device)?;
        // The second half of at most one sample is none.
        if batch.indices.is_empty() && !self.options.whole_stand_ins {
            nested::cut(&data, 2, 1, self.options.dim)
        } else {
            Ok(data)
        }
    }

    pub(super) fn line_up<'b, B>(&self, batches: &'b [ShardBatch<B>]) -> Result<Vec<Turn<'b, B>>> {
        let mut rest = batches
            .iter()
            .filter(|batch| self.options.cross_shard || !batch.indices.is_empty())
            .peekable();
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
    pub(super) fn seed_between(&self) {
        self.seed(Draws::Between(self.phases, self.val_batches));
    }

    pub fn seed_before(&self, mode: Mode) {
        self.seed(Draws::Before(mode));
    }

    pub(super) fn seed(&self, draws: Draws) {
        let [kind, first, second] = match draws {
            Draws::Phase(phase, shard) => [0, phase, shard as u64],
            Draws::Validation(batch, shard) => [1, batch, shard as u64],
            Draws::Between(phases, val_batches) => [2, phases, val_batches],
            Draws::Before(mode) => [3, mode as u64, 0],
        };
        // A hash, since the CPU generator ignores a seed's high 32 bits.
        let key = [self.seed, self.step, kind, first, second].map(u64::to_le_bytes);
        let seed = xxh3_64(key.as_flattened());
        // Wrapping has shown that the device has a generator.
        let _ = Device::CPU.seed(seed).and(self.device.seed(seed));
    }
}

fn prepare(device: Device, group: &ProcessGroup, options: &ParallelOptions) -> Result<()> {
    agree(group, "devices", &[("device".into(), device.kind())].into())?;
    device.make_current()?;
    let models = exchange(group, &device.model())?;
    if let Some(rank) =
        models.iter().position(|model| *model != models[0]).filter(|_| group.is_master())
    {
        let (first, other) = (&models[0], &models[rank]);
        crate::notice::warn(format!(
            "rank 0 is on {first} and rank {rank} on {other}, so the result depends on the ranks"
        ));
    }
    device.seed(0)?;
    device.choose_kernels(options.deterministic);
    let detour = group.connect(device).map_err(|error| Error::Setting(error.to_string()))?;
    if let Some(why) = detour.filter(|_| group.is_master()) {
        crate::notice::warn(format!(
            "gradients travel through the host's memory, which is slower: {why}"
        ));
    }
    if !options.deterministic && !device.is_cpu() && group.is_master() {
        crate::notice::warn("the fastest kernels are on, so no two runs need give the same bits");
    }
    Ok(())
}
