//! Version 1 of the identity, whose entries were sentences that a resume compared word for word.
//!
//! Stored runs hold these very words, so **nothing here may be reworded**. A run that matches is
//! stored in the current version from its next checkpoint on.

use serde_json::Value;

use super::{Identity, Keys};

/// `identity` as version 1 would have stored it.
pub(super) fn rewrite(identity: &Identity) -> Identity {
    let mut old =
        Identity { version: 1, engine: Keys::new(), data: Keys::new(), ..identity.clone() };
    for (key, value) in &identity.engine {
        let (name, sentence) = match (key.as_str(), key.split_once('.')) {
            ("start_after", _) => {
                let first = value.as_u64().unwrap_or(0).saturating_add(1);
                old.settings.insert("first step".into(), first.to_string());
                continue;
            }
            (_, Some(("scheduler", number))) => {
                let [kind, clock, state] = fields(value, ["type", "by", "state"]);
                let sentence = format!("{kind} by {clock} with {state}");
                old.settings.insert(format!("scheduler {number}"), sentence);
                continue;
            }
            ("keep_best", _) => ("best by".into(), goal(value)),
            ("frozen_parameters", _) => ("frozen parameters".into(), text(value)),
            (_, Some(("optimizer", phase))) => (format!("optimizer of {phase}"), update(value)),
            (_, Some(("hook", number))) => (format!("hook {number}"), hook_sentence(value)),
            _ => (key.clone(), text(value)),
        };
        old.engine.insert(name, sentence.into());
    }
    for (key, value) in &identity.data {
        let name = if key == "train" { "training data" } else { "validation data" };
        old.data.insert(name.into(), data(value).into());
    }
    old
}

fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        // Rust prints 25 where JSON has 25.0.
        Value::Number(number) if number.is_f64() => number.as_f64().unwrap_or(0.0).to_string(),
        Value::Array(items) => format!("[{}]", join(items.iter().map(text), ", ")),
        Value::Object(fields) => {
            let fields = fields.iter().map(|(key, value)| format!("{key}: {}", text(value)));
            format!("{{{}}}", join(fields, ", "))
        }
        other => other.to_string(),
    }
}

