use std::ops::Range;

use fast_image_resize::images::{Image as OwnedPixels, ImageRef};
use fast_image_resize::{FilterType, PixelType, ResizeAlg, ResizeOptions, Resizer};

use super::Affine;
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

/// How an image is resized. Both are bilinear.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Filter {
    /// Averages over all the pixels that merge, as Pillow does.
    Antialiased,
    /// Takes the four nearest pixels, as OpenCV's `INTER_LINEAR` does.
    Plain,
}

/// A rectangle of pixels, which may reach beyond an image.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Window {
    pub left: isize,
    pub top: isize,
    pub width: usize,
    pub height: usize,
}

impl Window {
    /// The window of this width and height at the top left corner.
    pub fn of([width, height]: [usize; 2]) -> Self {
        Self { left: 0, top: 0, width, height }
    }

    /// The columns and the rows of an image of this size that the window covers.
    pub(super) fn overlap(self, size: [usize; 2]) -> [Range<usize>; 2] {
        let span = |start: isize, length: usize, limit: usize| {
            let clamp = |at: isize| at.clamp(0, limit as isize) as usize;
            clamp(start)..clamp(start.saturating_add_unsigned(length))
        };
        [span(self.left, self.width, size[0]), span(self.top, self.height, size[1])]
    }
}

pub(super) fn grey(rgb: [u8; 3]) -> u8 {
    let [red, green, blue] = rgb.map(u32::from);
    ((19_595 * red + 38_470 * green + 7471 * blue + 0x8000) >> 16) as u8
}

/// One pixel of a colour.
fn pixel_of(colour: [u8; 3], channels: usize) -> Vec<u8> {
    if channels == 1 { vec![grey(colour)] } else { colour.to_vec() }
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

    /// An image of one colour.
    pub fn filled(width: usize, height: usize, channels: usize, colour: [u8; 3]) -> Result<Self> {
        check_size(width, height)?;
        Self::new(width, height, channels, pixel_of(colour, channels).repeat(width * height))
    }

    /// The width and the height.
    pub fn size(&self) -> [usize; 2] {
        [self.width, self.height]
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

    /// The same bytes, to change.
    pub fn pixels_mut(&mut self) -> &mut [u8] {
        &mut self.pixels
    }

    /// The bytes of each row's part of a window, for the rows that it covers.
    pub fn rows_mut(&mut self, window: Window) -> impl Iterator<Item = &mut [u8]> {
        let ([columns, rows], channels) = (window.overlap(self.size()), self.channels);
        let all = self.pixels.chunks_mut(self.width * channels).take(rows.end).skip(rows.start);
        all.map(move |row| &mut row[columns.start * channels..columns.end * channels])
    }

    /// Gives a window one colour.
    pub fn fill(&mut self, window: Window, colour: [u8; 3]) {
        let pixel = pixel_of(colour, self.channels);
        for row in self.rows_mut(window) {
            row.iter_mut().zip(pixel.iter().cycle()).for_each(|(byte, value)| *byte = *value);
        }
    }

    /// A copy of a window. What lies outside the image gets the colour `fill`.
    pub fn crop(&self, window: Window, fill: [u8; 3]) -> Result<Self> {
        let channels = self.channels;
        let mut part = Self::filled(window.width, window.height, channels, fill)?;
        let [columns, rows] = window.overlap(self.size());
        let (left, top) = (window.left.saturating_neg(), window.top.saturating_neg());
        for (to, row) in part.rows_mut(Window { left, top, ..Window::of(self.size()) }).zip(rows) {
            let from = (row * self.width + columns.start) * channels;
            to.copy_from_slice(&self.pixels[from..][..to.len()]);
        }
        Ok(part)
    }

    /// A copy of another size.
    pub fn resize(&self, width: usize, height: usize, filter: Filter) -> Result<Self> {
        check_size(width, height)?;
        let pixel = if self.channels == 1 { PixelType::U8 } else { PixelType::U8x3 };
        let source = ImageRef::new(self.width as u32, self.height as u32, &self.pixels, pixel);
        let mut target = OwnedPixels::new(width as u32, height as u32, pixel);
        let options = ResizeOptions::new().resize_alg(match filter {
            Filter::Antialiased => ResizeAlg::Convolution(FilterType::Bilinear),
            Filter::Plain => ResizeAlg::Interpolation(FilterType::Bilinear),
        });
        Resizer::new()
            .resize(&source.map_err(Error::other)?, &mut target, &options)
            .map_err(Error::other)?;
        Ok(Self { width, height, channels: self.channels, pixels: target.into_vec() })
    }

    pub(super) fn warp(&self, map: Affine, fill: [u8; 3]) -> Self {
        let (back, channels) = (map.inverse(), self.channels);
        let mut pixels = pixel_of(fill, channels).repeat(self.width * self.height);
        for (y, row) in pixels.chunks_mut(self.width * channels).enumerate() {
            for (x, pixel) in row.chunks_mut(channels).enumerate() {
                let [x, y] = back.point(x as f64 + 0.5, y as f64 + 0.5);
                if (0.0..self.width as f64).contains(&x) && (0.0..self.height as f64).contains(&y) {
                    let from = (y as usize * self.width + x as usize) * channels;
                    pixel.copy_from_slice(&self.pixels[from..][..channels]);
                }
            }
        }
        Self { pixels, ..*self }
    }

    /// The image in grey, with Pillow's weights for red, green and blue.
    pub fn into_grey(self) -> Self {
        if self.channels == 1 {
            return self;
        }
        let pixels = self.pixels.as_chunks().0.iter().copied().map(grey).collect();
        Self { channels: 1, pixels, ..self }
    }

    /// The image with three channels.
    pub fn into_rgb(self) -> Self {
        if self.channels == 3 {
            return self;
        }
        let pixels = self.pixels.iter().flat_map(|&shade| [shade; 3]).collect();
        Self { channels: 3, pixels, ..self }
    }

    /// Swaps left and right.
    pub fn flip_horizontally(&mut self) {
        for row in self.pixels.chunks_mut(self.width * self.channels) {
            match self.channels {
                1 => row.reverse(),
                _ => row.as_chunks_mut::<3>().0.reverse(),
            }
        }
    }

    /// Swaps top and bottom.
    pub fn flip_vertically(&mut self) {
        self.pixels = self.pixels.rchunks(self.width * self.channels).collect::<Vec<_>>().concat();
    }
}
