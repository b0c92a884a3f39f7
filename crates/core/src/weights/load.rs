use std::collections::BTreeMap;

use isotrain_comm::wording::hint_for;

use super::fit::fit;
use super::{Adapt, Change, Entry, LoadReport, LoadRules, Outcome};
use crate::tensor::Named;
use crate::{Error, Result, notice};

/// The shapes of a model's tensors, or of a file's.
type Shapes = Named<Vec<i64>>;

/// What DDP and `torch.compile` put before every key.
const WRAPPERS: [&str; 2] = ["module.", "_orig_mod."];
/// PyTorch does not insist on it either, since files from before version 0.4.1 lack it.
const BATCH_COUNTER: &str = "num_batches_tracked";

/// The model's name for a saved key. Wrappers' prefixes go, unless the model has them too.
fn own_name(key: &str, variables: &Shapes, options: &LoadRules) -> String {
    let unwrapped =
        |key: &str| WRAPPERS.iter().find_map(|wrapper| Some(key.strip_prefix(wrapper)?.to_owned()));
    let layers = |key: String| std::iter::successors(Some(key), move |key| unwrapped(key));
    let renamed = layers(key.into()).map(|key| options.renamed(&key).unwrap_or(key));
    let mut names = Vec::from_iter(renamed.flat_map(layers));
    let known = names.iter().position(|name| variables.contains_key(name));
    names.swap_remove(known.unwrap_or(names.len() - 1))
}

/// A start that, taken off the saved keys, would leave most of the model's.
fn surplus_prefix<'a>(variables: &Shapes, saved: &'a Shapes) -> Option<&'a str> {
    let longest = variables.keys().max_by_key(|name| name.len())?;
    let mut prefixes = saved
        .keys()
        .filter_map(|key| key.strip_suffix(longest))
        .filter(|start| start.ends_with('.'));
    prefixes.find(|start| {
        2 * variables.keys().filter(|name| saved.contains_key(&format!("{start}{name}"))).count()
            > variables.len()
    })
}

/// Options that name nothing are most likely misspelled.
fn idle_options(variables: &Shapes, saved: &Shapes, options: &LoadRules) -> Vec<String> {
    let any = |test: &dyn Fn(&str) -> bool| {
        variables
            .keys()
            .chain(saved.keys())
            .any(|key| test(key) || test(&own_name(key, variables, options)))
    };
    let starts =
        options.ignore_prefixes.iter().filter(|start| !any(&|key| key.starts_with(*start)));
    let renames = options
        .renames
        .iter()
        .map(|(from, _)| from)
        .filter(|from| !saved.keys().any(|key| key.contains(*from)));
    let ends = options.ignore_suffixes.iter().filter(|end| !any(&|key| key.ends_with(*end)));
    let has_head = variables.iter().any(|(key, shape)| {
        options.heads.iter().any(|head| head.class_dim(key, shape.len()).is_some())
    });
    starts
        .chain(renames)
        .map(|start| format!("no key starts with `{start}`, which the options name"))
        .chain(ends.map(|end| format!("no key ends with `{end}`, which the options name")))
        .chain((!options.class_maps.is_empty() && !has_head).then(|| {
            "the class map is not used, since none of the model's layers is named as a head".into()
        }))
        .collect()
}

/// What loading will do. Nothing is changed yet.
#[derive(Debug)]
pub struct LoadPlan {
    /// What becomes of each key.
    pub report: LoadReport,
    /// The copies to make.
    pub changes: Vec<Change>,
    warnings: Vec<String>,
}

impl LoadPlan {
    /// A loop calls this before it copies anything, with a tensor whose new values include NaN.
    pub fn confirm(&self, tensor_with_nan: Option<&str>) -> Result<()> {
        if let Some(name) = tensor_with_nan {
            return Err(Error::Setting(format!("the saved values for `{name}` include NaN")));
        }
        self.warnings.iter().for_each(notice::warn);
        Ok(())
    }
}

fn match_keys(
    variables: &Shapes,
    saved: &Shapes,
    options: &LoadRules,
    adapt: Adapt,
) -> Result<(LoadReport, Vec<Change>)> {
    let mut by_name = BTreeMap::new();
    for key in saved.keys() {
        if let Some(other) = by_name.insert(own_name(key, variables, options), key) {
            let name = own_name(key, variables, options);
            return Err(Error::Setting(format!(
                "both `{other}` and `{key}` would be loaded as `{name}`"
            )));
        }
    }
    let unexpected = by_name.keys().filter(|name| !variables.contains_key(*name));
    let (mut entries, mut changes) = (Vec::new(), Vec::new());
    for name in variables.keys().chain(unexpected) {
        let (own, key) = (variables.get(name), by_name.get(name));
        let outcome = match (own, key) {
            _ if options.ignores(name) || key.is_some_and(|key| options.ignores(key)) => {
                Outcome::Ignored
            }
            (Some(own), Some(key)) => {
                let (outcome, change) = fit((name, own), (key, &saved[*key]), options, adapt)?;
                changes.extend(change);
                outcome
            }
            _ if name.ends_with(BATCH_COUNTER) => Outcome::Ignored,
            (Some(_), None) => Outcome::Missing,
            (None, _) => Outcome::Unexpected,
        };
        let (expected, loaded) = (own.cloned(), key.map(|key| saved[*key].clone()));
        entries.push(Entry { key: name.clone(), outcome, expected, loaded });
    }
    Ok((LoadReport { entries, show_matched: options.show_converted }, changes))
}

/// Works out how the `saved` tensors fit a model's `variables`. It is an error if nothing fits.
pub fn plan(
    variables: &Shapes,
    saved: &Shapes,
    options: &LoadRules,
    adapt: Adapt,
) -> Result<LoadPlan> {
    let (report, changes) = match_keys(variables, saved, options, adapt)?;
    let gives_values =
        |entry: &Entry| entry.outcome.gave_values() && !entry.key.ends_with(BATCH_COUNTER);
    if !report.entries.iter().any(gives_values) {
        let show = |tensors: &Shapes| {
            let first = tensors.iter().take(3).map(|(key, shape)| format!("`{key}` {shape:?}"));
            first.collect::<Vec<_>>().join(", ")
        };
        let hint = match surplus_prefix(variables, saved) {
            Some(prefix) => format!(
                "take `{prefix}` off the keys: {}",
                hint_for(
                    format!("in a recipe, --set 'load.rename={{ {prefix:?} = \"\" }}'"),
                    format!("pass rename={{{prefix:?}: \"\"}}")
                )
            ),
            None => format!(
                "they may be another model's; if only the names differ, rename them ({})",
                hint_for("`load.rename` in a recipe", "with `rename`")
            ),
        };
        return Err(Error::Setting(format!(
            "no saved tensor fits the model. The file has {}, and the model has {}\nhint: {hint}",
            show(saved),
            show(variables)
        )));
    }
    if options.strict && report.entries.iter().any(|entry| entry.outcome.is_fault()) {
        return Err(Error::Setting(format!("the weights do not fit strictly: {report}")));
    }
    Ok(LoadPlan { report, changes, warnings: idle_options(variables, saved, options) })
}
