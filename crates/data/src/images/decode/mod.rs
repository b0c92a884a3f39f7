//! Image files, known by their content.

mod rare_tiff;

use std::io::{self, Cursor, Read};
use std::path::Path;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits, RgbImage};
use isotrain_comm::catch_panic;
use isotrain_comm::wording::spelled;
use rare_tiff::RareTiff;
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::image::{Image, MAX_PIXELS, check_size};
use crate::regular_file::open_regular;
use crate::{Error, Result};

/// Enough for the most pixels that are allowed, uncompressed, at 16 bits in four channels.
pub(super) const MAX_FILE_BYTES: u64 = 8 * MAX_PIXELS as u64;
/// How much of a file's start [`is_image`] needs.
pub(super) const SIGNATURE_BYTES: u64 = 20;

/// How image files are read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct DecodeOptions {
    /// Whether an image is turned upright as its EXIF data says. It is by default.
    pub exif_rotation: bool,
}

impl Default for DecodeOptions {
    fn default() -> Self {
        Self { exif_rotation: true }
    }
}

/// Reads and [`decode`]s a file. Errors name it.
pub fn read_image(path: &Path, options: DecodeOptions) -> Result<Image> {
    decode(&read_file(path)?, options).map_err(|error| Error::unreadable(spelled(path), error))
}

/// Only what would fail again counts as unreadable: skipping a passing fault would change the bits.
pub(super) fn read_file(path: &Path) -> Result<Vec<u8>> {
    use io::ErrorKind::{InvalidInput, NotADirectory, NotFound, PermissionDenied};
    let read = || {
        let (file, length) = open_regular(path)?;
        if length > MAX_FILE_BYTES {
            return Err(io::Error::new(InvalidInput, "an image file must be at most 2 GiB"));
        }
        let mut bytes = Vec::with_capacity(length as usize);
        file.take(length).read_to_end(&mut bytes).map(|_| bytes)
    };
    read().map_err(|error| match error.kind() {
        NotFound | NotADirectory => Error::unreadable(spelled(path), "there is no such file"),
        InvalidInput | PermissionDenied => Error::unreadable(spelled(path), error),
        _ => Error::file(path, error),
    })
}

fn format_of(bytes: &[u8]) -> Option<ImageFormat> {
    use ImageFormat::{Bmp, Gif, Jpeg, Png, Tiff, WebP};
    match image::guess_format(bytes).ok()? {
        // Two letters alone could begin a text. The size of a BMP's header follows at byte 14.
        Bmp => matches!(bytes.get(15..18), Some([0, 0, 0]) | None).then_some(Bmp),
        format => [Jpeg, Png, Gif, Tiff, WebP].contains(&format).then_some(format),
    }
}

/// Whether a file that starts so is of a format that [`decode`] knows.
pub(super) fn is_image(start: &[u8]) -> bool {
    start.len() as u64 >= SIGNATURE_BYTES && format_of(start).is_some()
}

fn unknown_format(bytes: &[u8]) -> Error {
    let start = bytes[..bytes.len().min(64)].trim_ascii_start().to_ascii_lowercase();
    Error::other(match () {
        () if bytes.is_empty() => "the file is empty",
        () if start.starts_with(b"<!doctype html") || start.starts_with(b"<html") => {
            "this is a web page, not an image"
        }
        () if start.starts_with(b"version https://git-lfs") => {
            "this is a Git LFS pointer, not an image: run `git lfs pull`"
        }
        () if bytes.get(4..8) == Some(b"ftyp") => {
            "this is HEIC, AVIF or a video: convert it to JPEG or PNG"
        }
        () => "this is not a JPEG, PNG, GIF, TIFF, WebP or BMP image",
    })
}

fn name(format: ImageFormat) -> String {
    format!("{format:?}").to_uppercase()
}

/// The `image` crate would make white of all that is above 1.
fn check_range(image: &DynamicImage) -> Result<()> {
    let values = image.as_flat_samples_f32().map_or(&[][..], |flat| flat.samples);
    match values.iter().copied().fold(0.0, f32::max) {
        ..2.0 => Ok(()),
        high => Err(Error::other(format!(
            "floating-point pixels must be from 0 to 1, and these reach {high}"
        ))),
    }
}

fn damaged(format: ImageFormat, error: impl std::fmt::Display) -> Error {
    let (format, error) = (name(format), error.to_string());
    let error = error.lines().next().unwrap_or_default();
    Error::other(format!("this {format} is truncated or damaged ({error})"))
}

fn explain(format: ImageFormat) -> impl Fn(ImageError) -> Error {
    move |error| match error {
        ImageError::Unsupported(error) => {
            Error::other(format!("this kind of {} is not read ({error})", name(format)))
        }
        error => damaged(format, error),
    }
}

/// A file whose header has been read, and whose size is allowed.
struct Opened<'a> {
    decoder: Decoder<'a>,
    size: [usize; 2],
    orientation: Orientation,
}

enum Decoder<'a> {
    Jpeg(Box<JpegDecoder<ZCursor<&'a [u8]>>>),
    RareTiff(Box<RareTiff>),
    Other(Box<dyn ImageDecoder + 'a>, ImageFormat),
}

/// Names a sound JPEG of a kind that the decoder does not know, by the marker of its frame.
fn rare_jpeg(bytes: &[u8]) -> Option<Error> {
    let mut rest = bytes.get(2..)?;
    let kind = loop {
        let &[0xFF, marker, high, low, precision, ..] = rest else { return None };
        match marker {
            0xC9..=0xCB | 0xCD..=0xCF => break "arithmetic coding",
            0xC3 | 0xC7 => break "lossless coding",
            0xC5 | 0xC6 => break "hierarchical coding",
            0xC0..=0xC2 if precision == 12 => break "12 bits",
            0xC0..=0xC2 => return None,
            _ => rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..)?,
        }
    };
    Some(Error::other(format!("a JPEG with {kind} is not read: convert it to an ordinary one")))
}

