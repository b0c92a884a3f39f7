//! Finds the files that a list or a COCO file names.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::{Component, Path, PathBuf};

use encoding_rs::Encoding;
use isotrain_comm::wording::spelled;

use super::catalog::Files;
use super::detect::is_layout_folder;
use super::labels::composed;
use super::scattered::Ambiguity;
use super::strings::Strings;
use super::walk::{self, has_image_ending};
use super::{ReadContext, SourceOptions, Split, scattered};
use crate::{Error, Result};

/// How many names are tried in each folder that might hold the images.
const PROBES: usize = 16;
/// Tried on names without one, as in Kaggle's lists.
const LEFT_OUT_ENDINGS: [&str; 6] = [".jpg", ".png", ".jpeg", ".tif", ".JPG", ".JPEG"];

/// The paths in one file, as it gives them.
pub(super) struct Listed<'a> {
    list: &'a Path,
    split: Option<Split>,
    pub names: Strings,
    /// Empty if the entries have no lines of their own.
    lines: Vec<u32>,
}

impl<'a> Listed<'a> {
    /// `split` is that of these paths, if the file's name does not tell.
    pub fn new(list: &'a Path, split: Option<Split>) -> Self {
        let split = split.or_else(|| list.ancestors().take(2).find_map(Split::of_name));
        Self { list, split, names: Strings::default(), lines: Vec::new() }
    }

    pub fn push(&mut self, name: &str, line: Option<usize>) -> std::result::Result<(), String> {
        let name = name.replace('\\', "/");
        let name = name.trim_start_matches("./");
        if name.is_empty() || name.contains('\0') {
            return Err("the image's path is missing".into());
        }
        self.names.push(name);
        self.lines.extend(line.map(|line| line as u32));
        Ok(())
    }

    pub fn locate(self, context: &mut ReadContext) -> Result<Files> {
        let options = context.options;
        let (root, dropped) = match self.find_folder(options) {
            Ok(found) => found,
            Err(ambiguous) => return self.search(options).unwrap_or(Err(ambiguous)),
        };
        let mut files = Files { root, names: Strings::default(), lengths: 0 };
        let (mut finder, mut missing) = (Finder::new(options), Vec::new());
        for index in 0..self.names.len() {
            let listed = self.names.path(index);
            let found = finder.find(&files.root, self.name(index, dropped));
            missing.extend(found.is_none().then_some(index));
            let (name, length) = found.unwrap_or((listed.into(), 0));
            files.count_length(length);
            // The names are copied only if one differs, since they are most of an index's memory.
            if files.names.len() > 0 || name.as_os_str() != listed.as_os_str() {
                (files.names.len()..index).for_each(|same| files.names.push(self.names.path(same)));
                files.names.push(name);
            }
        }
        if let Some(&first) = missing.first() {
            let may_skip = options.allow_missing && missing.len() < self.names.len();
            match self.search(options) {
                Some(Ok(scattered)) => return Ok(scattered),
                _ if may_skip => {}
                Some(Err(ambiguous)) => return Err(ambiguous),
                None => return Err(self.report_missing(&files.root, first, missing.len())),
            }
        }
        Ok(if files.names.len() > 0 { files } else { Files { names: self.names, ..files } })
    }

    /// For images that lie in several folders.
    fn search(&self, options: &SourceOptions) -> Option<Result<Files>> {
        let list = std::path::absolute(self.list).ok()?;
        let is_aside = list.parent().is_some_and(is_layout_folder);
        let near = list.ancestors().skip(1).take(1 + usize::from(is_aside));
        let roots = options.images.as_deref().map_or(near.collect(), |named| vec![named]);
        let found = roots
            .into_iter()
            .find_map(|root| scattered::find(root, &self.names, self.split, options.allow_missing));
        Some(found?.map_err(|Ambiguity { entry, problem }| self.fault(entry, problem)))
    }

