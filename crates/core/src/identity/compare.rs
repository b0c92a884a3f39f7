//! Compares identities, and puts their differences into words.

use std::collections::BTreeSet;
use std::path::Path;

use isotrain_comm::wording::{count, hint_for};
use serde_json::Value;

use super::{Identity, Keys, VERSION, v1};
use crate::agreement::{Description, MISSING, differences};
use crate::{Error, Result, notice};

/// Changes that the user has accepted, although they change the run's bits.
#[derive(Debug, Clone, Copy, Default)]
pub struct AllowedChanges {
    /// Another number of shards.
    pub reshard: bool,
    /// Other data.
    pub new_data: bool,
}

/// What messages call a key.
fn label(key: &str) -> String {
    match (key, key.split_once('.')) {
        ("train", _) => "training data".into(),
        ("val", _) => "validation data".into(),
        ("frozen_parameters", _) => "frozen parameters".into(),
        (_, Some(("optimizer", phase))) => format!("optimizer of {phase}"),
        (_, Some(("val", name))) => format!("validation data {name}"),
        (_, Some((kind, number))) => format!("{kind} {number}"),
        _ => key.into(),
    }
}

fn show_nested(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => {
            format!("[{}]", Vec::from_iter(items.iter().map(show_nested)).join(", "))
        }
        Value::Object(fields) => {
            let fields = fields.iter().map(|(key, value)| format!("{key}: {}", show_nested(value)));
            format!("{{{}}}", Vec::from_iter(fields).join(", "))
        }
        other => other.to_string(),
    }
}

/// An object without the fields that `other` has too. Any other value stays whole.
fn unshared(value: &Value, other: Option<&Value>) -> Value {
    let (Value::Object(fields), Some(other)) = (value, other) else { return value.clone() };
    let own = fields.iter().filter(|(key, value)| other.get(key) != Some(value));
    own.map(|(key, value)| (key.clone(), value.clone())).collect()
}

/// `value` in words, without the fields that it shares with `other`.
fn show(value: Option<&Value>, other: Option<&Value>) -> String {
    let Some(Value::Object(fields)) = value else {
        return value.map_or(MISSING.into(), show_nested);
    };
    let of_other = |key: &str| other.and_then(|other| other.get(key));
    let changed =
        (fields.iter().filter(|(key, value)| of_other(key) != Some(value))).map(|(key, value)| {
            match key.as_str() {
                "samples" | "batches" | "tensors" => format!("{value} {key}"),
                _ => format!("{key} {}", show_nested(&unshared(value, of_other(key)))),
            }
        });
    let keys_of_other = other.and_then(Value::as_object).into_iter().flat_map(|other| other.keys());
    let lacking =
        keys_of_other.filter(|key| !fields.contains_key(*key)).map(|key| format!("no {key}"));
    Vec::from_iter(changed.chain(lacking)).join(", ")
}

fn lines(differences: Vec<[String; 3]>) -> String {
    let line =
        |[name, before, now]: [String; 3]| format!("\n  `{name}` was {before}, and is now {now}");
    differences.into_iter().map(line).collect()
}

/// A torch scheduler's settings, without what the version of torch decides: whether a default is
/// `0` or `0.0`, and a key that only repeats `min_lrs`.
fn normalize_scheduler_settings(settings: &Value) -> Value {
    match settings {
        Value::String(text) => text.strip_suffix(".0").unwrap_or(text).into(),
        Value::Array(items) => items.iter().map(normalize_scheduler_settings).collect(),
        Value::Object(fields) => (fields.iter().filter(|(key, _)| *key != "default_min_lr"))
            .map(|(key, value)| (key.clone(), normalize_scheduler_settings(value)))
            .collect(),
        other => other.clone(),
    }
}

/// The name and both values of each key that differs.
fn unlike_keys(before: &Keys, now: &Keys) -> Vec<[String; 3]> {
    let keys = BTreeSet::from_iter(before.keys().chain(now.keys()));
    let entry = |of: &Keys, key: &String| {
        of.get(key).map(if key.starts_with("scheduler.") {
            normalize_scheduler_settings
        } else {
            Value::clone
        })
    };
    let entries = keys.into_iter().map(|key| (key, entry(before, key), entry(now, key)));
    entries
        .filter(|(_, before, now)| before != now)
        .map(|(key, before, now)| {
            let (before, now) = (before.as_ref(), now.as_ref());
            [label(key), show(before, now), show(now, before)]
        })
        .collect()
}

/// The same for the user's settings, which leave out their defaults.
fn unlike_settings(before: &Description, now: &Description) -> Vec<[String; 3]> {
    let word = |entry| if entry == MISSING { "at its default" } else { entry };
    let changes = differences(before, now).into_iter();
    changes.map(|(name, before, now)| [name, word(before), word(now)].map(String::from)).collect()
}

impl Identity {
    /// Everything on which the ranks of a job must agree.
    pub(crate) fn description(&self) -> Description {
        let keys = self.engine.iter().chain(&self.data);
        let mut description =
            Description::from_iter(keys.map(|(key, value)| (label(key), show(Some(value), None))));
        description.extend(self.settings.clone());
        description.insert("length".into(), format!("{} {}", self.steps, self.unit()));
        description
    }

