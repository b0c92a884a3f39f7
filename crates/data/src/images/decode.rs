use std::io::Cursor;

use image::codecs::png::PngDecoder;
use image::{DynamicImage, ImageDecoder};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::image::{Image, check_size};
use crate::{Error, Result};

/// Reads and [`decode`]s a file. Errors name it.
pub fn read_image(path: &std::path::Path) -> Result<Image> {
    // Reading a named pipe would wait for ever.
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return Err(Error::file(path, "this is not a regular file"));
    }
    let bytes = std::fs::read(path).map_err(|error| Error::file(path, error))?;
    decode(&bytes).map_err(|error| Error::file(path, error))
}

/// Decodes a JPEG or PNG file, known by its content, to RGB. Transparency is dropped.
pub fn decode(bytes: &[u8]) -> Result<Image> {
    match bytes {
        [0xFF, 0xD8, ..] => decode_jpeg(bytes),
        [0x89, b'P', b'N', b'G', ..] => decode_png(bytes),
        [] => Err(Error::other("the file is empty")),
        _ => Err(Error::other("this is neither a JPEG nor a PNG image")),
    }
}

fn decode_jpeg(bytes: &[u8]) -> Result<Image> {
    let damaged = |error| Error::other(format!("this JPEG is truncated or damaged ({error})"));
    let options = DecoderOptions::default()
        .set_strict_mode(false)
        .set_max_width(u16::MAX.into())
        .set_max_height(u16::MAX.into())
        .jpeg_set_out_colorspace(ColorSpace::RGB);
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options);
    decoder.decode_headers().map_err(damaged)?;
    let (width, height) = decoder.dimensions().unwrap_or_default();
    check_size(width, height)?;
    // Stray bytes between headers do no harm, but a lenient decoder would fill in a cut image.
    decoder.set_options(options.set_strict_mode(true));
    Image::new(width, height, 3, decoder.decode().map_err(damaged)?)
}

fn decode_png(bytes: &[u8]) -> Result<Image> {
    let damaged = |error| Error::other(format!("this PNG is truncated or damaged ({error})"));
    let decoder = PngDecoder::new(Cursor::new(bytes)).map_err(damaged)?;
    let (width, height) = decoder.dimensions();
    check_size(width as usize, height as usize)?;
    let pixels = DynamicImage::from_decoder(decoder).map_err(damaged)?.into_rgb8().into_raw();
    Image::new(width as usize, height as usize, 3, pixels)
}
