//! What a validation says beyond its numbers, as a run's folder holds it.

use std::path::Path;

use isotrain_core::files::write_atomically;
use isotrain_core::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(crate) const DETAILS_FILE: &str = "validation.json";
pub(crate) const RESULTS_FILE: &str = "detections.json";
/// How many of the worst mistakes are kept.
pub const MISTAKES: usize = 24;

/// What a validation says beyond its numbers.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected the details of a validation")]
pub enum Details {
    Classes(ClassDetails),
    Text(TextDetails),
    Boxes(BoxDetails),
}

impl Details {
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
    /// The counts by true class and guessed class.
    pub confusion: Vec<Vec<u32>>,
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
    #[serde(skip)]
    pub results: Vec<CocoResult>,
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
