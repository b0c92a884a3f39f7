//! Keeps a run from writing to a folder that is no longer its own.
//!
//! A run holds its folder's lock file open. Once that path leads to another file or to none, the
//! folder has been moved, removed or replaced. The process knows all folders that it owns, so that
//! the files of hooks and scripts are checked too.

use std::fs::{File, Metadata, TryLockError};
use std::io::ErrorKind::{NotADirectory, NotFound, StaleNetworkFileHandle};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::time::{Duration, Instant};

use isotrain_comm::wording::shown;

use crate::{Error, Result, notice};

const LOCK_FILE: &str = ".lock";
const WORKERS_END_WITHIN: Duration = Duration::from_secs(5);

static OWNED: Mutex<Vec<Weak<OwnedFolder>>> = Mutex::new(Vec::new());

/// No other job can use the folder while this lives. A killed process gives it up by itself.
pub(crate) struct OwnedFolder {
    folder: PathBuf,
    lock: File,
    needed: OnceLock<PathBuf>,
}

/// What tells a file or a folder from any other that is given its name, as long as it is open.
pub fn file_id(found: &Metadata) -> (u64, u64) {
    (found.dev(), found.ino())
}

/// The error of a run whose folder is gone.
pub fn lost(folder: &Path) -> Error {
    Error::invalid(format!(
        "{} was moved, removed or taken by another job, so this run stops and leaves it alone\n\
         hint: a run that was moved goes on from its last checkpoint, if you name its new folder",
        shown(folder)
    ))
}

/// Fails if `path` is in a folder that a run of this process has lost.
pub fn check(path: &Path) -> Result<()> {
    let owned = OWNED.lock().unwrap_or_else(PoisonError::into_inner).clone();
    let contains = |own: &Arc<OwnedFolder>| {
        let [path, folder] = [path, &own.folder].map(std::path::absolute);
        path.is_ok_and(|path| folder.is_ok_and(|folder| path.starts_with(folder)))
    };
    owned.iter().filter_map(Weak::upgrade).filter(contains).try_for_each(|own| own.check())
}

/// A folder's lock, which is taken before the folder is read. A file system may have none to give.
pub(crate) struct Lock(std::io::Result<File>);

fn open_lock_file(folder: &Path) -> Result<File> {
    let path = folder.join(LOCK_FILE);
    Ok(fs_err::OpenOptions::new().create(true).append(true).open(path)?.into_file())
}

impl Lock {
    pub fn take(folder: &Path) -> Result<Self> {
        let file = open_lock_file(folder)?;
        match file.try_lock() {
            Ok(()) => Ok(Self(Ok(file))),
            Err(TryLockError::Error(unsupported)) => Ok(Self(Err(unsupported))),
            Err(TryLockError::WouldBlock) => {
                Err(Error::invalid(format!("another job is writing to {}", shown(folder))))
            }
        }
    }

    /// The same after the holder's death, which its forked workers may outlive for a moment.
    pub fn take_over(folder: &Path) -> Result<Self> {
        let began = Instant::now();
        loop {
            match Self::take(folder) {
                Err(Error::Invalid(_)) if began.elapsed() < WORKERS_END_WITHIN => {
                    std::thread::sleep(Duration::from_millis(5));
                }
                outcome => return outcome,
            }
        }
    }

    /// Call it once the folder is known to be this run's. Without a lock, any other job there stops.
    pub fn own(self, folder: &Path) -> Result<Arc<OwnedFolder>> {
        let lock = self.0.or_else(|unsupported| {
            notice::warn(format!(
                "{} cannot be locked ({unsupported}), so a second start of this run would take it over",
                shown(folder)
            ));
            fs_err::remove_file(folder.join(LOCK_FILE))?;
            open_lock_file(folder)
        })?;
        let own = Arc::new(OwnedFolder { folder: folder.into(), lock, needed: OnceLock::new() });
        let mut owned = OWNED.lock().unwrap_or_else(PoisonError::into_inner);
        owned.retain(|other| other.strong_count() > 0);
        owned.push(Arc::downgrade(&own));
        Ok(own)
    }
}

impl OwnedFolder {
    /// From now on the folder is lost without this file, as after `rm run/*`, which spares the lock.
    pub fn needs(&self, file: PathBuf) {
        self.needed.get_or_init(|| file);
    }

    pub fn check(&self) -> Result<()> {
        let ids = || {
            self.needed.get().map(|file| file.metadata()).transpose()?;
            Ok::<_, std::io::Error>([
                self.lock.metadata()?,
                self.folder.join(LOCK_FILE).metadata()?,
            ])
        };
        let is_lost = match ids() {
            Ok([held, found]) => file_id(&held) != file_id(&found),
            // Any other fault may pass, and a write would report it.
            Err(error) => matches!(error.kind(), NotFound | NotADirectory | StaleNetworkFileHandle),
        };
        if is_lost { Err(lost(&self.folder)) } else { Ok(()) }
    }
}
