use isotrain_comm::wording;
use multiversion::multiversion;

use super::Image;
use crate::{Error, Result};

/// Maps each channel's bytes to `(byte / 255 - mean) / std`, rounded as torchvision does.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Normalize {
    channels: usize,
    mean: [f32; 3],
    std: [f32; 3],
}

impl Normalize {
    /// For images of 1 or 3 `channels`. `mean` and `std` each hold one value a channel, or one for all.
    pub fn new(mean: &[f64], std: &[f64], channels: usize) -> Result<Self> {
        if !matches!(channels, 1 | 3) {
            return Err(Error::other(format!("images have 1 or 3 channels, not {channels}")));
        }
        if !mean.iter().chain(std).all(|value| value.is_finite())
            || std.iter().any(|&std| std <= 0.0)
        {
            return Err(Error::other(format!(
                "mean must be finite, and std above 0, not {mean:?} and {std:?}"
            )));
        }
        let by_channel = |name: &str, values: &[f64]| match values.len() {
            count if count == 1 || count == channels => {
                Ok(std::array::from_fn(|channel| values[channel % count] as f32))
            }
            count => Err(Error::other(format!(
                "{name} has {count} values, but the images have {}",
                wording::count(channels, "channel")
            ))),
        };
        Ok(Self { channels, mean: by_channel("mean", mean)?, std: by_channel("std", std)? })
    }

    /// The channels of the result.
    pub fn channels(&self) -> usize {
        self.channels
    }

    /// Each channel's mean.
    pub fn mean(&self) -> &[f32] {
        &self.mean[..self.channels]
    }

    /// Each channel's standard deviation.
    pub fn std(&self) -> &[f32] {
        &self.std[..self.channels]
    }

    /// The byte that a channel's value came from.
    pub fn undo(&self, channel: usize, value: f32) -> u8 {
        ((value * self.std[channel % 3] + self.mean[channel % 3]) * 255.0).round() as u8
    }

    /// Writes one channel after another, in rows of `width`, with zeros at the right and the bottom.
    pub(super) fn write(&self, image: &Image, width: usize, out: &mut [f32]) {
        let plane_length = out.len() / self.channels;
        let mut planes: Vec<_> = out.chunks_mut(plane_length).collect();
        // Without padding between them, the rows are one long row.
        let run = if width == image.width() { width * image.height() } else { image.width() };
        for (row, bytes) in image.pixels().chunks(run * self.channels).enumerate() {
            let span = row * width..row * width + run;
            match &mut planes[..] {
                [red, green, blue] => {
                    let outs = [red, green, blue].map(|plane| &mut plane[span.clone()]);
                    write_rgb(bytes.as_chunks().0, self.mean, self.std, outs);
                }
                grey => write_grey(bytes, self.mean[0], self.std[0], &mut grey[0][span]),
            }
        }
        for plane in planes {
            for (y, row) in plane.chunks_mut(width).enumerate() {
                row[if y < image.height() { image.width() } else { 0 }..].fill(0.0);
            }
        }
    }
}

#[inline(always)]
fn value(byte: u8, mean: f32, std: f32) -> f32 {
    (f32::from(byte) / 255.0 - mean) / std
}

#[multiversion(targets("x86_64+avx2"))]
fn write_grey(bytes: &[u8], mean: f32, std: f32, out: &mut [f32]) {
    for (out, &byte) in out.iter_mut().zip(bytes) {
        *out = value(byte, mean, std);
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn write_rgb(pixels: &[[u8; 3]], mean: [f32; 3], std: [f32; 3], out: [&mut [f32]; 3]) {
    let [reds, greens, blues] = out;
    for (((pixel, red), green), blue) in pixels.iter().zip(reds).zip(greens).zip(blues) {
        *red = value(pixel[0], mean[0], std[0]);
        *green = value(pixel[1], mean[1], std[1]);
        *blue = value(pixel[2], mean[2], std[2]);
    }
}
