use std::collections::BTreeMap;

use tch::Tensor;

use super::fit::fit;
use super::{Entry, LoadOptions, LoadReport, Outcome};
use crate::parallel::exchange;
use crate::{Error, NamedTensors, ProcessGroup, Result, notice};

/// What DDP and `torch.compile` put before every key.
const WRAPPERS: [&str; 2] = ["module.", "_orig_mod."];
/// PyTorch does not insist on it either, since files from before version 0.4.1 lack it.
const BATCH_COUNTER: &str = "num_batches_tracked";

/// The model's name for a saved key. Wrappers' prefixes go, unless the model has them too.
fn own_name(key: &str, variables: &NamedTensors, options: &LoadOptions) -> String {
    let unwrapped =
        |key: &str| WRAPPERS.iter().find_map(|wrapper| Some(key.strip_prefix(wrapper)?.to_owned()));
    let layers = |key: String| std::iter::successors(Some(key), move |key| unwrapped(key));
    let renamed = layers(key.into()).map(|key| options.renamed(&key).unwrap_or(key));
    let mut names = Vec::from_iter(renamed.flat_map(layers));
    let known = names.iter().position(|name| variables.contains_key(name));
    names.swap_remove(known.unwrap_or(names.len() - 1))
}

/// A start that, taken off the saved keys, would leave most of the model's.
fn surplus_prefix<'a>(variables: &NamedTensors, saved: &'a NamedTensors) -> Option<&'a str> {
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
fn idle_options(
    variables: &NamedTensors,
    saved: &NamedTensors,
    options: &LoadOptions,
) -> Vec<String> {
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
    let has_head = variables.iter().any(|(key, tensor)| {
        options.heads.iter().any(|head| head.class_dim(key, tensor.dim()).is_some())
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

/// The report, and the values to copy. Nothing is changed yet.
fn plan(
    variables: &NamedTensors,
    saved: &NamedTensors,
    options: &LoadOptions,
) -> Result<(LoadReport, Vec<(String, Tensor)>)> {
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
        let tensor = key.map(|key| &saved[*key]);
        let outcome = match (own, tensor) {
            _ if options.ignores(name) || key.is_some_and(|key| options.ignores(key)) => {
                Outcome::Ignored
            }
            (Some(own), Some(tensor)) => match fit(name, tensor, own, options)? {
                Some((values, outcome)) => {
                    changes.push((name.clone(), values));
                    outcome
                }
                None => Outcome::Mismatched,
            },
            _ if name.ends_with(BATCH_COUNTER) => Outcome::Ignored,
            (Some(_), None) => Outcome::Missing,
            (None, _) => Outcome::Unexpected,
        };
        let (expected, loaded) = (own.map(Tensor::size), tensor.map(Tensor::size));
        entries.push(Entry { key: name.clone(), outcome, expected, loaded });
    }
    Ok((LoadReport { entries, show_matched: options.show_converted }, changes))
}

/// Copies what fits of `saved` into `variables`, converting the type. After an error, nothing has
/// changed. It is always one if nothing fits.
pub fn load(
    variables: &NamedTensors,
    saved: &NamedTensors,
    options: &LoadOptions,
) -> Result<LoadReport> {
    let (report, changes) = plan(variables, saved, options)?;
    let gives_values = |entry: &Entry| {
        let is_empty = matches!(entry.outcome, Outcome::ClassMapped { matched: 0, .. });
        entry.outcome.is_loaded() && !is_empty && !entry.key.ends_with(BATCH_COUNTER)
    };
    if !report.entries.iter().any(gives_values) {
        let show = |tensors: &NamedTensors| {
            let first =
                tensors.iter().take(3).map(|(key, tensor)| format!("`{key}` {:?}", tensor.size()));
            first.collect::<Vec<_>>().join(", ")
        };
        let hint = match surplus_prefix(variables, saved) {
            Some(prefix) => format!(
                "take `{prefix}` off the keys: in a recipe, --set 'load.rename={{ {prefix:?} = \"\" }}'"
            ),
            None => "they may be another model's; if only the names differ, rename them (`load.rename` in a recipe)".into(),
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
    for (name, values) in &changes {
        if values.f_is_floating_point()? && values.f_isnan()?.f_any()?.f_int64_value(&[])? != 0 {
            return Err(Error::Setting(format!("the saved values for `{name}` include NaN")));
        }
    }
    idle_options(variables, saved, options).into_iter().for_each(notice::warn);
    for (name, values) in changes {
        variables[&name].f_detach()?.f_copy_(&values)?;
    }
    Ok(report)
}

/// Has rank 0 `read` the weights, [`load`] them and print the report. The others get its values.
///
/// All ranks return the same report or the same error.
pub fn load_on_all_ranks(
    group: &ProcessGroup,
    variables: &NamedTensors,
    read: impl FnOnce() -> Result<(NamedTensors, LoadOptions)>,
) -> Result<LoadReport> {
    let outcome = group.master_only(|| {
        let report = read().and_then(|(saved, options)| load(variables, &saved, &options));
        report.map_err(|error| (matches!(error, Error::Setting(_)), error.to_string()))
    });
    let report = match exchange(group, &outcome)?.swap_remove(0) {
        Some(Ok(report)) => report,
        Some(Err((true, problem))) => return Err(Error::Setting(problem)),
        Some(Err((false, problem))) => return Err(Error::Invalid(problem)),
        None => return Err(Error::invalid("rank 0 loaded nothing")),
    };
    variables.values().try_for_each(|variable| {
        group.broadcast(&mut variable.f_detach()?, 0).map_err(Error::from)
    })?;
    group.master_only(|| notice::info(&report));
    Ok(report)
}
