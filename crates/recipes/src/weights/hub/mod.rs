//! Models on the Hugging Face hub, in the cache that `huggingface_hub` uses.

mod cache;
mod client;

use std::path::PathBuf;

use cache::Cache;
use client::Client;
use isotrain::{Error, Result, WEIGHTS_FILE};

pub(crate) const SCHEME: &str = "hf:";
const WEIGHT_FILES: [&str; 2] = [WEIGHTS_FILE, "pytorch_model.bin"];
/// It may have the class names.
const CONFIG_FILE: &str = "config.json";

/// `owner/name[/file][@revision]`.
struct Model<'a> {
    repository: String,
    file: Option<&'a str>,
    revision: &'a str,
}

/// Whether a name is safe as a part of a path and of an address.
fn is_plain(name: &str) -> bool {
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.+".contains(letter);
    !name.is_empty() && !name.starts_with('.') && name.chars().all(is_allowed)
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

impl<'a> Model<'a> {
    fn parse(text: &'a str) -> Result<Self> {
        let (path, revision) = text.split_once('@').unwrap_or((text, "main"));
        match path.splitn(3, '/').collect::<Vec<_>>()[..] {
            [owner, name, ref file @ ..] if path.split('/').chain([revision]).all(is_plain) => {
                Ok(Self {
                    repository: format!("{owner}/{name}"),
                    file: file.first().copied(),
                    revision,
                })
            }
            _ => Err(Error::Setting(format!(
                "`{SCHEME}{text}` is not of the form {SCHEME}owner/name[/file][@revision]"
            ))),
        }
    }
}

/// The file of a model's weights. What the cache has is used without asking the hub, so that a
/// recipe keeps giving the same bits, and works where there is no network.
pub(super) fn fetch(text: &str) -> Result<PathBuf> {
    let model = Model::parse(text)?;
    let cache = Cache::of(&model.repository);
    let wanted = model.file.as_ref().map_or(&WEIGHT_FILES[..], std::slice::from_ref);
    let is_offline = variable("HF_HUB_OFFLINE")
        .is_some_and(|value| !["0", "false", "no", "off"].contains(&&*value.to_lowercase()));
    let known = cache.commit(model.revision);
    let cached = known.as_ref().and_then(|commit| {
        let weights = wanted.iter().find_map(|file| cache.file(commit, file))?;
        (is_offline || cache.knows(commit, CONFIG_FILE)).then_some(weights)
    });
    if let Some(path) = cached {
        return Ok(path);
    }
    let failed = |problem: String| {
        Error::other(format!(
            "cannot fetch {SCHEME}{text}: {problem}\n\
             hint: for a host without a network, run `isotrain weights fetch {SCHEME}{text}` on another, and copy {}",
            cache.folder.display()
        ))
    };
    if is_offline {
        return Err(failed("it is not in the cache, and HF_HUB_OFFLINE is set".into()));
    }
    download(&model, wanted, &cache).map_err(|error| failed(error.to_string()))?.ok_or_else(|| {
        Error::Setting(format!(
            "the hub has no {} in {} at `{}`\nhint: check the name; a private or gated model needs HF_TOKEN",
            wanted.join(" or "),
            model.repository,
            model.revision
        ))
    })
}

fn download(model: &Model, wanted: &[&str], cache: &Cache) -> std::io::Result<Option<PathBuf>> {
    let client = Client::new(&model.repository);
    for file in wanted {
        let Some(remote) = client.look_up(model.revision, file)? else { continue };
        let path = cache.store(&remote, &|blob| client.download(&remote, blob))?;
        match client.look_up(&remote.commit, CONFIG_FILE)? {
            Some(config) => drop(cache.store(&config, &|blob| client.download(&config, blob))?),
            None => cache.note_absent(&remote.commit, CONFIG_FILE)?,
        }
        // Last, so that a revision never leads to half a model.
        cache.set_commit(model.revision, &remote.commit)?;
        return Ok(Some(path));
    }
    Ok(None)
}
