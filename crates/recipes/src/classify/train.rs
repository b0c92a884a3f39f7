use std::path::Path;
use std::time::SystemTime;

use isotrain::checkpoint::Best;
use isotrain::hooks::{EarlyStopping, Ema, Scheduler};
use isotrain::metrics::Goal;
use isotrain::{
    Adam, Curve, Error, Hook, Length, ParamGroups, ProcessGroup, Result, RunState, Runner,
    Schedule, Sgd, Stage, Summary, Update,
};

use super::Details;
use super::parts::{class_names, images, input_shape, metrics, val_loader};
use crate::data::unset;
use crate::recipe::{OptimizerName, TimeUnit};
use crate::weights::StartingWeights;
use crate::{Data, Recipe, Run};

/// How a run is started, apart from its recipe.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct TrainOptions {
    /// Lets the run resume with another `train.shards`.
    pub reshard: bool,
    /// Lets the run resume on data that has changed.
    pub new_data: bool,
    /// When `train.time_limit` began to count, if before this call.
    pub launched: Option<SystemTime>,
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
    let Recipe { train: keys, val: val_keys, checkpoint, .. } = recipe;
    let mut data = Data::open(recipe)?;
    let classes = class_names(recipe, &data)?;
    data.share_cache(group)?;
    let train = data.train_dataset()?;
    let input = input_shape(&train, recipe.data.on_error)?;
    let run = Run {
        folder: out.into(),
        recipe: recipe.clone(),
        classes,
        data_classes: data.splits.classes.clone(),
        held_out: data.held_out(),
        input,
    };
    let train = images(&run, train, recipe.train_loading())?;
    let val = data.val_dataset()?.map(|val| val_loader(&run, val)).transpose()?;
    if val.is_none()
        && (val_keys.patience.is_some()
            || matches!(recipe.schedule.lr, Some(Curve::Plateau { .. })))
    {
        return Err(Error::Setting(
            "`val.patience` and a plateau schedule need validation images, and the data has none"
                .into(),
        ));
    }
    let net = run.wrap_model(group, true)?;
    group.master_only(|| announce(&run, group, &data));
    let deferred = StartingWeights::load_or_defer(&run, group, net.weights())?;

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
    let mut runner = Runner::new(net, update(recipe), train, length)
        .workflow(&[stage, Stage::Validate])
        .work_dir(out)
        .metadata(metadata)
        .allow_reshard(options.reshard)
        .allow_new_data(options.new_data)
        .setting("classes", serde_json::json!(run.data_classes))
        .time_limit(limit.map(|limit| limit.saturating_sub(spent)))
        .checkpoint_every(checkpoint.every_steps)
        .keep_last(checkpoint.keep_last)
        .log_every(recipe.log.every_steps)
        .hook(Record(run));
    runner =
        recipe.settings().iter().fold(runner, |runner, (key, value)| runner.setting(key, value));
    runner = deferred.into_iter().fold(runner, Runner::hook);
    runner = schedulers(recipe).fold(runner, Runner::hook);
    runner = keys.ema_decay.map(Ema::new).into_iter().fold(runner, Runner::hook);
    if let Some(val) = val {
        let goal = Goal::by_name(&val_keys.metric);
        let stopping = val_keys.patience.map(|patience| {
            EarlyStopping::new(goal.clone(), patience).with_min_delta(val_keys.min_delta)
        });
        runner = stopping
            .into_iter()
            .fold(runner, Runner::hook)
            .validate_on(val)
            .metric(metrics(recipe))
            .keep_best(goal);
    }
    let finished = runner.run()?;
    Ok(Trained {
        validation: finished.validation,
        best: finished.best.map(|best| (val_keys.metric.clone(), best)),
    })
}

fn announce(Run { recipe, classes, .. }: &Run, group: &ProcessGroup, data: &Data) {
    data.announce();
    let samples = data.splits.train.len();
    if data.splits.val.is_none() {
        tracing::warn!("the data has no validation images, so nothing is validated");
    }
    if recipe.optimizer.name != OptimizerName::Sgd && recipe.optimizer.momentum != 0.0 {
        tracing::warn!("`optimizer.momentum` is for SGD alone: Adam takes `optimizer.betas`");
    }
    let names =
        classes.iter().take(3).map(String::as_str).chain((classes.len() > 3).then_some("…"));
    tracing::info!(
        "{} on {samples} images in {} classes ({}): batch {} in {} shard(s) on {} rank(s)",
        recipe.model.name.map(|name| format!("{name:?}")).unwrap_or_default(),
        classes.len(),
        names.collect::<Vec<_>>().join(", "),
        recipe.train.batch_size,
        recipe.shards().unwrap_or(group.world_size()),
        group.world_size(),
    );
}

fn update(Recipe { optimizer: keys, .. }: &Recipe) -> Update {
    let all = if keys.decay_biases_and_norms {
        ParamGroups::new()
    } else {
        ParamGroups::new().no_decay_on_biases_and_norms()
    };
    let groups = keys
        .groups
        .iter()
        .fold(all, |groups, group| groups.scale(&group.prefix, group.lr_mult, group.decay_mult));
    let update: Update = match keys.name {
        OptimizerName::Sgd => {
            let sgd = Sgd::new(keys.lr).with_momentum(keys.momentum).with_nesterov(keys.nesterov);
            sgd.with_weight_decay(keys.weight_decay).with_groups(groups).into()
        }
        name => {
            let adam = if name == OptimizerName::AdamW {
                Adam::adamw(keys.lr, 0.0)
            } else {
                Adam::new(keys.lr)
            };
            let adam = adam.with_betas(keys.betas[0], keys.betas[1]).with_eps(keys.eps);
            adam.with_weight_decay(keys.weight_decay).with_groups(groups).into()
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
    fn before_run(&mut self, run: &mut RunState) -> Result<()> {
        run.group().master_only(|| self.0.write()).unwrap_or(Ok(()))
    }

    fn after_val_epoch(&mut self, run: &mut RunState) -> Result<()> {
        let write = || Details::of(run.val_outputs(), &self.0.classes)?.write(&self.0.folder);
        run.group().master_only(write).unwrap_or(Ok(()))
    }
}
