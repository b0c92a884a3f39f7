//! Lists of paths and labels: a `table` in text, or `records` in JSON.

mod cells;
mod records;
mod table;

use std::io::BufRead;
use std::path::{Path, PathBuf};

use super::catalog::Catalog;
use super::labels::Labels;
use super::locate::Listed;
use super::walk::{has_ending, has_image_ending};
use super::{LabelKind, Reading, SourceOptions, Split};
use crate::Result;
use crate::text::open_text;

struct Row<'a> {
    /// `None` inside a JSON document, whose entries are counted instead.
    line: Option<usize>,
    path: &'a str,
    label: &'a str,
    kind: LabelKind,
    split: Option<&'a str>,
}

/// Gets each row. Its error ends the reading, and is given the file and the line.
type Sink<'a> = &'a mut dyn FnMut(Row) -> std::result::Result<(), String>;

fn each_row(file: &Path, options: &SourceOptions, sink: Sink) -> Result<()> {
    let mut text = open_text(file)?;
    match text.fill_buf().unwrap_or_default().trim_ascii_start() {
        [b'{' | b'[', ..] if has_ending(file, &["json"]) => records::read(file, options, sink),
        [b'{', rest @ ..] if rest.trim_ascii_start().starts_with(b"\"") => {
            records::read(file, options, sink)
        }
        _ => table::read(file, options, sink),
    }
}

/// What a file's first row says about it.
#[derive(Default)]
pub(super) struct Glance {
    pub has_a_row: bool,
    pub names_images: bool,
    pub has_split_column: bool,
}

pub(super) fn glance(file: &Path) -> Glance {
    let mut glance = Glance::default();
    // Any column will do for now: which one is the label may be for the options to say.
    for column in [None, Some("2".into())] {
        let options = SourceOptions { label_column: column, ..SourceOptions::default() };
        let _stopped = each_row(file, &options, &mut |row| {
            glance.has_a_row = true;
            glance.names_images = has_image_ending(row.path) && !row.label.is_empty();
            glance.has_split_column = row.split.and_then(Split::of_word).is_some();
            Err(String::new())
        });
        if glance.has_a_row {
            break;
        }
    }
    glance
}

/// With `only`, the rows whose split column names it.
pub(super) fn read(
    files: &[PathBuf],
    only: Option<Split>,
    reading: &mut Reading,
) -> Result<Catalog> {
    Catalog::agreed(files, |file| {
        let (mut listed, mut labels) = (Listed::new(file, only), None);
        each_row(file, reading.options, &mut |row| {
            if only.is_some() {
                let word = row.split.unwrap_or_default();
                let unknown = || format!("the split is `{word}`, not train, val or test");
                if Some(Split::of_word(word).ok_or_else(unknown)?) != only {
                    return Ok(());
                }
            }
            listed.push(row.path, row.line)?;
            labels.get_or_insert_with(|| Labels::new(row.kind)).push(row.label)
        })?;
        let mut labels = labels.unwrap_or(Labels::new(LabelKind::Classes));
        labels.sort();
        Ok(Catalog::new(listed.locate(reading)?, labels))
    })
}
