//! The rules on a recipe's values that their types do not express.

use std::fmt::Debug;
use std::ops::RangeInclusive;

use super::Recipe;
use super::error::KeyProblem;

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
        self.check_data()?;
        self.check_training()?;
        require(self.log.every_steps > 0, "log.every_steps", "must be at least 1")
    }

    fn check_data(&self) -> Checked {
        let data = &self.data;
        set("data.root", data.root.is_some(), "FOLDER")?;
        if let Some(root) = &data.root {
            require(
                root.is_dir(),
                "data.root",
                format!("is {}, which is not a folder", root.display()),
            )?;
        }
        within("data.size", data.size, 1..=8192)?;
        within("data.workers", data.workers, 0..=256)?;
        for (key, values) in [("data.mean", &data.mean), ("data.std", &data.std)] {
            let sound =
                matches!(values.len(), 1 | 3) && values.iter().all(|value| value.is_finite());
            require(sound, key, format!("must be a list of 1 or 3 numbers, not {values:?}"))?;
        }
        require(data.std.iter().all(|&std| std > 0.0), "data.std", "must be above 0")?;
        for (key, transforms) in [
            ("data.train_transforms", &data.train_transforms),
            ("data.val_transforms", &data.val_transforms),
        ] {
            for (index, transform) in transforms.iter().enumerate() {
                transform.build(data.size).map_err(|problem| {
                    KeyProblem::new(key, format!("`{key}[{index}]`: {problem}"))
                })?;
            }
        }
        let uses_size =
            data.train_transforms.iter().any(|transform| transform.build(None).is_err());
        let rule = "has no effect, since `data.train_transforms` has no resize or crop";
        require(data.size.is_none() || uses_size, "data.size", rule)
    }

    fn check_training(&self) -> Checked {
        let (train, optimizer) = (&self.train, &self.optimizer);
        set("train.epochs", train.epochs.or(train.steps).is_some(), "10")?;
        require(
            train.epochs.and(train.steps).is_none(),
            "train.steps",
            "and `train.epochs` are both set: keep one",
        )?;
        require(train.epochs != Some(0), "train.epochs", "must be at least 1")?;
        require(train.steps != Some(0), "train.steps", "must be at least 1")?;
        require(train.batch_size > 0, "train.batch_size", "must be at least 1")?;
        within("train.shards", train.shards, 1..=isotrain::Shards::MAX)?;
        within("train.threads", train.threads, 1..=1024)?;
        for (key, value) in
            [("optimizer.lr", optimizer.lr), ("optimizer.weight_decay", optimizer.weight_decay)]
        {
            require(
                value >= 0.0 && (value as f32).is_finite(),
                key,
                format!("must be a finite number, 0 or more, not {value:?}"),
            )?;
        }
        within("optimizer.momentum", optimizer.momentum, 0.0..=1.0)?;
        require(
            !optimizer.nesterov || optimizer.momentum > 0.0,
            "optimizer.nesterov",
            "needs an `optimizer.momentum` above 0",
        )
    }
}
