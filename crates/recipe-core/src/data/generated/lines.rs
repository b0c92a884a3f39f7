//! Random strings of letters and digits in GNU Unifont, of varied size, slant, weight and shade.

use std::io;

use isotrain_data::images::Image;
use isotrain_data::{Result, Rng};

use super::Split;

const CHARACTERS: &[u8] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
const GLYPH: [usize; 2] = [8, 16];

pub(super) fn write(split: &Split) -> io::Result<()> {
    let mut list = String::new();
    for (number, mut rng) in split.rngs() {
        let letters = 0..2 + rng.below(9);
        let text =
            Vec::from_iter(letters.map(|_| char::from(CHARACTERS[rng.below(CHARACTERS.len())])));
        let file = split.save(number, draw(&text, &mut rng))?;
        list += &format!(
            "{}\n",
            serde_json::json!({"filename": file, "text": String::from_iter(text)})
        );
    }
    std::fs::write(split.root.join(format!("{}.jsonl", split.name)), list)
}

/// Lengths are in the font's dots until they are scaled.
fn draw(text: &[char], rng: &mut Rng) -> Result<Image> {
    let (advance, bold) = (GLYPH[0] + rng.below(3), rng.chance(0.3));
    let glyphs = Vec::from_iter(text.iter().map(|&letter| unifont::get_glyph(letter)));
    let dot = |x: f64, y: f64| {
        let (column, row) = (x as usize % advance, y as usize);
        let glyph = glyphs.get(x as usize / advance).copied().flatten();
        let glyph = glyph.filter(|_| x >= 0.0 && y >= 0.0 && row < GLYPH[1]);
        let is_set = |column: usize| {
            column < GLYPH[0] && glyph.is_some_and(|glyph| glyph.get_pixel(column, row))
        };
        f64::from(is_set(column) || (bold && column > 0 && is_set(column - 1)))
    };
    let smooth = |x: f64, y: f64| {
        let (left, top) = (x.floor(), y.floor());
        let row = |top| dot(left, top) * (1.0 - (x - left)) + dot(left + 1.0, top) * (x - left);
        row(top) * (1.0 - (y - top)) + row(top + 1.0) * (y - top)
    };

    let (scale, stretch, slant) =
        (rng.uniform(1.5..2.2), rng.uniform(0.85..1.2), rng.uniform(-0.1..0.25));
    let [left, right] = [(); 2].map(|()| rng.uniform(2.0..6.0));
    let [top, bottom] = [-2.0..1.0, 0.0..2.0].map(|margin| rng.uniform(margin));
    let width = ((left + (advance * text.len()) as f64 + right) * scale * stretch) as usize;
    let height = ((top + GLYPH[1] as f64 + bottom) * scale) as usize;
    let mut shades =
        [140.0..255.0, 0.0..90.0].map(|range| [(); 3].map(|()| rng.uniform(range.clone())));
    if rng.chance(0.25) {
        shades.reverse();
    }
    let ([paper, ink], grain) = (shades, rng.uniform(0.0..20.0));
    let pixel = |at: usize| {
        let y = (at / width) as f64 / scale - top;
        let x =
            (at % width) as f64 / (scale * stretch) - left + slant * (y - GLYPH[1] as f64 / 2.0);
        let (cover, noise) = (smooth(x, y), rng.uniform(-grain..grain));
        [0, 1, 2]
            .map(|channel| (paper[channel] + (ink[channel] - paper[channel]) * cover + noise) as u8)
    };
    Image::new(width, height, 3, (0..width * height).flat_map(pixel).collect())
}
