//! Python writes `NaN` and `Infinity` into JSON, which has no such values.

use std::collections::VecDeque;
use std::io::{self, BufRead, Read};

const NOT_FINITE: [&[u8]; 3] = [b"NaN", b"Infinity", b"-Infinity"];
const LONGEST_WORD: usize = 16;

/// JSON with `null` in their place, which a field that is used then refuses.
pub(super) struct WithoutNan<R> {
    input: R,
    ready: VecDeque<u8>,
    /// The letters since the last other byte, outside strings.
    word: Vec<u8>,
    is_in_string: bool,
    is_escaped: bool,
}

impl<R: BufRead> WithoutNan<R> {
    pub fn new(input: R) -> Self {
        Self {
            input,
            ready: VecDeque::new(),
            word: Vec::new(),
            is_in_string: false,
            is_escaped: false,
        }
    }
}

fn end_word(word: &mut Vec<u8>, ready: &mut VecDeque<u8>) {
    if !word.is_empty() {
        ready.extend(if NOT_FINITE.contains(&&word[..]) { b"null" } else { &word[..] });
        word.clear();
    }
}

impl<R: BufRead> Read for WithoutNan<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let Self { input, ready, word, is_in_string, is_escaped } = self;
        while ready.is_empty() {
            let bytes = input.fill_buf()?;
            if bytes.is_empty() {
                end_word(word, ready);
                break;
            }
            for &byte in bytes {
                let is_letter = byte.is_ascii_alphabetic() || byte == b'-';
                if is_letter && !*is_in_string && word.len() < LONGEST_WORD {
                    word.push(byte);
                    continue;
                }
                end_word(word, ready);
                ready.push_back(byte);
                *is_in_string ^= byte == b'"' && !*is_escaped;
                *is_escaped = byte == b'\\' && !*is_escaped;
            }
            let count = bytes.len();
            input.consume(count);
        }
        ready.read(out)
    }
}
