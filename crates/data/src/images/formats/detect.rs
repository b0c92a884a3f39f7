//! Finds a data set's format, and the files of each split.

use std::io::Read;
use std::path::{Path, PathBuf};

use super::options::words;
use super::series::{archives, check_series, is_archive};
use super::sidecars::{self, BoxSet};
use super::walk::{self, has_ending, name};
use super::{Format, ReadContext, SourceOptions, Split, folder, idx, json, list};
use crate::text::TextFile;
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
pub(super) const COLUMN_UNUSED: &str =
    "`data.label_column` has no effect, since the folders give the classes";

pub(super) struct Layout {
    pub format: Format,
    files: [Vec<PathBuf>; 3],
    /// Whether all splits are in one list, which says in a column whose each row is.
    pub has_split_column: bool,
    /// Beside class folders, the lists that name images, by split.
    pub lists: [Vec<PathBuf>; 3],
    /// And the tables that could, by names without endings.
    pub other_tables: Vec<PathBuf>,
    /// For VOC and YOLO.
    pub boxes: Option<BoxSet>,
}

impl Layout {
    fn new(format: Format, mut files: [Vec<PathBuf>; 3]) -> Self {
        let has_split_column = format == Format::List
            && files[1].is_empty()
            && files[0].first().is_some_and(|file| list::sniff(file).has_split_column);
        if has_split_column {
            files = std::array::from_fn(|_| files[0].clone());
        }
        Self {
            format,
            files,
            has_split_column,
            lists: Default::default(),
            other_tables: Vec::new(),
            boxes: None,
        }
    }

    fn of_boxes(mut set: BoxSet, notices: &mut Vec<String>) -> Self {
        notices.append(&mut set.notices);
        let layout = Self::new(set.format, set.places());
        Self { boxes: Some(set), ..layout }
    }

    /// The same images as one of the `lists` labels them.
    pub fn by_list(&self, train: &Path) -> Self {
        let [_, val, test] = self.lists.clone();
        Self::new(Format::List, [vec![train.into()], val, test])
    }

    pub fn files(&self, split: Split) -> &[PathBuf] {
        &self.files[split as usize]
    }
}

pub(super) fn is_layout_folder(folder: &Path) -> bool {
    Split::of_name(folder).is_some() || LAYOUT_FOLDERS.contains(&&*name(folder).to_lowercase())
}

pub(super) fn layout(root: &Path, context: &mut ReadContext) -> Result<Layout> {
    let named = context.options.format;
    if !root.metadata().map_err(|error| Error::file(root, error))?.is_dir() {
        let format = named.map_or_else(|| format_of_file(root), Ok)?;
        if format == Format::Yolo {
            let set = sidecars::find(root, context.options)?;
            let set = set.ok_or_else(|| {
                Error::file(
                    root,
                    "it has no `train`, and no images with YOLO's files lie beside it",
                )
            })?;
            return Ok(Layout::of_boxes(set, &mut context.notices));
        }
        if matches!(format, Format::Folders | Format::Idx | Format::Voc) {
            return Err(Error::file(root, format!("the format `{format}` needs a folder")));
        }
        return Ok(Layout::new(format, [vec![root.into()], Vec::new(), Vec::new()]));
    }
    let is_image = |name: &Path, is_folder: bool| !is_folder && walk::has_image_ending(name);
    // Any text files beside them are captions.
    if context.options.ignore_labels
        && named.is_none_or(|named| named == Format::Folders)
        && !walk::entries(root, is_image)?.is_empty()
    {
        return Ok(Layout::new(Format::Folders, [vec![root.into()], Vec::new(), Vec::new()]));
    }
    let scan = FolderScan::new(root, named.is_some())?;
    let wants_boxes = named
        .map_or(context.options.prefers_boxes, |named| matches!(named, Format::Voc | Format::Yolo));
    let has_yaml =
        wants_boxes && !walk::entries(root, |name, _| sidecars::is_yaml(name))?.is_empty();
    if let Some(inner) = scan.wrapped(context.options)?.filter(|_| !has_yaml) {
        return layout(inner, context);
    }
    let has_coco =
        || scan.files(Format::Coco, &mut Vec::new()).map(|[train, ..]| !train.is_empty());
    if wants_boxes && (named.is_some() || !has_coco()?) {
        if let Some(set) = sidecars::find(root, context.options)? {
            return Ok(Layout::of_boxes(set, &mut context.notices));
        }
        if let Some(inner) = scan.wrapped(context.options)? {
            return layout(inner, context);
        }
    }
    // img2dataset writes a Parquet file of metadata beside each tar file.
    let formats = [Format::Idx, Format::Coco, Format::WebDataset, Format::Parquet, Format::List];
    for format in formats.into_iter().filter(|format| named.is_none_or(|named| named == *format)) {
        let files = scan.files(format, &mut context.notices)?;
        if files.iter().any(|files| !files.is_empty()) {
            return Ok(Layout::new(format, files));
        }
    }
    match named {
        None | Some(Format::Folders) if !scan.folders.is_empty() => {}
        Some(named) => return Err(Error::file(root, format!("this folder has no `{named}` data"))),
        None => {
            return Err(Error::file(
                root,
                "this folder has no class folders, and no IDX, list, COCO, VOC, YOLO, tar or Parquet files\nhint: move the images into a folder for each class, or list them with their labels in a labels.csv",
            ));
        }
    }
    let (tables, mut other_tables): (Vec<_>, Vec<_>) =
        scan.tables.iter().cloned().partition(|file| {
            let traits = list::sniff(file);
            traits.may_label_images || (traits.has_a_label && is_telling(file))
        });
    other_tables.retain(|file| has_ending(file, &["csv", "tsv"]));
    let lists = scan.by_split(tables, &mut Vec::new()).map(|mut files| {
        prefer(&mut files, |file| list::sniff(file).may_label_images);
        files
    });
    let mut notices = Vec::new();
    let folders = Layout {
        lists,
        other_tables,
        ..Layout::new(Format::Folders, folder::splits(root, &mut notices)?)
    };
    // The column may also be that of the validation's list.
    let SourceOptions { label_column, val_root, .. } = context.options;
    if label_column.is_some() && val_root.is_none() {
        let list = folders.lists[0].first().filter(|file| list::sniff(file).may_label_images);
        if let Some(list) = list.filter(|_| named.is_none()) {
            return Ok(folders.by_list(list));
        }
        notices.extend(folders.lists[1..].iter().all(Vec::is_empty).then(|| COLUMN_UNUSED.into()));
    }
    context.notices.append(&mut notices);
    Ok(folders)
}

