//! Paths as the text that TOML and JSON hold, even if they are not UTF-8.
//!
//! Each byte that is not becomes one of the last 128 characters of Unicode, which have no other use.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

const BEFORE_BYTES: u32 = 0x10_FF00;

pub fn encode(path: impl AsRef<OsStr>) -> String {
    let letter = |&byte: &u8| char::from_u32(BEFORE_BYTES + u32::from(byte));
    let chunks = path.as_ref().as_encoded_bytes().utf8_chunks();
    chunks
        .flat_map(|chunk| chunk.valid().chars().chain(chunk.invalid().iter().filter_map(letter)))
        .collect()
}

pub fn decode(text: &str) -> PathBuf {
    let mut bytes = Vec::new();
    for letter in text.chars() {
        match u32::from(letter).checked_sub(BEFORE_BYTES) {
            Some(byte @ 0x80..) => bytes.push(byte as u8),
            _ => bytes.extend(letter.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
    OsString::from_vec(bytes).into()
}

pub(crate) fn serialize<S: Serializer>(path: &Option<PathBuf>, out: S) -> Result<S::Ok, S::Error> {
    path.as_ref().map(encode).serialize(out)
}

pub(crate) fn deserialize<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<PathBuf>, D::Error> {
    Ok(Option::<PathBuf>::deserialize(input)?.map(|text| decode(&text.to_string_lossy())))
}
