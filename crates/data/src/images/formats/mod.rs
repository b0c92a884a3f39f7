//! The ways in which people keep labelled images.
//!
//! `detect` finds the format and each split's files. That format's module then reads them into a
//! `catalog`: an index of where each image is, and its `labels`. `label_issues` refuses labels
//! that are plainly something else, and `unread` names the formats that have no module.

mod archives;
mod box_labels;
mod catalog;
mod coco;
mod columns;
mod detect;
mod folder;
mod folder_names;
mod held_out;
mod idx;
mod json;
mod label_issues;
mod labels;
mod list;
mod lists_beside;
mod locate;
mod nan;
mod options;
mod parquet;
mod scattered;
mod series;
mod sidecars;
mod strings;
mod unpacked;
mod unread;
mod walk;
mod webdataset;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use catalog::Catalog;
use detect::Layout;
pub use folder::find_images;
pub use options::{Format, LabelKind, SourceOptions, Split};

use super::Source;
use crate::{Error, Result};

const TRUST_HINT: &str =
    "hint: if you are sure that these are the labels, set `data.trust_labels = true`";

/// Where a split's labels and images were found.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Origin {
    /// The files or folders that give the labels.
    pub files: Vec<PathBuf>,
    /// The labels' column or key, if the format has such.
    pub label_column: Option<String>,
    /// The folder of the images, if that is another.
    pub images: Option<PathBuf>,
}

/// A data set's training and validation images.
#[non_exhaustive]
pub struct Splits {
    /// How the images are kept.
    pub format: Format,
    /// What they are labelled with.
    pub labels: LabelKind,
    /// The class names, in the order of their numbers. Text has none.
    pub classes: Vec<String>,
    /// The training images.
    pub train: Arc<dyn Source>,
    /// The validation images, if there are any.
    pub val: Option<Arc<dyn Source>>,
    /// Whether those were taken from the training images, for want of others.
    pub held_out: bool,
    /// That of the training images, and that of the validation images unless they were held out.
    pub origins: Vec<Origin>,
    /// What the user should know about the data, such as files that were passed over.
    pub notices: Vec<String>,
}

/// What the formats' readers share.
struct ReadContext<'a> {
    options: &'a SourceOptions,
    notices: Vec<String>,
}

impl ReadContext<'_> {
    fn read(&mut self, layout: &Layout, split: Split) -> Result<Catalog> {
        let files = layout.files(split);
        let mut catalog = match layout.format {
            Format::Folders => folder::read(&files[0], split, self),
            Format::Idx => idx::read(&files[0], &files[1]),
            Format::List => list::read(files, layout.has_split_column.then_some(split), self),
            Format::Coco => coco::read(files, self),
            Format::WebDataset => webdataset::read(files, self),
            Format::Parquet => parquet::read(files, self),
            Format::Voc | Format::Yolo => layout
                .boxes
                .as_ref()
                .ok_or_else(|| Error::file(&files[0], "this has no boxes"))?
                .read(split, self),
        }?;
        if catalog.origin.files.is_empty() {
            catalog.origin.files = files.into();
        }
        match (self.options.labels, catalog.labels.kind()) {
            _ if catalog.is_empty() && (split == Split::Train || !layout.has_split_column) => {
                Err(Error::file(&files[0], format!("this has no {split} images")))
            }
            (Some(wanted), found) if wanted != found && !catalog.is_empty() => {
                Err(Error::file(&files[0], format!("its labels are {found}, not {wanted}")))
            }
            _ => Ok(catalog),
        }
    }

    /// The training images. A list may turn out to label them, and not the folders.
    fn training(&mut self, layout: &mut Layout) -> Result<Catalog> {
        let SourceOptions { format, ignore_labels, trust_labels, classes, .. } = self.options;
        let may_be_listed = layout.format == Format::Folders && format.is_none() && !ignore_labels;
        let (before, mut train) = (self.notices.len(), self.read(layout, Split::Train));
        let rival = match &train {
            // The classes of a stored run say what it was trained on.
            Ok(folders)
                if classes.as_ref().is_some_and(|all| {
                    let all = HashSet::<_>::from_iter(all);
                    folders.labels.names().iter().all(|name| all.contains(name))
                }) =>
            {
                None
            }
            _ if !may_be_listed => None,
            _ if !layout.lists[0].is_empty()
                && folder::are_no_classes(&layout.files(Split::Train)[0]) =>
            {
                Some(layout.lists[0][0].clone())
            }
            Ok(folders) => lists_beside::rival(layout, folders, self).cloned(),
            Err(_) => None,
        };
        if let Some(list) = rival {
            // What was said about the folders no longer matters.
            self.notices.truncate(before);
            self.notices.retain(|notice| notice != detect::COLUMN_UNUSED);
            self.notices.push(format!(
                "{} gives the classes: to use the folders instead, set `data.format = \"folders\"`",
                list.display()
            ));
            *layout = layout.by_list(&list);
            train = self.read(layout, Split::Train);
        }
        let train = train?;
        let has_cells = layout.format != Format::Folders && !ignore_labels && !trust_labels;
        if let Some(issue) = has_cells
            .then(|| label_issues::find(&train.labels, train.origin.label_column.as_deref()))
            .flatten()
        {
            let file = &train.origin.files[0];
            if issue.is_strong {
                let choice = if layout.format == Format::List && issue.problem.contains("fields") {
                    "\nhint: if one field is the label, set `data.label_column` to its number, counting the path as 1"
                } else {
                    ""
                };
                return Err(Error::file(file, format!("{}{choice}\n{TRUST_HINT}", issue.problem)));
            }
            self.notices.push(format!("{}: {}", file.display(), issue.problem));
        }
        Ok(train)
    }

    /// `classes` are those of the training images, in their own order.
    fn validation(
        &mut self,
        root: &Path,
        layout: &Layout,
        classes: &[String],
    ) -> Result<Option<Catalog>> {
        let has_folders = layout.format == Format::Folders;
        let wanted = self.options.val_split;
        if let Some(path) = &self.options.val_root {
            let other = detect::layout(path, self)?;
            let has = |split: &Split| !other.files(*split).is_empty();
            let split = [wanted, Split::Test, Split::Val].into_iter().find(has);
            let mut catalog = self.read(&other, split.unwrap_or(Split::Train))?;
            if has_folders && other.format == Format::List {
                // If it cannot, the first class that is not training's is reported.
                lists_beside::name_as_folders(&mut catalog, classes, layout, self);
            }
            return Ok(Some(catalog).filter(|catalog| !catalog.is_empty()));
        }
        let is_flat = |folder: &Path| {
            has_folders
                && lists_beside::is_flat(folder)
                && !classes.iter().any(|class| folder.join(class).is_dir())
        };
        let catalog = layout.files(wanted).first().map(|first| {
            if is_flat(first) {
                lists_beside::read_flat(layout, wanted, classes, self)
            } else {
                self.read(layout, wanted)
            }
        });
        let catalog = catalog.transpose()?.filter(|catalog| !catalog.is_empty());
        match (&catalog, layout.files(Split::Test).first()) {
            (None, _) if wanted != Split::Val => {
                return Err(Error::file(root, format!("this has no {wanted} images")));
            }
            (None, Some(test)) if !layout.has_split_column => self.notices.push(format!(
                "{} is not used: to validate on it, set `data.val_split` to \"test\"",
                test.display()
            )),
            _ => {}
        }
        Ok(catalog)
    }
}

