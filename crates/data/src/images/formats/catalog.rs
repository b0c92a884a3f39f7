//! The index that every format is read into.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use isotrain_comm::wording::spelled;
use serde_json::Value;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::Origin;
use super::labels::Labels;
use super::strings::Strings;
use crate::images::decode::read_file;
use crate::images::{Source, Stored, Target};
use crate::{Error, Result};

/// Where the images of a catalog are. Indices are in range.
pub(super) trait Store: Send + Sync {
    fn read(&self, index: usize) -> Result<Stored>;

    fn describe(&self, index: usize) -> String;

    /// It must not depend on where the data is.
    fn fingerprint(&self) -> u64;

    /// What tells an image from the others even if some come or go.
    fn name(&self, _index: usize) -> Option<&[u8]> {
        None
    }

    fn channels(&self) -> usize {
        3
    }
}

pub(super) struct Catalog {
    pub store: Box<dyn Store>,
    pub labels: Labels,
    /// Annotated widths and heights, with zeros where there is none. It may be empty.
    pub sizes: Vec<[u32; 2]>,
    pub ids: CocoIds,
    pub origin: Origin,
}

/// What a COCO file calls its images, and its classes by name. VOC and YOLO have the like.
#[derive(Default)]
pub(super) struct CocoIds {
    pub images: Vec<Value>,
    pub categories: HashMap<String, Value>,
}

impl Catalog {
    pub fn new(store: impl Store + 'static, labels: Labels) -> Self {
        Self {
            store: Box::new(store),
            labels,
            sizes: Vec::new(),
            ids: CocoIds::default(),
            origin: Origin::default(),
        }
    }

    /// The images that the file at `list` names.
    pub fn listed(list: &Path, files: Files, labels: Labels) -> Self {
        let origin = Origin {
            files: vec![list.into()],
            images: Some(files.root.clone()),
            label_column: None,
        };
        Self { origin, ..Self::new(files, labels) }
    }

    pub fn renumber(&mut self, classes: &[String]) -> Result<()> {
        self.labels.renumber(classes).map_err(|(image, name)| {
            let image = self.store.describe(image);
            let alike = classes.iter().find(|class| class.to_lowercase() == name.to_lowercase());
            let hint = alike.map(|class| format!(", which has `{class}`")).unwrap_or_default();
            Error::other(format!(
                "{image}: its class, `{name}`, is not one of those in training{hint}"
            ))
        })
    }

    /// Reads each of some files that all claim to be the index, and insists that they agree.
    pub fn agreed(files: &[PathBuf], mut read: impl FnMut(&Path) -> Result<Self>) -> Result<Self> {
        let first = read(&files[0])?;
        for file in &files[1..] {
            let other = read(file)?;
            let is_same =
                |index| first.labels.spelled_out(index) == other.labels.spelled_out(index);
            if first.store.fingerprint() != other.store.fingerprint()
                || !(0..first.len()).all(is_same)
            {
                return Err(Error::other(format!(
                    "both {} and {} list images, and they differ\nhint: name the file to use, not its folder",
                    files[0].display(),
                    file.display()
                )));
            }
        }
        Ok(first)
    }
}

pub(super) fn no_such_image(index: usize) -> Error {
    Error::other(format!("there is no image {index}"))
}

impl Source for Catalog {
    fn len(&self) -> usize {
        self.labels.len()
    }

    fn read(&self, index: usize) -> Result<Stored> {
        if index < self.len() { self.store.read(index) } else { Err(no_such_image(index)) }
    }

    fn target(&self, index: usize) -> Target {
        self.labels.target(index)
    }

    fn size(&self, index: usize) -> Option<[usize; 2]> {
        let size = self.sizes.get(index).filter(|size| !size.contains(&0))?;
        Some(size.map(|side| side as usize))
    }

    fn image_id(&self, index: usize) -> Option<Value> {
        self.ids.images.get(index).cloned()
    }

    fn category_id(&self, name: &str) -> Option<Value> {
        self.ids.categories.get(name).cloned()
    }

    fn channels(&self) -> usize {
        self.store.channels()
    }

    fn describe(&self, index: usize) -> String {
        if index < self.len() { self.store.describe(index) } else { format!("image {index}") }
    }

    fn fingerprint(&self) -> u64 {
        xxh3_64(bytemuck::cast_slice(&[self.store.fingerprint(), self.labels.hash()]))
    }
}

/// Images in files of their own.
pub(super) struct Files {
    pub root: PathBuf,
    pub names: Strings,
    /// A hash of the files' lengths, which tells most replaced images without reading any.
    pub lengths: u64,
}

impl Files {
    pub fn count_length(&mut self, length: u64) {
        self.lengths = xxh3_64_with_seed(&length.to_le_bytes(), self.lengths);
    }
}

impl Store for Files {
    fn read(&self, index: usize) -> Result<Stored> {
        read_file(&self.root.join(self.names.path(index))).map(Stored::Encoded)
    }

    fn describe(&self, index: usize) -> String {
        spelled(self.root.join(self.names.path(index)))
    }

    fn fingerprint(&self) -> u64 {
        self.names.hash() ^ self.lengths
    }

    fn name(&self, index: usize) -> Option<&[u8]> {
        Some(self.names.bytes(index))
    }
}
