use std::path::Path;

use isotrain::files::write_atomically;
use isotrain::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::detect::RESULTS_FILE;
use crate::{BoxDetails, ClassDetails, TextDetails};

pub(crate) const DETAILS_FILE: &str = "validation.json";
/// How many of the worst mistakes are kept.
pub(crate) const MISTAKES: usize = 24;

/// What a validation says beyond its numbers.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected the details of a validation")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Details {
    Classes(ClassDetails),
    Text(TextDetails),
    Boxes(BoxDetails),
}

impl Details {
    pub(super) fn write(&self, folder: &Path) -> Result<()> {
        if let Self::Boxes(details) = self {
            details.write_coco_results(&folder.join(RESULTS_FILE))?;
        }
        let json = serde_json::to_vec(self).map_err(Error::other)?;
        write_atomically(&folder.join(DETAILS_FILE), &json)
    }
}
