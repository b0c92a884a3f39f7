//! Finds the weights and the metadata in a file that `torch.save` wrote.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use isotrain_comm::catch_panic;
use pytorch_reader::{DType, PickleValue, PytorchReader};
use serde_json::{Map, Value, json};
use tch::{Kind, Tensor};

use super::WeightFile;
use crate::{Error, Result};

/// Keys under which training scripts keep the weights, in the order of preference.
const SECTIONS: [&str; 9] = [
    "state_dict",
    "model_state_dict",
    "model",
    "model_state",
    "net",
    "network",
    "weights",
    "params",
    "module",
];
/// A view can claim far more than the file holds, as `expand` does.
const MOST_GROWTH: u64 = 64;
const ALWAYS_ALLOWED_BYTES: u64 = 1 << 30;
/// Metadata below this depth is left out.
const DEEPEST_META: usize = 32;

pub(super) fn read(path: &Path, section: Option<&str>) -> Result<WeightFile> {
    let damaged = |error: &dyn std::fmt::Display| {
        let error = error.to_string();
        let cause = error.lines().next().unwrap_or_default();
        Error::invalid(format!(
            "{}: this PyTorch file is truncated, damaged or of a kind that is not read ({cause})",
            path.display()
        ))
    };
    let parse = || {
        Ok::<_, pytorch_reader::PytorchError>((
            PytorchReader::read_pickle_data(path, None)?,
            PytorchReader::new(path)?,
        ))
    };
    let (root, reader) =
        catch_panic(parse).map_err(|panic| damaged(&panic))?.map_err(|error| damaged(&error))?;
    let all: BTreeMap<_, _> = reader.into_tensors().into_iter().collect();
    let names: Vec<_> = all.keys().map(String::as_str).collect();
    let section = choose_section(&root, &names, section)
        .map_err(|problem| Error::Setting(format!("{}: {problem}", path.display())))?;
    let prefix = section.as_ref().map_or(String::new(), |section| format!("{section}."));
    let chosen =
        || all.iter().filter_map(|(name, tensor)| Some((name.strip_prefix(&prefix)?, tensor)));
    let bytes =
        chosen().fold(0_u64, |bytes, (_, tensor)| bytes.saturating_add(tensor.byte_len() as u64));
    if bytes > ALWAYS_ALLOWED_BYTES.max(path.metadata()?.len().saturating_mul(MOST_GROWTH)) {
        return Err(damaged(&format!(
            "its tensors claim {bytes} bytes, over {MOST_GROWTH} times its size"
        )));
    }
    let mut file = WeightFile { section, ..WeightFile::default() };
    for (name, saved) in chosen() {
        let Some(kind) = kind(saved.dtype()) else {
            file.passed_over
                .push((format!("{prefix}{name}"), format!("a tensor of {:?}", saved.dtype())));
            continue;
        };
        let shape: Vec<_> = saved.shape().iter().map(|&side| side as i64).collect();
        let bytes = saved.read().map_err(|error| damaged(&error))?;
        if bytes.len() != saved.num_elements() * kind.elt_size_in_bytes() {
            return Err(damaged(&format!("`{name}` is incomplete")));
        }
        let tensor =
            Tensor::f_from_data_size(&bytes, &shape, kind).map_err(|error| damaged(&error))?;
        file.tensors.insert(name.into(), tensor);
    }
    let mut walk =
        Metadata { tensors: names.into_iter().collect(), passed_over: &mut file.passed_over };
    file.meta = walk.convert(&root, "", 0).unwrap_or(json!({}));
    // What is left of the weights' own table is PyTorch's record of the layers' versions.
    if let (Some(meta), Some(section)) = (file.meta.as_object_mut(), &file.section) {
        meta.shift_remove(section);
    }
    Ok(file)
}

fn kind(dtype: DType) -> Option<Kind> {
    Some(match dtype {
        DType::F64 => Kind::Double,
        DType::F32 => Kind::Float,
        DType::F16 => Kind::Half,
        DType::BF16 => Kind::BFloat16,
        DType::I64 => Kind::Int64,
        DType::I32 => Kind::Int,
        DType::I16 => Kind::Int16,
        DType::I8 => Kind::Int8,
        DType::U8 => Kind::Uint8,
        DType::Bool => Kind::Bool,
        DType::U64 | DType::U32 | DType::U16 => return None,
    })
}

/// A pickled module is read as a table for each child, where a state dict has keys with dots.
fn is_module(value: &PickleValue) -> bool {
    let is_member = |value: &PickleValue| {
        matches!(value, PickleValue::Unsupported(kind) if kind == "torch.Tensor")
            || is_module(value)
    };
    matches!(value, PickleValue::Dict(entries) if entries.iter().all(|(key, value)| !key.contains('.') && is_member(value)))
}

