//! One model's folder in `huggingface_hub`'s cache.
//!
//! `refs/REVISION` holds a commit, and `snapshots/COMMIT/FILE` is a link to `blobs/ETAG`.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use isotrain_data::CacheLock;

use super::client::Remote;
use super::{is_plain, variable};

pub(super) struct Cache {
    pub folder: PathBuf,
    locks: PathBuf,
}

/// With `~` for the user's home, as in Python.
pub(super) fn path_variable(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(variable(name)?);
    let in_home =
        path.strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    in_home.or(Some(path))
}

pub(super) fn home() -> PathBuf {
    let users = path_variable("XDG_CACHE_HOME")
        .unwrap_or(std::env::home_dir().unwrap_or_default().join(".cache"));
    path_variable("HF_HOME").unwrap_or(users.join("huggingface"))
}

/// Makes the folder that `path` belongs in.
fn placed(path: PathBuf) -> io::Result<PathBuf> {
    let folder = path.parent().unwrap_or(&path);
    let named = |error: io::Error| io::Error::other(format!("{}: {error}", folder.display()));
    fs::create_dir_all(folder).map_err(named)?;
    Ok(path)
}

impl Cache {
    pub fn of(repository: &str) -> Self {
        let root = path_variable("HF_HUB_CACHE")
            .or(path_variable("HUGGINGFACE_HUB_CACHE"))
            .unwrap_or(home().join("hub"));
        let name = format!("models--{}", repository.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn commit(&self, revision: &str) -> Option<String> {
        let named = fs::read_to_string(self.folder.join("refs").join(revision));
        Some(named.map_or(revision.into(), |commit| commit.trim().to_owned()))
            .filter(|commit| is_plain(commit))
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        if revision == commit {
            return Ok(());
        }
        let path = placed(self.folder.join("refs").join(revision))?;
        let _lock = self.lock(revision)?;
        isotrain_core::files::write_atomically(&path, commit.as_bytes())
            .map_err(|error| io::Error::other(error.to_string()))
    }

    pub fn file(&self, commit: &str, file: &str) -> Option<PathBuf> {
        Some(self.folder.join("snapshots").join(commit).join(file)).filter(|path| path.is_file())
    }

    /// Whether the file is here, or is known not to exist.
    pub fn knows(&self, commit: &str, file: &str) -> bool {
        self.file(commit, file).is_some() || self.absent(commit, file).exists()
    }

    pub fn note_absent(&self, commit: &str, file: &str) -> io::Result<()> {
        fs::write(placed(self.absent(commit, file))?, "")
    }

    fn absent(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }

    fn lock(&self, name: &str) -> io::Result<CacheLock> {
        let on_wait =
            || tracing::info!("waiting for another process that is fetching the same model");
        CacheLock::take(&placed(self.locks.join(format!("{name}.lock")))?, on_wait)
    }

    /// The file's path. Unless it is here, one process has `complete` finish a partial copy.
    pub fn store(
        &self,
        remote: &Remote,
        complete: &dyn Fn(&Path) -> io::Result<()>,
    ) -> io::Result<PathBuf> {
        let lock = self.lock(&remote.etag)?;
        let blob = placed(self.folder.join("blobs").join(&remote.etag))?;
        if !blob.exists() {
            let partial = lock.partial(&blob, "incomplete");
            complete(&partial)?;
            fs::rename(partial, &blob)?;
        }
        let link = placed(self.folder.join("snapshots").join(&remote.commit).join(&remote.file))?;
        if !link.exists() {
            let _ = fs::remove_file(&link);
            let up = "../".repeat(1 + remote.file.split('/').count());
            // Some file systems have no links.
            std::os::unix::fs::symlink(format!("{up}blobs/{}", remote.etag), &link)
                .or_else(|_| fs::rename(&blob, &link))?;
        }
        Ok(link)
    }
}
