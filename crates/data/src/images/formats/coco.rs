//! COCO's detection JSON.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::path::{Path, PathBuf};

use indexmap::IndexSet;
use serde::Deserialize;
use serde::de::{self, IgnoredAny, MapAccess, Visitor};
use serde_json::Value;

use super::catalog::{Catalog, CocoIds};
use super::json::{self, Each, scalar_text};
use super::labels::{Labels, composed};
use super::locate::Listed;
use super::{ReadContext, box_labels};
use crate::images::BoundingBox;
use crate::{Error, Result};

#[derive(Deserialize)]
struct ImageEntry {
    id: Value,
    file_name: String,
    width: Option<Value>,
    height: Option<Value>,
}

#[derive(Deserialize)]
struct Annotation {
    image_id: Value,
    category_id: Value,
    bbox: Option<Vec<Value>>,
    iscrowd: Option<Value>,
}

#[derive(Deserialize)]
struct Category {
    id: Value,
    name: Value,
}

/// Tools write ids as numbers or as strings. The two spellings of a number are one id.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Id {
    Number(i64),
    Text(Box<str>),
}

/// Numbers ids as they come, since annotations may come before what they refer to.
#[derive(Default)]
struct Ids(IndexSet<Id>);

type Checked<T> = std::result::Result<T, String>;

impl Ids {
    fn number(&mut self, value: &Value) -> Checked<u32> {
        let text = scalar_text(value).ok_or_else(|| format!("{value} is not an id"))?;
        let id = text.parse().map_or_else(|_| Id::Text(text.into()), Id::Number);
        Ok(self.0.insert_full(id).0 as u32)
    }

    fn show(&self, number: u32) -> String {
        match &self.0[number as usize] {
            Id::Number(number) => number.to_string(),
            Id::Text(text) => format!("{text:?}"),
        }
    }
}

fn number(value: &Value) -> Checked<f32> {
    let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok());
    let number = number.map(|number| number as f32).filter(|number| number.is_finite());
    number.ok_or_else(|| format!("{value} is not a number"))
}

/// A file's contents, with ids as their numbers in `image_ids` and `category_ids`.
struct Contents<'a> {
    listed: Listed<'a>,
    sizes: Vec<[u32; 2]>,
    image_ids: Ids,
    category_ids: Ids,
    /// For each id, the image's place in the file.
    places: Vec<Option<u32>>,
    /// Each one's name, and its id as it is spelled.
    categories: HashMap<u32, (String, Value)>,
    spelled: CocoIds,
    boxes: Vec<(u32, BoundingBox)>,
}

