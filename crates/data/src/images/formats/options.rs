use std::fmt;
use std::path::{Path, PathBuf};

use encoding_rs::Encoding;
use serde::{Deserialize, Serialize};

use crate::text::TextFile;

/// How labelled images are kept.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Format {
    /// A folder for each class.
    Folders,
    /// The files of MNIST and its relatives.
    Idx,
    /// Paths and labels, as text, CSV, TSV, JSON Lines or OpenMMLab's JSON.
    List,
    /// COCO's detection JSON.
    Coco,
    /// Tar files with an image and a label under each key.
    WebDataset,
    /// Parquet files with the images' bytes in a column, as on the Hugging Face hub.
    Parquet,
    /// Pascal VOC's XML file of boxes for each image.
    Voc,
    /// YOLO's text file of boxes for each image, with or without a `data.yaml`.
    Yolo,
}

/// What images are labelled with. See [`Target`](crate::images::Target).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum LabelKind {
    Classes,
    Text,
    Boxes,
}

/// A part of a data set.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Split {
    Train,
    Val,
    Test,
}

macro_rules! shown_in_lower_case {
    ($($name:ident),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&format!("{self:?}").to_lowercase())
            }
        }
    )*};
}

shown_in_lower_case!(Format, LabelKind, Split);

/// The runs of letters in a name, in lower case: `trainLabels_v2` has `train`, `labels` and `v`.
pub(super) fn words(name: &str) -> Vec<String> {
    let (mut spaced, mut after_lower) = (String::new(), false);
    for letter in name.chars() {
        spaced.extend((after_lower && letter.is_uppercase()).then_some(' '));
        spaced.push(if letter.is_alphabetic() { letter } else { ' ' });
        after_lower = letter.is_lowercase();
    }
    spaced.split_whitespace().map(str::to_lowercase).collect()
}

impl Split {
    /// The split that this word alone names.
    pub(super) fn of_word(word: &str) -> Option<Self> {
        match &*word.trim().to_lowercase() {
            "train" | "training" | "trainval" | "trainset" => Some(Self::Train),
            "val" | "valid" | "validation" | "valset" => Some(Self::Val),
            "test" | "testing" | "testset" => Some(Self::Test),
            _ => None,
        }
    }

    /// The split that a word in the last part of a path names, as in `instances_val2017.json`.
    pub(super) fn of_name(path: &Path) -> Option<Self> {
        words(&path.file_name()?.to_string_lossy()).iter().find_map(|word| Self::of_word(word))
    }
}

/// What [`Splits::open`](super::Splits::open) should not work out for itself.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct SourceOptions {
    /// The format, in place of the one that is detected.
    pub format: Option<Format>,
    /// The folder from which the paths in a list or a COCO file start.
    pub images: Option<PathBuf>,
    /// Whether labels are classes or text. Unless set, the name of their column decides.
    pub labels: Option<LabelKind>,
    /// The name of the labels' column or key, or a column's number from 1.
    pub label_column: Option<String>,
    /// The class names in the order of their numbers, in place of those of the training images.
    pub classes: Option<Vec<String>>,
    /// Validation data that is elsewhere.
    pub val_root: Option<PathBuf>,
    /// The split to validate on.
    pub val_split: Split,
    /// The share of each class that is held out if there is no validation data. The default is 0.1.
    pub val_share: f64,
    /// Decides which images those are.
    pub split_seed: u64,
    /// Whether a listed file that does not exist is left for the loader, and is no error at once.
    pub allow_missing: bool,
    /// Whether only training images are wanted. A plain folder of them then forms one class.
    pub ignore_labels: bool,
    /// Whether files of boxes beside the images come before class folders and lists.
    pub prefers_boxes: bool,
    /// Whether folders and labels are taken as they are, even if they look like something else.
    pub trust_labels: bool,
    /// The encoding of lists that are not Unicode, by a name that web browsers know, such as `cp1252`.
    pub encoding: Option<String>,
    /// Whether YOLO's boxes are those of the upright image. See [`DecodeOptions`](crate::images::DecodeOptions).
    pub exif_rotation: bool,
}

impl SourceOptions {
    /// Fails if a value is out of range.
    pub fn check(&self) -> Result<(), String> {
        match &self.encoding {
            _ if !(0.0..1.0).contains(&self.val_share) => {
                Err("`val_share` must be from 0 to below 1".into())
            }
            Some(name) if self.known_encoding().is_none() => Err(format!(
                "`{name}` is no known encoding, such as cp1252, latin1, cp1251, macintosh, shift_jis, gbk or euc-kr"
            )),
            _ => Ok(()),
        }
    }

    pub(super) fn known_encoding(&self) -> Option<&'static Encoding> {
        Encoding::for_label_no_replacement(self.encoding.as_ref()?.as_bytes())
    }

    pub(super) fn text_file<'a>(&self, path: &'a Path) -> TextFile<'a> {
        TextFile::new(path, self.known_encoding())
    }
}

impl Default for SourceOptions {
    fn default() -> Self {
        Self {
            format: None,
            images: None,
            labels: None,
            label_column: None,
            classes: None,
            val_root: None,
            val_split: Split::Val,
            val_share: 0.1,
            split_seed: 0,
            allow_missing: false,
            ignore_labels: false,
            prefers_boxes: false,
            trust_labels: false,
            encoding: None,
            exif_rotation: true,
        }
    }
}