/// The path of keys to the weights, or `None` if the file is bare.
fn choose_section(
    root: &PickleValue,
    tensors: &[&str],
    wanted: Option<&str>,
) -> std::result::Result<Option<String>, String> {
    // The tables inside `value` that hold tensors. In a bare file, a key has all its dots itself.
    let tables = |value: &PickleValue, prefix: &str| {
        let PickleValue::Dict(entries) = value else { return BTreeSet::new() };
        let holds_tensors = |key: &&String| {
            let start = format!("{prefix}{key}.");
            let is_table = matches!(entries[*key], PickleValue::Dict(_) | PickleValue::List(_));
            is_table
                && tensors
                    .get(tensors.partition_point(|name| *name < &*start))
                    .is_some_and(|name| name.starts_with(&start))
        };
        entries.keys().filter(holds_tensors).cloned().collect::<BTreeSet<_>>()
    };
    let listed = |keys: &BTreeSet<String>| {
        keys.iter().map(|key| format!("`{key}`")).collect::<Vec<_>>().join(", ")
    };
    if let Some(wanted) = wanted {
        let is_there = tensors.iter().any(|name| name.starts_with(&format!("{wanted}.")));
        let absent =
            || format!("it has no section `{wanted}`; it has: {}", listed(&tables(root, "")));
        return is_there.then(|| Some(wanted.to_owned())).ok_or_else(absent);
    }
    let (mut value, mut prefix) = (root, String::new());
    while let PickleValue::Dict(entries) = value {
        let mut found = tables(value, &prefix);
        found.retain(|key| {
            !key.starts_with("optim") && !key.contains("_optim") && !key.contains("scheduler")
        });
        let has_own_tensors =
            entries.keys().any(|key| tensors.binary_search(&&*format!("{prefix}{key}")).is_ok());
        let key = match SECTIONS.into_iter().find(|key| found.contains(*key)) {
            Some(usual) if entries.len() == 1 || usual.contains("state") || !is_module(value) => {
                usual.to_owned()
            }
            _ if found.is_empty() || has_own_tensors || is_module(value) => break,
            _ if found.len() == 1 => found.pop_first().unwrap_or_default(),
            _ => {
                return Err(format!(
                    "any of {} could hold the weights\nhint: name one with --section, or `load.section` in a recipe",
                    listed(&found.iter().map(|key| format!("{prefix}{key}")).collect())
                ));
            }
        };
        (value, prefix) = (&entries[&key], format!("{prefix}{key}."));
    }
    Ok(prefix.strip_suffix('.').map(str::to_owned))
}

struct Metadata<'a> {
    tensors: BTreeSet<&'a str>,
    passed_over: &'a mut Vec<(String, String)>,
}

impl Metadata<'_> {
    /// `None` for tensors, for what is passed over, and for tables of nothing else.
    fn convert(&mut self, value: &PickleValue, place: &str, depth: usize) -> Option<Value> {
        let inside =
            |key: &str| if place.is_empty() { key.to_owned() } else { format!("{place}.{key}") };
        let mut pass_over = |kind: &str| {
            self.passed_over.push((place.into(), kind.into()));
            None
        };
        match value {
            PickleValue::Unsupported(_) if self.tensors.contains(place) => None,
            PickleValue::Unsupported(kind) => pass_over(kind),
            PickleValue::Bytes(_) => pass_over("bytes"),
            PickleValue::List(_) | PickleValue::Dict(_) if depth == DEEPEST_META => {
                pass_over("nested too deeply")
            }
            PickleValue::None => Some(Value::Null),
            PickleValue::Bool(flag) => Some(json!(flag)),
            PickleValue::Int(number) => Some(json!(number)),
            PickleValue::Float(number) => Some(json!(number)),
            PickleValue::String(text) => Some(json!(text)),
            PickleValue::List(items) => {
                let item = |(at, item): (usize, _)| {
                    self.convert(item, &inside(&at.to_string()), depth + 1)
                };
                let kept: Vec<_> = items.iter().enumerate().map(item).collect();
                let is_void = !kept.is_empty() && kept.iter().all(Option::is_none);
                (!is_void).then(|| kept.into_iter().map(Option::unwrap_or_default).collect())
            }
            PickleValue::Dict(entries) => {
                let entry = |(key, item): (&String, _)| {
                    Some((key.clone(), self.convert(item, &inside(key), depth + 1)?))
                };
                let kept: Map<_, _> =
                    BTreeMap::from_iter(entries).into_iter().filter_map(entry).collect();
                (entries.is_empty() || !kept.is_empty()).then_some(kept.into())
            }
        }
    }
}
