//! Boxes in a file of their own for each image: Pascal VOC's XML, and YOLO's text.
//!
//! `find` lists each split's images, from a `data_yaml`, `split_lists` or the folders, and `pairing`
//! gives each its file. `voc` and `yolo` read those.

mod data_yaml;
mod pairing;
mod split_lists;
mod voc;
mod yolo;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use data_yaml::DataYaml;
pub(super) use data_yaml::is_yaml;
use indexmap::IndexSet;
use isotrain_comm::wording::{count, shown, spelled};
use pairing::{Pair, Pairing};
use split_lists::{SplitLists, named_split};

use super::catalog::{Catalog, CocoIds, Files};
use super::strings::Strings;
use super::walk::{self, has_image_ending};
use super::{Format, Origin, ReadContext, SourceOptions, Split, box_labels};
use crate::images::BoundingBox;
use crate::{Error, Result};

pub(super) struct BoxSet {
    pub format: Format,
    root: PathBuf,
    yaml: Option<DataYaml>,
    splits: [Vec<Pair>; 3],
    /// The lists that gave the splits, if any did.
    lists: [Option<PathBuf>; 3],
    pub notices: Vec<String>,
}

/// One image's file, with the classes by name.
#[derive(Default)]
struct Annotation {
    /// Zeros if it is not known.
    size: [u32; 2],
    boxes: Vec<(String, BoundingBox)>,
}

fn stem(path: &Path) -> String {
    spelled(path.file_stem().unwrap_or_default())
}

/// `None` unless the folder or the `data.yaml` at `root` has images with such files.
pub(super) fn find(root: &Path, options: &SourceOptions) -> Result<Option<BoxSet>> {
    let is_allowed = |format: &Format| options.format.is_none_or(|named| named == *format);
    let yaml = if is_allowed(&Format::Yolo) { DataYaml::at(root, options)? } else { None };
    let root = if root.is_dir() { root } else { root.parent().unwrap_or(root) };
    let root =
        std::path::absolute(Path::new(".").join(root)).map_err(|error| Error::file(root, error))?;
    let formats =
        if yaml.is_some() { [Format::Yolo, Format::Voc] } else { [Format::Voc, Format::Yolo] };
    let mut set = BoxSet {
        format: Format::Yolo,
        root,
        yaml,
        splits: Default::default(),
        lists: Default::default(),
        notices: Vec::new(),
    };
    if let Some(listed) = set.yaml.as_ref().map(|yaml| yaml.images(options)).transpose()?.flatten()
    {
        let mut pairing = Pairing::new("txt");
        for (pairs, images) in set.splits.iter_mut().zip(listed) {
            *pairs = by_folder(images).values().flat_map(|images| pairing.pair(images)).collect();
        }
        return Ok(Some(set));
    }
    let mut images = Vec::new();
    walk::walk(&set.root, &mut |file| {
        images.extend(has_image_ending(file).then(|| file.to_owned()))
    })?;
    let folders = by_folder(images);
    for format in formats.into_iter().filter(is_allowed) {
        let mut pairing = Pairing::new(if format == Format::Voc { "xml" } else { "txt" });
        let (paired, unpaired): (Vec<_>, Vec<_>) =
            (folders.values().map(|images| pairing.pair(images)))
                .partition(|pairs| pairs.iter().any(|pair| pair.boxes.is_some()));
        let is_its_file =
            if format == Format::Voc { voc::is_annotation } else { yolo::is_annotation };
        if paired
            .iter()
            .flatten()
            .filter_map(|pair| pair.boxes.as_deref())
            .take(100)
            .any(is_its_file)
        {
            set.format = format;
            set.yaml.take_if(|_| format == Format::Voc);
            set.notices.extend(
                unpaired.iter().take(3).filter_map(|pairs| pairs[0].image.parent()).map(|folder| {
                    format!("{} is not used: its images have no files of boxes", shown(folder))
                }),
            );
            set.deal(paired, options)?;
            return Ok(Some(set));
        }
    }
    Ok(None)
}

fn by_folder(images: Vec<PathBuf>) -> BTreeMap<PathBuf, Vec<PathBuf>> {
    let mut folders = BTreeMap::<_, Vec<_>>::new();
    for image in images {
        folders.entry(image.parent().unwrap_or(&image).to_owned()).or_default().push(image);
    }
    folders
}

impl BoxSet {
    /// Gives each folder's images to the splits whose lists name them, or else to the one that its path names.
    fn deal(&mut self, folders: Vec<Vec<Pair>>, options: &SourceOptions) -> Result<()> {
        let images = folders.iter().map(|pairs| pairs.iter().map(|pair| &*pair.image).collect());
        let mut lists = SplitLists::read(&self.root, &Vec::from_iter(images), options)?;
        self.notices.append(&mut lists.notices);
        self.lists = lists.files;
        let (mut unnamed, has_lists) = (Vec::new(), !lists.splits.is_empty());
        for pairs in folders {
            let is_listed = pairs.iter().any(|pair| lists.splits.contains_key(&pair.image));
            let folder = pairs[0].image.parent().filter(|_| !is_listed);
            let named = folder.and_then(|folder| named_split(folder, &self.root));
            for pair in pairs {
                match lists.splits.get(&pair.image).copied().or(named) {
                    Some(split) => self.splits[split as usize].push(pair),
                    None => unnamed.push(pair),
                }
            }
        }
        match unnamed.first() {
            Some(_) if self.splits[0].is_empty() => self.splits[0] = unnamed,
            Some(first) => self.notices.push(format!(
                "left out {} that no split's {} names, such as {}",
                count(unnamed.len(), "image"),
                if has_lists { "list" } else { "folder" },
                shown(&first.image)
            )),
            None => {}
        }
        Ok(())
    }

