//! The rules on a recipe's values that their types do not express.

use std::fmt::Debug;
use std::ops::RangeInclusive;

use isotrain_core::schedule::{Curve, HIGHEST_RATE, Schedule};
use isotrain_data::images::{SourceOptions, Split};

use super::error::KeyProblem;
use super::{ModelName, OptimizerName, Recipe, SamplerName, Step, TaskName, TransformSpec};
use crate::data::Generated;

type Checked = Result<(), KeyProblem>;

fn require(holds: bool, key: &str, rule: impl std::fmt::Display) -> Checked {
    if holds { Ok(()) } else { Err(KeyProblem::new(key, format!("`{key}` {rule}"))) }
}

fn within<T: PartialOrd + Debug>(
    key: &str,
    value: impl Into<Option<T>>,
    range: RangeInclusive<T>,
) -> Checked {
    let Some(value) = value.into() else { return Ok(()) };
    require(
        range.contains(&value),
        key,
        format!("must be from {:?} to {:?}, not {value:?}", range.start(), range.end()),
    )
}

fn set(key: &str, is_set: bool, example: &str) -> Checked {
    require(
        is_set,
        key,
        format!("is not set\nhint: add it to the recipe, or pass --set {key}={example}"),
    )
}

impl Recipe {
    pub(super) fn check(&self) -> Checked {
        set("model.name", self.model.name.is_some(), "resnet18")?;
        let has_norms = self.model.name.is_some_and(ModelName::has_batch_norm);
        require(
            has_norms || !self.model.sync_batch_norm,
            "model.sync_batch_norm",
            "needs a model with batch norm",
        )?;
        self.check_keys_apply()?;
        self.check_gan()?;
        self.check_data()?;
        self.check_training()?;
        self.check_optimizer()?;
        self.check_counts()
    }

    pub(super) fn check_data_paths(&self) -> Checked {
        set("data.root", self.data.root.is_some(), "FOLDER")?;
        for (key, path) in self.data_paths() {
            if let Some(path) = path {
                let generated = Generated::named(path)
                    .map_err(|problem| KeyProblem::new(key, format!("`{key}`: {problem}")))?;
                require(
                    generated.is_some() || path.exists(),
                    key,
                    format!("is {}, which does not exist", path.display()),
                )?;
            }
        }
        Ok(())
    }

    /// A key that the task would ignore is surely a mistake.
    fn check_keys_apply(&self) -> Checked {
        let task = self.task();
        let (values, defaults) = (self.values(), Self::default().values());
        values.iter().try_for_each(|(key, value)| {
            let is_ignored = task.ignored_keys().iter().any(|start| key.starts_with(start));
            require(
                !is_ignored || defaults[key] == *value,
                key,
                format!("does not apply to {task}"),
            )
        })
    }

    fn check_gan(&self) -> Checked {
        let Self { gan, data, train, .. } = self;
        if self.task() != TaskName::Generation {
            return Ok(());
        }
        within("gan.latent_size", gan.latent_size, 1..=4096)?;
        not_negative("gan.r1_gamma", gan.r1_gamma)?;
        within("gan.r1_every", gan.r1_every, 1..=1000)?;
        within("gan.group_size", gan.group_size, 1..=65_536)?;
        within("gan.sync_groups", gan.sync_groups, 0..=1 << 24)?;
        for (key, values) in [("data.mean", &data.mean), ("data.std", &data.std)] {
            let rule = "must be [0.5] for a GAN, whose pixels go from -1 to 1";
            require(values.iter().all(|&value| value == 0.5), key, rule)?;
        }
        let rule = "must be at least `train.shards` for a GAN";
        require(train.shards <= Some(train.batch_size), "train.batch_size", rule)
    }

