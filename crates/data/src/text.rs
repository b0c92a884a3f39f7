//! Text files as editors and spreadsheets save them.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

use crate::regular_file::open_regular;
use crate::{Error, Result};

const UTF8_MARK: &[u8] = b"\xEF\xBB\xBF";
const NOT_UNICODE: &str = "this is neither UTF-8 nor UTF-16\n\
    hint: name its encoding in `data.encoding`, such as \"cp1252\" for Excel in Western Europe and America";

/// What a text's first bytes say that it is. Without a mark, zero bytes give UTF-16 away.
fn evident_encoding(start: &[u8]) -> Option<&'static Encoding> {
    match start {
        [1..=255, 0, 1..=255, 0, ..] => Some(UTF_16LE),
        [0, 1..=255, 0, 1..=255, ..] => Some(UTF_16BE),
        _ => Encoding::for_bom(start).map(|(encoding, _)| encoding),
    }
}

pub(crate) fn decode(bytes: &[u8], named: Option<&'static Encoding>) -> Option<String> {
    let encoding = evident_encoding(bytes).or(named).unwrap_or(UTF_8);
    // A byte may have been appended to UTF-16, by `echo` or Windows' `copy`.
    let odd = if [UTF_16LE, UTF_16BE].contains(&encoding) { bytes.len() % 2 } else { 0 };
    let (text, has_errors) = encoding.decode_with_bom_removal(&bytes[..bytes.len() - odd]);
    (!has_errors).then(|| text.into_owned())
}

/// Takes UTF-8 and UTF-16, with or without a byte-order mark.
#[doc(hidden)]
pub fn decode_text(bytes: &[u8]) -> Option<String> {
    decode(bytes, None)
}

/// A file, and how its bytes become text.
#[derive(Clone, Copy)]
pub(crate) struct TextFile<'a> {
    pub path: &'a Path,
    /// Unless the file is evidently Unicode. By default it is UTF-8.
    encoding: Option<&'static Encoding>,
    pub is_lossy: bool,
}

impl<'a> TextFile<'a> {
    pub fn new(path: &'a Path, encoding: Option<&'static Encoding>) -> Self {
        Self { path, encoding, is_lossy: false }
    }

    /// For a look at a file's form, in which the letters beyond ASCII do not matter.
    pub fn lossy(path: &'a Path) -> Self {
        Self { path, encoding: None, is_lossy: true }
    }

    /// A stream of UTF-8 without a mark. A file in another encoding is read whole.
    pub fn open(self) -> Result<BufReader<Box<dyn Read>>> {
        let open = || -> io::Result<Box<dyn Read>> {
            let mut file = BufReader::new(open_regular(self.path)?.0);
            let start = file.fill_buf()?;
            if start.starts_with(b"PK\x03\x04") || start.starts_with(b"\xD0\xCF\x11\xE0") {
                return Err(io::Error::other("this is a spreadsheet or a zip file, not text"));
            }
            let mark = if start.starts_with(UTF8_MARK) { UTF8_MARK.len() } else { 0 };
            let Some(other) = evident_encoding(start).or(self.encoding).filter(|&own| own != UTF_8)
            else {
                file.consume(mark);
                return Ok(Box::new(file));
            };
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes)?;
            let invalid = || io::Error::other(format!("this is not valid {}", other.name()));
            Ok(Box::new(Cursor::new(decode(&bytes, Some(other)).ok_or_else(invalid)?)))
        };
        open().map(BufReader::new).map_err(|error| Error::file(self.path, error))
    }

    pub fn lines(self) -> Result<Lines<'a>> {
        Ok(Lines { file: self, reader: self.open()?, pending: VecDeque::new(), number: 0 })
    }

    /// All of it, with `\n` after each line.
    pub fn read(self) -> Result<String> {
        self.lines()?.map(|line| line.map(|(_, line)| line + "\n")).collect()
    }
}

/// A file's lines with their numbers, whichever way they end.
pub(crate) struct Lines<'a> {
    file: TextFile<'a>,
    reader: BufReader<Box<dyn Read>>,
    pending: VecDeque<Vec<u8>>,
    number: usize,
}

impl Iterator for Lines<'_> {
    type Item = Result<(usize, String)>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.pending.is_empty() {
            let mut bytes = Vec::new();
            match self.reader.read_until(b'\n', &mut bytes) {
                Ok(0) => return None,
                Ok(_) => {}
                Err(error) => return Some(Err(Error::file(self.file.path, error))),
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
            Err(error) if self.file.is_lossy => {
                Ok((self.number, String::from_utf8_lossy(error.as_bytes()).into()))
            }
            Err(_) => Err(Error::line(self.file.path, self.number, NOT_UNICODE)),
        })
    }
}
