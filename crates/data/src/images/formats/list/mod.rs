//! Lists of paths and labels: a `table` in text, or `records` in JSON.

mod cells;
mod one_hot;
mod quoting;
mod records;
mod table;

use std::io::BufRead;
use std::path::{Path, PathBuf};

use super::catalog::Catalog;
use super::labels::Labels;
use super::locate::Listed;
use super::walk::{has_ending, has_image_ending};
use super::{LabelKind, ReadContext, SourceOptions, Split, columns};
use crate::Result;
use crate::text::TextFile;

/// What stands for the name of the labels' column in a one-hot table.
pub(super) const ONE_HOT: &str = "one for each class";
const ROWS_TO_SNIFF: usize = 200;

struct Row<'a> {
    /// `None` inside a JSON document, whose entries are counted instead.
    line: Option<usize>,
    path: &'a str,
    label: &'a str,
    /// Its column's or key's name, or its number.
    column: &'a str,
    kind: LabelKind,
    /// What the split column says, if there is one.
    split: Option<std::result::Result<Split, &'a str>>,
}

/// Gets each row. Its error ends the reading, and is given the file and the line.
type Sink<'a> = &'a mut dyn FnMut(Row) -> std::result::Result<(), String>;

fn each_row(file: TextFile, options: &SourceOptions, sink: Sink) -> Result<()> {
    let mut text = file.open()?;
    match text.fill_buf().unwrap_or_default().trim_ascii_start() {
        _ if has_ending(file.path, &["json", "jsonl", "ndjson"]) => {
            records::read(file, options, sink)
        }
        [b'{', rest @ ..] if rest.trim_ascii_start().starts_with(b"\"") => {
            records::read(file, options, sink)
        }
        _ => table::read(file, options, sink),
    }
}

/// Calls `visit` with each row's path and label, as they are written.
pub(super) fn each_label(
    file: &Path,
    options: &SourceOptions,
    visit: &mut dyn FnMut(&str, &str),
) -> Result<()> {
    each_row(options.text_file(file), options, &mut |row| {
        visit(row.path, row.label);
        Ok(())
    })
}

/// What a file's first rows say about it.
#[derive(Default)]
pub(super) struct ListTraits {
    pub has_a_row: bool,
    pub has_a_label: bool,
    pub names_images: bool,
    /// The same, or the rows have no endings and a column that is named as classes are.
    pub may_label_images: bool,
    pub has_split_column: bool,
}

pub(super) fn sniff(file: &Path) -> ListTraits {
    let mut traits = ListTraits::default();
    // Any column will do for now: which one is the label may be for the options to say.
    for column in [None, Some("2".into())] {
        let options = SourceOptions { label_column: column, ..SourceOptions::default() };
        let mut rows = 0..ROWS_TO_SNIFF;
        let _stopped = each_row(TextFile::lossy(file), &options, &mut |row| {
            traits.has_a_row = true;
            traits.has_a_label |= !row.label.is_empty();
            traits.names_images |= has_image_ending(row.path) && !row.label.is_empty();
            traits.may_label_images |= traits.names_images || columns::names_classes(row.column);
            traits.has_split_column |= row.split.is_some_and(|split| split.is_ok());
            rows.next().map(drop).ok_or(String::new())
        });
        if traits.has_a_row {
            break;
        }
    }
    traits
}

/// An image may come twice, but not in two classes.
fn check_repeats(listed: &Listed, labels: &Labels) -> Result<()> {
    let names = &listed.names;
    let mut rows: Vec<_> = (0..names.len() as u32).collect();
    rows.sort_unstable_by_key(|&row| (names.bytes(row as usize), row));
    let conflicts = |&[first, second]: &[usize; 2]| {
        names.bytes(first) == names.bytes(second)
            && labels.target(first).class() != labels.target(second).class()
    };
    match rows.array_windows().map(|pair| pair.map(|row| row as usize)).find(conflicts) {
        Some([first, second]) => Err(listed.fault(
            second,
            format!(
                "{} has another class in {}, and an image can have only one",
                names.text(second),
                listed.place(first)
            ),
        )),
        None => Ok(()),
    }
}

/// With `only`, the rows whose split column names it.
pub(super) fn read(
    files: &[PathBuf],
    only: Option<Split>,
    context: &mut ReadContext,
) -> Result<Catalog> {
    Catalog::agreed(files, |file| {
        let (mut listed, mut labels) = (Listed::new(file, only), None);
        let mut column = None;
        each_row(context.options.text_file(file), context.options, &mut |row| {
            if only.is_some() {
                let unknown = |word| format!("the split is `{word}`, not train, val or test");
                if Some(row.split.unwrap_or(Err("")).map_err(unknown)?) != only {
                    return Ok(());
                }
            }
            column.get_or_insert_with(|| row.column.to_owned());
            listed.push(row.path, row.line)?;
            labels.get_or_insert_with(|| Labels::new(row.kind)).push(row.label)
        })?;
        let mut labels = labels.unwrap_or(Labels::new(LabelKind::Classes));
        labels.sort();
        check_repeats(&listed, &labels)?;
        let mut catalog = Catalog::listed(file, listed.locate(context)?, labels);
        catalog.origin.label_column = column;
        Ok(catalog)
    })
}
