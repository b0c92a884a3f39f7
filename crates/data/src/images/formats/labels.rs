//! The labels of a catalog, kept compactly.

use std::collections::HashMap;

use indexmap::IndexSet;
use unicode_normalization::UnicodeNormalization;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::LabelKind;
use super::strings::Strings;
use crate::images::{BoundingBox, Target};

#[derive(Debug)]
pub(super) struct Labels {
    names: IndexSet<String>,
    targets: Targets,
}

#[derive(Debug)]
enum Targets {
    Classes(Vec<u32>),
    Text(Strings),
    /// Each image's boxes end at its entry of `ends`.
    Boxes {
        boxes: Vec<BoundingBox>,
        ends: Vec<usize>,
    },
}

/// macOS writes `é` as two code points in file names, and other systems as one.
pub(super) fn composed(name: &str) -> String {
    if name.is_ascii() { name.to_owned() } else { name.nfc().collect() }
}

/// Spreadsheets and web pages leave other spaces, and pandas writes 12 as 12.0 beside gaps.
pub(super) fn class_name(label: &str) -> String {
    let label = label.split_whitespace().collect::<Vec<_>>().join(" ");
    let whole = label.strip_suffix(".0").filter(|whole| whole.parse::<i64>().is_ok());
    whole.map(str::to_owned).unwrap_or(label)
}

impl Labels {
    /// For text if that is the `kind`, and else for classes.
    pub fn new(kind: LabelKind) -> Self {
        let targets = match kind {
            LabelKind::Text => Targets::Text(Strings::default()),
            _ => Targets::Classes(Vec::new()),
        };
        Self { names: IndexSet::new(), targets }
    }

    pub fn of_boxes(names: IndexSet<String>, boxes: Vec<BoundingBox>, ends: Vec<usize>) -> Self {
        Self { names, targets: Targets::Boxes { boxes, ends } }
    }

    /// Returns the class's number, which is the next if it is new.
    pub fn declare(&mut self, name: &str) -> u32 {
        let known = self.names.get_index_of(name);
        known.unwrap_or_else(|| self.names.insert_full(composed(name)).0) as u32
    }

    /// Adds an image's class name or text.
    pub fn push(&mut self, label: &str) -> Result<(), String> {
        if let Targets::Text(texts) = &mut self.targets {
            texts.push(composed(label));
            return Ok(());
        }
        if label.trim().is_empty() {
            return Err("the label is missing".into());
        }
        let class = self.declare(&class_name(label));
        self.push_class(class);
        Ok(())
    }

    pub fn push_class(&mut self, class: u32) {
        if let Targets::Classes(classes) = &mut self.targets {
            classes.push(class);
        }
    }

    /// Numbers the classes in the order of their names, or of their values if all are numbers.
    pub fn sort(&mut self) {
        let mut names = self.names();
        names.sort();
        if names.iter().all(|name| name.parse::<f64>().is_ok()) {
            let value = |name: &String| name.parse().unwrap_or(f64::NAN);
            names.sort_by(|a, b| value(a).total_cmp(&value(b)));
        }
        // Cannot fail, since these are the same names.
        let _ = self.renumber(&names);
    }

    /// Gives each class its place in `names`, or returns an image whose class has none, and its name.
    pub fn renumber(&mut self, names: &[String]) -> Result<(), (usize, String)> {
        let names: IndexSet<_> = names.iter().map(|name| composed(name)).collect();
        let places: Vec<_> = self.names.iter().map(|name| names.get_index_of(name)).collect();
        let change = |image: usize, class: &mut u32| {
            let unknown = || (image, self.names[*class as usize].clone());
            *class = places[*class as usize].ok_or_else(unknown)? as u32;
            Ok(())
        };
        match &mut self.targets {
            Targets::Classes(classes) => {
                classes.iter_mut().enumerate().try_for_each(|(image, class)| change(image, class))
            }
            Targets::Boxes { boxes, ends } => {
                boxes.iter_mut().enumerate().try_for_each(|(at, b)| {
                    change(ends.partition_point(|&end| end <= at), &mut b.class)
                })
            }
            Targets::Text(_) => Ok(()),
        }?;
        self.names = names;
        Ok(())
    }

    /// Gives each class the name that `new_name` has for it. Several may become one.
    pub fn rename(&mut self, new_name: impl Fn(&str) -> String) {
        let mut names = IndexSet::new();
        let places =
            Vec::from_iter(self.names.iter().map(|name| names.insert_full(new_name(name)).0));
        if let Targets::Classes(classes) = &mut self.targets {
            classes.iter_mut().for_each(|class| *class = places[*class as usize] as u32);
            self.names = names;
        }
    }

    pub fn names(&self) -> Vec<String> {
        self.names.iter().cloned().collect()
    }

    pub fn kind(&self) -> LabelKind {
        match self.targets {
            Targets::Classes(_) => LabelKind::Classes,
            Targets::Text(_) => LabelKind::Text,
            Targets::Boxes { .. } => LabelKind::Boxes,
        }
    }

    pub fn len(&self) -> usize {
        match &self.targets {
            Targets::Classes(classes) => classes.len(),
            Targets::Text(texts) => texts.len(),
            Targets::Boxes { ends, .. } => ends.len(),
        }
    }

    pub fn target(&self, index: usize) -> Target {
        match &self.targets {
            _ if index >= self.len() => Target::None,
            Targets::Classes(classes) => Target::Class(classes[index]),
            Targets::Text(texts) => Target::Text(texts.text(index).into()),
            Targets::Boxes { boxes, ends } => {
                let start = index.checked_sub(1).map_or(0, |before| ends[before]);
                Target::Boxes(boxes[start..ends[index]].to_vec())
            }
        }
    }

    /// The target, with a class as its name.
    pub fn spelled_out(&self, index: usize) -> Target {
        match self.target(index) {
            Target::Class(class) => Target::Text(self.names[class as usize].clone()),
            other => other,
        }
    }

    pub fn hash(&self) -> u64 {
        match &self.targets {
            Targets::Classes(classes) => xxh3_64(bytemuck::cast_slice(classes)),
            Targets::Text(texts) => texts.hash(),
            Targets::Boxes { boxes, ends } => {
                let mut hash = Xxh3::new();
                hash.update(bytemuck::cast_slice(ends));
                for BoundingBox { edges, class, crowd } in boxes {
                    hash.update(bytemuck::cast_slice(edges));
                    hash.update(bytemuck::cast_slice(&[*class, u32::from(*crowd)]));
                }
                hash.digest()
            }
        }
    }
}

/// A notice about the first two classes that may be one, spelled in two ways.
pub(super) fn look_alikes(names: &[String]) -> Option<String> {
    let mut seen = HashMap::new();
    names.iter().find_map(|name| {
        let plain = match name.parse::<f64>() {
            Ok(number) => number.to_string(),
            Err(_) => name.to_lowercase().replace(char::is_whitespace, ""),
        };
        // `a` and `A` are classes of their own in sets of letters.
        let other = seen.insert(plain, name).filter(|other| other.len() + name.len() > 2)?;
        Some(format!("`{other}` and `{name}` count as two classes"))
    })
}
