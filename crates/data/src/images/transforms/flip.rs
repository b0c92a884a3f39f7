use super::{Sample, Transform};
use crate::{Result, Rng};

/// Swaps left and right with this probability.
#[derive(Debug, Clone, Copy)]
pub struct Flip(pub f64);

impl Transform for Flip {
    fn apply(&self, sample: &mut Sample, rng: &mut Rng) -> Result<()> {
        if rng.chance(self.0) {
            sample.flip_horizontally();
        }
        Ok(())
    }
}

/// Swaps top and bottom with this probability.
#[derive(Debug, Clone, Copy)]
pub struct VerticalFlip(pub f64);

impl Transform for VerticalFlip {
    fn apply(&self, sample: &mut Sample, rng: &mut Rng) -> Result<()> {
        if rng.chance(self.0) {
            sample.flip_vertically();
        }
        Ok(())
    }
}
