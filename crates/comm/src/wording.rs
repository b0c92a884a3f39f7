//! Words that messages share.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::sync::atomic::{AtomicBool, Ordering};

static IS_PYTHON: AtomicBool = AtomicBool::new(false);

/// From now on, this process's hints name the arguments of the Python package.
pub fn address_python_users() {
    IS_PYTHON.store(true, Ordering::Relaxed);
}

/// The same advice for a user of the command or the crate, or for one of the Python package.
pub fn hint_for<T>(command: T, python: T) -> T {
    if IS_PYTHON.load(Ordering::Relaxed) { python } else { command }
}

/// Reads like `1 shard` or `2 shards`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// A path as text. Bytes that are not UTF-8 are spelled out, so that two paths never become one.
pub fn spelled(path: impl AsRef<OsStr>) -> String {
    let chunks = path.as_ref().as_encoded_bytes().utf8_chunks();
    chunks.map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii())).collect()
}

/// A user's name or text for one line of a terminal. Control characters are spelled as in JSON.
pub fn on_one_line(text: &str) -> Cow<'_, str> {
    escaped(text, &[])
}

/// The same for a whole message, which keeps its line breaks and tabs. JSON keeps its meaning.
pub fn for_terminal(message: &str) -> Cow<'_, str> {
    escaped(message, &['\n', '\t'])
}

/// A path for a message.
pub fn shown(path: impl AsRef<OsStr>) -> String {
    on_one_line(&spelled(path)).into_owned()
}

fn escaped<'a>(text: &'a str, kept: &[char]) -> Cow<'a, str> {
    let reorders_text =
        |letter| matches!(letter, '\u{202A}'..='\u{202E}' | '\u{2066}'..='\u{2069}');
    let steers =
        |letter: char| (letter.is_control() || reorders_text(letter)) && !kept.contains(&letter);
    if !text.contains(steers) {
        return text.into();
    }
    let spell = |letter: char| {
        if steers(letter) { format!("\\u{:04x}", u32::from(letter)) } else { letter.into() }
    };
    text.chars().map(spell).collect()
}
