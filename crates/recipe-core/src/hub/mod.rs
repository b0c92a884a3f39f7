//! Models on the Hugging Face hub, in the cache that `huggingface_hub` uses.

mod cache;
mod client;

use std::io;
use std::path::{Path, PathBuf};

use cache::Cache;
use client::{Answer, Client, Remote};
use isotrain_core::file_names::WEIGHTS_FILE;
use isotrain_core::weights::sharded::{INDEX_FILES, files_of_index, is_index};
use isotrain_core::{Error, Result};
use ureq::http::StatusCode;

pub const SCHEME: &str = "hf:";
const WEIGHT_FILES: [&str; 4] = [WEIGHTS_FILE, "pytorch_model.bin", INDEX_FILES[0], INDEX_FILES[1]];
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

fn is_set(flag: &str) -> bool {
    variable(flag)
        .is_some_and(|value| !["0", "false", "no", "off"].contains(&&*value.to_lowercase()))
}

impl<'a> Model<'a> {
    fn parse(text: &'a str) -> Result<Self> {
        let (path, revision) = text.split_once('@').unwrap_or((text, "main"));
        match path.splitn(3, '/').collect::<Vec<_>>()[..] {
            [owner, name, ref file @ ..]
                if path.split('/').chain(revision.split('/')).all(is_plain) =>
            {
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

/// `source` with the commit that its revision stands for now, if it is on the hub. It is fetched.
pub fn pinned(source: &str) -> Result<Option<String>> {
    let Some(text) = source.strip_prefix(SCHEME) else { return Ok(None) };
    let (snapshots, path) =
        (Cache::of(&Model::parse(text)?.repository).folder.join("snapshots"), fetch(text)?);
    let commit =
        path.strip_prefix(snapshots).ok().and_then(|inside| inside.iter().next()?.to_str());
    Ok(commit.map(|commit| format!("{SCHEME}{}@{commit}", text.split('@').next().unwrap_or(text))))
}

/// The files that `path` lists, if it is an index, beside which they lie.
fn parts_of(file: &str, path: &Path) -> io::Result<Vec<String>> {
    let names = if is_index(path) {
        files_of_index(path).map_err(io::Error::other)?
    } else {
        Default::default()
    };
    let folder = file.rsplit_once('/').map_or(String::new(), |(folder, _)| format!("{folder}/"));
    let named = |name: String| {
        is_plain(&name).then(|| format!("{folder}{name}")).ok_or_else(|| {
            io::Error::other(format!("{file} lists `{name}`, which is no plain name"))
        })
    };
    names.into_iter().map(named).collect()
}

/// The file of a model's weights. What the cache has is used without asking the hub, so that it works
/// where there is no network.
pub fn fetch(text: &str) -> Result<PathBuf> {
    let model = Model::parse(text)?;
    let cache = Cache::of(&model.repository);
    let wanted = model.file.as_ref().map_or(&WEIGHT_FILES[..], std::slice::from_ref);
    let is_offline = is_set("HF_HUB_OFFLINE");
    let known = cache.commit(model.revision).unwrap_or(model.revision.into());
    let client = Client::new(&model.repository);
    let is_whole = |file: &str, path: &Path| {
        parts_of(file, path)
            .is_ok_and(|parts| parts.iter().all(|part| cache.file(&known, part).is_some()))
    };
    if let Some(path) =
        wanted.iter().find_map(|file| cache.file(&known, file).filter(|path| is_whole(file, path)))
    {
        // Another program may have fetched the weights alone.
        if !is_offline && let Err(error) = download_config(&client, &known, &cache) {
            warn_of_lacking_config(error);
        }
        return Ok(path);
    }
    let failed = |problem: String| {
        Error::other(format!(
            "cannot fetch {SCHEME}{text}: {problem}\n\
             hint: for a host without a network, run `isotrain weights fetch {SCHEME}{text}` on another, \
             and copy {} with `cp -RL` or `rsync -aL`, which follow its links",
            cache.folder.display()
        ))
    };
    if is_offline {
        return Err(failed("it is not in the cache, and HF_HUB_OFFLINE is set".into()));
    }
    let mut refusal = None;
    for file in wanted {
        match client.look_up(&known, file).map_err(|error| failed(error.to_string()))? {
            Answer::Found(remote) => {
                return download(&client, model.revision, &remote, &cache)
                    .map_err(|error| failed(error.to_string()));
            }
            Answer::Refused(status) if status != StatusCode::NOT_FOUND => refusal = Some(status),
            _ => {}
        }
    }
    let Model { repository, revision, .. } = &model;
    let problem = match refusal {
        Some(status) => format!("the hub answered {status} for {repository}"),
        None => format!(
            "the hub has no {} in {repository} at `{revision}`",
            wanted[..wanted.len().min(2)].join(" or ")
        ),
    };
    Err(Error::Setting(format!(
        "{problem}\nhint: check the name; a private or gated model needs HF_TOKEN"
    )))
}

fn store(client: &Client, remote: &Remote, cache: &Cache) -> io::Result<PathBuf> {
    cache.store(remote, &|blob| client.download(remote, blob))
}

fn download(
    client: &Client,
    revision: &str,
    remote: &Remote,
    cache: &Cache,
) -> io::Result<PathBuf> {
    let path = store(client, remote, cache)?;
    for part in parts_of(&remote.file, &path)? {
        let Answer::Found(part) = client.look_up(&remote.commit, &part)? else {
            return Err(io::Error::other(format!(
                "the hub does not give {part}, which {} lists",
                remote.file
            )));
        };
        store(client, &part, cache)?;
    }
    download_config(client, &remote.commit, cache)?;
    // Last, so that a revision never leads to half a model.
    cache.set_commit(revision, &remote.commit)?;
    Ok(path)
}

fn warn_of_lacking_config(cause: impl std::fmt::Display) {
    tracing::warn!(
        "going on without the model's {CONFIG_FILE}, and any class names in it: {cause}"
    );
}

fn download_config(client: &Client, commit: &str, cache: &Cache) -> io::Result<()> {
    if cache.knows(commit, CONFIG_FILE) {
        return Ok(());
    }
    match client.look_up(commit, CONFIG_FILE)? {
        Answer::Found(config) => drop(store(client, &config, cache)?),
        // Other programs trust this note, so nothing but the hub's own word is kept as one.
        Answer::NoSuchFile => cache.note_absent(commit, CONFIG_FILE)?,
        Answer::Refused(StatusCode::NOT_FOUND) => {}
        Answer::Refused(status) => {
            warn_of_lacking_config(format_args!("the hub answered {status}"))
        }
    }
    Ok(())
}
