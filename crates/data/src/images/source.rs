use std::path::Path;

use super::{Image, folder, idx};
use crate::{Error, Result};

/// Numbered images, each with a class number.
pub trait Source: Send + Sync + 'static {
    /// The class of every image.
    fn labels(&self) -> &[u32];

    /// The channels of every image: 1 or 3.
    fn channels(&self) -> usize;

    /// Reads one image.
    fn image(&self, index: usize) -> Result<Image>;

    /// Says where an image is, for messages.
    fn describe(&self, index: usize) -> String;

    /// See [`Dataset::fingerprint`](crate::Dataset::fingerprint).
    fn fingerprint(&self) -> u64;
}

/// What a data folder holds.
#[non_exhaustive]
pub struct Splits {
    /// The class names, in the order of their numbers.
    pub classes: Vec<String>,
    /// The training images.
    pub train: Box<dyn Source>,
    /// The validation images, if there are any.
    pub val: Option<Box<dyn Source>>,
    /// What the user should know about the folder, such as files that were passed over.
    pub notices: Vec<String>,
}

impl Splits {
    /// Opens a folder of IDX files, of `train/` and `val/` with class folders, or of class folders.
    pub fn open(root: &Path) -> Result<Self> {
        let entries = folder::visible_entries(root)?;
        match idx::open(root, &entries)? {
            Some(splits) => Ok(splits),
            None if entries.iter().any(|entry| entry.is_dir()) => folder::open(root, &entries),
            None => Err(Error::file(
                root,
                "this folder has no class folders and no IDX files (such as train-images-idx3-ubyte.gz)",
            )),
        }
    }
}
