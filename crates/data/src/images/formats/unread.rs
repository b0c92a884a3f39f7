//! Names the kinds of data sets that are not read.

use std::path::Path;

use super::walk::{self, has_ending, has_image_ending, name};
use crate::Error;

const MOST_ENTRIES: usize = 2000;

fn kind_of(file: &Path) -> Option<&'static str> {
    let own = name(file).to_lowercase();
    let is_in_cifar = file.parent().is_some_and(|folder| name(folder).starts_with("cifar-"));
    // As in `train-00000-of-01024`, which is how TensorFlow's scripts name ImageNet's.
    let is_numbered_part =
        own.contains("-of-") && own.ends_with(|last: char| last.is_ascii_digit());
    Some(match () {
        () if has_ending(file, &["mdb", "lmdb"]) => "an LMDB database",
        () if own.contains(".tfrec") || has_ending(file, &["record"]) || is_numbered_part => {
            "a TFRecord file"
        }
        () if own.starts_with("data_batch_") || own.starts_with("test_batch") => "a CIFAR batch",
        () if is_in_cifar && ["train", "train.bin"].contains(&&*own) => "a CIFAR batch",
        () if has_ending(file, &["h5", "hdf5"]) => "an HDF5 file",
        () if has_ending(file, &["npy", "npz"]) => "a NumPy file",
        () if has_ending(file, &["arrow"]) => "an Arrow file",
        () if has_ending(file, &["rec"]) => "a RecordIO file",
        () => return None,
    })
}

/// The error for a root that is such a file, or has such files and no images in any other form.
pub(super) fn refusal(root: &Path) -> Option<Error> {
    let (mut found, mut has_images) = (kind_of(root).map(|kind| (root.to_owned(), kind)), false);
    walk::look_around(root, MOST_ENTRIES, |_| true, &mut |file| {
        has_images |= has_image_ending(&file) || has_ending(&file, &["tar", "parquet"]);
        found = found.take().or_else(|| Some((file.clone(), kind_of(&file)?)));
    });
    let (file, kind) = found.filter(|_| !has_images)?;
    let hint = "write its images to files, and list them with their labels in a labels.csv";
    Some(Error::file(&file, format!("this is {kind}, which is not read\nhint: {hint}")))
}
