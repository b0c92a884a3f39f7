use isotrain_comm::{Group, Shards};
use serde_json::json;
use xxhash_rust::xxh3::xxh3_64;

use super::checks::Checks;
use super::{Precision, Reduce, Scaler, StepSettings};
use crate::agreement::{Description, agree, exchange};
use crate::identity::{Keys, number};
use crate::machine::{Machine, spell_variables};
use crate::{Error, Result, notice};

/// The uses of a generator. Each has seeds of its own.
#[derive(Debug, Clone, Copy)]
pub enum Draws {
    /// This shard's, in the current phase.
    Training(usize),
    /// This shard's, in the current validation batch.
    Validation(usize),
    /// The caller's, between phases. Otherwise a generator would stay as the rank's last shard left it.
    Between,
    /// The hooks', before a training step. A resumed run finds the same.
    BeforeStep,
    /// The hooks', before a validation.
    BeforeValidation,
}

/// The counters to restore if a lost rank interrupts a phase. See [`StepControl::restore_point`].
#[derive(Debug, Clone, Copy)]
pub struct RestorePoint {
    scaler: Option<Scaler>,
    skips_in_a_row: u32,
    counts: (u64, u64),
    digests: usize,
}

/// A wrapped model's place in its run, and the seeds and the loss scale that follow from it.
#[derive(Debug)]
pub struct StepControl {
    /// The ranks.
    pub group: Group,
    /// The job's shards, and this rank's.
    pub shards: Shards,
    /// What the model was wrapped with.
    pub settings: StepSettings,
    /// The loss scale, with fp16.
    pub scaler: Option<Scaler>,
    pub(crate) skips_in_a_row: u32,
    pub(crate) checks: Checks,
    /// The job's, without repeats. Rank 0's comes first.
    pub(crate) machines: Vec<Machine>,
    own_machine: Option<Machine>,
    pub(crate) has_repeatable_kernels: bool,
    seed: u64,
    step: u64,
    /// How many phases, and how many validation batches, have run since the last finished step.
    phases: u64,
    val_batches: u64,
}

impl StepControl {
    /// Checks the settings, and that all ranks have the same. Every rank must call it.
    ///
    /// If the settings have no seed, it is rank 0's `drawn_seed`.
    pub fn new(group: &Group, settings: StepSettings, drawn_seed: u64) -> Result<Self> {
        let shards =
            group.shards(settings.shards).map_err(|error| Error::Setting(error.to_string()))?;
        settings.check()?;
        let named = json!(settings);
        let named = named.as_object().into_iter().flatten();
        let named = named.map(|(name, value)| (name.clone(), value.to_string()));
        agree(group, "settings", &named.collect())?;
        if settings.reduce == Reduce::Native && group.rank() == 0 {
            notice::warn(
                "gradients are added natively, so the result depends on the ranks and their hosts",
            );
        }
        Ok(Self {
            group: group.clone(),
            shards,
            scaler: (settings.precision == Precision::Fp16).then(Scaler::default),
            skips_in_a_row: 0,
            checks: Checks::default(),
            machines: Vec::new(),
            own_machine: None,
            has_repeatable_kernels: true,
            seed: settings.seed.unwrap_or(group.settle("seed", drawn_seed)?),
            step: 0,
            phases: 0,
            val_batches: 0,
            settings,
        })
    }

    /// Fails unless all ranks have the same `variables`, and their `parameters` in the same order.
    pub fn compare_models(&self, variables: &Description, parameters: &[String]) -> Result<()> {
        agree(&self.group, "models", variables)?;
        let places = parameters.iter().enumerate();
        let places =
            places.map(|(place, name)| (name.clone(), format!("parameter number {place}")));
        agree(&self.group, "models", &places.collect())
    }

    /// Fails unless all ranks use one `kind` of device, and warns of what would change the bits.
    pub fn compare_devices(&mut self, kind: &str, model: &str, torch_version: &str) -> Result<()> {
        agree(&self.group, "devices", &[("device".into(), kind.into())].into())?;
        let models = exchange(&self.group, &model.to_owned())?;
        let here = Machine::here(&self.group.host_names()[self.group.rank()], torch_version);
        let first = self.group.settle("machine", here.clone())?;
        if self.group.is_joining() {
            first.relaunch_to_match(&self.group)?;
        }
        self.machines = exchange(&self.group, &here)?;
        self.own_machine = Some(here);
        Machine::relaunch_to_share(&self.machines, &self.group)?;
        let other = self.machines.iter().position(|own| own.rounding != self.machines[0].rounding);
        if let Some(rank) = other.filter(|_| self.group.rank() == 0) {
            self.warn_of_machine(rank);
        }
        self.machines.dedup();
        self.has_repeatable_kernels = self.settings.deterministic || kind == "cpu";
        if self.group.rank() != 0 {
            return Ok(());
        }
        if let Some(rank) = models.iter().position(|other| other != model) {
            notice::warn(format!(
                "rank 0 is on {model} and rank {rank} on {}, so the result depends on the ranks",
                models[rank]
            ));
        }
        if !self.has_repeatable_kernels {
            notice::warn("the fastest kernels are on, so no two runs need give the same bits");
        }
        Ok(())
    }

    /// After a change of the ranks. Returns true, and rank 0 warns, if a host of another kind has come.
    pub(crate) fn compare_machines_again(&mut self) -> Result<bool> {
        let now = exchange(&self.group, &self.own_machine)?.into_iter().flatten().collect();
        let before = std::mem::replace(&mut self.machines, now);
        let is_new = |own: &Machine| before.iter().all(|known| known.rounding != own.rounding);
        let newcomer = self.machines.iter().position(is_new);
        if let Some(rank) = newcomer.filter(|_| self.group.rank() == 0) {
            self.warn_of_machine(rank);
        }
        self.machines.dedup();
        Ok(newcomer.is_some())
    }

