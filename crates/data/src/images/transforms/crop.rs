use super::{BLACK, Sample, Transform, round};
use crate::images::{Filter, Window};
use crate::{Result, Rng};

/// Cuts a square of this side from the middle. A smaller image is padded with black.
#[derive(Debug, Clone, Copy)]
pub struct CenterCrop(pub usize);

impl Transform for CenterCrop {
    fn apply(&self, sample: &mut Sample, _: &mut Rng) -> Result<()> {
        let [left, top] =
            sample.image.size().map(|side| match (side as f64 - self.0 as f64) / 2.0 {
                margin if margin < 0.0 => margin as isize,
                margin => round(margin) as isize,
            });
        sample.crop(Window { left, top, width: self.0, height: self.0 }, BLACK)
    }
}

with_setters! {
    /// Cuts a square from a random place. An image that is too small lands at a random place in black.
    #[derive(Debug, Clone, Copy)]
    pub struct RandomCrop {
        /// The side of the result.
        size: usize,
        /// How far the square may reach into black beyond each border.
        padding: usize,
    }
}

impl RandomCrop {
    /// Without padding.
    pub fn new(size: usize) -> Self {
        Self { size, padding: 0 }
    }
}

impl Transform for RandomCrop {
    fn apply(&self, sample: &mut Sample, rng: &mut Rng) -> Result<()> {
        let [left, top] = sample.image.size().map(|side| {
            let slack = (side as f64 + 2.0 * self.padding as f64 - self.size as f64) as isize;
            let offset = rng.below(slack.unsigned_abs().saturating_add(1)) as isize;
            slack.min(0).saturating_add(offset).saturating_sub_unsigned(self.padding)
        });
        sample.crop(Window { left, top, width: self.size, height: self.size }, BLACK)
    }
}

with_setters! {
    /// Cuts out a random window and resizes it to a square.
    #[derive(Debug, Clone, Copy)]
    pub struct RandomResizedCrop {
        /// The side of the result.
        size: usize,
        /// The least and the greatest share of the image's area that the window covers.
        scale: [f64; 2],
        /// The least and the greatest width of the window over its height.
        ratio: [f64; 2],
        /// How the window is resized.
        filter: Filter,
    }
}

impl RandomResizedCrop {
    /// With the usual ranges: 8% to 100% of the area, and proportions from 3:4 to 4:3.
    pub fn new(size: usize) -> Self {
        Self { size, scale: [0.08, 1.0], ratio: [0.75, 4.0 / 3.0], filter: Filter::Antialiased }
    }

    fn window(&self, [width, height]: [usize; 2], rng: &mut Rng) -> Window {
        random_window([width, height], self.scale, self.ratio, rng).unwrap_or_else(|| {
            // The largest central window of allowed proportions.
            let w = round(height as f64 * self.ratio[1]).clamp(1, width);
            let h = round(width as f64 / self.ratio[0]).clamp(1, height);
            let [left, top] = [width - w, height - h].map(|margin| margin as isize / 2);
            Window { left, top, width: w, height: h }
        })
    }
}

/// A window with a share of the area in `scale` and proportions in `ratio`, if ten tries find one.
pub(super) fn random_window(
    [width, height]: [usize; 2],
    scale: [f64; 2],
    ratio: [f64; 2],
    rng: &mut Rng,
) -> Option<Window> {
    (0..10).find_map(|_| {
        let area = width as f64 * height as f64 * rng.uniform(scale[0]..scale[1]);
        let ratio = rng.uniform(ratio[0].ln()..ratio[1].ln()).exp();
        let (w, h) = (round((area * ratio).sqrt()), round((area / ratio).sqrt()));
        ((1..=width).contains(&w) && (1..=height).contains(&h)).then(|| {
            let [left, top] = [width - w, height - h].map(|slack| rng.below(slack + 1) as isize);
            Window { left, top, width: w, height: h }
        })
    })
}

impl Transform for RandomResizedCrop {
    fn apply(&self, sample: &mut Sample, rng: &mut Rng) -> Result<()> {
        sample.crop(self.window(sample.image.size(), rng), BLACK)?;
        sample.resize([self.size; 2], self.filter)
    }
}

with_setters! {
    /// Extends the right and the bottom to at least a size, and then to a multiple.
    #[derive(Debug, Clone, Copy)]
    pub struct Pad {
        /// The least width and height.
        size: [usize; 2],
        /// What both become a multiple of.
        multiple: usize,
        /// The colour of the padding.
        fill: [u8; 3],
    }
}

impl Pad {
    /// To a multiple, with black.
    pub fn to_multiple(multiple: usize) -> Self {
        Self { size: [1; 2], multiple, fill: BLACK }
    }
}

impl Transform for Pad {
    fn apply(&self, sample: &mut Sample, _: &mut Rng) -> Result<()> {
        let side = |axis: usize| {
            let least = sample.image.size()[axis].max(self.size[axis]);
            least.checked_next_multiple_of(self.multiple).unwrap_or(least)
        };
        sample.pad([0, 1].map(side), self.fill)
    }
}
