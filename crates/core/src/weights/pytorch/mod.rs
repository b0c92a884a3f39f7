//! Finds the weights and the metadata in a file that `torch.save` wrote.
//!
//! A `container` holds a `pickle` and the storages. The pickle is sorted into its `contents`.

mod container;
mod contents;
mod pickle;

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use container::{Container, Storages, View};
use contents::Item;
use isotrain_comm::wording::hint_for;
use pickle::damaged;
use serde_json::{Map, Value, json};

use super::WeightFile;
use crate::tensor::{ElementType, HostTensor, Named};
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
/// Of a long list of such things, the first say enough.
const MOST_PASSED_OVER_IN_A_LIST: usize = 3;

pub(super) enum Packing {
    Zip,
    Legacy,
    Tar,
}

pub(super) fn read(path: &Path, packing: Packing, section: Option<&str>) -> Result<WeightFile> {
    let unreadable = |error: io::Error| {
        Error::invalid(match error.kind() {
            io::ErrorKind::UnexpectedEof => {
                format!("{}: this PyTorch file is truncated", path.display())
            }
            io::ErrorKind::Unsupported => format!("{}: this is {error}", path.display()),
            _ => format!("{}: this PyTorch file is damaged: {error}", path.display()),
        })
    };
    let most = ALWAYS_ALLOWED_BYTES.max(path.metadata()?.len().saturating_mul(MOST_GROWTH));
    let mut container = match packing {
        Packing::Zip => Container::zip(path, most),
        Packing::Legacy => Container::legacy(path),
        Packing::Tar => Container::tar(path),
    }
    .map_err(unreadable)?;
    let root = Item::of(&container).map_err(unreadable)?;
    let chosen = match section {
        Some(section) => named_section(&root, section),
        None => likely_section(&root),
    };
    let (section, weights) =
        chosen.map_err(|problem| Error::Setting(format!("{}: {problem}", path.display())))?;

    let mut file = WeightFile::default();
    let mut views = Vec::new();
    list_tensors(weights, "", &mut views);
    file.tensors = make_tensors(views, &mut container.storages, most).map_err(unreadable)?;
    file.meta = metadata(&root, "", &mut file.passed_over).unwrap_or(json!({}));
    file.passed_over.sort();
    file.passed_over.dedup();
    if !section.is_empty() {
        let is_chosen = |key: &str| format!("{section}.").starts_with(&format!("{key}."));
        file.other_sections = sections(&root).into_keys().filter(|key| !is_chosen(key)).collect();
        file.section = Some(section);
    }
    Ok(file)
}

fn inside(place: &str, key: &str) -> String {
    if place.is_empty() { key.into() } else { format!("{place}.{key}") }
}

/// The children that hold tensors, and may be weights.
fn sections(item: &Item) -> BTreeMap<String, &Item> {
    let is_training_state =
        |key: &str| key.starts_with("optim") || key.contains("_optim") || key.contains("scheduler");
    item.children()
        .into_iter()
        .filter(|(key, child)| !is_training_state(key) && child.holds_tensors())
        .collect()
}

fn listed(keys: impl Iterator<Item = String>) -> String {
    Vec::from_iter(keys.map(|key| format!("`{key}`"))).join(", ")
}

/// A path of keys, and what is there.
type Chosen<'a> = std::result::Result<(String, &'a Item), String>;

fn named_section<'a>(root: &'a Item, wanted: &str) -> Chosen<'a> {
    fn find<'a>(item: &'a Item, wanted: &str) -> Option<&'a Item> {
        item.children().into_iter().find_map(|(key, child)| match wanted.strip_prefix(&key)? {
            "" => Some(child),
            rest => find(child, rest.strip_prefix('.')?),
        })
    }
    match (find(root, wanted).filter(|found| found.holds_tensors()), sections(root)) {
        (Some(found), _) => Ok((wanted.into(), found)),
        (None, others) if others.is_empty() => {
            Err(format!("it has no section `{wanted}`, and no other"))
        }
        (None, others) => {
            Err(format!("it has no section `{wanted}`; it has: {}", listed(others.into_keys())))
        }
    }
}