    fn report_missing(&self, root: &Path, first: usize, count: usize) -> Error {
        let (path, all) = (root.join(self.names.path(first)), self.names.len());
        let hint = match count == all {
            true => "name the folder that the paths start from in `data.images`",
            false => "correct the list, or set `data.on_error` to \"skip\"",
        };
        let problem = format!(
            "there is no file {} ({count} of the {all} listed files are missing)\nhint: {hint}",
            path.display()
        );
        self.fault(first, problem)
    }

    /// An entry's line, or else its number.
    pub fn place(&self, index: usize) -> String {
        self.lines.get(index).map_or(format!("entry {}", index + 1), |line| format!("line {line}"))
    }

    pub fn fault(&self, index: usize, problem: String) -> Error {
        match self.lines.get(index) {
            Some(&line) => Error::line(self.list, line as usize, problem),
            None => Error::file(self.list, format!("{}: {problem}", self.place(index))),
        }
    }

    /// The folders that might hold the images, the likeliest first, and then those of other splits.
    fn rings(&self) -> Result<[Vec<Vec<PathBuf>>; 2]> {
        let list = std::path::absolute(self.list).map_err(|error| Error::file(self.list, error))?;
        let own = self.list.parent().filter(|own| !own.as_os_str().is_empty());
        let own = own.unwrap_or(Path::new("."));
        let above = list.ancestors().nth(2).unwrap_or(own);
        let [same, plain, other] = self.rings_inside(own);
        let is_aside = list.parent().is_some_and(is_layout_folder);
        let [same_above, plain_above, other_above] =
            if is_aside { self.rings_inside(above) } else { Default::default() };
        let near = vec![vec![own.into()], same, plain, vec![above.into()], same_above, plain_above];
        Ok([near, vec![other, other_above]])
    }

    /// The folder that the paths start from, and how many of their leading parts to drop.
    ///
    /// Parts are dropped only from absolute paths, which may be another machine's.
    fn find_folder(&self, options: &SourceOptions) -> Result<(PathBuf, usize)> {
        let groups = match &options.images {
            Some(folder) => [vec![vec![folder.clone()]], Vec::new()],
            None => self.rings()?,
        };
        let first = if self.names.len() > 0 { self.names.text(0) } else { "".into() };
        let is_absolute = first.starts_with('/') || first.get(1..3) == Some(":/");
        let depth = if is_absolute { Path::new(&*first).iter().count() } else { 1 };
        for dropped in 0..depth {
            // Another split's folder may have other images of the same names, so it comes last.
            match groups
                .iter()
                .map(|rings| self.best_of(rings, dropped, options))
                .find(|best| !best.is_empty())
                .as_deref()
            {
                Some([first, second, ..]) => {
                    let (first, second) = (first.display(), second.display());
                    return Err(Error::file(
                        self.list,
                        format!(
                            "its images could be those in {first} or in {second}\nhint: name the folder in `data.images`"
                        ),
                    ));
                }
                Some([only]) => return Ok((only.clone(), dropped)),
                _ => {}
            }
        }
        Ok((groups[0][0][0].clone(), 0))
    }

    /// The best folders of the first ring in which most names are found, or else of any.
    fn best_of(
        &self,
        rings: &[Vec<PathBuf>],
        dropped: usize,
        options: &SourceOptions,
    ) -> Vec<PathBuf> {
        let count = self.names.len();
        let probes: Vec<_> = (0..count).step_by(count.div_ceil(PROBES).max(1)).collect();
        let hits = |folder: &PathBuf| {
            let mut finder = Finder::new(options);
            probes.iter().filter_map(|&at| finder.find(folder, self.name(at, dropped))).count()
        };
        let (mut best, mut most) = (Vec::new(), 0);
        for ring in rings {
            let scores: Vec<_> = ring.iter().map(hits).collect();
            let top = scores.iter().copied().max().unwrap_or(0);
            if top > most {
                let winners = ring.iter().zip(scores).filter(|(_, hits)| *hits == top);
                (best, most) = (winners.map(|(folder, _)| folder.clone()).collect(), top);
            }
            if 2 * most > probes.len() {
                break;
            }
        }
        best.dedup_by_key(|folder| folder.canonicalize().ok());
        best
    }