    fn warn_of_machine(&self, rank: usize) {
        let line = |name: &str, first: &str, other: &str| {
            format!("\n  {name} is {first} on rank 0, and {other} on rank {rank}")
        };
        let hint = match &Machine::variables_to_share(&self.machines)[..] {
            [] => String::new(),
            variables => format!("\nhint: start every host with {}", spell_variables(variables)),
        };
        notice::warn(format!(
            "{} and {} may round differently, so the result may depend on the ranks:{}{hint}",
            self.name_rank(0),
            self.name_rank(rank),
            self.machines[0].list_differences(&self.machines[rank], line).concat()
        ));
    }

    /// True if the hosts may round an update differently, so that their weights would drift apart.
    pub(crate) fn has_unlike_machines(&self) -> bool {
        self.machines.iter().any(|own| own.rounding != self.machines[0].rounding)
    }

    /// True if a step gives the same bits each time, on any ranks.
    pub(crate) fn is_repeatable(&self) -> bool {
        self.has_repeatable_kernels && self.settings.reduce == Reduce::Tree
    }

    /// The settings that decide the result, for a run's identity. The shards are kept apart.
    pub fn settings(&self, frozen_parameters: usize) -> Keys {
        let settings = &self.settings;
        let entries = [
            ("seed", self.seed.into()),
            ("threads", settings.threads.into()),
            ("broadcast_buffers", settings.broadcast_buffers.into()),
            ("bucket_cap_mb", number(settings.bucket_cap_mb)),
            ("precision", json!(settings.precision)),
            ("frozen_parameters", frozen_parameters.into()),
        ];
        let reduce = (settings.reduce != Reduce::Tree).then(|| ("reduce", json!(settings.reduce)));
        let kernels = settings.fast_kernels.then(|| ("fast_kernels", true.into()));
        entries
            .into_iter()
            .chain(reduce)
            .chain(kernels)
            .map(|(key, value)| (key.into(), value))
            .collect()
    }

    /// Takes the seed of a run that is resumed.
    pub fn reseed(&mut self, seed: u64) {
        self.seed = seed;
    }

    /// The number of finished training steps.
    pub fn step(&self) -> u64 {
        self.step
    }

    /// The numbers of finished steps, and of finished phases since.
    pub fn position(&self) -> (u64, u64) {
        (self.step, self.phases)
    }

    /// Goes to a [`position`](Self::position), with the seeds of a run that got there.
    pub fn go_to(&mut self, position: (u64, u64)) {
        (self.step, self.phases) = position;
        self.val_batches = 0;
        self.group.announce_progress(self.step, 0);
    }

    /// True if the run goes on when it loses a rank. Every rank then keeps what rank 0 does.
    pub fn is_elastic(&self) -> bool {
        self.checks.is_elastic
    }

    /// Returns the state to restore if a lost rank interrupts a phase or a validation batch.
    pub fn restore_point(&self) -> RestorePoint {
        RestorePoint {
            scaler: self.scaler,
            skips_in_a_row: self.skips_in_a_row,
            counts: (self.phases, self.val_batches),
            digests: self.checks.phases.len(),
        }
    }

    /// Discards everything that was recorded after `point`.
    pub fn roll_back(&mut self, point: RestorePoint) {
        (self.scaler, self.skips_in_a_row) = (point.scaler, point.skips_in_a_row);
        (self.phases, self.val_batches) = point.counts;
        self.checks.phases.truncate(point.digests);
        self.checks.audited.clear();
    }

    /// Counts a phase.
    pub fn end_phase(&mut self) {
        self.phases += 1;
    }

    /// Counts a validation batch, and returns its name for messages.
    pub fn end_validation_batch(&mut self) -> String {
        self.val_batches += 1;
        self.group.announce_progress(self.step, self.val_batches);
        format!("validation batch {} after step {}", self.val_batches, self.step)
    }

    /// The current phase's name for messages.
    pub fn name_phase(&self, phase: &str) -> String {
        match phase {
            "train" => format!("step {}", self.step + 1),
            _ => format!("phase `{phase}` of step {}", self.step + 1),
        }
    }

    /// True if the ranks should compare the contents of this step's global batch, not only its size.
    pub fn compares_batch_contents(&self) -> bool {
        self.group.world_size() > 1 && (self.step < 4 || self.step.is_multiple_of(64))
    }

    /// The seed for a use of the generators at the current position.
    pub fn seed(&self, draws: Draws) -> u64 {
        let [kind, first, second] = match draws {
            Draws::Training(shard) => [0, self.phases, shard as u64],
            Draws::Validation(shard) => [1, self.val_batches, shard as u64],
            Draws::Between => [2, self.phases, self.val_batches],
            Draws::BeforeStep => [3, 0, 0],
            Draws::BeforeValidation => [3, 1, 0],
        };
        // Hashed, since torch's CPU generator ignores a seed's high 32 bits.
        let key = [self.seed, self.step, kind, first, second].map(u64::to_le_bytes);
        xxh3_64(key.as_flattened())
    }

    /// What a loss is multiplied by before its backward pass: 1, except with fp16.
    pub fn loss_scale(&self) -> f64 {
        self.scaler.map_or(1.0, |scaler| scaler.scale)
    }
}
