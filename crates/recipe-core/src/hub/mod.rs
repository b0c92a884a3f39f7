//! Models on the Hugging Face hub, in the cache that `huggingface_hub` uses.

mod cache;
mod client;

use std::io;
use std::path::PathBuf;

use cache::Cache;
use client::Client;
use isotrain_core::file_names::WEIGHTS_FILE;
use isotrain_core::{Error, Result};

pub const SCHEME: &str = "hf:";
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
pub fn fetch(text: &str) -> Result<PathBuf> {
    let model = Model::parse(text)?;
    let cache = Cache::of(&model.repository);
    let wanted = model.file.as_ref().map_or(&WEIGHT_FILES[..], std::slice::from_ref);
    let is_offline = variable("HF_HUB_OFFLINE")
        .is_some_and(|value| !["0", "false", "no", "off"].contains(&&*value.to_lowercase()));
    let known = cache.commit(model.revision).unwrap_or(model.revision.into());
    let client = Client::new(&model.repository);
    if let Some(path) = wanted.iter().find_map(|file| cache.file(&known, file)) {
        // Another program may have fetched the weights alone.
        if !is_offline && let Err(error) = download_config(&client, &known, &cache) {
            tracing::warn!(
                "going on without the model's {CONFIG_FILE}, and any class names in it: {error}"
            );
        }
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
    download(&client, [model.revision, &known], wanted, &cache).map_err(|error| failed(error.to_string()))?.ok_or_else(|| {
        Error::Setting(format!(
            "the hub has no {} in {} at `{}`\nhint: check the name; a private or gated model needs HF_TOKEN",
            wanted.join(" or "),
            model.repository,
            model.revision
        ))
    })
}

/// A revision stays at the commit that the cache knows it by, so that its other files do not change.
fn download(
    client: &Client,
    [revision, known]: [&str; 2],
    wanted: &[&str],
    cache: &Cache,
) -> io::Result<Option<PathBuf>> {
    for file in wanted {
        let Some(remote) = client.look_up(known, file)? else { continue };
        let path = cache.store(&remote, &|blob| client.download(&remote, blob))?;
        download_config(client, &remote.commit, cache)?;
        // Last, so that a revision never leads to half a model.
        cache.set_commit(revision, &remote.commit)?;
        return Ok(Some(path));
    }
    Ok(None)
}

fn download_config(client: &Client, commit: &str, cache: &Cache) -> io::Result<()> {
    if cache.knows(commit, CONFIG_FILE) {
        return Ok(());
    }
    match client.look_up(commit, CONFIG_FILE)? {
        Some(config) => cache.store(&config, &|blob| client.download(&config, blob)).map(drop),
        None => cache.note_absent(commit, CONFIG_FILE),
    }
}
