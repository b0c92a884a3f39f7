//! The entries of `data.train_transforms` and `data.val_transforms`.

use isotrain::data::images::{CenterCrop, Flip, RandomResizedCrop, Resize, Transform};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(
    tag = "type",
    rename_all = "snake_case",
    deny_unknown_fields,
    expecting = "a table such as { type = \"flip\" }"
)]
pub(crate) enum TransformSpec {
    RandomResizedCrop {
        #[serde(default = "default_scale")]
        scale: [f64; 2],
        #[serde(default = "default_ratio")]
        ratio: [f64; 2],
    },
    Flip {
        #[serde(default = "half")]
        probability: f64,
    },
    Resize {
        #[serde(default = "one")]
        crop_ratio: f64,
    },
    CenterCrop {},
}

fn default_scale() -> [f64; 2] {
    RandomResizedCrop::new(1).scale
}

fn default_ratio() -> [f64; 2] {
    RandomResizedCrop::new(1).ratio
}

fn half() -> f64 {
    0.5
}

fn one() -> f64 {
    1.0
}

impl TransformSpec {
    /// Returns the transform for a `data.size`, or says what is wrong with the entry.
    pub fn build(self, size: Option<usize>) -> Result<Box<dyn Transform>, String> {
        let size = size.ok_or("this transform needs `data.size`");
        let require = |holds: bool, rule: &str| if holds { Ok(()) } else { Err(rule.to_owned()) };
        let is_range = |[low, high]: [f64; 2]| 0.0 < low && low <= high && high.is_finite();
        Ok(match self {
            Self::RandomResizedCrop { scale, ratio } => {
                require(
                    is_range(scale) && scale[1] <= 1.0,
                    "`scale` must be [low, high] with 0 < low ≤ high ≤ 1",
                )?;
                require(is_range(ratio), "`ratio` must be [low, high] with 0 < low ≤ high")?;
                Box::new(RandomResizedCrop { size: size?, scale, ratio })
            }
            Self::Flip { probability } => {
                require((0.0..=1.0).contains(&probability), "`probability` must be from 0 to 1")?;
                Box::new(Flip(probability))
            }
            Self::Resize { crop_ratio } => {
                require((0.1..=1.0).contains(&crop_ratio), "`crop_ratio` must be from 0.1 to 1")?;
                Box::new(Resize((size? as f64 / crop_ratio) as usize))
            }
            Self::CenterCrop {} => Box::new(CenterCrop(size?)),
        })
    }
}
