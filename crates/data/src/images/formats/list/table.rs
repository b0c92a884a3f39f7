//! Text, CSV and TSV lists. The first lines show the separator, the header and the columns.

use std::path::Path;

use super::super::walk::has_image_ending;
use super::super::{LabelKind, SourceOptions, columns, label_issues};
use super::cells::{Separator, trim};
use super::one_hot::OneHot;
use super::quoting::{Columns, Quoting};
use super::{ONE_HOT, Row, Sink};
use crate::text::TextFile;
use crate::{Error, Result};

const MARKS: [char; 4] = ['\t', ';', ',', '|'];
const LINES_TO_JUDGE_BY: usize = 50;
const MOST_TITLE_ROWS: usize = 4;
const MOST_LINES_IN_A_CELL: usize = 20;

type Line = (usize, String);

enum Label {
    Column(usize),
    OneHot(OneHot),
}

struct Shape {
    separator: Separator,
    /// The number of the first line after any title and header.
    first: usize,
    header: Option<Vec<String>>,
    width: usize,
    path: usize,
    label: Label,
    /// The name or the number of the label's column.
    column: String,
    split: Option<usize>,
    kind: LabelKind,
}

fn is_content((_, line): &Line) -> bool {
    let is_empty =
        trim(line).chars().all(|mark| MARKS.contains(&mark) || mark == ' ' || mark == '"');
    let is_excels_hint = line.len() == 5 && line.starts_with("sep=");
    let is_comment =
        line == "#" || ["# ", "#--", "#=="].iter().any(|start| line.starts_with(start));
    !(is_empty || is_excels_hint || is_comment)
}

/// The one that best cuts out the images' names, or else that gives most lines the same cells.
fn separator(lines: &[Line]) -> Separator {
    let score = |separator: Separator| {
        let rows: Vec<_> = lines.iter().filter_map(|(_, line)| separator.cells(line)).collect();
        let split = || rows.iter().filter(|cells| cells.len() > 1);
        let is_image = |cell: &String| has_image_ending(cell);
        (split().filter(|cells| cells.iter().any(is_image)).count(), split().count())
    };
    let marks = MARKS.map(|mark| (score(Separator::Mark(mark)), Separator::Mark(mark)));
    // Reversed, so that the first of equals wins.
    let ((named, split), mark) = marks
        .into_iter()
        .rev()
        .fold(marks[0], |best, next| if next.0 >= best.0 { next } else { best });
    let (named_by_spaces, _) = score(Separator::Spaces);
    let spaces_win = match named.max(named_by_spaces) {
        0 => 2 * split < lines.len(),
        _ => named_by_spaces > named,
    };
    if spaces_win { Separator::Spaces } else { mark }
}

/// A row such as `1.png, "5\" nail"` shows its shape better without them.
fn without_odd_quotes(line: &str) -> String {
    let is_odd = line.trim_end().ends_with('"') && line.matches('"').count() % 2 == 1;
    let is_row = line.split(MARKS).next().is_some_and(|path| has_image_ending(trim(path)));
    if is_odd && is_row {
        line.split('"').next().unwrap_or(line).to_owned() + "text"
    } else {
        line.into()
    }
}

/// A label after a space is the rest of the line, unless the user has numbered one of its fields.
fn with_fields(lines: &[Line], options: &SourceOptions) -> Separator {
    let are_numbers = || {
        let labels =
            lines.iter().filter_map(|(_, line)| Separator::Spaces.cells(line)?.get(1).cloned());
        2 * labels.filter(|label| label_issues::is_numbers(label)).count() > lines.len()
    };
    match options.label_column.as_ref().and_then(|column| column.parse::<usize>().ok()) {
        Some(column @ 3..) if options.labels == Some(LabelKind::Text) => Separator::Fields(column),
        Some(column @ 3..) => Separator::Fields(column.saturating_add(1)),
        Some(2) if options.labels != Some(LabelKind::Text) && are_numbers() => Separator::Fields(3),
        _ => Separator::Spaces,
    }
}

/// Whether a cell is more like a file's name than a column's, as `0a41` and `cat.jgp` are.
fn is_like_a_file(cell: &str) -> bool {
    let is_ending = |ending: &str| {
        (2..=4).contains(&ending.len()) && ending.chars().all(|letter| letter.is_ascii_alphabetic())
    };
    let is_numbered = cell.contains(|letter: char| letter.is_ascii_digit()) && !cell.contains(' ');
    (is_numbered || cell.rsplit_once('.').is_some_and(|(_, ending)| is_ending(ending)))
        && columns::path(&[cell]).is_none()
}

