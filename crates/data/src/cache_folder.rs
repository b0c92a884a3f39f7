use std::fs::{File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::{Path, PathBuf};

/// The variable that moves the [`cache_folder`].
pub const CACHE_FOLDER_VARIABLE: &str = "ISOTRAIN_CACHE_DIR";

/// Where isotrain keeps files that it can make again: `~/.cache/isotrain`, unless that is moved.
pub fn cache_folder() -> PathBuf {
    let variable = |name| std::env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
    let users =
        || variable("XDG_CACHE_HOME").or(std::env::home_dir().map(|home| home.join(".cache")));
    let folder = variable(CACHE_FOLDER_VARIABLE).or_else(|| Some(users()?.join("isotrain")));
    folder.unwrap_or(".isotrain-cache".into())
}

/// Has one process fill an entry of a cache while the others wait.
///
/// On a file system without locks each fills a copy of its own, and the first or the last stays.
#[doc(hidden)]
pub struct CacheLock(Option<File>);

impl CacheLock {
    /// `on_wait` is called if another process has the lock.
    pub fn take(path: &Path, on_wait: impl FnOnce()) -> io::Result<Self> {
        let file = File::create(path)?;
        match file.try_lock() {
            Ok(()) => Ok(Self(Some(file))),
            Err(TryLockError::Error(_)) => Ok(Self(None)),
            Err(TryLockError::WouldBlock) => {
                on_wait();
                file.lock().map(|()| Self(Some(file)))
            }
        }
    }

    /// Where this process alone writes the entry until it is whole.
    pub fn partial(&self, entry: &Path, ending: &str) -> PathBuf {
        match self.0 {
            Some(_) => entry.with_added_extension(ending),
            None => entry
                .with_added_extension(format!("{:x}.{ending}", RandomState::new().hash_one(entry))),
        }
    }
}