impl Splits {
    /// Indexes the folder or the file at `root`, without decoding an image.
    pub fn open(root: &Path, options: &SourceOptions) -> Result<Self> {
        options.check().map_err(Error::other)?;
        Self::read(root, options).or_else(|error| {
            let may_be_boxes = !options.prefers_boxes
                && options.format.is_none()
                && root.is_dir()
                && !detect::has_class_folders(root);
            if may_be_boxes
                && sidecars::find(root, options).is_ok_and(|set| set.is_some())
                && !detect::has_labelled_list(root)
            {
                return Self::read(root, &SourceOptions { prefers_boxes: true, ..options.clone() });
            }
            Err(unread::refusal(root).unwrap_or(error))
        })
    }

    fn read(root: &Path, options: &SourceOptions) -> Result<Self> {
        let mut context = ReadContext { options, notices: Vec::new() };
        let mut layout = detect::layout(root, &mut context)?;
        if layout.files(Split::Train).is_empty() {
            let others =
                [Split::Val, Split::Test].into_iter().flat_map(|split| layout.files(split));
            return Err(Error::file(
                others.map(PathBuf::as_path).next().unwrap_or(root),
                "there are no training images beside it\nhint: to use these, make it the root",
            ));
        }
        let mut train = context.training(&mut layout)?;
        let labels = train.labels.kind();
        let (images, names) = (train.len(), train.labels.names().len());
        if labels == LabelKind::Classes
            && !options.ignore_labels
            && images >= 5
            && (images / 2 + 1..=images).contains(&names)
        {
            context.notices.push(format!(
                "{images} images have {names} classes: should `data.labels` be text, or `data.label_column` another?"
            ));
        }
        let classes = options.classes.clone().unwrap_or_else(|| train.labels.names());
        let mut seen = HashSet::new();
        if let Some(name) =
            options.classes.iter().flatten().find(|name| !seen.insert(labels::composed(name)))
        {
            return Err(Error::other(format!("the classes have `{name}` twice")));
        }
        let own_classes = train.labels.names();
        train.renumber(&classes)?;
        let val = if options.ignore_labels {
            None
        } else {
            context.validation(root, &layout, &own_classes)?
        };
        let origins =
            [&train].into_iter().chain(&val).map(|catalog| catalog.origin.clone()).collect();
        let (train, val, held_out) = match val {
            Some(val) if val.labels.kind() != labels => {
                let found = val.labels.kind();
                let problem =
                    format!("the labels are {labels} in training, but {found} in validation");
                return Err(Error::file(root, problem));
            }
            Some(mut val) => {
                val.renumber(&classes)?;
                (Arc::new(train) as _, Some(Arc::new(val) as _), false)
            }
            None => {
                let share = if options.ignore_labels { 0.0 } else { options.val_share };
                let (train, val) = held_out::split(train, share, options.split_seed);
                let held_out = val.is_some();
                (train, val, held_out)
            }
        };
        let mut notices = context.notices;
        notices.extend(labels::look_alikes(&classes));
        Ok(Self { format: layout.format, labels, classes, train, val, held_out, origins, notices })
    }
}
