//! Text files as editors and spreadsheets save them.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use crate::regular_file::open_regular;
use crate::{Error, Result};

const UTF8_MARK: &[u8] = b"\xEF\xBB\xBF";

type Unit = fn([u8; 2]) -> u16;

/// How to read a unit, if the text is UTF-16. Without a mark, zero bytes give it away.
fn utf16_unit(start: &[u8]) -> Option<Unit> {
    match start {
        [0xFF, 0xFE, ..] | [1..=255, 0, 1..=255, 0, ..] => Some(u16::from_le_bytes),
        [0xFE, 0xFF, ..] | [0, 1..=255, 0, 1..=255, ..] => Some(u16::from_be_bytes),
        _ => None,
    }
}

/// Takes UTF-8 and UTF-16, with or without a byte-order mark.
#[doc(hidden)]
pub fn decode_text(bytes: &[u8]) -> Option<String> {
    let text = match utf16_unit(bytes) {
        Some(unit) => {
            let units = bytes.as_chunks().0.iter().copied().map(unit);
            char::decode_utf16(units).collect::<std::result::Result<_, _>>().ok()?
        }
        None => String::from_utf8(bytes.to_vec()).ok()?,
    };
    Some(text.strip_prefix('\u{FEFF}').map(str::to_owned).unwrap_or(text))
}

/// A stream of UTF-8 without a mark. Only UTF-16 is read whole.
pub(crate) fn open_text(path: &Path) -> Result<BufReader<Box<dyn Read>>> {
    let open = || -> io::Result<Box<dyn Read>> {
        let mut file = BufReader::new(open_regular(path)?.0);
        let start = file.fill_buf()?;
        if start.starts_with(b"PK\x03\x04") || start.starts_with(b"\xD0\xCF\x11\xE0") {
            return Err(io::Error::other("this is a spreadsheet or a zip file, not text"));
        }
        if utf16_unit(start).is_some() {
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes)?;
            let text = decode_text(&bytes).ok_or(io::Error::other("this is damaged UTF-16"))?;
            return Ok(Box::new(Cursor::new(text)));
        }
        if start.starts_with(UTF8_MARK) {
            file.consume(UTF8_MARK.len());
        }
        Ok(Box::new(file))
    };
    open().map(BufReader::new).map_err(|error| Error::file(path, error))
}

/// A file's lines with their numbers, whichever way they end.
pub(crate) struct Lines<'a> {
    path: &'a Path,
    reader: BufReader<Box<dyn Read>>,
    pending: VecDeque<Vec<u8>>,
    number: usize,
}

impl<'a> Lines<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        Ok(Self { path, reader: open_text(path)?, pending: VecDeque::new(), number: 0 })
    }
}

impl Iterator for Lines<'_> {
    type Item = Result<(usize, String)>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.pending.is_empty() {
            let mut bytes = Vec::new();
            match self.reader.read_until(b'\n', &mut bytes) {
                Ok(0) => return None,
                Ok(_) => {}
                Err(error) => return Some(Err(Error::file(self.path, error))),
            }
            // 0x1A is the end-of-file mark that Windows' `copy` appends.
            while bytes.pop_if(|last| matches!(last, b'\n' | b'\r' | 0x1A)).is_some() {}
            self.pending.extend(bytes.split(|&byte| byte == b'\r').map(<[u8]>::to_vec));
        }
        let line = self.pending.pop_front()?;
        self.number += 1;
        Some(match String::from_utf8(line) {
            // Files that were joined have marks in the middle.
            Ok(line) if line.starts_with('\u{FEFF}') => Ok((self.number, line[3..].to_owned())),
            Ok(line) => Ok((self.number, line)),
            Err(_) => Err(Error::line(
                self.path,
                self.number,
                "this is neither UTF-8 nor UTF-16\nhint: save the file as UTF-8",
            )),
        })
    }
}