    fn folder(&self, split: Split) -> Option<PathBuf> {
        Some(self.splits[split as usize].first()?.image.parent()?.to_owned())
    }

    /// For each split that has images, its list or the folder of its first.
    pub fn places(&self) -> [Vec<PathBuf>; 3] {
        [Split::Train, Split::Val, Split::Test].map(|split| {
            let list = self.lists[split as usize].clone();
            Vec::from_iter(self.folder(split).map(|folder| list.unwrap_or(folder)))
        })
    }

    pub fn read(&self, split: Split, context: &mut ReadContext) -> Result<Catalog> {
        let pairs = self.pairs_to_read(split, context)?;
        let (mut names, annotations, form) = if self.format == Format::Voc {
            let (names, annotations) = voc::read(&pairs, context.options)?;
            (names, annotations, "are `xmin` to `ymax` in pixels?")
        } else {
            let (names, annotations) = yolo::read(&pairs, self, context)?;
            (names, annotations, "is a line the class, the centre, the width and the height?")
        };
        let mut boxes = Vec::new();
        let sizes = Vec::from_iter(annotations.iter().map(|annotation| annotation.size));
        for (image, annotation) in (0..).zip(annotations) {
            for (name, found) in annotation.boxes {
                boxes.push((
                    image,
                    BoundingBox { class: names.insert_full(name).0 as u32, ..found },
                ));
            }
        }
        let ids = self.ids(&pairs, &names);
        let (labels, notices) = box_labels::tidy(names, boxes, &sizes, form);
        let first =
            pairs.iter().find_map(|pair| pair.boxes.as_deref()?.parent()).unwrap_or(&self.root);
        context.notices.extend(notices.iter().map(|notice| format!("{}: {notice}", shown(first))));

        let mut files = Files { root: self.root.clone(), names: Strings::default(), lengths: 0 };
        for Pair { image, .. } in &pairs {
            files.names.push(image.strip_prefix(&self.root).unwrap_or(image));
            files.count_length(image.metadata().map_or(0, |found| found.len()));
        }
        let origin = Origin {
            files: self
                .yaml
                .iter()
                .map(|yaml| yaml.path.clone())
                .chain(self.lists[split as usize].clone())
                .chain([first.to_owned()])
                .collect(),
            images: self.folder(split),
            label_column: None,
        };
        Ok(Catalog { sizes, ids, origin, ..Catalog::new(files, labels) })
    }

    /// To YOLO an image without a file has no object. VOC has a file for those too.
    fn pairs_to_read(&self, split: Split, context: &mut ReadContext) -> Result<Vec<&Pair>> {
        let mut pairs = Vec::from_iter(&self.splits[split as usize]);
        let mut owners = HashMap::new();
        for Pair { image, boxes } in self.splits.iter().flatten() {
            if let Some(other) = boxes
                .as_ref()
                .and_then(|boxes| owners.insert(boxes, image))
                .filter(|other| *other != image)
            {
                let problem =
                    format!("its boxes could be those of {} or of {}", shown(other), shown(image));
                return Err(Error::file(boxes.as_ref().unwrap_or(image), problem));
            }
        }
        let lacking = Vec::from_iter(
            pairs.iter().filter(|pair| pair.boxes.is_none()).map(|pair| &pair.image),
        );
        if let Some(first) = lacking.first() {
            if lacking.len() == pairs.len() {
                let problem = "no image here has a file of boxes, beside it or in a folder `labels` beside `images`";
                return Err(Error::file(first.parent().unwrap_or(first), problem));
            }
            let fate = if self.format == Format::Voc {
                "are left out"
            } else {
                "count as having no object"
            };
            let (lacking, all, first) = (lacking.len(), pairs.len(), shown(first));
            context.notices.push(format!(
                "{lacking} of {all} images have no file of boxes, and {fate}, such as {first}"
            ));
        }
        pairs.retain(|pair| pair.boxes.is_some() || self.format == Format::Yolo);
        Ok(pairs)
    }

    /// For results in COCO's form, an image's id is its name. A class's is YOLO's number or VOC's name.
    fn ids(&self, pairs: &[&Pair], names: &IndexSet<String>) -> CocoIds {
        let category = |(number, name): (usize, &String)| {
            (
                name.clone(),
                if self.format == Format::Yolo { number.into() } else { name.as_str().into() },
            )
        };
        CocoIds {
            images: pairs.iter().map(|pair| stem(&pair.image).into()).collect(),
            categories: names.iter().enumerate().map(category).collect(),
        }
    }
}
