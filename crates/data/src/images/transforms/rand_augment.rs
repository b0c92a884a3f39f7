//! RandAugment (Cubuk et al., 2019), with torchvision's operations and strengths.

use super::{Adjust, BLACK, Sample, Transform};
use crate::images::Affine;
use crate::{Result, Rng};

/// One of RandAugment's operations.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum Augmentation {
    Identity,
    ShearX,
    ShearY,
    TranslateX,
    TranslateY,
    Rotate,
    Brightness,
    Color,
    Contrast,
    Sharpness,
    Posterize,
    Solarize,
    AutoContrast,
    Equalize,
}

impl Augmentation {
    /// All of them.
    pub const ALL: &[Self] = &[
        Self::Identity,
        Self::ShearX,
        Self::ShearY,
        Self::TranslateX,
        Self::TranslateY,
        Self::Rotate,
        Self::Brightness,
        Self::Color,
        Self::Contrast,
        Self::Sharpness,
        Self::Posterize,
        Self::Solarize,
        Self::AutoContrast,
        Self::Equalize,
    ];

    /// Applies it with a `strength` from -1 to 1, whose sign gives the direction where there is one.
    pub fn apply(self, sample: &mut Sample, strength: f64) {
        let [width, height] = sample.image.size().map(|side| side as f64);
        let (shear, factor) = (-0.3 * strength, 1.0 + 0.9 * strength);
        let shift = |side: f64| (150.0 / 331.0 * side * strength).trunc();
        let mut warp = |map: Affine| sample.warp(map, BLACK);
        let adjust = match self {
            Self::Identity => return,
            Self::ShearX => return warp(Affine([[1.0, shear, 0.0], [0.0, 1.0, 0.0]])),
            Self::ShearY => return warp(Affine([[1.0, 0.0, 0.0], [shear, 1.0, 0.0]])),
            Self::TranslateX => return warp(Affine::shift(shift(width), 0.0)),
            Self::TranslateY => return warp(Affine::shift(0.0, shift(height))),
            Self::Rotate => {
                let (sin, cos) = (30.0 * strength).to_radians().sin_cos();
                let turn = Affine([[cos, sin, 0.0], [-sin, cos, 0.0]]);
                let from_middle = Affine::shift(width / 2.0, height / 2.0);
                return warp(from_middle.inverse().then(turn).then(from_middle));
            }
            Self::Brightness => Adjust::Brightness(factor),
            Self::Color => Adjust::Saturation(factor),
            Self::Contrast => Adjust::Contrast(factor),
            Self::Sharpness => Adjust::Sharpness(factor),
            Self::Posterize => Adjust::Posterize((8.0 - (4.0 * strength.abs()).round()) as u32),
            Self::Solarize => Adjust::Solarize(255.0 - 255.0 * strength.abs()),
            Self::AutoContrast => Adjust::AutoContrast,
            Self::Equalize => Adjust::Equalize,
        };
        adjust.change(&mut sample.image);
    }
}

with_setters! {
    /// Applies some random [`Augmentation`]s, each in a random direction.
    #[derive(Debug, Clone, Copy)]
    pub struct RandAugment {
        /// How many are applied.
        operations: usize,
        /// Their strength, from 0 to 30.
        magnitude: f64,
    }
}

impl Default for RandAugment {
    fn default() -> Self {
        Self { operations: 2, magnitude: 9.0 }
    }
}

impl Transform for RandAugment {
    fn apply(&self, sample: &mut Sample, rng: &mut Rng) -> Result<()> {
        for _ in 0..self.operations {
            let operation = Augmentation::ALL[rng.below(Augmentation::ALL.len())];
            let sign = if rng.chance(0.5) { -1.0 } else { 1.0 };
            operation.apply(sample, sign * self.magnitude / 30.0);
        }
        Ok(())
    }
}
