//! Folders of images with a sub-folder for each class.

use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::Xxh3;

use super::{Image, Source, Splits, read_image};
use crate::{Error, Result};

const ENDINGS: [&str; 3] = ["jpg", "jpeg", "png"];
/// What operating systems leave behind, apart from names that start with a dot.
const LITTER: [&str; 3] = ["__MACOSX", "Thumbs.db", "desktop.ini"];

struct FolderImages {
    root: PathBuf,
    files: Vec<Box<Path>>,
    labels: Vec<u32>,
    fingerprint: u64,
}

/// A folder's entries without hidden ones, sorted so that the listing order never matters.
pub(super) fn visible_entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let list =
        || folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>();
    let mut entries = list().map_err(|error| Error::file(folder, error))?;
    entries.retain(|entry| !name(entry).starts_with('.') && !LITTER.contains(&&*name(entry)));
    entries.sort();
    Ok(entries)
}

fn has_image_ending(file: &Path) -> bool {
    file.extension()
        .is_some_and(|ending| ENDINGS.iter().any(|known| ending.eq_ignore_ascii_case(known)))
}

/// The images at any depth below a folder, sorted.
pub fn find_images(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    walk(folder, &mut Vec::new(), &mut files)?;
    files.retain(|file| has_image_ending(file));
    Ok(files)
}

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

pub(super) fn open(root: &Path, entries: &[PathBuf]) -> Result<Splits> {
    let split = |names: &[&str]| {
        let is_named =
            |entry: &&PathBuf, wanted| name(entry).eq_ignore_ascii_case(wanted) && entry.is_dir();
        names.iter().find_map(|wanted| entries.iter().find(|entry| is_named(entry, wanted)))
    };
    let val_root = split(&["val", "valid", "validation"]);
    // Without folders inside, `train` is a class like `bus` and `car`.
    let train_root = split(&["train", "training"])
        .filter(|train| val_root.is_some() || class_folders(train).is_ok());
    let train_root = train_root.map_or(root, |train| train);
    if let Some(val_root) = val_root.filter(|_| train_root == root) {
        return Err(Error::file(val_root, "there is no train/ folder beside it"));
    }
    let classes: Vec<_> = class_folders(train_root)?.iter().map(|folder| name(folder)).collect();
    let is_unused = |entry: &&PathBuf| {
        train_root != root && entry.is_dir() && *entry != train_root && Some(*entry) != val_root
    };
    let unused = entries
        .iter()
        .filter(is_unused)
        .map(|folder| format!("{} is not used: it is neither train/ nor val/", folder.display()));

    let mut passed_over = Vec::new();
    let train = FolderImages::list(train_root, &classes, &mut passed_over)?;
    if let Some(empty) =
        (0..classes.len()).find(|&class| train.labels.binary_search(&(class as u32)).is_err())
    {
        return Err(Error::file(
            &train_root.join(&classes[empty]),
            "this class has no JPEG or PNG file",
        ));
    }
    let val =
        val_root.map(|root| FolderImages::list(root, &classes, &mut passed_over)).transpose()?;
    let notices = passed_over.first().map(|first: &PathBuf| {
        let (count, first) = (passed_over.len(), first.display());
        format!("passed over {count} file(s) outside a class or not named .jpg, .jpeg or .png, such as {first}")
    });
    let val = val.map(|val| Box::new(val) as Box<dyn Source>);
    Ok(Splits { classes, train: Box::new(train), val, notices: unused.chain(notices).collect() })
}

fn class_folders(root: &Path) -> Result<Vec<PathBuf>> {
    let mut folders = visible_entries(root)?;
    folders.retain(|entry| entry.is_dir());
    match folders.is_empty() {
        true => Err(Error::file(root, "this folder needs a sub-folder of images for each class")),
        false => Ok(folders),
    }
}

/// Appends the files at any depth below `folder`. `inside` holds the folders being listed.
fn walk(folder: &Path, inside: &mut Vec<PathBuf>, files: &mut Vec<PathBuf>) -> Result<()> {
    let real = folder.canonicalize().map_err(|error| Error::file(folder, error))?;
    if inside.contains(&real) {
        return Err(Error::file(folder, "this link leads back to a folder that contains it"));
    }
    inside.push(real);
    for entry in visible_entries(folder)? {
        match entry.is_dir() {
            true => walk(&entry, inside, files)?,
            false => files.push(entry),
        }
    }
    inside.pop();
    Ok(())
}

impl FolderImages {
    fn list(root: &Path, classes: &[String], passed_over: &mut Vec<PathBuf>) -> Result<Self> {
        let mut images =
            Self { root: root.to_owned(), files: Vec::new(), labels: Vec::new(), fingerprint: 0 };
        passed_over.extend(
            visible_entries(root)?
                .into_iter()
                .filter(|entry| has_image_ending(entry) && !entry.is_dir()),
        );
        let mut hash = Xxh3::new();
        for folder in class_folders(root)? {
            let class = name(&folder);
            let Some(label) = classes.iter().position(|known| *known == class) else {
                return Err(Error::file(&folder, "the training images have no class of this name"));
            };
            let mut files = Vec::new();
            walk(&folder, &mut Vec::new(), &mut files)?;
            for file in files {
                if has_image_ending(&file) {
                    let relative = file.strip_prefix(root).unwrap_or(&file);
                    hash.update(relative.as_os_str().as_encoded_bytes());
                    // The size tells most replaced images, without reading any.
                    hash.update(&file.metadata().map_or(0, |found| found.len()).to_le_bytes());
                    images.files.push(relative.into());
                    images.labels.push(label as u32);
                } else {
                    passed_over.push(file);
                }
            }
        }
        match images.files.is_empty() {
            true => Err(Error::file(root, "its class folders have no JPEG or PNG file")),
            false => Ok(Self { fingerprint: hash.digest(), ..images }),
        }
    }
}

impl Source for FolderImages {
    fn labels(&self) -> &[u32] {
        &self.labels
    }

    fn channels(&self) -> usize {
        3
    }

    fn image(&self, index: usize) -> Result<Image> {
        let file = self.files.get(index);
        let path = self.root.join(
            file.ok_or_else(|| Error::file(&self.root, format!("there is no image {index}")))?,
        );
        read_image(&path)
    }

    fn describe(&self, index: usize) -> String {
        self.root
            .join(self.files.get(index).map_or(Path::new(""), |file| file))
            .display()
            .to_string()
    }

    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }
}
