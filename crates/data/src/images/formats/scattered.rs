//! Finds a list's images by their names alone, when they lie in several folders.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use isotrain_comm::wording::shown;

use super::Split;
use super::catalog::Files;
use super::folder_names::may_hold_masks;
use super::strings::Strings;
use super::walk::{self, has_image_ending};

/// How many entries are looked at for each listed name, and in any case.
const ENTRIES: [usize; 2] = [20, 100_000];

/// An entry of the list that fits two different images.
pub(super) struct Ambiguity {
    pub entry: usize,
    pub problem: String,
}

/// `None` unless each name has an image below `root`. With `allow_missing`, a few may have none.
///
/// Copies of one image count as one.
pub(super) fn find(
    root: &Path,
    names: &Strings,
    split: Option<Split>,
    allow_missing: bool,
) -> Option<Result<Files, Ambiguity>> {
    let mut rows = HashMap::<_, Vec<_>>::new();
    for index in 0..names.len() {
        rows.entry(names.path(index).file_name()?).or_default().push(index);
    }
    // Masks and other splits may have other images of the same names.
    let enters = |folder: &Path| {
        !may_hold_masks(folder)
            && Split::of_name(folder).is_none_or(|own| own == split.unwrap_or(Split::Train))
    };
    let (mut found, mut ambiguity) = (vec![None::<(PathBuf, u64)>; names.len()], None);
    walk::look_around(root, ENTRIES[0] * names.len() + ENTRIES[1], enters, &mut |file| {
        for spelling in
            [file.clone(), file.with_extension("")].iter().filter(|_| has_image_ending(&file))
        {
            let candidates =
                spelling.file_name().and_then(|name| rows.get(name)).into_iter().flatten();
            for &index in candidates.filter(|&&index| spelling.ends_with(names.path(index))) {
                let length = file.metadata().map_or(0, |own| own.len());
                let (first, _) = found[index].get_or_insert_with(|| (file.clone(), length));
                if ambiguity.is_none()
                    && *first != file
                    && fs::read(&first).ok() != fs::read(&file).ok()
                {
                    let mut both = [shown(first), shown(&file)];
                    both.sort();
                    let problem = format!(
                        "the image could be {}\nhint: give the paths in the list, or name the folder in `data.images`",
                        both.join(" or ")
                    );
                    ambiguity = Some(Ambiguity { entry: index, problem });
                }
            }
        }
    });
    let missing = found.iter().filter(|own| own.is_none()).count();
    let folders = || {
        found
            .iter()
            .enumerate()
            .filter_map(|(at, own)| own.as_ref()?.0.ancestors().nth(names.path(at).iter().count()))
    };
    // A list with a few files missing from its one folder is found as it is without this search.
    let is_in_one = folders().all(|folder| Some(folder) == folders().next());
    if missing > 0 && (!allow_missing || is_in_one || 2 * missing > names.len()) {
        return None;
    }
    if let Some(ambiguity) = ambiguity {
        return Some(Err(ambiguity));
    }
    let mut files = Files { root: root.into(), names: Strings::default(), lengths: 0 };
    for (index, own) in found.iter().enumerate() {
        let (path, length) =
            own.as_ref().map_or((names.path(index), 0), |(path, length)| (path, *length));
        files.names.push(path.strip_prefix(root).unwrap_or(path));
        files.count_length(length);
    }
    Some(Ok(files))
}
