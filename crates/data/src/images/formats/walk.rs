//! Lists folders, without what is hidden and never in the file system's own order.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use isotrain_comm::wording::spelled;

use super::strings::Strings;
use crate::{Error, Result};

/// What systems and tools leave behind, apart from names that start with a dot.
const LITTER: [&str; 9] = [
    "__MACOSX",
    "Icon\r",
    "Thumbs.db",
    "desktop.ini",
    "$RECYCLE.BIN",
    "System Volume Information",
    "@eaDir",
    "lost+found",
    "__pycache__",
];

/// HEIC and AVIF are here so that they are reported, not passed over.
const IMAGE_ENDINGS: [&str; 13] = [
    "jpg", "jpeg", "jpe", "jfif", "png", "gif", "tif", "tiff", "webp", "bmp", "heic", "heif",
    "avif",
];

pub(super) fn is_litter(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".")
        || LITTER.iter().any(|litter| name.eq_ignore_ascii_case(litter))
}

pub(super) fn has_ending(path: impl AsRef<Path>, endings: &[&str]) -> bool {
    let is_known = |ending: &OsStr| endings.iter().any(|known| ending.eq_ignore_ascii_case(known));
    path.as_ref().extension().is_some_and(is_known)
}

pub(super) fn has_image_ending(path: impl AsRef<Path>) -> bool {
    has_ending(path, &IMAGE_ENDINGS)
}

/// Bytes that are not UTF-8 are spelled out, so that two names never become one.
pub(super) fn name(path: &Path) -> String {
    spelled(path.file_name().unwrap_or_default())
}

/// Calls `visit` with each entry's name, and whether it is or leads to a folder.
fn visit_entries(folder: &Path, mut visit: impl FnMut(&OsStr, bool)) -> Result<()> {
    let mut list = || -> std::io::Result<()> {
        for entry in folder.read_dir()? {
            let entry = entry?;
            let (name, kind) = (entry.file_name(), entry.file_type()?);
            if !is_litter(&name) {
                visit(&name, kind.is_dir() || (kind.is_symlink() && entry.path().is_dir()));
            }
        }
        Ok(())
    };
    list().map_err(|error| Error::file(folder, error))
}

/// The entries that `keep` takes by their name and by whether they are folders.
pub(super) fn entries(folder: &Path, keep: impl Fn(&Path, bool) -> bool) -> Result<Vec<PathBuf>> {
    let mut kept = Vec::new();
    visit_entries(folder, |name, is_folder| {
        kept.extend(keep(name.as_ref(), is_folder).then(|| folder.join(name)));
    })?;
    kept.sort();
    Ok(kept)
}

pub(super) fn folders(folder: &Path) -> Result<Vec<PathBuf>> {
    entries(folder, |_, is_folder| is_folder)
}

/// The files below `folder`, the nearest first, without those in folders that `enters` refuses.
///
/// It is for a look around that must end soon: it passes over faults, and stops after `most` entries.
pub(super) fn look_around(
    folder: &Path,
    most: usize,
    enters: impl Fn(&Path) -> bool,
    visit: &mut dyn FnMut(PathBuf),
) {
    let (mut waiting, mut seen) = (VecDeque::from([folder.to_owned()]), 0);
    while let Some(folder) = waiting.pop_front().filter(|_| seen < most) {
        let mut inside = Vec::new();
        let _ =
            visit_entries(&folder, |name, is_folder| inside.push((folder.join(name), is_folder)));
        inside.sort();
        seen += inside.len();
        for (path, is_folder) in inside {
            if !is_folder {
                visit(path);
            } else if enters(&path) {
                waiting.push_back(path);
            }
        }
    }
}

/// Calls `visit` with each file at any depth below `folder`. Links are followed.
pub(super) fn walk(folder: &Path, visit: &mut dyn FnMut(&Path)) -> Result<()> {
    walk_inside(folder, &mut Vec::new(), visit)
}

fn walk_inside(
    folder: &Path,
    inside: &mut Vec<PathBuf>,
    visit: &mut dyn FnMut(&Path),
) -> Result<()> {
    let real = folder.canonicalize().map_err(|error| Error::file(folder, error))?;
    if inside.iter().any(|outer| outer.starts_with(&real)) {
        return Err(Error::file(folder, "this link leads back to a folder that contains it"));
    }
    inside.push(real);
    let (mut names, mut order) = (Strings::default(), Vec::new());
    visit_entries(folder, |name, is_folder| {
        order.push((names.len() as u32, is_folder));
        names.push(name);
    })?;
    order.sort_unstable_by_key(|(entry, _)| names.bytes(*entry as usize));
    for (entry, is_folder) in order {
        let path = folder.join(names.path(entry as usize));
        match is_folder {
            true => walk_inside(&path, inside, visit)?,
            false => visit(&path),
        }
    }
    inside.pop();
    Ok(())
}