    /// Each setting in which two runs differ, with its value in both.
    pub(crate) fn differences(&self, other: &Self) -> Vec<[String; 3]> {
        let [first, second] = match (self.version, other.version) {
            (1, VERSION) => [self.clone(), v1::rewrite(other)],
            (VERSION, 1) => [v1::rewrite(self), other.clone()],
            _ => [self.clone(), other.clone()],
        };
        let plain = |run: &Self| {
            let mut plain = run.settings.clone();
            plain.insert("length".into(), format!("{} {}", run.steps, run.unit()));
            plain.insert("shards".into(), run.shards.to_string());
            plain.insert("device".into(), run.device.clone().unwrap_or("cpu".into()));
            plain
        };
        let mut unlike = unlike_settings(&plain(&first), &plain(&second));
        // A recipe's `seed` is both a setting and a key of the engine.
        let mut keys = unlike_keys(&first.engine, &second.engine);
        keys.retain(|key| !unlike.contains(key));
        unlike.extend(keys.into_iter().chain(unlike_keys(&first.data, &second.data)));
        unlike
    }

    /// Fails unless this is the `earlier` run in `folder`, but for changes that are allowed.
    ///
    /// Returns whether its shards or its data have changed.
    pub(crate) fn check_same_run(
        &self,
        earlier: &Self,
        folder: &Path,
        allowed: AllowedChanges,
    ) -> Result<bool> {
        let refuse = |what: String, hint: &str| {
            Err(Error::Setting(format!("{} holds {what}\nhint: {hint}", folder.display())))
        };
        let current = match earlier.version {
            1 => &v1::rewrite(self),
            VERSION => self,
            version => {
                let what = format!("a run whose identity is of version {version}");
                return refuse(what, "a later isotrain wrote it, and is needed to resume it");
            }
        };
        let undo = "undo the change to resume it, or choose another folder";
        // A setting is in the user's own words, and usually explains the engine's differences.
        let changes = [
            lines(unlike_settings(&earlier.settings, &current.settings)),
            lines(unlike_keys(&earlier.engine, &current.engine)),
        ];
        if let Some(lines) = changes.iter().find(|lines| !lines.is_empty()) {
            return refuse(format!("a different run:{lines}"), undo);
        }
        let anyway = |option: &str| {
            format!(
                "pass {option} to resume anyway. The weights will differ from an uninterrupted run's"
            )
        };
        let new_data = lines(unlike_keys(&earlier.data, &current.data));
        if !new_data.is_empty() && !allowed.new_data {
            let option =
                hint_for("--new-data (the runner's allow_new_data)", "allow_new_data=True");
            let hint = format!("choose another folder, or {}", anyway(option));
            return refuse(format!("a run on other data:{new_data}"), &hint);
        }
        let is_resharded = earlier.shards != self.shards;
        if is_resharded && !allowed.reshard {
            let what = format!(
                "a run of {}, and `{}` is now {}",
                count(earlier.shards, "shard"),
                hint_for("train.shards", "shards"),
                self.shards
            );
            let option = hint_for("--reshard (the runner's allow_reshard)", "allow_reshard=True");
            return refuse(what, &anyway(option));
        }
        if self.steps < earlier.steps && new_data.is_empty() {
            let (before, now) = (earlier.steps, self.steps);
            return refuse(
                format!("a run of {before} {}, which cannot be shortened to {now}", self.unit()),
                undo,
            );
        }
        Ok(is_resharded || !new_data.is_empty())
    }

    /// The same, and says what the changes mean for the run's bits.
    pub(crate) fn may_continue(
        &self,
        earlier: &Self,
        folder: &Path,
        allowed: AllowedChanges,
    ) -> Result<()> {
        if self.check_same_run(earlier, folder, allowed)? {
            notice::warn(
                "resuming with other shards or data: the bits will differ from an uninterrupted run's",
            );
        }
        if self.device != earlier.device {
            let [before, now] = [earlier, self].map(|run| run.device.as_deref().unwrap_or("cpu"));
            notice::warn(format!(
                "the run was on {before}, and resumes on {now}: the bits will differ from an uninterrupted run's"
            ));
        }
        if self.steps > earlier.steps {
            notice::info(format!(
                "the run grows from {} to {} {}, and any schedule stretches from here on",
                earlier.steps,
                self.steps,
                self.unit()
            ));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_scheduler_matches_on_another_torch_and_only_its_changes_are_shown() {
        let keys = |state| Keys::from([("scheduler.1".into(), json!({"state": state}))]);
        let old = keys(json!({"eta_min": "0", "patience": "10"}));
        let new =
            |patience| keys(json!({"patience": patience, "eta_min": "0.0", "default_min_lr": "0"}));
        assert_eq!(lines(unlike_keys(&old, &new("10"))), "");
        assert_eq!(
            lines(unlike_keys(&old, &new("100"))),
            "\n  `scheduler 1` was state {patience: 10}, and is now state {patience: 100}"
        );
    }
}
