//! What makes a run the run that it is, and so must be unchanged for it to resume.
//!
//! An [`Identity`] holds keys and JSON values, which `docs/checkpoints.md` lists. Their names are
//! part of the format. The words in which `compare` shows them are not, and may change. To add a
//! key, leave it out at its default, so that stored runs still match.
//!
//! Version 1 held sentences. `v1` writes an identity in those, to compare it with such a run.

mod compare;
mod v1;

use std::collections::BTreeMap;

pub use compare::AllowedChanges;
use isotrain_data::{Loader, Order};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
pub use v1::{hook_sentence, optimizer_sentence};

use crate::agreement::Description;
use crate::{Goal, files, fingerprint};

const VERSION: u64 = 2;

/// Settings by key.
pub type Keys = BTreeMap<String, Value>;

/// Everything that decides a run's result.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    #[serde(default = "first_version")]
    version: u64,
    pub(crate) shards: usize,
    pub(crate) steps: u64,
    /// The user's own, or a recipe's, by the user's names.
    settings: Description,
    /// What the loop sees for itself.
    engine: Keys,
    data: Keys,
    /// The model of device, unless it is the CPU.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    device: Option<String>,
}

/// Version 1 has no `version` key.
fn first_version() -> u64 {
    1
}

/// A float as JSON, which has only strings for those that are not finite.
pub fn number(value: f64) -> Value {
    if value.is_finite() { value.into() } else { value.to_string().into() }
}

/// The settings of an optimizer or a hook that is known only by its own description.
pub fn described(description: &str) -> Value {
    json!({"description": description})
}

/// What a phase does with its gradient.
#[derive(Debug, Clone, Deserialize)]
pub struct UpdateSettings {
    /// The phase's name.
    pub phase: String,
    /// The optimizer's settings: a JSON object.
    pub optimizer: Value,
    /// The prefixes of the parameters that it trains, unless it trains all.
    pub trains: Option<Vec<String>>,
    /// The limit on each element of the gradient.
    pub clip_value: Option<f64>,
    /// The limit on the gradient's norm.
    pub clip_norm: Option<f64>,
}

/// The data of a loader, and the order in which it comes.
pub fn data_settings<B: Send + 'static>(loader: &Loader<B>) -> Value {
    let mut settings = json!({
        "samples": loader.samples(),
        "fingerprint": format!("{:x}", loader.fingerprint()),
        "batches": loader.steps_per_epoch(),
        "batch_size": loader.options().batch_size,
    });
    let (order, strata) = match loader.order() {
        Order::InOrder => ("sequential", None),
        Order::Shuffled => ("shuffled", None),
        Order::Permuted => ("permuted", None),
        Order::Grouped { groups_hash } => ("grouped", Some(groups_hash)),
        Order::Balanced { classes_hash } => ("balanced", Some(classes_hash)),
    };
    settings["order"] = order.into();
    if order != "sequential" {
        settings["seed"] = loader.options().seed.into();
    }
    if let Some(hash) = strata {
        settings["strata"] = format!("{hash:x}").into();
    }
    settings
}

impl Identity {
    /// `engine` is from [`StepControl::settings`](crate::step::StepControl::settings).
    pub fn new(
        shards: usize,
        steps: u64,
        settings: Description,
        engine: Keys,
        device: Option<String>,
    ) -> Self {
        Self { version: VERSION, shards, steps, settings, engine, data: Keys::new(), device }
    }

    /// Adds the [`data_settings`] of training, and those of any validation.
    pub fn set_data(&mut self, train: Value, val: Option<Value>) {
        self.data = Keys::from([("train".into(), train)]);
        self.data.extend(val.map(|val| ("val".into(), val)));
    }

    /// Adds the [`data_settings`] of one of several validation sets.
    pub fn add_named_validation(&mut self, name: &str, settings: Value) {
        self.data.insert(format!("val.{name}"), settings);
    }

    /// Records that `steps` are epochs, since those are of unknown length.
    pub fn count_epochs(&mut self) {
        self.engine.insert("length_in".into(), "epochs".into());
    }

    fn unit(&self) -> &'static str {
        if self.engine.contains_key("length_in") { "epochs" } else { "steps" }
    }

    /// The run's length, unless that is in epochs.
    pub(crate) fn last_step(&self) -> Option<u64> {
        (self.unit() == "steps").then_some(self.steps)
    }

    pub(crate) fn kind_of_device(&self) -> &str {
        self.device.as_deref().and_then(|model| model.split(' ').next()).unwrap_or("cpu")
    }

    pub(crate) fn hash(&self) -> crate::Result<String> {
        Ok(fingerprint::spelled(fingerprint::hash(&files::to_json(self)?, 0)))
    }

    /// The seed of the steps.
    pub fn seed(&self) -> Option<u64> {
        let seed = self.engine.get("seed")?;
        seed.as_u64().or_else(|| seed.as_str()?.parse().ok())
    }

    /// True if an epoch's order of the training data is a shuffled list.
    pub fn shuffles_a_list(&self) -> bool {
        self.version == 1 || self.data.get("train").is_some_and(|data| data["order"] == "shuffled")
    }

    /// For each of torch's schedulers, whether it is stepped once an epoch.
    pub fn schedulers_by_epoch(&self) -> Vec<bool> {
        let by_epoch = |number: usize| match self.version {
            1 => {
                Some(self.settings.get(&format!("scheduler {number}"))?.contains(" by epoch with"))
            }
            _ => Some(self.engine.get(&format!("scheduler.{number}"))?["by"] == "epoch"),
        };
        (1..).map_while(by_epoch).collect()
    }

    /// Adds a phase's update.
    pub fn add_update(&mut self, update: UpdateSettings) {
        let UpdateSettings { phase, mut optimizer, trains, clip_value, clip_norm } = update;
        let own = [
            ("trains", trains.map(Value::from)),
            ("clip_value", clip_value.map(number)),
            ("clip_norm", clip_norm.map(number)),
        ];
        if let Some(fields) = optimizer.as_object_mut() {
            fields.extend(own.into_iter().filter_map(|(key, value)| Some((key.into(), value?))));
        }
        self.engine.insert(format!("optimizer.{phase}"), optimizer);
    }

    /// Adds the settings of the next hook that has any.
    pub fn add_hook(&mut self, settings: Value) {
        self.add_numbered("hook", settings);
    }

    /// Adds the settings of the next scheduler of torch's.
    pub fn add_torch_scheduler(&mut self, settings: Value) {
        self.add_numbered("scheduler", settings);
    }

    fn add_numbered(&mut self, kind: &str, settings: Value) {
        let prefix = format!("{kind}.");
        let earlier = self.engine.keys().filter(|key| key.starts_with(&prefix)).count();
        self.engine.insert(format!("{prefix}{}", earlier + 1), settings);
    }

    /// Records that another program has trained the first so many steps.
    pub fn set_start_after(&mut self, steps: u64) {
        self.engine.insert("start_after".into(), steps.into());
    }

    pub(crate) fn set_goal(&mut self, goal: &Goal) {
        self.engine.insert("keep_best".into(), goal.settings());
    }
}
