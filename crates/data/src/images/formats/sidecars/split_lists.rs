//! The lists that name each split's images: VOC's in `ImageSets`, and Darknet's in the root.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use isotrain_comm::wording::{count, shown};

use super::super::walk::{self, has_ending, has_image_ending};
use super::super::{SourceOptions, Split};
use super::stem;
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct SplitLists {
    /// Each listed image's split.
    pub splits: HashMap<PathBuf, Split>,
    /// A list of each split.
    pub files: [Option<PathBuf>; 3],
    pub notices: Vec<String>,
}

/// The split that a folder's path names below the root.
pub(super) fn named_split(folder: &Path, root: &Path) -> Option<Split> {
    folder.strip_prefix(root).unwrap_or(folder).ancestors().find_map(Split::of_name)
}

/// A later list overrules an earlier, as `val.txt` does `trainval.txt`.
fn lists_in(folder: &Path) -> Vec<(PathBuf, Split)> {
    let is_text = |name: &Path, is_folder: bool| !is_folder && has_ending(name, &["txt"]);
    let files = walk::entries(folder, is_text).unwrap_or_default().into_iter();
    let mut lists = Vec::from_iter(
        files.filter_map(|file| Split::of_word(&stem(&file)).map(|split| (file, split))),
    );
    lists.sort_by_key(|(_, split)| *split as usize);
    lists
}

/// The folders of a line's path from the innermost, and its name without the ending.
fn parse(line: &str) -> Option<(impl Iterator<Item = &str> + Clone, String)> {
    // PaddleDetection's lists have the file of boxes after the image.
    let first = line.split_whitespace().next()?;
    let path = if has_image_ending(first) { first } else { line.trim() };
    let mut parts = path.rsplit(['/', '\\']);
    let name = parts.next()?;
    Some((parts, if has_image_ending(name) { stem(name.as_ref()) } else { name.into() }))
}

impl SplitLists {
    /// `folders` has the images of each folder below `root`.
    pub fn read(root: &Path, folders: &[Vec<&Path>], options: &SourceOptions) -> Result<Self> {
        let mut served = Vec::<(Vec<_>, Vec<&Path>)>::new();
        let in_root = lists_in(root);
        for images in folders {
            let sets = images[0].parent().unwrap_or(root).with_file_name("ImageSets");
            let near = [sets.join("Main"), sets].into_iter().map(|place| lists_in(&place));
            let lists =
                near.into_iter().find(|lists| !lists.is_empty()).unwrap_or_else(|| in_root.clone());
            match served.iter_mut().find(|(own, _)| *own == lists) {
                Some((_, others)) => others.extend(images),
                None => served.push((lists, images.clone())),
            }
        }
        let mut read = Self::default();
        for (lists, images) in served.into_iter().filter(|(lists, _)| !lists.is_empty()) {
            let mut by_stem = HashMap::<_, Vec<_>>::new();
            images
                .into_iter()
                .for_each(|image| by_stem.entry(stem(image)).or_default().push(image));
            for (file, split) in lists {
                read.add(file, split, &by_stem, root, options)?;
            }
        }
        Ok(read)
    }

    fn add(
        &mut self,
        file: PathBuf,
        split: Split,
        by_stem: &HashMap<String, Vec<&Path>>,
        root: &Path,
        options: &SourceOptions,
    ) -> Result<()> {
        let mut missing = Vec::new();
        for line in options.text_file(&file).lines()? {
            let (number, line) = line?;
            let Some((folders, name)) = parse(&line) else { continue };
            let fit = |image: &Path| {
                let own = image.iter().rev().skip(1);
                let shared = folders.clone().zip(own).take_while(|(listed, own)| listed == own);
                (
                    shared.count(),
                    image.parent().and_then(|own| named_split(own, root)) == Some(split),
                )
            };
            let candidates = by_stem.get(&name).map_or(&[][..], Vec::as_slice);
            let best = candidates.iter().map(|image| fit(image)).max();
            let found = Vec::from_iter(candidates.iter().filter(|image| Some(fit(image)) == best));
            if HashSet::<_>::from_iter(found.iter().map(|image| image.parent())).len() > 1 {
                let [first, last] = [0, found.len() - 1].map(|at| shown(found[at]));
                return Err(Error::line(&file, number, format!("this could be {first} or {last}")));
            }
            missing.extend(found.is_empty().then_some(name));
            self.splits.extend(found.into_iter().map(|image| (image.to_path_buf(), split)));
        }
        if let Some(first) = missing.first().filter(|_| split != Split::Test) {
            let missing = count(missing.len(), "image");
            self.notices
                .push(format!("{}: could not find {missing}, such as {first}", shown(&file)));
        }
        self.files[split as usize] = Some(file);
        Ok(())
    }
}