fn jpeg_options() -> DecoderOptions {
    let any_size = DecoderOptions::default().set_max_width(65_535).set_max_height(65_535);
    any_size.jpeg_set_out_colorspace(ColorSpace::RGB)
}

impl<'a> Opened<'a> {
    fn new(bytes: &'a [u8], format: ImageFormat, options: DecodeOptions) -> Result<Self> {
        let (decoder, (width, height), orientation) = if format == ImageFormat::Jpeg {
            // Stray bytes between headers do no harm.
            let lenient = jpeg_options().set_strict_mode(false);
            let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), lenient);
            decoder
                .decode_headers()
                .map_err(|error| rare_jpeg(bytes).unwrap_or_else(|| damaged(format, error)))?;
            let size = decoder.dimensions().unwrap_or_default();
            let orientation = decoder.exif().and_then(|exif| Orientation::from_exif_chunk(exif));
            (Decoder::Jpeg(Box::new(decoder)), size, orientation)
        } else if let Some(tiff) =
            (format == ImageFormat::Tiff).then(|| RareTiff::open(bytes)).flatten()
        {
            let ((width, height), orientation) = (tiff.size, tiff.orientation);
            (Decoder::RareTiff(Box::new(tiff)), (width as usize, height as usize), orientation)
        } else {
            let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
            let mut limits = Limits::no_limits();
            limits.max_alloc = Some(2 * MAX_FILE_BYTES);
            reader.limits(limits);
            let mut decoder = reader.into_decoder().map_err(explain(format))?;
            let (width, height) = decoder.dimensions();
            let orientation = decoder.orientation().ok();
            let decoder = Decoder::Other(Box::new(decoder), format);
            (decoder, (width as usize, height as usize), orientation)
        };
        check_size(width, height)?;
        let orientation = orientation.filter(|_| options.exif_rotation);
        let orientation = orientation.unwrap_or(Orientation::NoTransforms);
        Ok(Self { decoder, size: [width, height], orientation })
    }

    fn upright_size(&self) -> [usize; 2] {
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        match self.orientation {
            Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH => [self.size[1], self.size[0]],
            _ => self.size,
        }
    }

    fn pixels(self) -> Result<Image> {
        let mut image = match self.decoder {
            Decoder::Jpeg(mut decoder) => {
                // A lenient decoder would fill in a cut image.
                decoder.set_options(jpeg_options().set_strict_mode(true));
                let pixels = decoder.decode().map_err(|error| damaged(ImageFormat::Jpeg, error))?;
                let image = RgbImage::from_raw(self.size[0] as u32, self.size[1] as u32, pixels);
                image.ok_or_else(|| damaged(ImageFormat::Jpeg, "too few pixels"))?.into()
            }
            Decoder::RareTiff(tiff) => {
                tiff.pixels().map_err(|error| damaged(ImageFormat::Tiff, error))?.into()
            }
            Decoder::Other(decoder, format) => {
                DynamicImage::from_decoder(decoder).map_err(explain(format))?
            }
        };
        check_range(&image)?;
        image.apply_orientation(self.orientation);
        Image::new(image.width() as usize, image.height() as usize, 3, image.into_rgb8().into_raw())
    }
}

fn with_opened<T>(
    bytes: &[u8],
    options: DecodeOptions,
    work: impl FnOnce(Opened) -> Result<T>,
) -> Result<T> {
    let format = format_of(bytes).ok_or_else(|| unknown_format(bytes))?;
    if let (ImageFormat::WebP, Some(&[a, b, c, d])) = (format, bytes.get(4..8))
        && u32::from_le_bytes([a, b, c, d]) as usize + 8 > bytes.len()
    {
        return Err(damaged(format, "it is shorter than its header says"));
    }
    catch_panic(|| work(Opened::new(bytes, format, options)?))
        .unwrap_or_else(|panic| Err(damaged(format, format!("the decoder {panic}"))))
}

/// Decodes a JPEG, PNG, GIF, TIFF, WebP or BMP file to RGB.
///
/// Transparency is dropped, 16 bits are scaled to 8, and an animation gives its first frame.
pub fn decode(bytes: &[u8], options: DecodeOptions) -> Result<Image> {
    with_opened(bytes, options, |opened| opened.pixels())
}

/// The width and height that [`decode`] would give, from the header alone.
pub(super) fn decoded_size(bytes: &[u8], options: DecodeOptions) -> Result<[usize; 2]> {
    with_opened(bytes, options, |opened| Ok(opened.upright_size()))
}

/// The same for a file, of which it reads only the start if that has the header.
pub(super) fn size_of_file(path: &Path, options: DecodeOptions) -> Result<[usize; 2]> {
    let mut start = Vec::new();
    // The whole file's read reports any fault.
    let _ = open_regular(path).and_then(|(file, _)| file.take(1 << 17).read_to_end(&mut start));
    decoded_size(&start, options).or_else(|_| {
        decoded_size(&read_file(path)?, options)
            .map_err(|error| Error::unreadable(spelled(path), error))
    })
}
