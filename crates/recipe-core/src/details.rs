//! What a validation says beyond its numbers, as a run's folder holds it.

use std::path::Path;

use isotrain_core::files::{read_json, write_atomically};
use isotrain_core::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(crate) const DETAILS_FILE: &str = "validation.json";
pub(crate) const RESULTS_FILE: &str = "detections.json";
/// How many of the worst mistakes are kept.
pub const MISTAKES: usize = 24;
/// With more classes than this, the confusion is kept as pairs, and not as a matrix.
pub const LARGEST_MATRIX: usize = 2000;
/// How many images are kept with the boxes that were found in them.
pub const EXAMPLES: usize = 12;

/// What a validation says beyond its numbers.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected the details of a validation")]
pub enum Details {
    Classes(ClassDetails),
    Text(TextDetails),
    Boxes(BoxDetails),
}

impl Details {
    /// Those in a run's folder.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(DETAILS_FILE);
        // Trying each variant would first copy a large matrix, at 32 bytes for each count.
        read_json(&path).map(Self::Classes).or_else(|_| read_json(&path))
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        if let Self::Boxes(details) = self {
            details.write_coco_results(&folder.join(RESULTS_FILE))?;
        }
        let json = serde_json::to_vec(self).map_err(Error::other)?;
        write_atomically(&folder.join(DETAILS_FILE), &json)
    }
}

/// A validation by class, and its worst mistakes.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ClassDetails {
    /// In the order of their numbers.
    pub classes: Vec<ClassScore>,
    /// The counts by true class and guessed class, for up to [`LARGEST_MATRIX`] classes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub confusion: Option<Vec<Vec<u32>>>,
    /// For more, the true class, the guessed class and the count of each pair that occurs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub confusion_pairs: Option<Vec<[u32; 3]>>,
    /// Those that the model was surest of come first.
    pub mistakes: Vec<Mistake>,
}

/// How well one class is recognised.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ClassScore {
    pub name: String,
    pub count: u32,
    pub precision: Option<f64>,
    pub recall: Option<f64>,
}

/// An image that was given the wrong class.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Mistake {
    /// Its number in the validation data.
    pub index: usize,
    pub path: String,
    pub label: String,
    pub prediction: String,
    /// The probability that the model gave its prediction.
    pub score: f64,
}

/// A validation's worst mistakes.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TextDetails {
    /// Those with the most wrong characters come first.
    pub mistakes: Vec<Misread>,
}

/// A line that was read wrongly.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Misread {
    pub path: String,
    pub label: String,
    pub prediction: String,
}

/// A validation by class, and the boxes that were found.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BoxDetails {
    /// In the order of their numbers.
    pub classes: Vec<BoxScore>,
    /// Some images, from all over the validation data.
    #[serde(default)]
    pub examples: Vec<BoxExample>,
    #[serde(skip)]
    pub results: Vec<CocoResult>,
}

/// An image with the likelier of the boxes that were found in it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BoxExample {
    /// Its number in the validation data.
    pub index: usize,
    pub path: String,
    pub boxes: Vec<FoundBox>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FoundBox {
    pub label: String,
    pub score: f64,
    /// Its left, top, width and height.
    pub bbox: [f64; 4],
}

/// How well one class is found.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BoxScore {
    /// The class.
    pub name: String,
    /// Its boxes, crowds aside.
    pub count: u32,
    /// Its average precision over the overlaps from 0.5 to 0.95, if it has boxes.
    pub ap: Option<f64>,
    /// That at 0.5.
    pub ap50: Option<f64>,
}

/// A box in the form of COCO's result files.
#[derive(Debug, Clone, Serialize)]
pub struct CocoResult {
    pub image_id: Value,
    pub category_id: Value,
    pub bbox: [f64; 4],
    pub score: f32,
}

impl BoxDetails {
    /// Writes the file that pycocotools' `loadRes` takes, with the ids of the data's own file.
    pub fn write_coco_results(&self, path: &Path) -> Result<()> {
        let json = serde_json::to_vec(&self.results).map_err(Error::other)?;
        write_atomically(path, &json)
    }
}
