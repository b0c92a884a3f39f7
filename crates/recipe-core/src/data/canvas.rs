//! Draws on an RGB image.

use image::codecs::png::PngEncoder;
use image::{ExtendedColorType, ImageEncoder};
use isotrain_core::{Error, Result};
use isotrain_data::images::{Affine, BoundingBox, Filter, Image, Window};

pub(super) const LINE_HEIGHT: usize = 16;
pub(super) const INK: [u8; 3] = [20; 3];
/// Okabe and Ito's colours, which stay apart for colour-blind eyes.
const CLASS_COLOURS: [[u8; 3]; 6] =
    [[230, 159, 0], [86, 180, 233], [0, 158, 115], [240, 228, 66], [213, 94, 0], [204, 121, 167]];

pub fn encode_png(image: &Image) -> Result<Vec<u8>> {
    let colour =
        if image.channels() == 1 { ExtendedColorType::L8 } else { ExtendedColorType::Rgb8 };
    let mut png = Vec::new();
    PngEncoder::new(&mut png)
        .write_image(image.pixels(), image.width() as u32, image.height() as u32, colour)
        .map_err(Error::other)?;
    Ok(png)
}

fn glyphs(text: &str) -> impl Iterator<Item = &'static unifont::Glyph> {
    let shown = |letter: char| if letter.is_control() { ' ' } else { letter };
    text.chars()
        .filter_map(move |letter| unifont::get_glyph(shown(letter)).or(unifont::get_glyph('?')))
}

pub(super) fn text_width(text: &str) -> usize {
    glyphs(text).map(unifont::Glyph::get_width).sum()
}

/// `text`, or as much of it as fits in `width` with an ellipsis.
pub(super) fn shortened(text: &str, width: usize) -> String {
    if text_width(text) <= width {
        return text.into();
    }
    let starts = text.char_indices().map(|(end, _)| format!("{}…", &text[..end]));
    starts.take_while(|start| text_width(start) <= width).last().unwrap_or_default()
}

pub(super) fn write(canvas: &mut Image, text: &str, [mut left, top]: [isize; 2], colour: [u8; 3]) {
    for glyph in glyphs(text) {
        let dots = (0..LINE_HEIGHT).flat_map(|y| (0..glyph.get_width()).map(move |x| (x, y)));
        for (x, y) in dots.filter(|&(x, y)| glyph.get_pixel(x, y)) {
            let (left, top) = (left + x as isize, top + y as isize);
            canvas.fill(Window { left, top, width: 1, height: 1 }, colour);
        }
        left += glyph.get_width() as isize;
    }
}

/// Draws the inner edge of a window.
fn outline(canvas: &mut Image, window: Window, thickness: usize, colour: [u8; 3]) {
    let Window { left, top, width, height } = window;
    let inset = |start: isize, length: usize| start + length.saturating_sub(thickness) as isize;
    for edge in [
        Window { height: thickness, ..window },
        Window { top: inset(top, height), height: thickness, ..window },
        Window { width: thickness, ..window },
        Window { left: inset(left, width), width: thickness, ..window },
    ] {
        canvas.fill(edge, colour);
    }
}

/// `picture` must fit.
pub fn paste(canvas: &mut Image, picture: &Image, [left, top]: [isize; 2]) {
    let rows = picture.pixels().chunks(3 * picture.width());
    for (to, from) in canvas.rows_mut(Window { left, top, ..Window::of(picture.size()) }).zip(rows)
    {
        to.copy_from_slice(from);
    }
}

/// Enlarges without smoothing, so that single pixels show.
pub fn zoomed(image: &Image, zoom: f64) -> Result<Image> {
    let [width, height] = image.size().map(|side| ((side as f64 * zoom) as usize).max(1));
    if zoom <= 1.0 {
        return Ok(image.resize(width, height, Filter::Antialiased)?);
    }
    let (pixels, times) = (image.pixels().as_chunks::<3>().0, zoom as usize);
    let pixel = |at: usize| pixels[at / width / times * image.width() + at % width / times];
    Ok(Image::new(width, height, 3, (0..width * height).flat_map(pixel).collect())?)
}

/// Draws a box in its class's colour, with a tag, on a picture that is enlarged by `zoom`.
pub fn mark(picture: &mut Image, found: &BoundingBox, tag: &str, zoom: f64) {
    let edges = Affine::scale(zoom, zoom).edges(found.edges).map(|edge| edge.round() as isize);
    let [left, top, right, bottom] = edges;
    let window = Window { left, top, width: right.abs_diff(left), height: bottom.abs_diff(top) };
    let colour = CLASS_COLOURS[found.class as usize % CLASS_COLOURS.len()];
    outline(picture, window, if found.crowd { 1 } else { 2 }, colour);
    let (width, height) = (text_width(tag) + 4, LINE_HEIGHT);
    let left = left.min(picture.width().saturating_sub(width) as isize);
    let top = (top - height as isize).max(0);
    picture.fill(Window { left, top, width, height }, colour);
    write(picture, tag, [left + 2, top], INK);
}
