//! The ways in which people keep labelled images.
//!
//! `detect` finds the format and each split's files. That format's module then reads them into a
//! `catalog`: an index of where each image is, and its `labels`.

mod archives;
mod catalog;
mod coco;
mod columns;
mod detect;
mod folder;
mod held_out;
mod idx;
mod json;
mod labels;
mod list;
mod locate;
mod options;
mod parquet;
mod series;
mod strings;
mod unpacked;
mod walk;
mod webdataset;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use catalog::Catalog;
use detect::Layout;
pub use folder::find_images;
pub use options::{Format, LabelKind, SourceOptions, Split};

use super::Source;
use crate::{Error, Result};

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
    /// What the user should know about the data, such as files that were passed over.
    pub notices: Vec<String>,
}

/// What the formats' readers share.
struct Reading<'a> {
    options: &'a SourceOptions,
    notices: Vec<String>,
}

impl Reading<'_> {
    fn read(&mut self, layout: &Layout, split: Split) -> Result<Catalog> {
        let files = layout.files(split);
        let catalog = match layout.format {
            Format::Folders => folder::read(&files[0], split, self),
            Format::Idx => idx::read(&files[0], &files[1]),
            Format::List => list::read(files, layout.has_split_column.then_some(split), self),
            Format::Coco => coco::read(files, self),
            Format::WebDataset => webdataset::read(files, self),
            Format::Parquet => parquet::read(files, self),
        }?;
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

    fn validation(&mut self, root: &Path, layout: &Layout) -> Result<Option<Catalog>> {
        let wanted = self.options.val_split;
        if let Some(path) = &self.options.val_root {
            let other = detect::layout(path, self)?;
            let has = |split: &Split| !other.files(*split).is_empty();
            let split = [wanted, Split::Test, Split::Val].into_iter().find(has);
            let catalog = self.read(&other, split.unwrap_or(Split::Train))?;
            return Ok(Some(catalog).filter(|catalog| !catalog.is_empty()));
        }
        let catalog = (!layout.files(wanted).is_empty()).then(|| self.read(layout, wanted));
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
        if !(0.0..1.0).contains(&options.val_share) {
            return Err(Error::other("`val_share` must be from 0 to below 1"));
        }
        let mut reading = Reading { options, notices: Vec::new() };
        let layout = detect::layout(root, &mut reading)?;
        if layout.files(Split::Train).is_empty() {
            let others =
                [Split::Val, Split::Test].into_iter().flat_map(|split| layout.files(split));
            return Err(Error::file(
                others.map(PathBuf::as_path).next().unwrap_or(root),
                "there are no training images beside it\nhint: to use these, make it the root",
            ));
        }
        let mut train = reading.read(&layout, Split::Train)?;
        let labels = train.labels.kind();
        let (images, names) = (train.len(), train.labels.names().len());
        if labels == LabelKind::Classes
            && !options.ignore_labels
            && images >= 5
            && (images / 2 + 1..=images).contains(&names)
        {
            reading.notices.push(format!(
                "{images} images have {names} classes: should `data.labels` be text, or `data.label_column` another?"
            ));
        }
        let classes = options.classes.clone().unwrap_or_else(|| train.labels.names());
        let mut seen = std::collections::HashSet::new();
        if let Some(name) =
            options.classes.iter().flatten().find(|name| !seen.insert(labels::composed(name)))
        {
            return Err(Error::other(format!("the classes have `{name}` twice")));
        }
        train.renumber(&classes)?;
        let val = if options.ignore_labels { None } else { reading.validation(root, &layout)? };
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
        let mut notices = reading.notices;
        notices.extend(labels::look_alikes(&classes));
        Ok(Self { format: layout.format, labels, classes, train, val, held_out, notices })
    }
}
