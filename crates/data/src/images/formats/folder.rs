//! Folders of images with a sub-folder for each class.

use std::collections::HashSet;
use std::io::Read;
use std::path::{Path, PathBuf};

use isotrain_comm::wording;

use super::catalog::{Catalog, Files};
use super::detect::is_layout_folder;
use super::folder_names::{holds_images, is_a_piece, may_hold_masks};
use super::labels::Labels;
use super::strings::Strings;
use super::walk::{self, has_ending, has_image_ending, name};
use super::{LabelKind, ReadContext, Split};
use crate::images::decode::{SIGNATURE_BYTES, is_image};
use crate::regular_file::open_regular;
use crate::{Error, Result};

/// Files that come one to an image, and are not worth opening.
const SIDECARS: [&str; 5] = ["txt", "json", "xml", "xmp", "csv"];

/// A file that is named as an image counts even if it is broken, so that it gets reported.
fn counts_as_image(file: &Path) -> bool {
    let starts_as_image = || {
        let mut start = Vec::new();
        let read = open_regular(file)
            .and_then(|(file, _)| file.take(SIGNATURE_BYTES).read_to_end(&mut start));
        read.is_ok() && is_image(&start)
    };
    has_image_ending(file) || (!has_ending(file, &SIDECARS) && starts_as_image())
}

/// The images at any depth below a folder, sorted.
pub fn find_images(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    walk::walk(folder, &mut |file| files.extend(counts_as_image(file).then(|| file.to_owned())))?;
    Ok(files)
}

/// The sub-folders. A broken link may have been one, whose loss would renumber the classes.
fn folders_in(root: &Path) -> Result<Vec<PathBuf>> {
    let is_broken = |name: &Path| !has_image_ending(name) && !root.join(name).exists();
    match walk::entries(root, |name, is_folder| !is_folder && is_broken(name))?.first() {
        Some(link) => Err(Error::file(link, "this link leads nowhere")),
        None => walk::folders(root),
    }
}

fn has_folders(folder: &Path) -> bool {
    walk::folders(folder).is_ok_and(|inside| !inside.is_empty())
}

/// The folders of training, validation and test images, each with class folders inside.
pub(super) fn splits(root: &Path, notices: &mut Vec<String>) -> Result<[Vec<PathBuf>; 3]> {
    let folders = folders_in(root)?;
    let find = |split_of: &dyn Fn(&Path) -> Option<Split>| {
        [Split::Train, Split::Val, Split::Test].map(|split| {
            Vec::from_iter(folders.iter().find(|folder| split_of(folder) == Some(split)).cloned())
        })
    };
    // Without folders inside, `train`, `valid` and `test tube` are classes like any other.
    let nested = |found: &[Vec<PathBuf>; 3]| {
        found.iter().flatten().filter(|folder| has_folders(folder)).count()
    };
    let (exact, loose) = (find(&|folder| Split::of_word(&name(folder))), find(&Split::of_name));
    let found = match (nested(&exact), exact.iter().flatten().count()) {
        (1.., _) if !exact[0].is_empty() || !exact[1].is_empty() => exact,
        (_, named) if !exact[0].is_empty() && named > 1 => exact,
        _ if nested(&loose) > 1 => loose,
        _ => return Ok([vec![root.into()], Vec::new(), Vec::new()]),
    };
    let unused =
        folders.iter().filter(|folder| !found.iter().flatten().any(|used| used == *folder));
    notices.extend(unused.map(|folder| {
        format!("{} is not used: it is not named train, val or test", folder.display())
    }));
    // Unzipping often leaves `train/train`.
    let inner = |folder: PathBuf| match walk::folders(&folder).as_deref() {
        Ok([only]) if only.file_name() == folder.file_name() && has_folders(only) => only.clone(),
        _ => folder,
    };
    Ok(found.map(|folders| folders.into_iter().map(inner).collect()))
}

/// What to do if a folder without images is part of a well-known layout, and no class.
fn other_layout(folder: &Path) -> Option<String> {
    let images = folder.with_file_name("images");
    let has_classes = walk::folders(&images)
        .is_ok_and(|inside| inside.iter().any(|inner| Split::of_name(inner).is_none()));
    has_classes.then(|| format!("if the classes are in {}, make that the root", images.display()))
}