/// The first row after any titles and header, and the column of the paths.
fn find_start(rows: &[Vec<String>], options: &SourceOptions) -> (usize, usize) {
    let image =
        |(at, cells): (usize, &Vec<String>)| Some((at, cells.iter().position(has_image_ending)?));
    let first_image = rows.iter().enumerate().find_map(image);
    let is_header = |cells: &Vec<String>| {
        // pandas numbers the columns that it has no names for.
        let is_numbering = cells.iter().zip(0..).all(|(cell, at)| cell.parse() == Ok(at));
        let is_named =
            columns::any_is_known(cells, options) && !cells.iter().any(|cell| is_like_a_file(cell));
        cells.len() > 1
            && (columns::path(cells).is_some()
                || is_named
                || (is_numbering && first_image.is_some()))
    };
    let reach = first_image.map_or(MOST_TITLE_ROWS + 1, |(at, _)| at);
    let header = rows.iter().take(reach).position(is_header);
    let named_path = header.and_then(|at| columns::path(&rows[at]));
    let path = match first_image {
        Some((at, path)) => named_path
            .filter(|&named| rows[at].get(named).is_some_and(has_image_ending))
            .unwrap_or(path),
        None => named_path.unwrap_or(0),
    };
    let is_data = |cells: &Vec<String>| {
        cells.len() > 1 && cells.get(path).is_some_and(|cell| is_like_a_file(cell))
    };
    let start = match (header, first_image) {
        (Some(at), _) => at + 1,
        // So many rows are no titles. Taken for data, they are found or reported.
        (None, Some((at, _))) if at > MOST_TITLE_ROWS + 1 => 0,
        (None, Some((at, _))) => {
            at - rows[..at].iter().rev().take_while(|cells| is_data(cells)).count()
        }
        (None, None) => {
            usize::from(rows.len() > 1 && !is_data(&rows[0]) && rows[1..].iter().all(is_data))
        }
    };
    (start, path)
}

impl Shape {
    fn of(file: &Path, lines: &[Line], options: &SourceOptions) -> Result<Self> {
        let lines =
            &Vec::from_iter(lines.iter().map(|(number, line)| (*number, without_odd_quotes(line))));
        let separator = match separator(lines) {
            Separator::Spaces => with_fields(lines, options),
            mark => mark,
        };
        let mut rest = lines.iter().cloned().map(Ok);
        // A fault is reported when its row is read.
        let (numbers, rows): (Vec<_>, Vec<_>) =
            std::iter::from_fn(|| next_row(file, separator, &mut rest).transpose())
                .flatten()
                .unzip();
        let (start, path) = find_start(&rows, options);
        let Some((first, row)) = numbers.get(start).zip(rows.get(start)) else {
            let mut again = lines.iter().cloned().map(Ok);
            while next_row(file, separator, &mut again)?.is_some() {}
            return Err(Error::file(file, "this lists no image"));
        };
        let filled = |cells: &Vec<String>| cells.iter().filter(|cell| !cell.is_empty()).count();
        let header = rows[..start].last().filter(|names| filled(names) > 1 && names.len() > path);
        let numbered = || {
            let is_used = |at: usize| row.get(at).is_some_and(|cell| !cell.is_empty());
            let width = row.len().max(2);
            let name = |at: usize| (is_used(at) || at + 1 == width).then(|| (at + 1).to_string());
            (0..width).map(|at| name(at).unwrap_or_default()).collect()
        };
        // A title is narrower than the rows, or cut in two at its first space.
        let header =
            header.filter(|names| names.len() >= row.len() || columns::path(names).is_some());
        let names: Vec<String> = header.cloned().unwrap_or_else(numbered);
        let others = columns::others(&names, Some(path));
        let is_open = options.label_column.is_none() && options.labels != Some(LabelKind::Text);
        let flawless = OneHot::among(&others, &names, &rows[start..]).filter(|_| is_open);
        let as_one_hot = |table| (Label::OneHot(table), ONE_HOT.into(), LabelKind::Classes);
        let line = numbers[start - usize::from(header.is_some())];
        let (label, column, kind) = match (columns::label(&names, Some(path), options), flawless) {
            // A class may be called `target` or `text`.
            (Ok(_), Some(table)) if table.classes() == others.len() && others.len() > 2 => {
                as_one_hot(table)
            }
            (Ok((at, kind)), _) => (Label::Column(at), names[at].clone(), kind),
            (Err(problem), Some(table)) if table.classes() < others.len() => {
                return Err(Error::line(file, line, format!("{problem}\n{}", table.hint())));
            }
            (Err(problem), _) => {
                let table = OneHot::of(&others, header, &rows[start..]).filter(|_| is_open);
                as_one_hot(table.ok_or_else(|| Error::line(file, line, problem))?)
            }
        };
        let width = if let Separator::Fields(last) = separator { last } else { names.len() };
        let (first, split) = (*first, columns::split(&names));
        Ok(Self {
            separator,
            first,
            header: header.cloned(),
            width,
            path,
            label,
            column,
            split,
            kind,
        })
    }

