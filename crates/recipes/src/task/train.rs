use std::path::Path;
use std::time::SystemTime;

use isotrain::checkpoint::Best;
use isotrain::hooks::{EarlyStopping, Ema, Scheduler};
use isotrain::metrics::Goal;
use isotrain::{
    Adam, CHECKPOINTS_FOLDER, Curve, Device, Error, Hook, Length, Outputs, ParamGroups, Phase,
    ProcessGroup, Result, RunState, Runner, Schedule, Sgd, Stage, Summary, Update,
};

use super::loaders::{batches, val_loader};
use super::{Scored, Task, with_task};
use crate::weights::StartingWeights;
use crate::{Data, Recipe, Run, RunInfo, TaskName};
use isotrain_comm::wording::{self, on_one_line};
use isotrain_recipe_core::data::unset;
use isotrain_recipe_core::recipe::{OptimizerName, TimeUnit};

/// How a run is started, apart from its recipe.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct TrainOptions {
    /// Lets the run resume with another `train.shards`.
    pub reshard: bool,
    /// Lets the run resume on data that has changed.
    pub new_data: bool,
    /// The steps between audits: see [`Runner::audit_every`].
    pub audit_every: Option<u64>,
    /// See [`Runner::split_optimizer`].
    pub split_optimizer: bool,
    /// When `train.time_limit` began to count, if before this call.
    pub launched: Option<SystemTime>,
    /// Where this rank computes: see [`DeviceChoice::for_rank`](isotrain::DeviceChoice::for_rank).
    pub device: Device,
}

/// The scores of a finished run.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Trained {
    /// The last validation.
    pub validation: Option<Summary>,
    /// The best one, and the name of the value that decides it.
    pub best: Option<(String, Best)>,
}

/// Trains on this rank of `group`, in the folder `out`, from where an earlier start there got to.
pub fn train(
    recipe: &Recipe,
    group: &ProcessGroup,
    out: &Path,
    options: TrainOptions,
) -> Result<Trained> {
    group.host().setting_up(|| {
        let recipe = &recipe.agreed(group.host())?;
        with_task!(recipe, train_as(recipe, group, out, options))
    })
}

fn train_as<T: Task>(
    recipe: &Recipe,
    group: &ProcessGroup,
    out: &Path,
    options: TrainOptions,
) -> Result<Trained> {
    let Recipe { train: keys, val: val_keys, checkpoint, .. } = recipe;
    let stored = group.master_only(|| RunInfo::open(out, &[]).ok()).flatten();
    let resumes = has_checkpoint(out, group)? || group.host().is_joining();
    let stored_classes = stored.as_ref().filter(|_| resumes).map(|run| run.data_classes.clone());
    let mut data = match group.host().settle("classes", stored_classes)? {
        Some(classes) => Data::to_resume(recipe, &classes)?,
        None => Data::open(recipe)?,
    };
    let classes = data.model_classes()?;
    data.share_cache(group.host())?;
    let train = data.train_dataset()?;
    let input = recipe.input_shape(&train)?;
    data.check_batch_fits(input, group.world_size(), group.host().local_ranks().len())?;
    let info = RunInfo {
        folder: out.into(),
        recipe: recipe.clone(),
        classes,
        data_classes: data.splits.classes.clone(),
        held_out: data.held_out(),
        input,
        pinned_weights: None,
    };
    let mut run = Run { info, device: options.device };
    group.master_only(|| data.check_learnable(&run.classes)).transpose()?;
    // Or a later mistake on another rank could be reported first.
    group.barrier()?;
    let train = batches::<T>(&run, train, recipe.train_loading())?;
    let val = data.val_dataset()?.map(|val| val_loader::<T>(&run, val)).transpose()?;
    let net = run.wrap_model::<T>(group, true)?;
    group.master_only(|| announce(&run, group, &data));
    run.info.pinned_weights =
        group.master_only(|| StartingWeights::pin(recipe, stored, resumes)).transpose()?.flatten();
    let deferred = StartingWeights::load_or_defer(&run, &data, group, net.weights(), resumes)?;

    let length = keys
        .steps
        .map(Length::Steps)
        .or(keys.epochs.map(Length::Epochs))
        .ok_or_else(|| unset("train.epochs"))?;
    let stage = val_keys
        .every_steps
        .map_or(Stage::TrainEpochs(val_keys.every_epochs.unwrap_or(1)), Stage::TrainSteps);
    let limit = keys
        .time_limit
        .as_deref()
        .map(humantime::parse_duration)
        .transpose()
        .map_err(Error::other)?;
    let spent = options.launched.and_then(|launched| launched.elapsed().ok()).unwrap_or_default();
    let metadata = serde_json::json!({"classes": run.classes, "input": input, "recipe": recipe.to_toml().map_err(Error::other)?});
    // Text has no classes of its own, but its alphabet must stay as they would.
    let fixed_classes = if run.data_classes.is_empty() { &run.classes } else { &run.data_classes };
    let mut updates = T::phases().into_iter().map(|phase| update(recipe, phase));
    let first = updates.next().ok_or_else(|| Error::other("the task has no phase"))?;
    let runner = updates.fold(Runner::new(net, first, train, length), Runner::then_update);
    let mut runner = runner
        .workflow(&[stage, Stage::Validate])
        .work_dir(out)
        .metadata(metadata)
        .allow_reshard(options.reshard)
        .allow_new_data(options.new_data)
        .setting("classes", serde_json::json!(fixed_classes))
        .time_limit(limit.map(|limit| limit.saturating_sub(spent)))
        .checkpoint_every(checkpoint.every_steps)
        .keep_last(checkpoint.keep_last)
        .log_every(recipe.log.every_steps)
        .fingerprints(recipe.log.fingerprints)
        .audit_every(options.audit_every)
        .split_optimizer(options.split_optimizer)
        .hook(Record(run.clone()));
    runner =
        recipe.settings().iter().fold(runner, |runner, (key, value)| runner.setting(key, value));
    runner = deferred.into_iter().fold(runner, Runner::hook);
    runner = schedulers(recipe).fold(runner, Runner::hook);
    runner = keys.ema_decay.map(Ema::new).into_iter().fold(runner, Runner::hook);
    runner = T::add_hooks(runner, &run)?;
    if let Some((val, source)) = val.zip(data.splits.val) {
        let goal = Goal::by_name(recipe.metric())?;
        let stopping = val_keys.patience.map(|patience| {
            EarlyStopping::new(goal.clone(), patience).with_min_delta(val_keys.min_delta)
        });
        // Rank 0 writes the details before it shares the values, so that they cannot be lost with it.
        let score = move |outputs: &Outputs| {
            let Scored { values, details } = T::score(&run, &*source, outputs)?;
            details.write(&run.folder)?;
            Ok(values)
        };
        runner = stopping
            .into_iter()
            .fold(runner, Runner::hook)
            .validate_on(val)
            .metric(score)
            .keep_best(goal);
    }
    let finished = runner.run()?;
    Ok(Trained {
        validation: finished.validation,
        best: finished.best.map(|best| (recipe.metric().into(), best)),
    })
}

