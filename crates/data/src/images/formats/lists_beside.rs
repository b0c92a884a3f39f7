//! Lists beside class folders: one that labels the same images otherwise, or one for a flat `val/`.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use isotrain_comm::wording::shown;

use super::catalog::Catalog;
use super::detect::{Layout, is_layout_folder};
use super::{LabelKind, ReadContext, SourceOptions, Split, columns, list, walk};
use crate::images::{Source, Target};
use crate::{Error, Result};

/// As many as Tiny ImageNet's list has.
const COLUMNS_TO_TRY: usize = 6;

/// True if the classes of two labellings differ in more than their names.
fn differ<A: Eq + std::hash::Hash + Clone, B: Eq + std::hash::Hash + Clone>(
    pairs: HashSet<(A, B)>,
) -> bool {
    let (first, second): (HashSet<_>, HashSet<_>) = pairs.iter().cloned().unzip();
    pairs.len() > first.len().min(second.len())
}

/// For each row of a list, the folder in its path that is a class, and its label.
fn classes_and_labels(
    file: &Path,
    classes: &HashSet<&str>,
    options: &SourceOptions,
) -> HashSet<(Option<String>, String)> {
    let mut pairs = HashSet::new();
    // A list that cannot be read says nothing.
    let _ = list::each_label(file, options, &mut |path, label| {
        let class = path.rsplit(['/', '\\']).skip(1).find(|part| classes.contains(part));
        pairs.insert((class.map(str::to_owned), label.to_owned()));
    });
    pairs
}

fn read_quietly(file: &Path, options: &SourceOptions) -> Result<Catalog> {
    list::read(&[file.into()], None, &mut ReadContext { options, notices: Vec::new() })
}

/// True if the rows of a list, which have no endings, are the names of most images.
fn names_most_images(file: &Path, images: &Catalog, options: &SourceOptions) -> bool {
    let options = SourceOptions { label_column: Some("2".into()), ..options.clone() };
    let mut names = HashSet::new();
    let _ = list::each_label(file, &options, &mut |path, _| {
        names.extend(Path::new(path).file_name().map(ToOwned::to_owned));
    });
    let is_named = |at: &usize| {
        Path::new(&images.describe(*at)).file_stem().is_some_and(|stem| names.contains(stem))
    };
    2 * names.len() > images.len() && 2 * (0..images.len()).filter(is_named).count() > images.len()
}

/// A list that labels every image of the class `folders`, in other classes.
///
/// It is returned if its column is one that labels are known by. Of any other, the user is told.
pub(super) fn rival<'a>(
    layout: &'a Layout,
    folders: &Catalog,
    context: &mut ReadContext,
) -> Option<&'a PathBuf> {
    let (names, options) = (folders.labels.names(), context.options);
    let classes = HashSet::from_iter(names.iter().map(String::as_str));
    let place =
        |catalog: &Catalog, index| std::path::absolute(catalog.describe(index)).unwrap_or_default();
    // Most such lists agree with the folders, which shows without a look at the disk.
    let mut lists = layout.lists[0].iter().chain(&layout.other_tables).filter(|file| {
        if !list::sniff(file).may_label_images {
            return names_most_images(file, folders, options);
        }
        let pairs = classes_and_labels(file, &classes, options);
        pairs.is_empty() || differ(pairs)
    });
    lists.find(|file| {
        let listed = match read_quietly(file, &SourceOptions { allow_missing: true, ..options.clone() }) {
            Ok(listed) if listed.labels.kind() == LabelKind::Classes => listed,
            Ok(_) => return false,
            Err(error) => {
                context.notices.push(format!("the folders give the classes, and a list beside them cannot be read: {error}"));
                return false;
            }
        };
        let labels = HashMap::<_, _>::from_iter((0..listed.len()).map(|at| (place(&listed, at), listed.target(at).class())));
        let pair = |at| Some((folders.target(at).class(), *labels.get(&place(folders, at))?));
        let pairs = Vec::from_iter((0..folders.len()).filter_map(pair));
        let is_whole = pairs.len() == folders.len();
        if 2 * pairs.len() <= folders.len() || !differ(HashSet::from_iter(pairs)) {
            return false;
        }
        let is_known = |column: &str| options.label_column.is_some() || column == list::ONE_HOT || columns::names_classes(column);
        let wins = is_whole && listed.origin.label_column.as_deref().is_some_and(is_known);
        if !wins {
            let file = shown(file);
            context.notices.push(format!("the folders give the classes, but {file} has others: to use it, make it `data.root`"));
        }
        wins
    })
}

