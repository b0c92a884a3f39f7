//! What a folder's name says that it holds.

use std::path::Path;

use super::Split;
use super::options::words;
use super::walk::name;

const IMAGES: [&str; 7] =
    ["images", "image", "imgs", "img", "jpegimages", "pngimages", "leftimgbit"];
const BOXES: [&str; 9] =
    ["labels", "label", "annotations", "annotation", "annots", "ann", "xmls", "xml", "outputs"];
const MASKS: [&str; 15] = [
    "masks",
    "mask",
    "gt",
    "groundtruth",
    "gtfine",
    "gtcoarse",
    "seg",
    "segmentation",
    "segmentations",
    "segmentationclass",
    "segmentationobject",
    "trimaps",
    "pedmasks",
    "anndir",
    "manual",
];
/// With a number, these are pieces of one collection.
const PIECES: [&str; 7] = ["part", "batch", "fold", "shard", "chunk", "split", "images"];

/// Its letters in lower case, without a word for a split: `train_Images_2` is `images`.
fn plain(folder: &Path) -> String {
    words(&name(folder)).into_iter().filter(|word| Split::of_word(word).is_none()).collect()
}

pub(super) fn holds_images(folder: &Path) -> bool {
    IMAGES.contains(&&*plain(folder)) || plain(folder) == "imgdir"
}

pub(super) fn holds_boxes(folder: &Path) -> bool {
    BOXES.contains(&&*plain(folder))
}

/// It tells only beside a folder of images, since `mask` and `labels` may be classes.
pub(super) fn may_hold_masks(folder: &Path) -> bool {
    MASKS.contains(&&*plain(folder)) || holds_boxes(folder)
}

/// True for a name such as `part_2` or `HAM10000_images_part_1`.
pub(super) fn is_a_piece(folder: &Path) -> bool {
    let name = name(folder);
    name.ends_with(|last: char| last.is_ascii_digit())
        && words(&name).last().is_some_and(|word| PIECES.contains(&&**word))
}
