//! Tells whether the quotes in a list of texts belong to the texts.
//!
//! Programs that write CSV quote a cell when they must, or all cells. Scripts that join a path and a
//! text quote none, or put quotes round each text and leave those inside it alone or escape them.

use super::cells::{Separator, trim, unquote};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Quoting {
    Csv,
    /// Quotes are letters like any other.
    Literal,
    /// Each text has quotes round it, and maybe a backslash before those inside, as ICDAR's do.
    Wrapped,
}

/// Where a list of texts has its paths and its texts.
#[derive(Clone, Copy)]
pub(super) struct Columns {
    pub separator: Separator,
    pub width: usize,
    pub path: usize,
    pub text: usize,
}

fn inside_quotes(cell: &str) -> Option<&str> {
    cell.strip_prefix('"')?.strip_suffix('"')
}

impl Columns {
    /// The cells as they are written, quotes and all.
    fn raw_cells(self, line: &str) -> Vec<String> {
        match self.separator {
            Separator::Mark(mark) => {
                line.splitn(self.width, mark).map(|cell| trim(cell).to_owned()).collect()
            }
            spaces => spaces.cells(line).unwrap_or_default(),
        }
    }

    /// It looks at every row, since one odd quote settles it.
    pub fn quoting(self, rows: impl Iterator<Item = String>) -> Quoting {
        let (mut count, mut are_all_wrapped, mut is_malformed, mut is_needless) =
            (0, true, false, false);
        for cells in rows.map(|line| self.raw_cells(&line)) {
            let Some(text) = cells.get(self.text).filter(|text| !text.is_empty()) else { continue };
            // A quoted path shows a program that writes CSV.
            if cells.get(self.path).is_some_and(|path| path.starts_with('"')) {
                return Quoting::Csv;
            }
            count += 1;
            are_all_wrapped &= inside_quotes(text).is_some();
            match text.strip_prefix('"').map(unquote) {
                Some(Some((inside, ""))) => is_needless |= !inside.contains(['"', '\t', ',', ';']),
                // It may go on in the next line or past a tab.
                Some(None)
                    if self.separator == Separator::Mark('\t') && inside_quotes(text).is_none() => {
                }
                _ => is_malformed |= text.contains('"'),
            }
        }
        let is_last = self.text + 1 == self.width;
        match self.separator {
            Separator::Mark(_) if are_all_wrapped && is_malformed && is_last => Quoting::Wrapped,
            Separator::Spaces if are_all_wrapped && count > 1 => Quoting::Wrapped,
            Separator::Mark('\t') if are_all_wrapped && count > 1 => Quoting::Csv,
            Separator::Mark('\t') if is_malformed || is_needless => Quoting::Literal,
            _ => Quoting::Csv,
        }
    }

    /// A row's cells, unless the `quoting` is CSV's.
    pub fn cells(self, line: &str, quoting: Quoting) -> Vec<String> {
        let mut cells = self.raw_cells(line);
        if let Some(text) = cells.get_mut(self.text).filter(|_| quoting == Quoting::Wrapped) {
            let parts = inside_quotes(text).unwrap_or(text).split("\\\\");
            *text = Vec::from_iter(parts.map(|part| part.replace("\\\"", "\""))).join("\\");
        }
        cells
    }
}
