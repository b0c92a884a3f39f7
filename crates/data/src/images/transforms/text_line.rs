use super::{Sample, Transform, round};
use crate::images::Filter;
use crate::{Error, Result, Rng};

/// The size to which a [`TextLine`] brings an image.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LineScale {
    /// The height of the result.
    pub height: usize,
    /// A narrower line is stretched to this.
    pub min_width: Option<usize>,
    /// A wider line is squeezed to this, and a narrower one is padded to it.
    pub max_width: Option<usize>,
}

with_setters! {
    /// Resizes a line of text to a fixed height, as MMOCR's `ResizeOCR` does.
    ///
    /// The sample's `unpadded_size` and `valid_ratio` say how much of the result is the line.
    #[derive(Debug, Clone)]
    pub struct TextLine {
        /// Each shard takes its own entry, and validation the first.
        scales: Vec<LineScale>,
        /// Without it the width is `max_width`, which must be set.
        keep_aspect_ratio: bool,
        /// The width is rounded to the nearest multiple of this.
        width_divisor: usize,
        /// The shade of the padding.
        pad_value: u8,
    }
}

impl TextLine {
    /// Keeps the proportions, rounds widths to multiples of 16, and pads with black.
    pub fn new(scales: Vec<LineScale>) -> Self {
        Self { scales, keep_aspect_ratio: true, width_divisor: 16, pad_value: 0 }
    }

    /// The width before `max_width` has its say.
    fn natural_width(&self, scale: LineScale, [width, height]: [usize; 2]) -> Result<usize> {
        if !self.keep_aspect_ratio {
            let unset = || Error::other("without `keep_aspect_ratio`, `max_width` must be set");
            return scale.max_width.ok_or_else(unset);
        }
        // The order of these operations decides some widths.
        let exact = (scale.height as f64 / height as f64 * width as f64).ceil();
        let divisor = self.width_divisor.max(1);
        let rounded = round(exact / divisor as f64).max(1).saturating_mul(divisor);
        Ok(rounded.max(scale.min_width.unwrap_or(0)))
    }
}

impl Transform for TextLine {
    fn apply(&self, sample: &mut Sample, _: &mut Rng) -> Result<()> {
        let none = || Error::other("a text-line resize needs a height");
        let scale = *sample.key.scale(&self.scales).ok_or_else(none)?;
        let width = self.natural_width(scale, sample.image.size())?;
        let padded = scale.max_width.unwrap_or(width);
        sample.resize([width.min(padded), scale.height], Filter::Plain)?;
        sample.pad([padded, scale.height], [self.pad_value; 3])
    }
}
