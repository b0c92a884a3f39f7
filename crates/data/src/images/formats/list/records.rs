//! Lists in JSON: one object a line, a list of objects, or OpenMMLab's `data_list`.

use std::fmt;
use std::io::{BufRead, Read};

use serde::de::{IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use super::super::json::{self, Each, scalar_text};
use super::super::walk::{has_ending, has_image_ending};
use super::super::{LabelKind, SourceOptions, columns};
use super::{Row, Sink};
use crate::text::TextFile;
use crate::{Error, Result};

const LIST_KEY: &str = "data_list";
const LONGEST_FIRST_RECORD: u64 = 1 << 20;

type Record = Map<String, Value>;

/// Whether the first line is a whole object. A document may be one line of any length.
fn starts_with_record(file: TextFile) -> bool {
    let lines = file.open().into_iter().flat_map(|text| text.take(LONGEST_FIRST_RECORD).lines());
    let mut filled = lines.map_while(std::io::Result::ok).filter(|line| !line.trim().is_empty());
    let is_object = |line: &str| json::parse::<Record>(line).is_ok();
    filled.next().is_some_and(|line| line.trim().split('\r').next().is_some_and(is_object))
}

pub(super) fn read(file: TextFile, options: &SourceOptions, sink: Sink) -> Result<()> {
    let is_list =
        file.open()?.fill_buf().is_ok_and(|start| start.trim_ascii_start().starts_with(b"["));
    let mut reader = Reader { options, sink, label_key: None };
    if is_list
        || json::has_key(file.path, &[LIST_KEY])
        || (has_ending(file.path, &["json"]) && !starts_with_record(file))
    {
        return json::visit(file, true, Document(Each(&mut |record| reader.give(record, None))));
    }
    for line in file.lines()? {
        let (number, line) = line?;
        if !line.trim().is_empty() {
            json::parse(line.trim())
                .and_then(|record| reader.give(record, Some(number)))
                .map_err(|problem| Error::line(file.path, number, problem))?;
        }
    }
    Ok(())
}

struct Reader<'a> {
    options: &'a SourceOptions,
    sink: Sink<'a>,
    /// The first record's, so that no other key stands in where a later one lacks it.
    label_key: Option<(String, LabelKind)>,
}

impl Reader<'_> {
    fn give(&mut self, mut record: Record, line: Option<usize>) -> std::result::Result<(), String> {
        // MMOCR keeps the text one level down.
        match record.shift_remove("instances").as_ref().and_then(Value::as_array).map(Vec::as_slice)
        {
            Some([Value::Object(only)])
                if only.contains_key("text") && !only.contains_key("bbox") =>
            {
                record.extend(only.clone());
            }
            Some(_) => return Err("`instances` must hold one text, as for recognition".into()),
            None => {}
        }
        let (names, values): (Vec<_>, Vec<_>) = record.iter().unzip();
        let names_image = |value: &&Value| value.as_str().is_some_and(has_image_ending);
        let path = columns::path(&names).filter(|&at| names_image(&values[at]));
        let path = path.or(values.iter().position(names_image)).or(columns::path(&names));
        let path = path.ok_or("this has no key for the image, such as `path` or `filename`")?;
        let (label, kind) = match &self.label_key {
            Some((key, kind)) => (
                names
                    .iter()
                    .position(|name| *name == key)
                    .ok_or_else(|| format!("`{key}` is missing"))?,
                *kind,
            ),
            None => columns::label(&names, Some(path), self.options)?,
        };
        self.label_key.get_or_insert_with(|| (names[label].clone(), kind));
        let text = |at: usize| {
            let cause = if values[at].is_array() { ": multi-label data is not read" } else { "" };
            let wrong =
                || format!("`{}` is {}, not a string or a number{cause}", names[at], values[at]);
            scalar_text(values[at]).ok_or_else(wrong)
        };
        let cell =
            columns::split(&names).and_then(|at| Some((names[at], scalar_text(values[at])?)));
        let split = cell.as_ref().map(|(name, cell)| columns::split_in(name, cell));
        (self.sink)(Row {
            line,
            path: text(path)?.trim(),
            label: &text(label)?,
            column: names[label],
            kind,
            split,
        })
    }
}

struct Document<'a>(Each<'a, Record>);

impl<'de> Visitor<'de> for Document<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "a list of objects, or an object with `{LIST_KEY}`")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, records: A) -> std::result::Result<(), A::Error> {
        self.0.visit_seq(records)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> std::result::Result<(), A::Error> {
        let mut each = Some(self.0);
        while let Some(key) = map.next_key::<String>()? {
            match each.take_if(|_| key == LIST_KEY) {
                Some(each) => map.next_value_seed(each)?,
                None => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        each.map_or(Ok(()), |_| Err(serde::de::Error::missing_field(LIST_KEY)))
    }
}