    /// How a list of texts is to be cut, if not as CSV.
    fn odd_quoting(&self, file: TextFile) -> Result<Option<(Columns, Quoting)>> {
        let (&Label::Column(text), LabelKind::Text) = (&self.label, self.kind) else {
            return Ok(None);
        };
        if file.is_lossy {
            // A first look must not read the whole file.
            return Ok(None);
        }
        let columns =
            Columns { separator: self.separator, width: self.width, path: self.path, text };
        let rows = file
            .lines()?
            .map_while(Result::ok)
            .filter(|line| is_content(line) && line.0 >= self.first);
        let quoting = columns.quoting(rows.map(|(_, line)| line));
        Ok((quoting != Quoting::Csv).then_some((columns, quoting)))
    }

    /// Lists that are typed have tabs for alignment, and sometimes spaces in their place.
    fn tidy(&self, mut cells: Vec<String>) -> Vec<String> {
        let is_tabbed_pair = self.separator == Separator::Mark('\t') && self.width == 2;
        match cells.len() {
            1 if is_tabbed_pair && self.path == 0 => {
                Separator::Spaces.cells(&cells[0]).unwrap_or(cells)
            }
            3.. if is_tabbed_pair => {
                cells.retain(|cell| !cell.is_empty());
                cells
            }
            _ => cells,
        }
    }
}

/// The next row's line number and cells. A cell in quotes may span lines.
fn next_row(
    file: &Path,
    separator: Separator,
    lines: &mut impl Iterator<Item = Result<Line>>,
) -> Result<Option<(usize, Vec<String>)>> {
    let Some((number, mut line)) = lines.next().transpose()? else { return Ok(None) };
    loop {
        if let Some(cells) = separator.cells(&line) {
            return Ok(Some((number, cells)));
        }
        let next = lines.next().transpose()?.filter(|(next_number, next)| {
            // A line that names an image is a row, which an open quote must not swallow.
            let mut inside = next.split('"').take(1).flat_map(|inside| inside.split(MARKS));
            next_number - number < MOST_LINES_IN_A_CELL && !inside.any(has_image_ending)
        });
        let (_, next) = next.ok_or_else(|| Error::line(file, number, "a quote is never closed"))?;
        line = format!("{line}\n{next}");
    }
}

pub(super) fn read(text: TextFile, options: &SourceOptions, sink: Sink) -> Result<()> {
    let file = text.path;
    let mut lines = text.lines()?.filter(|line| line.as_ref().map_or(true, is_content));
    let start: Vec<_> = lines.by_ref().take(LINES_TO_JUDGE_BY).collect::<Result<_>>()?;
    let shape = Shape::of(file, &start, options)?;
    let odd_quoting = shape.odd_quoting(text)?;
    let mut lines = start.into_iter().map(Ok).chain(lines);
    let mut next = || match odd_quoting {
        None => next_row(file, shape.separator, &mut lines),
        Some((columns, quoting)) => Ok(lines
            .next()
            .transpose()?
            .map(|(number, line)| (number, columns.cells(&line, quoting)))),
    };
    while let Some((number, cells)) = next()? {
        let wrong = |problem: String| Error::line(file, number, problem);
        let cells = shape.tidy(cells);
        // Files that were joined repeat their header.
        if number < shape.first || Some(&cells) == shape.header.as_ref() {
            continue;
        }
        if cells.len() > shape.width {
            return Err(wrong(format!(
                "this row has {} cells, and the list has {} columns\nhint: put quotes round a cell that holds the separator",
                cells.len(),
                shape.width
            )));
        }
        let cell = |column: usize| cells.get(column).map_or("", String::as_str);
        let split = shape
            .split
            .zip(shape.header.as_ref())
            .map(|(at, names)| columns::split_in(&names[at], cell(at)));
        let label = match &shape.label {
            Label::Column(column) => cell(*column),
            Label::OneHot(one_hot) => one_hot.class(&cells).map_err(wrong)?,
        };
        let (path, column) = (cell(shape.path), &shape.column);
        sink(Row { line: Some(number), path, label, column, kind: shape.kind, split })
            .map_err(wrong)?;
    }
    Ok(())
}