/// Only rank 0 has the folder.
fn has_checkpoint(folder: &Path, group: &ProcessGroup) -> Result<bool> {
    let saved = folder.join(CHECKPOINTS_FOLDER).read_dir();
    let mut has_one = [saved.is_ok_and(|mut saved| saved.next().is_some())];
    group.host().broadcast(&mut has_one, 0)?;
    Ok(has_one[0])
}

fn announce(run: &Run, group: &ProcessGroup, data: &Data) {
    let Run { info: RunInfo { recipe, classes, .. }, device } = run;
    data.announce();
    let samples = data.splits.train.len();
    if data.splits.val.is_none() && recipe.task() != TaskName::Generation {
        tracing::warn!("the data has no validation images, so nothing is validated");
    }
    if recipe.optimizer.name != OptimizerName::Sgd && recipe.optimizer.momentum != 0.0 {
        tracing::warn!("`optimizer.momentum` is for SGD alone: Adam takes `optimizer.betas`");
    }
    let (own, usual) = (&recipe.optimizer, Recipe::default().optimizer);
    if own.name == OptimizerName::Sgd && (own.betas, own.eps) != (usual.betas, usual.eps) {
        tracing::warn!("`optimizer.betas` and `optimizer.eps` are for Adam alone");
    }
    let names = classes
        .iter()
        .take(3)
        .map(|name| on_one_line(name))
        .chain((classes.len() > 3).then_some("…".into()));
    let labels = match recipe.task() {
        TaskName::Generation => String::new(),
        TaskName::TextRecognition => format!(" with {} different characters", classes.len() - 1),
        _ => format!(" in {} classes ({})", classes.len(), names.collect::<Vec<_>>().join(", ")),
    };
    let hosts = match group.host().hosts() {
        1 => String::new(),
        count => format!(" of {count} hosts"),
    };
    let device = if device.is_cpu() { String::new() } else { format!(", with {}", device.kind()) };
    tracing::info!(
        "{} on {samples} images{labels}: batch {} in {} on {}{hosts}{device}",
        recipe.model.name.map(|name| name.to_string()).unwrap_or_default(),
        recipe.train.batch_size,
        wording::count(recipe.shards().unwrap_or(group.host().default_shards()), "shard"),
        wording::count(group.world_size(), "rank"),
    );
}

fn update(Recipe { optimizer: keys, .. }: &Recipe, phase: Phase) -> Update {
    let all = if keys.decay_biases_and_norms {
        ParamGroups::new()
    } else {
        ParamGroups::new().no_decay_on_biases_and_norms()
    };
    let groups = keys
        .groups
        .iter()
        .fold(all, |groups, group| groups.scale(&group.prefix, group.lr_mult, group.decay_mult));
    let update = match keys.name {
        OptimizerName::Sgd => {
            let sgd = Sgd::new(keys.lr).with_momentum(keys.momentum).with_nesterov(keys.nesterov);
            Update::new(phase, sgd.with_weight_decay(keys.weight_decay).with_groups(groups))
        }
        name => {
            let adam = if name == OptimizerName::AdamW {
                Adam::adamw(keys.lr, 0.0)
            } else {
                Adam::new(keys.lr)
            };
            let adam = adam.with_betas(keys.betas[0], keys.betas[1]).with_eps(keys.eps);
            Update::new(phase, adam.with_weight_decay(keys.weight_decay).with_groups(groups))
        }
    };
    update.clip_value(keys.clip_value).clip_norm(keys.clip_norm)
}

fn schedulers(Recipe { schedule: keys, .. }: &Recipe) -> impl Iterator<Item = Scheduler> {
    let schedule = if keys.by == TimeUnit::Epoch { Schedule::by_epoch } else { Schedule::by_step };
    let lr = keys.lr.clone().or(keys.warmup.map(|_| Curve::Constant));
    let lr = lr.map(|curve| Scheduler::lr(schedule(curve).with_warmup(keys.warmup)));
    lr.into_iter().chain(keys.momentum.clone().map(|curve| Scheduler::momentum(schedule(curve))))
}

/// Writes what a run's folder needs to be understood later.
struct Record(Run);

impl Hook for Record {
    fn waits_for_steps(&self) -> bool {
        false
    }

    fn before_run(&mut self, run: &mut RunState) -> Result<()> {
        Ok(run.group().master_only(|| self.0.write()).unwrap_or(Ok(()))?)
    }
}
