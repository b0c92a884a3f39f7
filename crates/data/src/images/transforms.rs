//! Changes to an image, with the geometry of torchvision's transforms of the same names.

use super::Image;
use crate::{Result, Rng};

/// One step in preparing an image.
pub trait Transform: Send + Sync + 'static {
    /// The result must depend only on `image` and on what is drawn from `rng`.
    fn apply(&self, image: Image, rng: &mut Rng) -> Result<Image>;
}

/// Resizes so that the shorter side has this length, keeping the proportions.
#[derive(Debug, Clone, Copy)]
pub struct Resize(pub usize);

impl Transform for Resize {
    fn apply(&self, image: Image, _: &mut Rng) -> Result<Image> {
        let shorter = image.width().min(image.height());
        let scaled = |side: usize| side.saturating_mul(self.0) / shorter;
        image.resize(scaled(image.width()), scaled(image.height()))
    }
}

/// Cuts a square of this side from the middle. A smaller image is padded with black.
#[derive(Debug, Clone, Copy)]
pub struct CenterCrop(pub usize);

impl Transform for CenterCrop {
    fn apply(&self, image: Image, _: &mut Rng) -> Result<Image> {
        let start = |side: usize| match (side as f64 - self.0 as f64) / 2.0 {
            margin if margin < 0.0 => margin as isize,
            margin => margin.round_ties_even() as isize,
        };
        image.crop(start(image.width()), start(image.height()), self.0, self.0)
    }
}

/// Swaps left and right with this probability.
#[derive(Debug, Clone, Copy)]
pub struct Flip(pub f64);

impl Transform for Flip {
    fn apply(&self, mut image: Image, rng: &mut Rng) -> Result<Image> {
        if rng.chance(self.0) {
            image.mirror();
        }
        Ok(image)
    }
}

/// Cuts out a random window and resizes it to a square.
#[derive(Debug, Clone, Copy)]
pub struct RandomResizedCrop {
    /// The side of the result.
    pub size: usize,
    /// The least and the greatest share of the image's area that the window covers.
    pub scale: [f64; 2],
    /// The least and the greatest width of the window over its height.
    pub ratio: [f64; 2],
}

impl RandomResizedCrop {
    /// With the usual ranges: 8% to 100% of the area, and proportions from 3:4 to 4:3.
    pub fn new(size: usize) -> Self {
        Self { size, scale: [0.08, 1.0], ratio: [0.75, 4.0 / 3.0] }
    }

    /// Draws a window as left, top, width and height.
    pub fn window(&self, width: usize, height: usize, rng: &mut Rng) -> [usize; 4] {
        let [narrowest, widest] = self.ratio;
        let round = |length: f64| length.round_ties_even() as usize;
        for _ in 0..10 {
            let area = width as f64 * height as f64 * rng.uniform(self.scale[0]..self.scale[1]);
            let ratio = rng.uniform(narrowest.ln()..widest.ln()).exp();
            let (w, h) = (round((area * ratio).sqrt()), round((area / ratio).sqrt()));
            if (1..=width).contains(&w) && (1..=height).contains(&h) {
                return [rng.below(width - w + 1), rng.below(height - h + 1), w, h];
            }
        }
        // Nothing fitted: take the largest central window of allowed proportions.
        let w = round(height as f64 * widest).max(1).min(width);
        let h = round(width as f64 / narrowest).max(1).min(height);
        [(width - w) / 2, (height - h) / 2, w, h]
    }
}

impl Transform for RandomResizedCrop {
    fn apply(&self, image: Image, rng: &mut Rng) -> Result<Image> {
        let [left, top, width, height] = self.window(image.width(), image.height(), rng);
        image.crop(left as isize, top as isize, width, height)?.resize(self.size, self.size)
    }
}
