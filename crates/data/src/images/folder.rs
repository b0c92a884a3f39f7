//! Folders of images with a sub-folder for each class.

use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::Xxh3;

use super::{Image, Source, Splits, decode};
use crate::{Error, Result};

const ENDINGS: [&str; 3] = ["jpg", "jpeg", "png"];
/// What operating systems leave behind, apart from names that start with a dot.
const LITTER: [&str; 3] = ["__MACOSX", "Thumbs.db", "desktop.ini"];

struct FolderImages {
    root: PathBuf,
    files: Vec<Box<Path>>,
    labels: Vec<u32>,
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

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

pub(super) fn open(root: &Path, entries: &[PathBuf]) -> Result<Splits> {
    let split = |names: &[&str]| {
        let is_named =
            |entry: &&PathBuf, wanted| name(entry).eq_ignore_ascii_case(wanted) && entry.is_dir();
        names.iter().find_map(|wanted| entries.iter().find(|entry| is_named(entry, wanted)))
    };
    let train_root = split(&["train"]).map_or(root, |train| train);
    let val_root = split(&["val", "valid", "validation"]);
    if let Some(val_root) = val_root.filter(|_| train_root == root) {
        return Err(Error::file(val_root, "there is no train/ folder beside it"));
    }
    let classes: Vec<_> = class_folders(train_root)?.iter().map(|folder| name(folder)).collect();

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
        format!("passed over {count} file(s) not named .jpg, .jpeg or .png, such as {first}")
    });
    let val = val.map(|val| Box::new(val) as Box<dyn Source>);
    Ok(Splits { classes, train: Box::new(train), val, notices: Vec::from_iter(notices) })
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
        let mut images = Self { root: root.to_owned(), files: Vec::new(), labels: Vec::new() };
        for folder in class_folders(root)? {
            let class = name(&folder);
            let Some(label) = classes.iter().position(|known| *known == class) else {
                return Err(Error::file(&folder, "the training images have no class of this name"));
            };
            let mut files = Vec::new();
            walk(&folder, &mut Vec::new(), &mut files)?;
            for file in files {
                let ending = file.extension().unwrap_or_default();
                if ENDINGS.iter().any(|known| ending.eq_ignore_ascii_case(known)) {
                    images.files.push(file.strip_prefix(root).unwrap_or(&file).into());
                    images.labels.push(label as u32);
                } else {
                    passed_over.push(file);
                }
            }
        }
        match images.files.is_empty() {
            true => Err(Error::file(root, "its class folders have no JPEG or PNG file")),
            false => Ok(images),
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
        // Reading a named pipe would wait for ever.
        if path.metadata().is_ok_and(|found| !found.is_file()) {
            return Err(Error::file(&path, "this is not a regular file"));
        }
        let bytes = std::fs::read(&path).map_err(|error| Error::file(&path, error))?;
        decode(&bytes).map_err(|error| Error::file(&path, error))
    }

    fn describe(&self, index: usize) -> String {
        self.root
            .join(self.files.get(index).map_or(Path::new(""), |file| file))
            .display()
            .to_string()
    }

    fn fingerprint(&self) -> u64 {
        let mut hash = Xxh3::new();
        for file in &self.files {
            hash.update(file.as_os_str().as_encoded_bytes());
            hash.update(&[0]);
        }
        hash.digest()
    }
}
