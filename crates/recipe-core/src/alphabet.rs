//! Between texts and class numbers.

use std::collections::BTreeSet;

use isotrain_core::{Error, Result};
use isotrain_data::images::{Source, Target};

pub const BLANK: i64 = 0;
const BLANK_NAME: &str = "<blank>";

/// The pixels of a line for which the CRNN gives one class.
pub const FRAME_WIDTH: i64 = 4;

/// A line's label. Spaces at the ends cannot be seen.
pub fn text(target: &Target) -> &str {
    if let Target::Text(text) = target { text.trim() } else { "" }
}

/// How much of an image's width is the line.
pub fn filled_width(valid_ratio: f64, width: usize) -> i64 {
    ((valid_ratio * width as f64).round() as i64).max(1)
}

/// The frames of a line of this width.
pub fn frames(width: i64) -> i64 {
    (width.max(1) + FRAME_WIDTH - 1) / FRAME_WIDTH
}

/// Sorted characters. Their classes count from 1, after CTC's blank.
#[derive(Debug)]
pub struct Alphabet(Vec<char>);

impl Alphabet {
    pub fn of(source: &dyn Source) -> Self {
        let mut seen = BTreeSet::new();
        (0..source.len()).for_each(|index| seen.extend(text(&source.target(index)).chars()));
        Self(seen.into_iter().collect())
    }

    pub fn from_class_names(names: &[String]) -> Result<Self> {
        let characters = names.iter().skip(1).map(|name| name.parse().ok());
        let characters = characters.collect::<Option<Vec<char>>>().filter(|all| all.is_sorted());
        characters
            .map(Self)
            .ok_or_else(|| Error::other("the run's classes are not sorted characters"))
    }

    pub fn class_names(&self) -> Vec<String> {
        [BLANK_NAME.into()].into_iter().chain(self.0.iter().map(char::to_string)).collect()
    }

    pub fn characters(&self) -> &[char] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Characters that training never saw are left out.
    pub fn encode(&self, text: &str) -> Vec<i64> {
        text.chars()
            .filter_map(|letter| Some(self.0.binary_search(&letter).ok()? as i64 + 1))
            .collect()
    }

    /// Reads a class for each frame: repeats are merged, and blanks then dropped.
    pub fn decode(&self, frames: &[i64]) -> String {
        let letter = |run: &[i64]| self.0.get(usize::try_from(run[0] - 1).ok()?);
        frames.chunk_by(|a, b| a == b).filter_map(letter).collect()
    }
}

/// The fewest frames that can spell these classes, since a blank must part equal neighbours.
pub fn frames_needed(classes: &[i64]) -> i64 {
    (classes.len() + classes.array_windows().filter(|[a, b]| a == b).count()) as i64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_blank_keeps_a_double_letter() {
        let alphabet = Alphabet(vec![' ', 'a', 'é']);
        assert_eq!(alphabet.decode(&[0, 2, 2, 0, 2, 1, 3, 3, 0]), "aa é");
        assert_eq!(alphabet.encode("aa ?é"), [2, 2, 1, 3]);
        assert_eq!(frames_needed(&[2, 2, 1, 3]), 5);
        assert_eq!(Alphabet::from_class_names(&alphabet.class_names()).unwrap().0, alphabet.0);
    }
}
