//! Changes of colour, rounded as Pillow rounds them.

use super::{Sample, Transform};
use crate::images::Image;
use crate::images::image::grey;
use crate::{Result, Rng};

/// One change of colour. A factor of 1 changes nothing.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Adjust {
    /// A factor of 0 gives black.
    Brightness(f64),
    /// A factor of 0 gives the image's mean grey.
    Contrast(f64),
    /// A factor of 0 gives the image in grey.
    Saturation(f64),
    /// A factor of 0 gives a blurred image.
    Sharpness(f64),
    /// Turns the hue by this share of the full circle.
    Hue(f64),
    /// Keeps this many high bits of each byte.
    Posterize(u32),
    /// Inverts the bytes from this value up.
    Solarize(f64),
    /// Stretches each channel to the full range.
    AutoContrast,
    /// Evens out each channel's histogram.
    Equalize,
}

type Table = [u8; 256];

fn table(entry: impl Fn(u8) -> u8) -> Table {
    std::array::from_fn(|byte| entry(byte as u8))
}

fn blend(plain: u8, own: u8, factor: f64) -> u8 {
    (f32::from(plain) + factor as f32 * (f32::from(own) - f32::from(plain))) as u8
}

impl Adjust {
    /// Changes an image. Saturation and hue leave a grey one as it is.
    pub fn change(self, image: &mut Image) {
        let mut look_up = |table: Table| {
            image.pixels_mut().iter_mut().for_each(|byte| *byte = table[usize::from(*byte)]);
        };
        match self {
            Self::Brightness(factor) => look_up(table(|byte| blend(0, byte, factor))),
            Self::Posterize(bits) => look_up(table(|byte| byte & !(0xFF_u32 >> bits.min(8)) as u8)),
            Self::Solarize(from) => {
                look_up(table(|byte| if f64::from(byte) < from { byte } else { !byte }));
            }
            Self::Contrast(factor) => {
                let mean = mean_grey(image);
                image.pixels_mut().iter_mut().for_each(|byte| *byte = blend(mean, *byte, factor));
            }
            Self::Saturation(factor) => {
                each_rgb(image, |rgb| rgb.map(|byte| blend(grey(rgb), byte, factor)));
            }
            Self::Hue(turn) => each_rgb(image, |rgb| turn_hue(rgb, turn.rem_euclid(1.0) as f32)),
            Self::Sharpness(factor) => sharpen(image, factor),
            Self::AutoContrast => by_histogram(image, stretched),
            Self::Equalize => by_histogram(image, equalized),
        }
    }
}

fn each_rgb(image: &mut Image, change: impl Fn([u8; 3]) -> [u8; 3]) {
    if image.channels() == 3 {
        image.pixels_mut().as_chunks_mut().0.iter_mut().for_each(|rgb| *rgb = change(*rgb));
    }
}

fn mean_grey(image: &Image) -> u8 {
    let shades = image.clone().into_grey();
    let total: u64 = shades.pixels().iter().map(|&shade| u64::from(shade)).sum();
    (total as f64 / shades.pixels().len() as f64 + 0.5) as u8
}

/// `turn` is from 0 to 1. The greatest and the least channel keep their values.
fn turn_hue(rgb: [u8; 3], turn: f32) -> [u8; 3] {
    let [red, green, blue] = rgb.map(f32::from);
    let high = red.max(green).max(blue);
    let spread = high - red.min(green).min(blue);
    // The hue in sixths of the circle, times `spread`.
    let hue = match high {
        _ if high == red => green - blue + 6.0 * spread,
        _ if high == green => blue - red + 2.0 * spread,
        _ => red - green + 4.0 * spread,
    };
    let wrap = |hue: f32| if hue >= 6.0 * spread { hue - 6.0 * spread } else { hue };
    let hue = wrap(wrap(hue) + 6.0 * turn * spread);
    [5.0, 3.0, 1.0].map(|offset| {
        let along = wrap(hue + offset * spread);
        (high - along.min(4.0 * spread - along).min(spread).max(0.0) + 0.5) as u8
    })
}

/// The blur weighs a pixel five times as much as each neighbour, and leaves the border out.
fn sharpen(image: &mut Image, factor: f64) {
    let (before, step) = (image.pixels().to_vec(), image.channels());
    let stride = image.width() * step;
    let rows: Vec<_> = before.chunks(stride).collect();
    for (out, near) in image.pixels_mut().chunks_mut(stride).skip(1).zip(rows.windows(3)) {
        let column = |at: usize| near.iter().map(|row| u16::from(row[at])).sum::<u16>();
        let columns: Vec<_> = (0..stride).map(column).collect();
        for at in step..stride - step {
            let sum =
                columns[at - step] + columns[at] + columns[at + step] + 4 * u16::from(out[at]);
            out[at] = blend(((sum + 6) / 13) as u8, out[at], factor);
        }
    }
}

fn by_histogram(image: &mut Image, make: fn(&[usize; 256]) -> Option<Table>) {
    let channels = image.channels();
    for channel in 0..channels {
        let (bytes, mut counts) = (&mut image.pixels_mut()[channel..], [0; 256]);
        bytes.iter().step_by(channels).for_each(|&byte| counts[usize::from(byte)] += 1);
        if let Some(table) = make(&counts) {
            bytes.iter_mut().step_by(channels).for_each(|byte| *byte = table[usize::from(*byte)]);
        }
    }
}

fn stretched(counts: &[usize; 256]) -> Option<Table> {
    let low = counts.iter().position(|&count| count > 0)?;
    let high = counts.iter().rposition(|&count| count > 0)?;
    let stretch = |byte: u8| (usize::from(byte).clamp(low, high) - low) * 255 / (high - low);
    (low < high).then(|| table(|byte| stretch(byte) as u8))
}

fn equalized(counts: &[usize; 256]) -> Option<Table> {
    let brightest = counts.iter().rfind(|&&count| count > 0)?;
    let step = (counts.iter().sum::<usize>() - brightest) / 255;
    let mut below = step / 2;
    (step > 0).then(|| {
        counts.map(|count| {
            below += count;
            ((below - count) / step).min(255) as u8
        })
    })
}

with_setters! {
    /// Changes brightness, contrast, saturation and hue by random amounts, in a random order.
    #[derive(Debug, Clone, Copy, Default)]
    pub struct ColorJitter {
        /// How far the factor may be from 1.
        brightness: f64,
        /// The same for contrast.
        contrast: f64,
        /// The same for saturation.
        saturation: f64,
        /// The largest turn either way, up to 0.5.
        hue: f64,
    }
}

impl Transform for ColorJitter {
    fn apply(&self, sample: &mut Sample, rng: &mut Rng) -> Result<()> {
        let mut factor =
            |reach: f64| (reach > 0.0).then(|| rng.uniform((1.0 - reach).max(0.0)..1.0 + reach));
        let mut changes = [
            factor(self.brightness).map(Adjust::Brightness),
            factor(self.contrast).map(Adjust::Contrast),
            factor(self.saturation).map(Adjust::Saturation),
            factor(self.hue).map(|factor| Adjust::Hue(factor - 1.0)),
        ];
        rng.shuffle(&mut changes);
        changes.into_iter().flatten().for_each(|change| change.change(&mut sample.image));
        Ok(())
    }
}
