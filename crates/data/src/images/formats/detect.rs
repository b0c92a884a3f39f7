//! Finds a data set's format, and the files of each split.

use std::path::{Path, PathBuf};

use super::options::words;
use super::series::{archives, check_series, is_archive};
use super::walk::{self, has_ending, name};
use super::{Format, Reading, SourceOptions, Split, folder, idx, json, list};
use crate::{Error, Result};

const LIST_ENDINGS: [&str; 6] = ["txt", "csv", "tsv", "jsonl", "ndjson", "json"];
/// Words that mark a file as a data set's labels, beside the names of the splits.
const LABEL_WORDS: [&str; 9] = [
    "label",
    "labels",
    "annotation",
    "annotations",
    "metadata",
    "gt",
    "list",
    "instances",
    "index",
];
/// Folders that are part of a data set's layout, beside those that are named after splits.
const LAYOUT_FOLDERS: [&str; 7] =
    ["annotations", "annotation", "meta", "labels", "data", "images", "imgs"];
/// As in `default/train/0000.parquet`.
const ARCHIVE_DEPTH: usize = 2;

pub(super) struct Layout {
    pub format: Format,
    files: [Vec<PathBuf>; 3],
    /// Whether all splits are in one list, which says in a column whose each row is.
    pub has_split_column: bool,
}

impl Layout {
    fn new(format: Format, mut files: [Vec<PathBuf>; 3]) -> Self {
        let has_split_column = format == Format::List
            && files[1].is_empty()
            && files[0].first().is_some_and(|file| list::glance(file).has_split_column);
        if has_split_column {
            files = std::array::from_fn(|_| files[0].clone());
        }
        Self { format, files, has_split_column }
    }

    pub fn files(&self, split: Split) -> &[PathBuf] {
        &self.files[split as usize]
    }
}

pub(super) fn is_layout_folder(folder: &Path) -> bool {
    Split::of_name(folder).is_some() || LAYOUT_FOLDERS.contains(&&*name(folder).to_lowercase())
}

pub(super) fn layout(root: &Path, reading: &mut Reading) -> Result<Layout> {
    let named = reading.options.format;
    if !root.metadata().map_err(|error| Error::file(root, error))?.is_dir() {
        let format = named.map_or_else(|| format_of_file(root), Ok)?;
        if matches!(format, Format::Folders | Format::Idx) {
            return Err(Error::file(root, format!("the format `{format}` needs a folder")));
        }
        return Ok(Layout::new(format, [vec![root.into()], Vec::new(), Vec::new()]));
    }
    let is_image = |name: &Path, is_folder: bool| !is_folder && walk::has_image_ending(name);
    // Any text files beside them are captions.
    if reading.options.ignore_labels
        && named.is_none_or(|named| named == Format::Folders)
        && !walk::entries(root, is_image)?.is_empty()
    {
        return Ok(Layout::new(Format::Folders, [vec![root.into()], Vec::new(), Vec::new()]));
    }
    let survey = Survey::new(root, named.is_some())?;
    if let Some(inner) = survey.wrapped(reading.options)? {
        return layout(inner, reading);
    }
    // img2dataset writes a Parquet file of metadata beside each tar file.
    let formats = [Format::Idx, Format::Coco, Format::WebDataset, Format::Parquet, Format::List];
    for format in formats.into_iter().filter(|format| named.is_none_or(|named| named == *format)) {
        let files = survey.files(format, &mut reading.notices)?;
        if files.iter().any(|files| !files.is_empty()) {
            return Ok(Layout::new(format, files));
        }
    }
    match named {
        None | Some(Format::Folders) if !survey.folders.is_empty() => {}
        Some(named) => return Err(Error::file(root, format!("this folder has no `{named}` data"))),
        None => {
            return Err(Error::file(
                root,
                "this folder has no class folders, and no IDX, list, COCO, tar or Parquet files\nhint: move the images into a folder for each class, or list them with their labels in a labels.csv",
            ));
        }
    }
    if let Some(unused) = survey.tables.iter().find(|file| named.is_none() && is_telling(file)) {
        reading.notices.push(format!(
            "the folders give the classes: to use {} instead, set `data.format`",
            unused.display()
        ));
    }
    Ok(Layout::new(Format::Folders, folder::splits(root, &mut reading.notices)?))
}

fn format_of_file(file: &Path) -> Result<Format> {
    match () {
        () if is_archive(file, Format::WebDataset) => Ok(Format::WebDataset),
        () if is_archive(file, Format::Parquet) => Ok(Format::Parquet),
        () if idx::is_idx(file) => Err(Error::file(file, "name the folder of the IDX files")),
        () if has_ending(file, &["zip"]) => Err(Error::file(file, "unzip it, and name the folder")),
        () if walk::has_image_ending(file) => {
            Err(Error::file(file, "this is one image, not a set"))
        }
        () if has_ending(file, &["json"]) && json::is_coco(file) => Ok(Format::Coco),
        () => Ok(Format::List),
    }
}

fn is_telling(file: &Path) -> bool {
    Split::of_name(file).is_some()
        || words(&name(file)).iter().any(|word| LABEL_WORDS.contains(&&**word))
}

/// Leaves `files` as they are if `is_better` holds for none.
fn prefer(files: &mut Vec<PathBuf>, is_better: impl Fn(&Path) -> bool) {
    if files.iter().any(|file| is_better(file)) {
        files.retain(|file| is_better(file));
    }
}

