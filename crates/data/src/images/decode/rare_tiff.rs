//! The TIFF files that the `image` crate refuses: with a palette, grey with alpha, and YCbCr.

use std::io::Cursor;

use image::RgbImage;
use image::metadata::Orientation;
use tiff::ColorType;
use tiff::decoder::{Decoder, Limits};
use tiff::tags::Tag;

type Checked<T> = Result<T, Box<dyn std::error::Error>>;

pub(super) struct RareTiff {
    decoder: Decoder<Cursor<Vec<u8>>>,
    colours: Colours,
    pub size: (u32, u32),
    pub orientation: Option<Orientation>,
}

enum Colours {
    /// All the reds, then the greens, then the blues.
    Palette {
        map: Vec<u16>,
        bits: usize,
    },
    GreyAndAlpha,
    YCbCr,
}

/// The `tiff` crate reads no palette images, but it reads their indices if they pass for grey.
fn palette_as_grey(bytes: &[u8]) -> Option<Vec<u8>> {
    let number = |at: usize, length: usize| {
        let digits = bytes.get(at..at + length)?.iter().map(|&byte| usize::from(byte));
        let join = |high: usize, low: usize| high << 8 | low;
        if bytes[0] == b'I' { digits.rev().reduce(join) } else { digits.reduce(join) }
    };
    let directory = number(4, 4)?;
    let mut entries = (0..number(directory, 2)?).map(|entry| directory + 2 + 12 * entry);
    let tag = Tag::PhotometricInterpretation.to_u16().into();
    let value = 8 + entries.find(|&entry| number(entry, 2) == Some(tag))?;
    let (palette, grey) = (3, 1);
    (number(value, 2)? == palette).then(|| {
        let mut changed = bytes.to_vec();
        changed[value + usize::from(bytes[0] != b'I')] = grey;
        changed
    })
}

impl RareTiff {
    /// `None` if the file is of no such kind.
    pub fn open(bytes: &[u8]) -> Option<Self> {
        let changed = palette_as_grey(bytes);
        let has_palette = changed.is_some();
        let mut decoder =
            Decoder::new(Cursor::new(changed.unwrap_or_else(|| bytes.into()))).ok()?;
        let colours = match decoder.colortype().ok()? {
            ColorType::Gray(bits @ (1 | 2 | 4 | 8)) if has_palette => {
                let map = decoder.get_tag_u16_vec(Tag::ColorMap).ok()?;
                (map.len() == 3 << bits).then_some(Colours::Palette { map, bits: bits.into() })?
            }
            ColorType::Multiband { bit_depth: 8, num_samples: 2 } => Colours::GreyAndAlpha,
            ColorType::YCbCr(8) => Colours::YCbCr,
            _ => return None,
        };
        let mut tag = |tag| decoder.find_tag_unsigned::<u8>(tag).ok().flatten();
        let orientation = tag(Tag::Orientation).and_then(Orientation::from_exif);
        let is_interleaved = tag(Tag::PlanarConfiguration) != Some(2);
        let size = decoder.dimensions().ok().filter(|_| is_interleaved)?;
        let mut limits = Limits::default();
        limits.decoding_buffer_size = super::MAX_FILE_BYTES as usize;
        Some(Self { decoder: decoder.with_limits(limits), colours, size, orientation })
    }

    pub fn pixels(mut self) -> Checked<RgbImage> {
        let (mut read, (width, height)) = (self.decoder.read_image()?, self.size);
        let buffer = read.as_buffer(0);
        let (bytes, stride) = (buffer.as_bytes(), buffer.byte_len() / height as usize);
        Ok(RgbImage::from_fn(width, height, |x, y| {
            let (row, x) = (&bytes[y as usize * stride..][..stride], x as usize);
            image::Rgb(match self.colours {
                Colours::Palette { ref map, bits } => {
                    let index = usize::from(row[x * bits / 8] << (x * bits % 8)) >> (8 - bits);
                    [0, 1, 2].map(|channel| (map[(channel << bits) + index] >> 8) as u8)
                }
                Colours::GreyAndAlpha => [row[2 * x]; 3],
                Colours::YCbCr => {
                    let [luma, blue, red] = [0, 1, 2].map(|at| f32::from(row[3 * x + at]));
                    let (blue, red) = (blue - 128.0, red - 128.0);
                    let offsets = [1.402 * red, -0.344_136 * blue - 0.714_136 * red, 1.772 * blue];
                    offsets.map(|offset| (luma + offset).round() as u8)
                }
            })
        }))
    }
}
