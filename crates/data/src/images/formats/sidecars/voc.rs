//! Pascal VOC's XML.

use std::collections::BTreeSet;
use std::path::Path;

use indexmap::IndexSet;
use serde::Deserialize;

use super::super::SourceOptions;
use super::super::labels::{class_name, composed};
use super::{Annotation, Pair};
use crate::images::BoundingBox;
use crate::text::TextFile;
use crate::{Error, Result};

#[derive(Deserialize)]
struct Document {
    #[serde(default)]
    size: Size,
    #[serde(default)]
    object: Vec<Object>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Size {
    width: String,
    height: String,
}

#[derive(Deserialize)]
struct Object {
    name: String,
    #[serde(default)]
    difficult: String,
    bndbox: Edges,
}

#[derive(Deserialize)]
struct Edges {
    xmin: String,
    ymin: String,
    xmax: String,
    ymax: String,
}

pub(super) fn is_annotation(file: &Path) -> bool {
    TextFile::lossy(file).read().is_ok_and(|text| text.contains("<annotation"))
}

fn number(text: &str) -> std::result::Result<f32, String> {
    let number = text.trim().parse().ok().filter(|number: &f32| number.is_finite());
    number.ok_or_else(|| format!("`{text}` is not a number"))
}

fn parse(text: &str) -> std::result::Result<Annotation, String> {
    if !text.contains("<annotation") {
        return Err("this has no <annotation>, as Pascal VOC's XML does".into());
    }
    let Document { size, object } = quick_xml::de::from_str(text)
        .map_err(|error| format!("this is not Pascal VOC's XML: {error}"))?;
    let found = |Object { name, difficult, bndbox: Edges { xmin, ymin, xmax, ymax } }| {
        // Its pixels count from 1, and the last one is inside the box.
        let edges = [number(&xmin)? - 1.0, number(&ymin)? - 1.0, number(&xmax)?, number(&ymax)?];
        let crowd = matches!(&*difficult.trim().to_lowercase(), "1" | "true");
        match composed(&class_name(&name)) {
            name if name.is_empty() => Err("an object has no name".to_owned()),
            name => Ok((name, BoundingBox { edges, class: 0, crowd })),
        }
    };
    let size = [size.width, size.height].map(|side| number(&side).unwrap_or(0.0) as u32);
    Ok(Annotation {
        size,
        boxes: object.into_iter().map(found).collect::<std::result::Result<_, _>>()?,
    })
}

/// The classes, sorted by name, and each image's annotation.
pub(super) fn read(
    pairs: &[&Pair],
    options: &SourceOptions,
) -> Result<(IndexSet<String>, Vec<Annotation>)> {
    let read = |file: &Path| {
        parse(&options.text_file(file).read()?).map_err(|problem| Error::file(file, problem))
    };
    let annotations = pairs
        .iter()
        .filter_map(|pair| pair.boxes.as_deref())
        .map(read)
        .collect::<Result<Vec<_>>>()?;
    let names =
        BTreeSet::from_iter(annotations.iter().flat_map(|own| &own.boxes).map(|(name, _)| name));
    Ok((names.into_iter().cloned().collect(), annotations))
}