    fn check_counts(&self) -> Checked {
        let Self { train, val, checkpoint, .. } = self;
        let both = |first: &str| format!("and `{first}` are both set: keep one");
        set("train.epochs", train.epochs.or(train.steps).is_some(), "10")?;
        require(train.epochs.and(train.steps).is_none(), "train.steps", both("train.epochs"))?;
        require(
            val.every_epochs.and(val.every_steps).is_none(),
            "val.every_steps",
            both("val.every_epochs"),
        )?;
        let counts = [
            ("train.epochs", train.epochs),
            ("train.steps", train.steps),
            ("val.every_epochs", val.every_epochs),
            ("val.every_steps", val.every_steps),
            ("val.patience", val.patience),
            ("val.top_k", val.top_k.iter().min().map(|&k| k as u64)),
            ("checkpoint.every_steps", checkpoint.every_steps),
            ("checkpoint.keep_last", Some(checkpoint.keep_last as u64)),
            ("log.every_steps", Some(self.log.every_steps)),
        ];
        counts
            .into_iter()
            .try_for_each(|(key, count)| require(count != Some(0), key, "must be at least 1"))
    }

    pub(super) fn check_data(&self) -> Checked {
        let data = &self.data;
        within("data.size", data.size, 1..=8192)?;
        within("data.workers", data.workers, 0..=256)?;
        for (key, values) in [("data.mean", &data.mean), ("data.std", &data.std)] {
            let sound =
                matches!(values.len(), 1 | 3) && values.iter().all(|value| value.is_finite());
            require(sound, key, format!("must be a list of 1 or 3 numbers, not {values:?}"))?;
        }
        require(data.std.iter().all(|&std| std > 0.0), "data.std", "must be above 0")?;
        within("train.shards", self.train.shards, 1..=isotrain_comm::Shards::MAX)?;
        require(self.train.batch_size > 0, "train.batch_size", "must be at least 1")?;
        require(
            (0.0..1.0).contains(&data.val_share),
            "data.val_share",
            "must be from 0 to below 1",
        )?;
        let mut options = SourceOptions::default();
        options.encoding.clone_from(&data.encoding);
        options.check().map_err(|problem| {
            KeyProblem::new("data.encoding", format!("`data.encoding`: {problem}"))
        })?;
        require(data.val_split != Split::Train, "data.val_split", "must be val or test")?;
        let rule = "must be true, false or a size with its unit, such as \"4 GB\"";
        require(data.cache.bytes().is_some(), "data.cache", rule)?;
        let (batch, shards) = (self.train.batch_size, self.train.shards.unwrap_or(1));
        require(
            data.sampler != SamplerName::Group || batch.is_multiple_of(shards),
            "train.batch_size",
            format!(
                "must be a multiple of `train.shards` for the group sampler: {batch} is not of {shards}"
            ),
        )?;
        self.check_transforms()
    }

    fn check_transforms(&self) -> Checked {
        let data = &self.data;
        for (key, transforms) in [
            ("data.train_transforms", &data.train_transforms),
            ("data.val_transforms", &data.val_transforms),
        ] {
            let mut after_mix = false;
            for (index, transform) in transforms.iter().enumerate() {
                let wrong =
                    |problem: &str| KeyProblem::new(key, format!("`{key}[{index}]`: {problem}"));
                match transform.build(data).map_err(|problem| wrong(&problem))? {
                    Step::Mix(_) if key == "data.val_transforms" => {
                        return Err(wrong("mixup and cutmix are for training"));
                    }
                    Step::Mix(_) if self.task() == TaskName::TextRecognition => {
                        return Err(wrong("mixup and cutmix need classes or boxes, not text"));
                    }
                    Step::Mix(_) => after_mix = true,
                    Step::Sample(_) if after_mix => {
                        return Err(wrong("mixup and cutmix must come last"));
                    }
                    Step::Sample(_) => {}
                }
            }
        }
        let resizes = data.train_transforms.iter().any(TransformSpec::sets_size);
        let rule = "has no effect, since `data.train_transforms` has no resize or crop";
        require(data.size.is_none() || resizes, "data.size", rule)
    }

