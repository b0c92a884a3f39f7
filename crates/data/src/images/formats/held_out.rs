//! Takes validation images from the training images.

use std::sync::Arc;

use serde_json::Value;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::catalog::{Catalog, no_such_image};
use crate::Result;
use crate::images::{Source, Stored, Target};

struct Subset {
    whole: Arc<Catalog>,
    indices: Vec<u32>,
}

/// Holds out `share` of each class that has two images or more: at least one, and never all.
///
/// Images are ranked by a hash of their names, so that adding or removing one moves at most one
/// other across the split.
pub(super) fn split(
    whole: Catalog,
    share: f64,
    seed: u64,
) -> (Arc<dyn Source>, Option<Arc<dyn Source>>) {
    let whole = Arc::new(whole);
    if share == 0.0 {
        return (whole, None);
    }
    let rank = |index: usize| {
        let number = index.to_le_bytes();
        let hash = xxh3_64_with_seed(whole.store.name(index).unwrap_or(&number), seed);
        (whole.target(index).class().unwrap_or(0), hash, index as u32)
    };
    let mut ranked: Vec<_> = (0..whole.len()).map(rank).collect();
    ranked.sort_unstable();
    let (mut train, mut val) = (Vec::new(), Vec::new());
    for class in ranked.chunk_by(|a, b| a.0 == b.0) {
        // A list may repeat an image, which must stay on one side.
        let images = || class.chunk_by(|a, b| a.1 == b.1);
        let count = images().count();
        let held = ((count as f64 * share).round() as usize).max(1).min(count - 1);
        let held: usize = images().take(held).map(<[_]>::len).sum();
        val.extend(class[..held].iter().map(|ranked| ranked.2));
        train.extend(class[held..].iter().map(|ranked| ranked.2));
    }
    let subset = |mut indices: Vec<u32>| {
        indices.sort_unstable();
        Arc::new(Subset { whole: Arc::clone(&whole), indices }) as Arc<dyn Source>
    };
    (subset(train), (!val.is_empty()).then(|| subset(val)))
}

impl Subset {
    fn in_whole(&self, index: usize) -> Option<usize> {
        self.indices.get(index).map(|&index| index as usize)
    }
}

impl Source for Subset {
    fn len(&self) -> usize {
        self.indices.len()
    }

    fn read(&self, index: usize) -> Result<Stored> {
        self.whole.read(self.in_whole(index).ok_or_else(|| no_such_image(index))?)
    }

    fn target(&self, index: usize) -> Target {
        self.in_whole(index).map_or(Target::None, |index| self.whole.target(index))
    }

    fn size(&self, index: usize) -> Option<[usize; 2]> {
        self.whole.size(self.in_whole(index)?)
    }

    fn image_id(&self, index: usize) -> Option<Value> {
        self.whole.image_id(self.in_whole(index)?)
    }

    fn category_id(&self, name: &str) -> Option<Value> {
        self.whole.category_id(name)
    }

    fn channels(&self) -> usize {
        self.whole.channels()
    }

    fn describe(&self, index: usize) -> String {
        self.in_whole(index).map_or(format!("image {index}"), |index| self.whole.describe(index))
    }

    fn fingerprint(&self) -> u64 {
        self.whole.fingerprint() ^ xxh3_64(bytemuck::cast_slice(&self.indices))
    }
}
