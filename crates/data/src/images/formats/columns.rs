//! Tells by their names which columns or keys hold the path, the label and the split.

use super::{LabelKind, SourceOptions};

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
const SPLITS: [&str; 3] = ["split", "subset", "set"];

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

/// The column that the options name, or one with a usual name, or else the only one but `path`.
pub(super) fn label(
    names: &[impl AsRef<str>],
    path: Option<usize>,
    options: &SourceOptions,
) -> Result<(usize, LabelKind), String> {
    let is_other = |&column: &usize| Some(column) != path && Some(column) != split(names);
    // pandas writes its index as a column without a name.
    let others: Vec<_> =
        (0..names.len()).filter(is_other).filter(|&at| !names[at].as_ref().is_empty()).collect();
    let listed = || others.iter().map(|&at| names[at].as_ref()).collect::<Vec<_>>().join("`, `");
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
        (None, []) => Err("the label is missing".into()),
        (None, [only]) => Ok(*only),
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
