//! Gives a new run the weights of `model.weights`.

use std::path::Path;

use isotrain::files::read_json;
use isotrain::tch::Tensor;
use isotrain::weights::{
    ClassMap, Entry, Head, LoadOptions, Outcome, WeightFile, load_on_all_ranks,
};
use isotrain::{Hook, NamedTensors, ProcessGroup, Result, RunState};
use isotrain_comm::wording;
use serde_json::Value;

use crate::classify::LinearProbe;
use crate::locate_weights;
use crate::models::ViT;
use crate::{Data, Recipe, Run, RunInfo};

/// From MMClassification's ResNets to torchvision's names.
const OPENMMLAB_RENAMES: [(&str, &str); 2] = [("backbone.", ""), ("head.fc.", "fc.")];
const FIRST_CONVOLUTIONS: [&str; 2] = ["conv1.weight", "patch_embed.proj.weight"];

/// As a hook, it loads the weights if a run that had checkpoints starts from step 0 after all.
pub(crate) struct StartingWeights {
    run: Run,
    probe: Option<LinearProbe>,
}

impl StartingWeights {
    /// Weights on the hub with their commit: that of the `stored` run if it names the same, or else
    /// that of today.
    pub fn pin(recipe: &Recipe, stored: Option<RunInfo>, resumes: bool) -> Result<Option<String>> {
        let same = stored.filter(|run| run.recipe.starting_weights() == recipe.starting_weights());
        match (same.and_then(|run| run.pinned_weights), recipe.starting_weights()) {
            (None, Some(source)) if !resumes => Ok(isotrain_recipe_core::pinned(source)?),
            (pinned, _) => Ok(pinned),
        }
    }

    /// Loads them now, unless the run is being resumed, which must not need them.
    pub fn load_or_defer(
        run: &Run,
        data: &Data,
        group: &ProcessGroup,
        variables: &NamedTensors,
        resumes: bool,
    ) -> Result<Option<Self>> {
        if run.recipe.starting_weights().is_none() {
            return Ok(None);
        }
        let start = Self { run: run.clone(), probe: LinearProbe::of(run, data)? };
        if resumes { Ok(Some(start)) } else { start.load(group, variables).map(|()| None) }
    }

    fn load(&self, group: &ProcessGroup, variables: &NamedTensors) -> Result<()> {
        let recipe = &self.run.recipe;
        let read = || {
            let source = self
                .run
                .pinned_weights
                .as_deref()
                .or(recipe.starting_weights())
                .unwrap_or_default();
            let path = locate_weights(source)?;
            let file = WeightFile::open_section(&path, recipe.load.section.as_deref())?;
            tracing::info!("starting from the weights of {source}");
            if let Some((place, kind)) = file.passed_over.first() {
                let objects = wording::count(file.passed_over.len(), "object");
                tracing::info!("skipped {objects}, such as `{place}` ({kind})");
            }
            self.compare_normalisation(&path);
            let options = self.options(&file);
            Ok((file.tensors, options))
        };
        let report = load_on_all_ranks(group, variables, read)?;
        // A new head is the usual case, and has two tensors.
        let is_head =
            |key: &str| key.starts_with("head.") || (key.contains("fc") && !key.contains("mlp."));
        let faults =
            report.entries.iter().filter(|entry| entry.outcome.is_fault() && !is_head(&entry.key));
        if let faults @ 3.. = faults.count()
            && group.is_master()
        {
            tracing::warn!(
                "{faults} tensors beside the head are missing, unexpected or mismatched: are these weights of another model?"
            );
        }
        let is_new_head = |entry: &Entry| {
            matches!(entry.outcome, Outcome::Mismatched | Outcome::ClassMapped { matched: 0, .. })
                && is_head(&entry.key)
        };
        if group.is_master() && report.entries.iter().any(is_new_head) {
            tracing::info!(
                "the head starts afresh, for the {} classes here",
                self.run.classes.len()
            );
        }
        let is_new = |probe: &&LinearProbe| {
            let weight = format!("{}.weight", probe.head);
            !report.entries.iter().any(|entry| entry.key == weight && entry.outcome.gave_values())
        };
        self.probe
            .as_ref()
            .filter(is_new)
            .map_or(Ok(()), |probe| probe.fit(&self.run, group, variables))
    }

    /// Warns if a timm model's `config.json` has other values than the recipe.
    fn compare_normalisation(&self, weights: &Path) {
        let folder = if weights.is_dir() { weights } else { weights.parent().unwrap_or(weights) };
        let Ok(config) = read_json::<Value>(&folder.join("config.json")) else { return };
        for (key, own) in [("mean", &self.run.recipe.data.mean), ("std", &self.run.recipe.data.std)]
        {
            let theirs = &config["pretrained_cfg"][key];
            let values = theirs.as_array().into_iter().flatten().filter_map(Value::as_f64);
            if values.zip(own.iter().cycle()).any(|(theirs, own)| (theirs - own).abs() > 0.01) {
                tracing::warn!(
                    "these weights were trained with `data.{key} = {theirs}`, and the recipe has {own:?}"
                );
            }
        }
    }

    fn options(&self, file: &WeightFile) -> LoadOptions {
        let RunInfo { recipe, classes, input: [_, height, width], .. } = &self.run.info;
        let (keys, sides) = (&recipe.load, [*height, *width]);
        let mut options =
            LoadOptions::default().strict(keys.strict).force_matching(keys.force_matching);
        options.show_converted = keys.show_converted;
        options.ignore_prefixes = keys.ignore_prefixes.clone();
        options.ignore_suffixes = keys.ignore_suffixes.clone();
        options.renames = keys.rename.clone().into_iter().collect();
        if keys.rename.is_empty() && file.tensors.keys().any(|key| key.contains("backbone.layer1."))
        {
            options = OPENMMLAB_RENAMES
                .iter()
                .fold(options, |options, (from, to)| options.rename(from, to));
        }
        if let Some(heads) = &keys.heads {
            options.heads = heads.iter().map(|name| Head::rows(name)).collect();
        }
        options.heads.splice(..0, keys.angular_heads.iter().map(|name| Head::columns(name)));
        let given =
            |map: &Vec<i64>| ClassMap(map.iter().map(|&class| class.try_into().ok()).collect());
        options.class_maps = match &file.classes {
            Some(saved) if keys.map_classes && keys.class_maps.is_empty() && saved != classes => {
                vec![ClassMap::by_name(classes, saved)]
            }
            _ => keys.class_maps.iter().map(given).collect(),
        };
        options.adapt = Some(Box::new(move |key, saved, shape| adapt(key, saved, shape, sides)));
        options
    }
}

fn adapt(key: &str, saved: &Tensor, shape: &[i64], sides: [i64; 2]) -> Result<Option<Tensor>> {
    match (&saved.size()[..], shape) {
        _ if key == "pos_embed" => ViT::resize_positions(saved, sides),
        // A grey image then gives what it would with three equal channels.
        ([_, 3, _, _], [_, 1, _, _]) if FIRST_CONVOLUTIONS.contains(&key) => {
            Ok(Some(saved.f_sum_dim_intlist(1, true, isotrain::tch::Kind::Float)?))
        }
        _ => Ok(None),
    }
}

impl Hook for StartingWeights {
    fn waits_for_steps(&self) -> bool {
        false
    }

    /// Before any hook copies the weights.
    fn priority(&self) -> u8 {
        0
    }

    fn before_run(&mut self, run: &mut RunState) -> Result<()> {
        if run.step() == 0 { self.load(run.group(), run.weights()) } else { Ok(()) }
    }
}