/// True for a folder of validation images without class folders.
pub(super) fn is_flat(folder: &Path) -> bool {
    walk::folders(folder)
        .is_ok_and(|inside| inside.iter().all(|inner| is_layout_folder(inner)) && inside.len() < 2)
}

/// Gives a list's labels the names of the training folders, if each stands for one.
///
/// A label may start with the name, as in Kaggle's ImageNet, or be the class's number.
pub(super) fn name_as_folders(
    val: &mut Catalog,
    classes: &[String],
    layout: &Layout,
    context: &mut ReadContext,
) -> bool {
    let (known, names) =
        (HashSet::from_iter(classes.iter().map(String::as_str)), val.labels.names());
    let first_word = |name: &str| name.split(' ').next().unwrap_or(name).to_owned();
    let is_box = |name: &String| known.contains(&*first_word(name)) && name.split(' ').count() >= 5;
    if names.iter().all(is_box) {
        val.labels.rename(first_word);
        return true;
    }
    let from_list =
        layout.lists[0].iter().map(|file| classes_and_labels(file, &known, context.options));
    let from_list = from_list.filter(|pairs| !differ(pairs.clone())).find_map(|pairs| {
        let table = HashMap::<_, _>::from_iter(
            pairs.into_iter().filter_map(|(class, label)| Some((label, class?))),
        );
        (!table.is_empty()).then_some(table)
    });
    // Folders may be named by numbers too, which need not be those of the lists.
    let is_as_in_training =
        from_list.as_ref().is_some_and(|table| names.iter().all(|name| table.contains_key(name)));
    if !is_as_in_training && names.iter().all(|name| known.contains(&**name)) {
        let is_another_place = |name: &String| {
            name.parse::<usize>()
                .ok()
                .and_then(|place| classes.get(place))
                .is_some_and(|other| other != name)
        };
        if let Some(file) = val.origin.files.first().filter(|_| names.iter().any(is_another_place))
        {
            context.notices.push(format!(
                "the labels of {} are taken for the class folders' names, and not for their places when sorted",
                shown(file)
            ));
        }
        return true;
    }
    let is_guessed = from_list.is_none();
    let table = from_list.unwrap_or_else(|| {
        (0_usize..).map(|number| number.to_string()).zip(classes.iter().cloned()).collect()
    });
    // Without all the numbers, they could as well count from 1.
    let has_both_ends = [0, classes.len().saturating_sub(1)]
        .iter()
        .all(|number| names.contains(&number.to_string()));
    if !names.iter().all(|name| table.contains_key(name)) || (is_guessed && !has_both_ends) {
        return false;
    }
    if is_guessed && let Some(file) = val.origin.files.first() {
        let (file, first) = (shown(file), &classes[0]);
        context.notices.push(format!(
            "the labels of {file} are taken to number the sorted class folders, so 0 is `{first}`"
        ));
    }
    val.labels.rename(|name| table[name].clone());
    true
}

/// The images of a flat folder, as the list of its split labels them.
pub(super) fn read_flat(
    layout: &Layout,
    split: Split,
    classes: &[String],
    context: &mut ReadContext,
) -> Result<Catalog> {
    let folder = &layout.files(split)[0];
    let numbers = (2..=COLUMNS_TO_TRY).map(|number| Some(number.to_string()));
    let columns = Vec::from_iter([context.options.label_column.clone()].into_iter().chain(numbers));
    let mut first_fault = None;
    for file in &layout.lists[split as usize] {
        for (tried, label_column) in columns.iter().cloned().enumerate() {
            let fault = match read_quietly(
                file,
                &SourceOptions { label_column, ..context.options.clone() },
            ) {
                Ok(mut val) => {
                    // A column of numbers that nobody has named may be anything.
                    let is_named =
                        |name: &String| classes.contains(name) && name.parse::<f64>().is_err();
                    let may_fit = tried == 0 || val.labels.names().first().is_some_and(is_named);
                    if may_fit && name_as_folders(&mut val, classes, layout, context) {
                        return Ok(val);
                    }
                    let Target::Text(label) = val.labels.spelled_out(0) else { continue };
                    Error::file(
                        file,
                        format!(
                            "its labels, such as `{label}`, are not all names or numbers of the class folders"
                        ),
                    )
                }
                Err(error) => error,
            };
            first_fault.get_or_insert(fault);
        }
    }
    Err(first_fault.unwrap_or_else(|| {
        let hint = format!("or a list of its images and their classes, such as {split}.txt beside it or in `data.val_root`");
        Error::file(folder, format!("this folder needs a sub-folder of images for each class, {hint}"))
    }))
}