    fn name(&self, index: usize, dropped: usize) -> &Path {
        let mut parts = self.names.path(index).components();
        match dropped.checked_sub(1).map(|last| parts.nth(last)) {
            Some(_) => parts.as_path(),
            None => self.names.path(index),
        }
    }

    /// The sub-folders of this list's split, then those of none, then those of another.
    fn rings_inside(&self, folder: &Path) -> [Vec<PathBuf>; 3] {
        let mut inside = walk::folders(folder).unwrap_or_default();
        let deeper = inside.iter().filter(|folder| is_layout_folder(folder));
        let deeper = deeper.flat_map(|folder| walk::folders(folder).unwrap_or_default());
        let mut deeper: Vec<_> = deeper.collect();
        // So many are classes.
        if deeper.len() > PROBES {
            deeper.retain(|folder| is_layout_folder(folder));
        }
        inside.extend(deeper);
        let mut rings: [Vec<_>; 3] = Default::default();
        for path in inside {
            let split =
                path.strip_prefix(folder).unwrap_or(&path).ancestors().find_map(Split::of_name);
            let ring = split
                .map_or(1, |split| 2 * usize::from(split != self.split.unwrap_or(Split::Train)));
            rings[ring].push(path);
        }
        rings
    }
}

/// Looks names up as Windows and macOS would, where case and composition do not count.
struct Finder {
    /// A file's name that is not UTF-8 is likely in the list's encoding.
    encoding: Option<&'static Encoding>,
    /// For folders in which a name was not found. `None` stands for several entries.
    listings: HashMap<PathBuf, HashMap<String, Option<OsString>>>,
}

fn folded(name: &OsStr, encoding: Option<&'static Encoding>) -> String {
    let decoded = || {
        encoding.map_or(spelled(name), |own| {
            own.decode_without_bom_handling(name.as_encoded_bytes()).0.into()
        })
    };
    composed(&name.to_str().map_or_else(decoded, str::to_owned)).to_lowercase()
}

impl Finder {
    fn new(options: &SourceOptions) -> Self {
        Self { encoding: options.known_encoding(), listings: HashMap::new() }
    }

    /// The name as it is on the disk, and the file's length.
    fn find(&mut self, root: &Path, name: &Path) -> Option<(PathBuf, u64)> {
        let check = |name: PathBuf| {
            let found = root.join(&name).metadata().ok().filter(|found| found.is_file())?;
            Some((name, found.len()))
        };
        let with_ending = || {
            let endings = LEFT_OUT_ENDINGS.iter().filter(|_| !has_image_ending(name));
            endings
                .map(|ending| [name.as_os_str(), ending.as_ref()].into_iter().collect::<OsString>())
                .find_map(|name| check(name.into()))
        };
        check(name.into()).or_else(with_ending).or_else(|| check(self.respell(root, name)?))
    }

    fn respell(&mut self, root: &Path, name: &Path) -> Option<PathBuf> {
        let mut on_disk = PathBuf::new();
        for part in name.components() {
            let folder = root.join(&on_disk);
            if !matches!(part, Component::Normal(_)) || folder.join(part).exists() {
                on_disk.push(part);
                continue;
            }
            let listing = self.listings.entry(folder).or_insert_with_key(|folder| {
                let mut listing = HashMap::new();
                for name in folder.read_dir().into_iter().flatten().flatten().map(|e| e.file_name())
                {
                    listing
                        .entry(folded(&name, self.encoding))
                        .and_modify(|entry| *entry = None)
                        .or_insert(Some(name));
                }
                listing
            });
            on_disk.push(listing.get(&folded(part.as_os_str(), self.encoding))?.as_ref()?);
        }
        Some(on_disk)
    }
}
