//! Tells by their names which columns or keys hold the path, the label and the split.

use super::{LabelKind, SourceOptions, Split};

/// Each in the order of preference, without case or punctuation.
const PATHS: [&str; 16] = [
    "path",
    "filepath",
    "imagepath",
    "imgpath",
    "filename",
    "file",
    "imagefile",
    "fname",
    "imagename",
    "imgname",
    "image",
    "img",
    "imageid",
    "imgid",
    "id",
    "name",
];
const CLASSES: [&str; 9] =
    ["label", "labels", "gtlabel", "class", "classname", "category", "target", "cls", "finelabel"];
const TEXTS: [&str; 5] = ["text", "txt", "transcription", "words", "caption"];
const SPLITS: [&str; 6] = ["split", "subset", "partition", "isvalid", "set", "dataset"];
const MASKS: [&str; 4] = ["encodedpixels", "rle", "rlemask", "segmentation"];
const BOXES: [&str; 3] = ["xmin", "bbox", "objects"];

fn plain(name: &str) -> String {
    name.chars().filter(|letter| letter.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

fn find(names: &[impl AsRef<str>], known: &[&str]) -> Option<usize> {
    let names: Vec<_> = names.iter().map(|name| plain(name.as_ref())).collect();
    known.iter().find_map(|known| names.iter().position(|name| name == known))
}

pub(super) fn path(names: &[impl AsRef<str>]) -> Option<usize> {
    find(names, &PATHS)
}

pub(super) fn split(names: &[impl AsRef<str>]) -> Option<usize> {
    find(names, &SPLITS)
}

pub(super) fn names_classes(column: &str) -> bool {
    find(&[column], &CLASSES).is_some()
}

/// The columns but for the path's and the split's. pandas writes its index as one without a name.
pub(super) fn others(names: &[impl AsRef<str>], path: Option<usize>) -> Vec<usize> {
    let split = split(names);
    let is_other = |&column: &usize| Some(column) != path && Some(column) != split;
    (0..names.len()).filter(is_other).filter(|&at| !names[at].as_ref().is_empty()).collect()
}

/// Whether any of these is a name that a header would have.
pub(super) fn any_is_known(names: &[impl AsRef<str>], options: &SourceOptions) -> bool {
    let wanted = options.label_column.iter().map(|name| plain(name));
    let wanted: Vec<_> = wanted.filter(|name| name.parse::<usize>().is_err()).collect();
    let wanted: Vec<_> = wanted.iter().map(String::as_str).collect();
    [&PATHS[..], &CLASSES, &wanted].iter().any(|known| find(names, known).is_some())
}

/// The split that a cell of the split column names, or else the cell.
pub(super) fn split_in<'a>(column: &str, cell: &'a str) -> Result<Split, &'a str> {
    match (&*plain(column), &*cell.to_lowercase()) {
        ("isvalid", "true" | "1") | (_, "dev") => Ok(Split::Val),
        ("isvalid", "false" | "0") => Ok(Split::Train),
        _ => Split::of_word(cell).ok_or(cell),
    }
}

/// The column that the options name, or one with a usual name, or else the only one but `path`.
pub(super) fn label(
    names: &[impl AsRef<str>],
    path: Option<usize>,
    options: &SourceOptions,
) -> Result<(usize, LabelKind), String> {
    let others = others(names, path);
    let listed =
        || others.iter().take(12).map(|&at| names[at].as_ref()).collect::<Vec<_>>().join("`, `");
    let usual = match options.labels {
        Some(LabelKind::Text) => [&TEXTS[..], &CLASSES].concat(),
        _ => [&CLASSES[..], &TEXTS].concat(),
    };
    let column = match (&options.label_column, &others[..]) {
        (Some(wanted), _) => {
            let numbered = || wanted.parse::<usize>().ok()?.checked_sub(1);
            let column = find(names, &[&plain(wanted)]).or_else(numbered);
            column.filter(|&column| column < names.len()).ok_or_else(|| {
                format!("there is no column `{wanted}` for the labels, only `{}`", listed())
            })
        }
        (None, []) => Err("there is no column or key for the label".into()),
        (None, _) if find(names, &BOXES).is_some() => {
            Err("these are boxes, which are read from COCO's, VOC's and YOLO's files, and not from a table".into())
        }
        (None, _) if find(names, &MASKS).is_some() && find(names, &usual).is_none() => {
            Err("these are masks, which are not read".into())
        }
        (None, &[only]) if find(&names[only..=only], &PATHS).is_none() => Ok(only),
        (None, [_]) => Err(format!("there is no column or key for the label, only `{}`", listed())),
        (None, _) => find(names, &usual).ok_or_else(|| {
            format!(
                "any of `{}` could be the label\nhint: name it in `data.label_column`",
                listed()
            )
        }),
    }?;
    let is_text = find(&names[column..=column], &TEXTS).is_some();
    let implied = if is_text { LabelKind::Text } else { LabelKind::Classes };
    Ok((column, options.labels.unwrap_or(implied)))
}
