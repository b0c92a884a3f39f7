//! Reads large JSON files piece by piece.

use std::fmt;
use std::io::BufReader;
use std::path::Path;

use serde::Deserializer;
use serde::de::{
    self, DeserializeOwned, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor,
};
use serde_json::Value;

use super::nan::WithoutNan;
use crate::text::TextFile;
use crate::{Error, Result};

/// Runs `visitor` on the file's first value, and with `whole` insists that it is the only one.
pub(super) fn visit<V, T>(file: TextFile, whole: bool, visitor: V) -> Result<T>
where
    V: for<'de> Visitor<'de, Value = T>,
{
    let mut input =
        serde_json::Deserializer::from_reader(BufReader::new(WithoutNan::new(file.open()?)));
    let value = input.deserialize_any(visitor);
    let value = value.and_then(|value| if whole { input.end().map(|()| value) } else { Ok(value) });
    value.map_err(|error| Error::line(file.path, error.line().max(1), explain(&error)))
}

/// Parses a short text, such as one line.
pub(super) fn parse<T: DeserializeOwned>(text: &str) -> std::result::Result<T, String> {
    let with_nan = |_| serde_json::from_reader(WithoutNan::new(text.as_bytes()));
    serde_json::from_str(text).or_else(with_nan).map_err(|error| explain(&error))
}

/// The message, without the line that serde appends.
fn explain(error: &serde_json::Error) -> String {
    let message = error.to_string();
    let (message, _) = message.rsplit_once(" at line ").unwrap_or((&message, ""));
    match error.classify() {
        serde_json::error::Category::Eof => "the JSON ends too early".into(),
        serde_json::error::Category::Syntax if message.contains("unicode code point") => {
            "this is not UTF-8\nhint: name its encoding in `data.encoding`, such as \"cp1252\""
                .into()
        }
        serde_json::error::Category::Syntax => {
            format!("this is not valid JSON: {message} at column {}", error.column())
        }
        _ => message.into(),
    }
}

/// A string or a number as text. `3.0` is `3`, as pandas writes whole numbers beside gaps.
pub(super) fn scalar_text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) if number.is_f64() => number.as_f64().map(|real| real.to_string()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// Hands each object of a list to a function, and keeps none.
pub(super) struct Each<'a, T>(pub &'a mut dyn FnMut(T) -> std::result::Result<(), String>);

impl<'de, T: DeserializeOwned> Visitor<'de> for Each<'_, T> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> std::result::Result<(), A::Error> {
        let mut entry = Entry { number: 1, take: self.0 };
        while items.next_element_seed(&mut entry)?.is_some() {
            entry.number += 1;
        }
        Ok(())
    }
}

/// Hands an object over while the parser is still in it, so that a fault gets its line.
struct Entry<'a, T> {
    number: usize,
    take: &'a mut dyn FnMut(T) -> std::result::Result<(), String>,
}

impl<'de, T: DeserializeOwned> Visitor<'de> for &mut Entry<'_, T> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "entry {} to be an object", self.number)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> std::result::Result<(), A::Error> {
        let item = T::deserialize(de::value::MapAccessDeserializer::new(map))?;
        (self.take)(item)
            .map_err(|problem| de::Error::custom(format!("entry {}: {problem}", self.number)))
    }
}

impl<'de, T: DeserializeOwned> DeserializeSeed<'de> for &mut Entry<'_, T> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> std::result::Result<(), D::Error> {
        input.deserialize_map(self)
    }
}

impl<'de, T: DeserializeOwned> DeserializeSeed<'de> for Each<'_, T> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> std::result::Result<(), D::Error> {
        input.deserialize_seq(self)
    }
}

/// Whether the file starts with an object that has one of these keys. It reads no further.
pub(super) fn has_key(path: &Path, keys: &[&str]) -> bool {
    struct Search<'a>(&'a [&'a str], &'a mut bool);

    impl<'de> Visitor<'de> for Search<'_> {
        type Value = ();

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> std::result::Result<(), A::Error> {
            while !*self.1
                && let Some(key) = map.next_key::<String>()?
            {
                *self.1 = self.0.contains(&&*key);
                (!*self.1).then(|| map.next_value::<IgnoredAny>()).transpose()?;
            }
            Ok(())
        }
    }

    let mut found = false;
    // Leaving an object early is an error to the parser.
    let _ = visit(TextFile::lossy(path), false, Search(keys, &mut found));
    found
}

pub(super) fn is_coco(path: &Path) -> bool {
    has_key(path, &["images", "annotations", "categories"])
}
