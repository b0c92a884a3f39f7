//! Folders of images with a sub-folder for each class.

use std::io::Read;
use std::path::{Path, PathBuf};

use super::catalog::{Catalog, Files};
use super::labels::Labels;
use super::strings::Strings;
use super::walk::{self, has_ending, has_image_ending, name};
use super::{LabelKind, Reading, Split};
use crate::images::decode::{SIGNATURE_BYTES, is_image};
use crate::text::open_regular;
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

/// The folders of training, validation and test images, each with class folders inside.
pub(super) fn splits(root: &Path, notices: &mut Vec<String>) -> Result<[Vec<PathBuf>; 3]> {
    let folders = walk::folders(root)?;
    // `test tube` is a class, unless every folder is named so: `seg_train` and `seg_test`.
    let all_are_splits = folders.iter().all(|folder| Split::of_name(folder).is_some());
    let split_of = |folder: &Path| match all_are_splits {
        true => Split::of_name(folder),
        false => Split::of_word(&name(folder)),
    };
    let found = [Split::Train, Split::Val, Split::Test].map(|split| {
        Vec::from_iter(folders.iter().find(|folder| split_of(folder) == Some(split)).cloned())
    });
    // Without folders inside, `train` is a class like `bus` and `car`.
    let has_classes = |folder: &PathBuf| walk::folders(folder).is_ok_and(|found| !found.is_empty());
    let has_test = all_are_splits && !found[2].is_empty();
    if found[1].is_empty() && !has_test && !found[0].iter().any(has_classes) {
        return Ok([vec![root.into()], Vec::new(), Vec::new()]);
    }
    let unused =
        folders.iter().filter(|folder| !found.iter().flatten().any(|used| used == *folder));
    notices.extend(
        unused.map(|folder| format!("{} is not used: it is not a split", folder.display())),
    );
    Ok(found)
}

pub(super) fn read(root: &Path, split: Split, reading: &mut Reading) -> Result<Catalog> {
    let mut folders = walk::folders(root)?;
    if folders.is_empty() {
        return Err(Error::file(root, "this folder needs a sub-folder of images for each class"));
    }
    folders.sort_by_cached_key(|folder| super::labels::composed(&name(folder)));
    let mut files = Files { root: root.into(), names: Strings::default(), lengths: 0 };
    let mut labels = Labels::new(LabelKind::Classes);
    let loose = walk::entries(root, |name, is_folder| !is_folder && has_image_ending(name))?;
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
        if labels.len() == before && split == Split::Train && reading.options.classes.is_none() {
            return Err(Error::file(folder, "this class has no image"));
        }
    }
    reading.notices.extend(example.map(|example| {
        let example = example.display();
        format!(
            "passed over {passed_over} file(s) that are not images in a class, such as {example}"
        )
    }));
    if let ([only], Split::Train, None) = (&folders[..], split, &reading.options.classes) {
        let only = only.display();
        reading.notices.push(format!("{only} is the only class: should the root be that folder?"));
    }
    Ok(Catalog::new(files, labels))
}