/// True if the folder looks like class folders, whatever else may be wrong with it.
pub(super) fn has_class_folders(root: &Path) -> bool {
    let is_vocs = root.join("JPEGImages").is_dir()
        || walk::folders(root)
            .is_ok_and(|all| all.iter().any(|own| own.join("JPEGImages").is_dir()));
    !is_vocs && FolderScan::new(root, false).is_ok_and(|scan| scan.classes != ClassFolders::No)
}

/// True if a list in the folder gives images labels, and not just a split.
pub(super) fn has_labelled_list(root: &Path) -> bool {
    FolderScan::new(root, false).is_ok_and(|scan| {
        scan.tables.iter().take(20).any(|file| list::sniff(file).may_label_images)
    })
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
        () if sidecars::is_yaml(file) => Ok(Format::Yolo),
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

struct FolderScan<'a> {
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

impl<'a> FolderScan<'a> {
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
                if !self.tables.iter().any(|file| list::sniff(file).names_images) =>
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
        if self.classes == ClassFolders::No
            && !files.iter().any(|file| list::sniff(file).may_label_images)
        {
            let unusual = self.unusual_lists();
            if !unusual.is_empty() {
                files = unusual;
            }
        }
        if self.classes == ClassFolders::InRoot {
            files.retain(|file| is_telling(file) && list::sniff(file).names_images);
        }
        prefer(&mut files, |file| is_telling(file) || words(&name(file)).contains(&"dev".into()));
        self.by_split(files, notices).map(|mut files| {
            prefer(&mut files, |file| list::sniff(file).has_a_row);
            prefer(&mut files, |file| list::sniff(file).names_images);
            files
        })
    }

    /// Those with any other ending, such as `train.lst`.
    fn unusual_lists(&self) -> Vec<PathBuf> {
        let is_candidate = |name: &Path, is_folder: bool| {
            !is_folder
                && is_telling(name)
                && !walk::has_image_ending(name)
                && !has_ending(name, &["xml"])
        };
        let is_text = |file: &PathBuf| {
            let mut start = Vec::new();
            let read =
                TextFile::lossy(file).open().map(|text| text.take(4096).read_to_end(&mut start));
            read.is_ok() && !start.contains(&0)
        };
        let places = std::iter::once(self.root)
            .chain(self.folders.iter().map(PathBuf::as_path).filter(|own| is_layout_folder(own)));
        let files = places.flat_map(|place| {
            walk::entries(place, is_candidate).unwrap_or_default().into_iter().take(20)
        });
        files.filter(|file| is_text(file) && list::sniff(file).names_images).collect()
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