fn fields<const N: usize>(object: &Value, keys: [&str; N]) -> [String; N] {
    keys.map(|key| text(&object[key]))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn join(parts: impl Iterator<Item = String>, separator: &str) -> String {
    Vec::from_iter(parts).join(separator)
}

fn goal(goal: &Value) -> String {
    let direction = if goal["maximize"] == true { "highest" } else { "lowest" };
    format!("{direction} {}", text(&goal["metric"]))
}

fn data(data: &Value) -> String {
    let [samples, fingerprint, batches, batch_size, order, seed, strata] = fields(
        data,
        ["samples", "fingerprint", "batches", "batch_size", "order", "seed", "strata"],
    );
    let order = match order.as_str() {
        "sequential" => "in order".into(),
        "grouped" => format!("in groups ({strata}), shuffled by seed {seed}"),
        "balanced" => format!("class-balanced ({strata}), shuffled by seed {seed}"),
        _ => format!("shuffled by seed {seed}"),
    };
    format!(
        "{samples} samples (fingerprint {fingerprint}) in {batches} batches of {batch_size}, {order}"
    )
}

/// A hook's settings as a sentence.
///
/// The built-in hooks' `describe` gives it too, since a user's hook that wraps one passes that on.
pub fn hook_sentence(hook: &Value) -> String {
    match hook["type"].as_str() {
        Some("ema") => format!("moving average with decay {}", text(&hook["decay"])),
        Some("early_stopping") => {
            let [patience, min_delta] = fields(hook, ["patience", "min_delta"]);
            let goal = goal(&hook["goal"]);
            format!("early stopping on {goal}, patience {patience}, min delta {min_delta}")
        }
        Some("schedule") => {
            let phase = hook["phase"].as_str().map(|phase| format!(" of {phase}"));
            let setting = text(&hook["of"]);
            format!("{setting} schedule{} {}", phase.unwrap_or_default(), hook["schedule"])
        }
        _ => text(&hook["description"]),
    }
}

fn update(update: &Value) -> String {
    let mut sentence = optimizer_sentence(update);
    if let Some(prefixes) = update.get("trains") {
        sentence += &format!(", on {}", join(items(prefixes).map(text), " and "));
    }
    for (key, what) in [("clip_value", "values"), ("clip_norm", "norm")] {
        sentence
            .extend(update.get(key).map(|limit| format!(", {what} clipped to {}", text(limit))));
    }
    sentence
}

/// An optimizer's settings as a sentence. See [`hook_sentence`].
pub fn optimizer_sentence(optimizer: &Value) -> String {
    let [kind, lr, decay] = fields(optimizer, ["type", "lr", "weight_decay"]);
    match kind.as_str() {
        "SGD" => {
            let nesterov = if optimizer["nesterov"] == true { "Nesterov " } else { "" };
            let (momentum, groups) = (text(&optimizer["momentum"]), groups(optimizer));
            format!("SGD with rate {lr}, {nesterov}momentum {momentum}, decay {decay}{groups}")
        }
        "Adam" | "AdamW" => {
            let betas = join(items(&optimizer["betas"]).map(text), " and ");
            let eps = &optimizer["eps"];
            let eps = eps.as_f64().map_or(text(eps), |eps| format!("{eps:e}"));
            let groups = groups(optimizer);
            format!("{kind} with rate {lr}, betas {betas}, eps {eps}, decay {decay}{groups}")
        }
        "torch" => {
            let all = [optimizer].into_iter().chain(items(&optimizer["further_optimizers"]));
            join(all.map(torch_optimizer), " and ")
        }
        _ => text(&optimizer["description"]),
    }
}

fn groups(optimizer: &Value) -> String {
    let rule = |rule: &Value| {
        let [prefix, lr, decay] = fields(rule, ["prefix", "lr_mult", "decay_mult"]);
        format!(", `{prefix}` at {lr}× rate and {decay}× decay")
    };
    let spares_vectors = optimizer["decay_biases_and_norms"] == false;
    let rules: String = items(&optimizer["groups"]).map(rule).collect();
    rules + if spares_vectors { ", no decay on biases and norms" } else { "" }
}

fn torch_optimizer(optimizer: &Value) -> String {
    let group = |group: &Value| {
        let settings = group.as_object().into_iter().flatten();
        join(settings.map(|(key, value)| format!("{key} {}", text(value))), ", ")
    };
    let [class, tensors] = fields(optimizer, ["class", "tensors"]);
    let groups = join(items(&optimizer["param_groups"]).map(group), "; ");
    format!("{class} on {tensors} tensors with {groups}")
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use serde_json::json;

    use super::*;
    use crate::identity::AllowedChanges;

    fn current(start_after: u64, reduce: Option<&str>) -> Identity {
        let mut engine = Keys::from([("seed".into(), 7.into())]);
        engine.extend(reduce.map(|reduce| ("reduce".into(), reduce.into())));
        let mut identity = Identity::new(4, 100, Default::default(), engine, None);
        identity.set_start_after(start_after);
        identity
    }

    /// No released fixture has these two entries.
    #[test]
    fn a_later_start_and_native_sums_match_version_1_only_if_unchanged() {
        let stored = json!({
            "shards": 4,
            "steps": 100,
            "settings": {"first step": "41"},
            "engine": {"seed": "7", "reduce": "native"},
            "data": {},
        });
        let stored: Identity = serde_json::from_value(stored).unwrap();
        let resume = |now: Identity| {
            let outcome = now.may_continue(&stored, Path::new("run"), AllowedChanges::default());
            outcome.map_err(|error| error.to_string())
        };
        resume(current(40, Some("native"))).unwrap();
        let refusal = resume(current(41, Some("native"))).unwrap_err();
        assert!(refusal.contains("`first step` was 41, and is now 42"), "{refusal}");
        let refusal = resume(current(40, None)).unwrap_err();
        assert!(refusal.contains("`reduce` was native"), "{refusal}");
    }
}
