use super::crop::random_window;
use super::{Sample, Transform};
use crate::{Result, Rng};

with_setters! {
    /// Paints over a random window. Boxes stay as they are, like those of hidden objects.
    #[derive(Debug, Clone, Copy)]
    pub struct RandomErasing {
        /// The share of the samples that it changes.
        probability: f64,
        /// The least and the greatest share of the image's area that the window covers.
        scale: [f64; 2],
        /// The least and the greatest height of the window over its width.
        ratio: [f64; 2],
        /// The colour, or `None` for noise.
        fill: Option<[u8; 3]>,
    }
}

impl Default for RandomErasing {
    fn default() -> Self {
        Self { probability: 0.5, scale: [0.02, 0.33], ratio: [0.3, 3.3], fill: None }
    }
}

impl Transform for RandomErasing {
    fn apply(&self, sample: &mut Sample, rng: &mut Rng) -> Result<()> {
        let ratio = [1.0 / self.ratio[1], 1.0 / self.ratio[0]];
        if rng.chance(self.probability)
            && let Some(window) = random_window(sample.image.size(), self.scale, ratio, rng)
        {
            match self.fill {
                Some(colour) => sample.image.fill(window, colour),
                None => sample.image.rows_mut(window).for_each(|row| rng.fill(row)),
            }
        }
        Ok(())
    }
}
