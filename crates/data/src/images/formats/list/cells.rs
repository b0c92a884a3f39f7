//! Splits a line of a table into cells.
//!
//! A CSV library would take the quote in a label such as `"Hello` for the start of a long cell, and
//! would miss one that follows a space.

use super::super::walk::has_image_ending;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Separator {
    Mark(char),
    /// A path, white space, and a label. Both may have spaces of their own.
    Spaces,
    /// The same, but the label has fields too. Number so many, from 1, takes the rest of the line.
    Fields(usize),
}

/// Zero-width marks come along when text is copied from a page or from Windows' file properties.
pub(super) fn trim(cell: &str) -> &str {
    let is_invisible = |letter| matches!(letter, '\u{200B}' | '\u{202A}' | '\u{202C}' | '\u{FEFF}');
    cell.trim_matches(|letter: char| letter.is_whitespace() || is_invisible(letter))
}

/// What a cell in quotes holds, and what follows it. `None` if the quote stays open.
pub(super) fn unquote(after_opening: &str) -> Option<(String, &str)> {
    let (mut cell, mut rest) = (String::new(), after_opening);
    loop {
        let (part, after) = rest.split_once('"')?;
        cell.push_str(part);
        match after.strip_prefix('"') {
            Some(after) => rest = after,
            None => return Some((cell, after)),
        }
        cell.push('"');
    }
}

impl Separator {
    /// The trimmed cells, without empty ones at the end. `None` if a cell goes on in the next line.
    pub fn cells(self, line: &str) -> Option<Vec<String>> {
        let mut cells = match self {
            Self::Mark(mark) => marked(line, mark)?,
            Self::Spaces => spaced(trim(line)).to_vec(),
            Self::Fields(last) => {
                let [path, rest] = spaced(trim(line));
                let mut fields = rest.split_whitespace().map(str::to_owned);
                let mut cells = Vec::from_iter(
                    [path].into_iter().chain(fields.by_ref().take(last.saturating_sub(2))),
                );
                cells.push(Vec::from_iter(fields).join(" "));
                cells
            }
        };
        while cells.pop_if(|last| last.is_empty()).is_some() {}
        Some(cells)
    }
}

fn marked(line: &str, mark: char) -> Option<Vec<String>> {
    let is_padding = |letter: char| letter != mark && letter.is_whitespace();
    let (mut cells, mut rest) = (Vec::new(), Some(line));
    while let Some(text) = rest {
        let quoted = match text.trim_start_matches(is_padding).strip_prefix('"').map(unquote) {
            // Lists with tabs are mostly written without quoting, so there a lone quote is a letter.
            Some(None) if mark != '\t' => return None,
            quoted => quoted.flatten(),
        };
        let quoted = quoted.map(|(cell, after)| (cell, after.trim_start_matches(is_padding)));
        let (cell, after) = match &quoted {
            Some((cell, after)) if after.is_empty() || after.starts_with(mark) => (&**cell, *after),
            _ => text.split_at(text.find(mark).unwrap_or(text.len())),
        };
        cells.push(trim(cell).to_owned());
        rest = after.strip_prefix(mark);
    }
    Some(cells)
}

fn spaced(line: &str) -> [String; 2] {
    if let Some((path, rest)) = line.strip_prefix('"').and_then(unquote) {
        let label = trim(rest).strip_prefix('"').and_then(unquote);
        let label = label.filter(|(_, after)| after.is_empty());
        return [path, label.map_or(trim(rest).into(), |(label, _)| label)];
    }
    let gaps = || line.match_indices(char::is_whitespace).map(|(at, _)| at);
    let follows_ending =
        |&at: &usize| has_image_ending(&line[line.floor_char_boundary(at.saturating_sub(6))..at]);
    let after_ending = gaps().chain([line.len()]).find(follows_ending);
    let (path, label) = line.split_at(after_ending.or(gaps().next()).unwrap_or(line.len()));
    [path.into(), trim(label).into()]
}