    fn check_training(&self) -> Checked {
        let Self { train, loss, val, .. } = self;
        within("train.threads", train.threads, 1..=1024)?;
        within("train.ema_decay", train.ema_decay, 0.0..=1.0)?;
        let is_time =
            train.time_limit.as_deref().is_none_or(|text| humantime::parse_duration(text).is_ok());
        require(
            is_time,
            "train.time_limit",
            "must be a time with units, such as \"90s\" or \"3h 30m\"",
        )?;
        within("loss.label_smoothing", loss.label_smoothing, 0.0..=1.0)?;
        loss.class_weights
            .iter()
            .flatten()
            .try_for_each(|&weight| not_negative("loss.class_weights", weight))?;
        let has_weight = loss
            .class_weights
            .as_ref()
            .is_none_or(|all| all.iter().any(|&weight| weight as f32 > 0.0));
        require(has_weight, "loss.class_weights", "must have a value above 0")?;
        not_negative("val.min_delta", val.min_delta)?;
        self.check_metric("val.metric", self.metric())
    }

    fn check_metric(&self, key: &str, metric: &str) -> Checked {
        let mut known = Vec::from_iter(self.task().metrics().iter().map(|name| name.to_string()));
        known.extend(self.val.top_k.iter().map(|k| format!("top{k}")));
        require(
            known.iter().any(|name| name == metric),
            key,
            format!("must name one of {}, not `{metric}`", known.join(", ")),
        )
    }

    fn check_optimizer(&self) -> Checked {
        let Self { optimizer, schedule, .. } = self;
        not_negative("optimizer.lr", optimizer.lr)?;
        not_negative("optimizer.weight_decay", optimizer.weight_decay)?;
        within("optimizer.momentum", optimizer.momentum, 0.0..=1.0)?;
        require(
            !optimizer.nesterov || optimizer.momentum > 0.0,
            "optimizer.nesterov",
            "needs an `optimizer.momentum` above 0",
        )?;
        require(
            optimizer.betas.iter().all(|beta| (0.0..1.0).contains(beta)),
            "optimizer.betas",
            "must be from 0 to below 1",
        )?;
        for (key, value) in [
            ("optimizer.eps", Some(optimizer.eps)),
            ("optimizer.clip_norm", optimizer.clip_norm),
            ("optimizer.clip_value", optimizer.clip_value),
        ] {
            require(
                value.is_none_or(|value| (value as f32).is_normal() && value > 0.0),
                key,
                "must be a finite number above 0",
            )?;
        }
        let mut multipliers =
            optimizer.groups.iter().flat_map(|group| [group.lr_mult, group.decay_mult]);
        multipliers.try_for_each(|multiplier| not_negative("optimizer.groups", multiplier))?;
        within("optimizer.lr", optimizer.lr, 0.0..=HIGHEST_RATE)?;
        let is_in_range = optimizer.groups.iter().all(|group| {
            (optimizer.lr * group.lr_mult).max(optimizer.weight_decay * group.decay_mult)
                <= HIGHEST_RATE
        });
        require(
            is_in_range,
            "optimizer.groups",
            format!("must keep rates and decays below {HIGHEST_RATE:e}"),
        )?;

        let sound = |key: &str, schedule: Schedule| {
            schedule.check().map_err(|problem| KeyProblem::new(key, format!("`{key}`: {problem}")))
        };
        sound("schedule.warmup", Schedule::by_step(Curve::Constant).with_warmup(schedule.warmup))?;
        for (key, curve) in
            [("schedule.lr", &schedule.lr), ("schedule.momentum", &schedule.momentum)]
        {
            sound(key, Schedule::by_step(curve.clone().unwrap_or_default()))?;
            if let Some(Curve::Plateau { metric, .. }) = curve {
                self.check_metric(key, metric)?;
            }
        }
        if let Some(curve) = &schedule.momentum {
            let initial = if optimizer.name == OptimizerName::Sgd {
                optimizer.momentum
            } else {
                optimizer.betas[0]
            };
            let multiples =
                (0..1000).map(|step| Schedule::by_step(curve.clone()).multiple(step, 1, 1000));
            let highest = initial * multiples.fold(0.0, f64::max);
            require(
                highest < 1.0,
                "schedule.momentum",
                format!("takes the momentum to {highest:.4}, which must stay below 1"),
            )?;
        }
        Ok(())
    }
}

fn not_negative(key: &str, value: f64) -> Checked {
    require(
        value >= 0.0 && (value as f32).is_finite(),
        key,
        format!("must be a finite number, 0 or more, not {value:?}"),
    )
}
