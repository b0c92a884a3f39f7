//! Small data sets that are drawn or unpacked on first use, so that a recipe runs with nothing to download.
//!
//! They are ordinary files in the cache folder. Each drawn image follows from its number alone.

mod lines;
mod shapes;

use std::fs;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use isotrain_core::{Error, Result};
use isotrain_data::CacheLock;
use isotrain_data::images::Image;
use isotrain_data::{CACHE_FOLDER_VARIABLE, Rng, SampleKey, cache_folder};

use super::encode_png;

pub const SCHEME: &str = "generated:";

pub const SAMPLE_ROOT: &str = "bundled:fashion-mnist";

pub struct Generated {
    name: &'static str,
    /// Raised whenever the images change, so that old copies are not taken for new ones.
    version: u32,
    contents: Contents,
}

enum Contents {
    /// The images for training and for validation, and what writes a split with its labels.
    Drawn([usize; 2], fn(&Split) -> io::Result<()>),
    Files(&'static [(&'static str, &'static [u8])]),
}

const SETS: &[Generated] = &[
    Generated { name: "lines", version: 1, contents: Contents::Drawn([6000, 500], lines::write) },
    Generated { name: "shapes", version: 1, contents: Contents::Drawn([2000, 200], shapes::write) },
];

macro_rules! sample_files {
    ($($name:literal),*) => {
        &[$(($name, include_bytes!(concat!("../../../../../data/fashion-mnist-sample/", $name)))),*]
    };
}

static SAMPLE: Generated = Generated {
    name: "fashion-mnist-sample",
    version: 1,
    contents: Contents::Files(sample_files!(
        "LICENSE",
        "t10k-images-idx3-ubyte.gz",
        "t10k-labels-idx1-ubyte.gz",
        "train-images-idx3-ubyte.gz",
        "train-labels-idx1-ubyte.gz"
    )),
};

struct Split<'a> {
    root: &'a Path,
    name: &'static str,
    numbers: Range<usize>,
}

impl Split<'_> {
    fn rngs(&self) -> impl Iterator<Item = (usize, Rng)> {
        self.numbers.clone().map(|number| (number, SampleKey::new(number).rng()))
    }

    /// Returns the file's path from the root.
    fn save(&self, number: usize, image: isotrain_data::Result<Image>) -> io::Result<String> {
        let png = encode_png(&image.map_err(io::Error::other)?);
        let file = format!("{}/{number:05}.png", self.name);
        fs::write(
            self.root.join(&file),
            png.map_err(|error| io::Error::other(error.to_string()))?,
        )?;
        Ok(file)
    }
}

/// The path that a recipe's stands for. `generated:NAME` is drawn, unless the cache has it.
pub(super) fn locate(path: &Path) -> Result<PathBuf> {
    let Some(set) = Generated::named(path).map_err(Error::Setting)? else { return Ok(path.into()) };
    let folder = set.folder();
    set.make(&folder).map_err(|error| {
        Error::other(format!(
            "cannot generate {}: {error}\nhint: set {CACHE_FOLDER_VARIABLE} to another folder",
            folder.display()
        ))
    })?;
    Ok(folder)
}

impl Generated {
    /// `None` for an ordinary path.
    pub fn named(path: &Path) -> std::result::Result<Option<&'static Self>, String> {
        if path == SAMPLE_ROOT {
            return Ok(Some(&SAMPLE));
        }
        let Some(name) = path.to_str().and_then(|path| path.strip_prefix(SCHEME)) else {
            return Ok(None);
        };
        let known = || Vec::from_iter(SETS.iter().map(|set| set.name)).join(" and ");
        let set = SETS.iter().find(|set| set.name == name);
        set.map(Some).ok_or_else(|| format!("the generated sets are {}, not `{name}`", known()))
    }

    pub fn is_drawn(&self) -> bool {
        matches!(self.contents, Contents::Drawn(..))
    }

    pub fn folder(&self) -> PathBuf {
        cache_folder().join("generated").join(format!("{}-{}", self.name, self.version))
    }

    /// Of processes that ask at once, one draws while the others wait.
    fn make(&self, folder: &Path) -> io::Result<()> {
        if folder.exists() {
            return Ok(());
        }
        fs::create_dir_all(folder.parent().unwrap_or(folder))?;
        let lock = CacheLock::take(&folder.with_extension("lock"), || ())?;
        if folder.exists() {
            return Ok(());
        }
        let root = &lock.partial(folder, "partial");
        fs::create_dir_all(root)?;
        match self.contents {
            Contents::Files(files) => {
                files.iter().try_for_each(|(name, bytes)| fs::write(root.join(name), bytes))?
            }
            Contents::Drawn([train, val], write) => {
                tracing::info!("generating {} images of {}", train + val, self.name);
                for (name, numbers) in [("train", 0..train), ("val", train..train + val)] {
                    fs::create_dir_all(root.join(name))?;
                    write(&Split { root, name, numbers })?;
                }
            }
        }
        // Without a lock, another process may have been first.
        fs::rename(root, folder)
            .or_else(|error| if folder.exists() { fs::remove_dir_all(root) } else { Err(error) })
    }
}