/// Says what folders side by side are, if they are plainly not classes.
fn what_else(folders: &[PathBuf]) -> Option<String> {
    let both = |first: &Path, second: &Path| format!("`{}` and `{}`", name(first), name(second));
    let has_images = |folder: &&PathBuf| {
        let mut found = false;
        walk::look_around(folder, 100, |_| true, &mut |file| found |= has_image_ending(file));
        found
    };
    if let Some(images) = folders.iter().find(|folder| holds_images(folder))
        && let Some(masks) = folders.iter().filter(|folder| may_hold_masks(folder)).find(has_images)
    {
        return Some(format!(
            "{} look like images and their masks, and masks are not read",
            both(images, masks)
        ));
    }
    let [first, second, ..] = folders else { return None };
    let splits = HashSet::<_>::from_iter(
        folders.iter().filter_map(|folder| Split::of_name(folder)).map(|split| split as u8),
    );
    let unlabelled = "and not classes\nhint: list the images with their labels in a labels.csv";
    match () {
        () if splits.len() > 1
            && 2 * folders.iter().filter(|folder| is_layout_folder(folder)).count()
                > folders.len() =>
        {
            Some(format!("{} look like splits, {unlabelled}", both(first, second)))
        }
        () if folders.iter().all(|folder| is_a_piece(folder)) => {
            Some(format!("{} look like parts of one set, {unlabelled}", both(first, second)))
        }
        () => None,
    }
}

/// True if the folders in `root` are plainly something else.
pub(super) fn are_no_classes(root: &Path) -> bool {
    walk::folders(root).is_ok_and(|folders| what_else(&folders).is_some())
}

fn check_are_classes(root: &Path, folders: &[PathBuf]) -> Result<()> {
    let inner = walk::folders(&folders[0])?;
    let masks_inside =
        || what_else(&inner).filter(|_| inner.iter().any(|folder| may_hold_masks(folder)));
    match what_else(folders)
        .map(|problem| (root, problem))
        .or_else(|| Some((&folders[0], masks_inside()?)))
    {
        Some((folder, problem)) => {
            Err(Error::file(folder, format!("{problem}\n{}", super::TRUST_HINT)))
        }
        None => Ok(()),
    }
}

pub(super) fn read(root: &Path, split: Split, context: &mut ReadContext) -> Result<Catalog> {
    let mut folders = folders_in(root)?;
    let mut loose = walk::entries(root, |name, is_folder| !is_folder && has_image_ending(name))?;
    if context.options.ignore_labels && !loose.is_empty() {
        (folders, loose) = (vec![root.into()], Vec::new());
    }
    if folders.is_empty() {
        return Err(Error::file(root, "this folder needs a sub-folder of images for each class"));
    }
    folders.sort_by_cached_key(|folder| super::labels::composed(&name(folder)));
    if !(context.options.trust_labels || context.options.ignore_labels) {
        check_are_classes(root, &folders)?;
    }
    let mut files = Files { root: root.into(), names: Strings::default(), lengths: 0 };
    let mut labels = Labels::new(LabelKind::Classes);
    let (mut passed_over, mut example) = (loose.len(), loose.into_iter().next());
    for folder in &folders {
        let (class, before) = (labels.declare(&name(folder)), labels.len());
        walk::walk(folder, &mut |file| {
            if counts_as_image(file) {
                files.names.push(file.strip_prefix(root).unwrap_or(file));
                files.count_length(file.metadata().map_or(0, |found| found.len()));
                labels.push_class(class);
            } else {
                passed_over += 1;
                example.get_or_insert_with(|| file.to_owned());
            }
        })?;
        if labels.len() == before && split == Split::Train && context.options.classes.is_none() {
            let hint =
                other_layout(folder).map(|hint| format!("\nhint: {hint}")).unwrap_or_default();
            return Err(Error::file(folder, format!("this class has no image{hint}")));
        }
    }
    let is_split =
        |inner: &PathBuf| Split::of_word(&name(inner)).is_some_and(|inner| inner != split);
    context.notices.extend(walk::folders(&folders[0])?.into_iter().find(is_split).map(|inner| {
        format!(
            "{} counts as {split} images: a split's folder must be above the classes'",
            inner.display()
        )
    }));
    context.notices.extend(example.map(|example| {
        let example = example.display();
        format!(
            "skipped {}, such as {example}: only images in a class's folder are read",
            wording::count(passed_over, "file")
        )
    }));
    Ok(Catalog::new(files, labels))
}
