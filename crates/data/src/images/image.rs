use fast_image_resize::images::{Image as OwnedPixels, ImageRef};
use fast_image_resize::{FilterType, PixelType, ResizeAlg, ResizeOptions, Resizer};

use crate::{Error, Result};

/// The most pixels that an image may have. Larger ones are refused before they are allocated.
pub const MAX_PIXELS: usize = 1 << 28;

/// Rows of grey or RGB pixels, one byte a channel, at least one pixel in all.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Image {
    width: usize,
    height: usize,
    channels: usize,
    pixels: Vec<u8>,
}

pub(super) fn check_size(width: usize, height: usize) -> Result<()> {
    match width.checked_mul(height) {
        Some(1..=MAX_PIXELS) => Ok(()),
        _ => Err(Error::other(format!(
            "an image must have 1 to {MAX_PIXELS} pixels, not {width} × {height}"
        ))),
    }
}

impl Image {
    /// Fails unless `channels` is 1 or 3 and `pixels` has the matching length.
    pub fn new(width: usize, height: usize, channels: usize, pixels: Vec<u8>) -> Result<Self> {
        check_size(width, height)?;
        if !matches!(channels, 1 | 3) || pixels.len() != width * height * channels {
            let (bytes, shape) = (pixels.len(), format!("{width} × {height} × {channels}"));
            return Err(Error::other(format!(
                "{bytes} bytes are not a grey or RGB image of {shape}"
            )));
        }
        Ok(Self { width, height, channels, pixels })
    }

    /// Pixels in a row.
    pub fn width(&self) -> usize {
        self.width
    }

    /// The number of rows.
    pub fn height(&self) -> usize {
        self.height
    }

    /// 1 for grey, 3 for RGB.
    pub fn channels(&self) -> usize {
        self.channels
    }

    /// The bytes, row after row, with a pixel's channels together.
    pub fn pixels(&self) -> &[u8] {
        &self.pixels
    }

    /// The window with the given top left corner and size. What lies outside the image is black.
    pub fn crop(&self, left: isize, top: isize, width: usize, height: usize) -> Result<Self> {
        check_size(width, height)?;
        let channels = self.channels;
        let mut pixels = vec![0; width * height * channels];
        let overlap = |start: isize, length: usize, limit: usize| {
            let clamp = |at: isize| at.clamp(0, limit as isize) as usize;
            clamp(start)..clamp(start.saturating_add_unsigned(length))
        };
        let columns = overlap(left, width, self.width);
        for row in overlap(top, height, self.height).filter(|_| !columns.is_empty()) {
            let from = row * self.width + columns.start;
            let to =
                (row as isize - top) as usize * width + (columns.start as isize - left) as usize;
            let length = columns.len() * channels;
            pixels[to * channels..][..length]
                .copy_from_slice(&self.pixels[from * channels..][..length]);
        }
        Ok(Self { width, height, channels, pixels })
    }

    /// Resizes with an antialiased bilinear filter, as Pillow does.
    pub fn resize(&self, width: usize, height: usize) -> Result<Self> {
        check_size(width, height)?;
        let pixel = if self.channels == 1 { PixelType::U8 } else { PixelType::U8x3 };
        let source = ImageRef::new(self.width as u32, self.height as u32, &self.pixels, pixel);
        let mut target = OwnedPixels::new(width as u32, height as u32, pixel);
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(FilterType::Bilinear));
        Resizer::new()
            .resize(&source.map_err(Error::other)?, &mut target, &options)
            .map_err(Error::other)?;
        Ok(Self { width, height, channels: self.channels, pixels: target.into_vec() })
    }

    /// The image in grey, with Pillow's weights for red, green and blue.
    pub fn into_grey(self) -> Self {
        if self.channels == 1 {
            return self;
        }
        let grey = |rgb: &[u8; 3]| {
            let [red, green, blue] = rgb.map(u32::from);
            ((19_595 * red + 38_470 * green + 7471 * blue + 0x8000) >> 16) as u8
        };
        Self { channels: 1, pixels: self.pixels.as_chunks().0.iter().map(grey).collect(), ..self }
    }

    /// Swaps left and right.
    pub fn mirror(&mut self) {
        for row in self.pixels.chunks_mut(self.width * self.channels) {
            match self.channels {
                1 => row.reverse(),
                _ => row.as_chunks_mut::<3>().0.reverse(),
            }
        }
    }
}
