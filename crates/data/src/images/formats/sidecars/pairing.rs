//! Finds the folder that has an image folder's files of boxes.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::super::Split;
use super::super::folder_names::{holds_boxes, holds_images};
use super::super::walk::{self, has_ending};
use super::stem;

/// How far `images` may be above an image, as in `images/train/day1`.
const DEPTH: usize = 4;

pub(super) struct Pair {
    pub image: PathBuf,
    pub boxes: Option<PathBuf>,
}

pub(super) struct Pairing {
    ending: &'static str,
    /// Each folder's files with that ending, by their stems.
    listings: HashMap<PathBuf, HashMap<String, PathBuf>>,
}

/// The likeliest first.
fn candidates(images: &Path) -> Vec<PathBuf> {
    let inside = |folder: &Path| {
        walk::entries(folder, |name, is_folder| is_folder && holds_boxes(name)).unwrap_or_default()
    };
    let (mut mirrors, mut flat) = (Vec::new(), Vec::new());
    for above in images.ancestors().take(DEPTH).filter(|above| holds_images(above)) {
        let below = images.strip_prefix(above).unwrap_or(images);
        for sibling in above.parent().map(inside).unwrap_or_default() {
            mirrors.push(sibling.join(below));
            flat.push(sibling);
        }
    }
    if let Some((parent, name)) =
        images.parent().zip(images.file_name()).filter(|_| Split::of_name(images).is_some())
    {
        mirrors.extend(inside(parent).iter().map(|sibling| sibling.join(name)));
        flat.extend(inside(parent));
    }
    [mirrors, vec![images.into()], inside(images), flat].concat()
}

impl Pairing {
    pub fn new(ending: &'static str) -> Self {
        Self { ending, listings: HashMap::new() }
    }

    /// `images` are those of one folder.
    pub fn pair(&mut self, images: &[PathBuf]) -> Vec<Pair> {
        let stems = Vec::from_iter(images.iter().map(|image| stem(image)));
        let folders =
            images.first().and_then(|image| image.parent()).map(candidates).unwrap_or_default();
        let folder = folders.into_iter().find(|folder| {
            let listing = self.listing(folder);
            stems.iter().any(|stem| listing.contains_key(stem))
        });
        let listing = folder.as_ref().map(|folder| self.listing(folder));
        let pair = |(image, stem): (&PathBuf, &String)| Pair {
            image: image.clone(),
            boxes: listing.and_then(|listing| listing.get(stem).cloned()),
        };
        images.iter().zip(&stems).map(pair).collect()
    }

    fn listing(&mut self, folder: &Path) -> &HashMap<String, PathBuf> {
        let is_wanted =
            |name: &Path, is_folder: bool| !is_folder && has_ending(name, &[self.ending]);
        let list = || {
            let files = walk::entries(folder, is_wanted).unwrap_or_default();
            files.into_iter().map(|file| (stem(&file), file)).collect()
        };
        self.listings.entry(folder.into()).or_insert_with(list)
    }
}