struct Survey<'a> {
    root: &'a Path,
    folders: Vec<PathBuf>,
    /// Files that may be lists or COCO files.
    tables: Vec<PathBuf>,
    classes: ClassFolders,
}

/// How strongly a folder looks like class folders, which other files must then outweigh.
#[derive(PartialEq, Eq, Clone, Copy)]
enum ClassFolders {
    No,
    InRoot,
    InTrain,
}

impl<'a> Survey<'a> {
    fn new(root: &'a Path, format_is_named: bool) -> Result<Self> {
        let folders = walk::folders(root)?;
        let is_table = |name: &Path, is_folder: bool| {
            let is_about = |word: &String| ["readme", "license", "licence"].contains(&&**word);
            !is_folder
                && has_ending(name, &LIST_ENDINGS)
                && !words(&name.to_string_lossy()).iter().any(is_about)
        };
        let mut tables = walk::entries(root, is_table)?;
        for folder in folders.iter().filter(|folder| is_layout_folder(folder)) {
            // Only telling names, since there may be a label file for each image.
            tables.extend(walk::entries(folder, |name, dir| {
                is_table(name, dir) && (is_telling(name) || name == Path::new("_classes.csv"))
            })?);
        }
        let are_classes = |folders: &[PathBuf]| {
            let mut others = folders.iter().filter(|folder| !is_layout_folder(folder));
            // The hub keeps each variant of a data set in a folder of Parquet files.
            let is_packed = |folder: &PathBuf| {
                archives(folder, Format::Parquet, 1).is_ok_and(|found| !found.is_empty())
            };
            others.next().is_some_and(|first| !is_packed(first)) && others.next().is_some()
        };
        let train =
            folders.iter().find(|folder| Split::of_word(&name(folder)) == Some(Split::Train));
        let classes = match train.map(|train| walk::folders(train)).transpose()? {
            _ if format_is_named => ClassFolders::No,
            Some(inside) if are_classes(&inside) => ClassFolders::InTrain,
            _ if are_classes(&folders) => ClassFolders::InRoot,
            _ => ClassFolders::No,
        };
        Ok(Self { root, folders, tables, classes })
    }

    /// The only folder, if the data set is one level down, as after unzipping.
    fn wrapped(&self, options: &SourceOptions) -> Result<Option<&Path>> {
        let ([only], []) = (&self.folders[..], &self.tables[..]) else { return Ok(None) };
        let is_class = options.classes.iter().flatten().any(|class| *class == name(only));
        let is_data = |name: &Path, is_folder: bool| {
            !is_folder && (has_ending(name, &["tar", "parquet"]) || idx::is_idx(name))
        };
        if is_class
            || Split::of_name(only).is_some()
            || only.is_symlink()
            || !walk::entries(self.root, is_data)?.is_empty()
        {
            return Ok(None);
        }
        let is_part = |name: &Path, is_folder| {
            is_folder || (is_telling(name) && has_ending(name, &LIST_ENDINGS))
        };
        Ok((!walk::entries(only, is_part)?.is_empty()).then_some(only))
    }

    fn files(&self, format: Format, notices: &mut Vec<String>) -> Result<[Vec<PathBuf>; 3]> {
        let is_coco = |file: &&PathBuf| has_ending(file, &["json"]) && json::is_coco(file);
        Ok(match (format, self.classes) {
            (Format::Idx, _) => idx::splits(self.root)?,
            (Format::Coco, ClassFolders::No | ClassFolders::InRoot) => {
                let mut files = self.tables.iter().filter(is_coco).cloned().collect();
                prefer(&mut files, |file| name(file).contains("instances"));
                self.by_split(files, notices)
            }
            (Format::List, ClassFolders::No | ClassFolders::InRoot) => self.lists(notices),
            // Beside a list of images, an archive is what they were unpacked from.
            (Format::WebDataset | Format::Parquet, ClassFolders::No)
                if !self.tables.iter().any(|file| list::glance(file).names_images) =>
            {
                let splits = self.by_split(archives(self.root, format, ARCHIVE_DEPTH)?, notices);
                splits.iter().try_for_each(|files| check_series(files))?;
                splits
            }
            _ => Default::default(),
        })
    }

    fn lists(&self, notices: &mut Vec<String>) -> [Vec<PathBuf>; 3] {
        let mut files = self.tables.clone();
        if self.classes == ClassFolders::InRoot {
            files.retain(|file| is_telling(file) && list::glance(file).names_images);
        }
        prefer(&mut files, |file| is_telling(file) || words(&name(file)).contains(&"dev".into()));
        self.by_split(files, notices).map(|mut files| {
            prefer(&mut files, |file| list::glance(file).has_a_row);
            prefer(&mut files, |file| list::glance(file).names_images);
            files
        })
    }

    /// Files that name no split are for training, unless others name that.
    fn by_split(&self, files: Vec<PathBuf>, notices: &mut Vec<String>) -> [Vec<PathBuf>; 3] {
        let split_of = |file: &PathBuf| {
            file.strip_prefix(self.root).unwrap_or(file).ancestors().find_map(Split::of_name)
        };
        let of = |split| files.iter().filter(|file| split_of(file) == split).cloned().collect();
        let [train, val, test]: [Vec<_>; 3] =
            [Split::Train, Split::Val, Split::Test].map(Some).map(of);
        let unnamed: Vec<_> = of(None);
        if train.is_empty() {
            return [unnamed, val, test];
        }
        notices.extend(
            unnamed
                .iter()
                .take(3)
                .map(|file| format!("{} is not used: it names no split", file.display())),
        );
        [train, val, test]
    }
}