impl Contents<'_> {
    fn add_image(&mut self, image: ImageEntry) -> Checked<()> {
        let id = self.image_ids.number(&image.id)? as usize;
        self.places.resize(self.image_ids.0.len(), None);
        if self.places[id].replace(self.sizes.len() as u32).is_some() {
            return Err(format!("two images have the id {}", image.id));
        }
        let side = |side: Option<Value>| side.map_or(Ok(0), |side| number(&side).map(|n| n as u32));
        self.sizes.push([side(image.width)?, side(image.height)?]);
        self.spelled.images.push(image.id);
        self.listed.push(image.file_name.trim(), None)
    }

    fn add_annotation(&mut self, annotation: Annotation) -> Checked<()> {
        let bbox = annotation.bbox.ok_or("it has no `bbox`, and masks are not read")?;
        let bbox = bbox.iter().map(number).collect::<Checked<Vec<_>>>()?;
        let [left, top, width, height] = match bbox[..] {
            // What some tools write for a mask of no area.
            [] => [0.0; 4],
            [left, top, width, height] => [left, top, width, height],
            _ => return Err(format!("`bbox` must have 4 numbers, not {}", bbox.len())),
        };
        let class = self.category_ids.number(&annotation.category_id)?;
        let flag = annotation.iscrowd.as_ref().and_then(scalar_text);
        let crowd = matches!(flag.as_deref(), Some("1" | "true"));
        let found = BoundingBox { edges: [left, top, left + width, top + height], class, crowd };
        self.boxes.push((self.image_ids.number(&annotation.image_id)?, found));
        Ok(())
    }

    fn add_category(&mut self, category: Category) -> Checked<()> {
        let name = scalar_text(&category.name).ok_or("a category's name must be a string")?;
        let name = composed(name.trim());
        let number = self.category_ids.number(&category.id)?;
        match self.categories.insert(number, (name.clone(), category.id.clone())) {
            Some((other, _)) if other != name => {
                Err(format!("`{other}` and `{name}` both have the id {}", category.id))
            }
            _ => Ok(()),
        }
    }

    /// Numbers the classes in the order of their ids. Returns notices about odd boxes too.
    fn labels(&mut self) -> Checked<(Labels, Vec<String>)> {
        let mut categories: Vec<_> = self.categories.iter().collect();
        categories.sort_by_key(|(id, _)| &self.category_ids.0[**id as usize]);
        let (mut names, mut classes) = (IndexSet::new(), HashMap::new());
        let used: HashSet<_> = self.boxes.iter().map(|(_, found)| found.class).collect();
        let (mut names_in_use, mut merged) = (HashSet::new(), None);
        for (id, (name, spelled)) in categories {
            if used.contains(id) && !names_in_use.insert(name) {
                merged = Some(name);
            }
            let (class, is_new) = names.insert_full(name.clone());
            classes.insert(*id, class as u32);
            // Roboflow repeats a class's name in a parent category without boxes.
            if is_new || used.contains(id) {
                self.spelled.categories.insert(name.clone(), spelled.clone());
            }
        }
        let mut boxes = std::mem::take(&mut self.boxes);
        for (number, (image, found)) in (1..).zip(&mut boxes) {
            let unknown = |what: &str, id: String| {
                format!("annotation {number} is of the {what} with id {id}, and there is none")
            };
            *image = (self.places.get(*image as usize).copied().flatten())
                .ok_or_else(|| unknown("image", self.image_ids.show(*image)))?;
            found.class = *(classes.get(&found.class))
                .ok_or_else(|| unknown("category", self.category_ids.show(found.class)))?;
        }
        let form = "is `bbox` left, top, width and height, in pixels?";
        let (labels, mut notices) = box_labels::tidy(names, boxes, &self.sizes, form);
        notices.extend(merged.map(|name| {
            format!("two categories with boxes are named `{name}`, and count as one class")
        }));
        Ok((labels, notices))
    }
}

impl<'de> Visitor<'de> for &mut Contents<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object with `images`, `annotations` and `categories`")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> std::result::Result<(), A::Error> {
        // The files of test sets have no annotations.
        let mut missing = vec!["images", "categories"];
        while let Some(key) = map.next_key::<String>()? {
            missing.retain(|wanted| *wanted != key);
            match &*key {
                "images" => map.next_value_seed(Each(&mut |item| self.add_image(item))),
                "annotations" => map.next_value_seed(Each(&mut |item| self.add_annotation(item))),
                "categories" => map.next_value_seed(Each(&mut |item| self.add_category(item))),
                _ => map.next_value::<IgnoredAny>().map(drop),
            }?;
        }
        missing.first().map_or(Ok(()), |key| Err(de::Error::missing_field(key)))
    }
}

pub(super) fn read(files: &[PathBuf], context: &mut ReadContext) -> Result<Catalog> {
    Catalog::agreed(files, |file| read_one(file, context))
}

fn read_one(file: &Path, context: &mut ReadContext) -> Result<Catalog> {
    let mut contents = Contents {
        listed: Listed::new(file, None),
        sizes: Vec::new(),
        image_ids: Ids::default(),
        category_ids: Ids::default(),
        places: Vec::new(),
        categories: HashMap::new(),
        spelled: CocoIds::default(),
        boxes: Vec::new(),
    };
    json::visit(context.options.text_file(file), true, &mut contents)?;
    let (labels, notices) = contents.labels().map_err(|problem| Error::file(file, problem))?;
    context.notices.extend(notices.iter().map(|notice| format!("{}: {notice}", file.display())));
    Ok(Catalog {
        sizes: contents.sizes,
        ids: contents.spelled,
        ..Catalog::listed(file, contents.listed.locate(context)?, labels)
    })
}