/// The path is empty if the file is bare.
fn likely_section(root: &Item) -> Chosen<'_> {
    let (mut place, mut item) = (String::new(), root);
    while let Item::Table(entries) = item {
        let mut found = sections(item);
        // A lone number, such as the best accuracy, is no weight.
        let has_own = entries
            .iter()
            .any(|(_, child)| matches!(child, Item::Tensor(view) if !view.shape.is_empty()));
        let usual = SECTIONS.into_iter().find_map(|key| found.remove_entry(key));
        let Some((key, child)) =
            usual.or_else(|| (!has_own && found.len() == 1).then(|| found.pop_first())?)
        else {
            if has_own || found.is_empty() {
                break;
            }
            return Err(format!(
                "any of {} could hold the weights\nhint: name one with {}",
                listed(found.into_keys().map(|key| inside(&place, &key))),
                hint_for("--section, or `load.section` in a recipe", "`section`")
            ));
        };
        (place, item) = (inside(&place, &key), child);
    }
    Ok((place, item))
}

fn list_tensors<'a>(item: &'a Item, place: &str, views: &mut Vec<(String, &'a View)>) {
    for (key, child) in item.children() {
        match child {
            Item::Tensor(view) => views.push((inside(place, &key), view)),
            _ => list_tensors(child, &inside(place, &key), views),
        }
    }
}

/// Reads each storage once, and holds one at a time.
fn make_tensors(
    mut views: Vec<(String, &View)>,
    storages: &mut Storages,
    most: u64,
) -> io::Result<Named<HostTensor>> {
    let bytes_of = |view: &View| {
        view.shape.iter().fold(view.storage.element_bytes, |bytes, side| {
            bytes.saturating_mul(side.unsigned_abs())
        })
    };
    let bytes = views.iter().fold(0_u64, |bytes, (_, view)| bytes.saturating_add(bytes_of(view)));
    if bytes > most {
        return Err(damaged(format!(
            "its tensors claim {bytes} bytes, over {MOST_GROWTH} times its size"
        )));
    }
    views.sort_by(|(_, a), (_, b)| a.storage.key.cmp(&b.storage.key));
    let mut tensors = Named::new();
    for sharing in views.chunk_by(|(_, a), (_, b)| {
        (&a.storage.key, a.storage.kind) == (&b.storage.key, b.storage.kind)
    }) {
        let storage = &sharing[0].1.storage;
        let bytes = storages.read(&storage.key, most)?;
        let kind = storage.kind.unwrap_or(ElementType::U8);
        for (name, View { storage, shape, strides }) in sharing {
            let copy = HostTensor::from_view(kind, &bytes, storage.offset, shape, strides);
            tensors.insert(
                name.clone(),
                copy.ok_or_else(|| damaged(format!("`{name}` does not fit its storage")))?,
            );
        }
    }
    Ok(tensors)
}

/// `None` for tensors, for what is passed over, and for tables of nothing else.
fn metadata(item: &Item, place: &str, passed_over: &mut Vec<(String, String)>) -> Option<Value> {
    let (children, before) = (item.children(), passed_over.len());
    let kept = Vec::from_iter(
        children.iter().map(|(key, child)| metadata(child, &inside(place, key), passed_over)),
    );
    let is_void = !kept.is_empty() && kept.iter().all(Option::is_none);
    match item {
        Item::Plain(value) => Some(value.clone()),
        Item::Other(what) => {
            passed_over.push((place.into(), what.clone()));
            None
        }
        Item::List(_) => {
            passed_over.truncate(before + MOST_PASSED_OVER_IN_A_LIST);
            (!is_void).then(|| kept.into_iter().map(Option::unwrap_or_default).collect())
        }
        Item::Table(_) if !is_void => {
            let entries =
                children.into_iter().zip(kept).filter_map(|((key, _), value)| Some((key, value?)));
            Some(Map::from_iter(entries).into())
        }
        _ => None,
    }
}
