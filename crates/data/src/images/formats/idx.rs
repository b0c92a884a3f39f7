//! The IDX files of MNIST and its relatives, plain or gzipped.

use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use isotrain_comm::wording;
use xxhash_rust::xxh3::xxh3_64;

use super::catalog::{Catalog, Store};
use super::labels::Labels;
use super::{LabelKind, walk};
use crate::images::image::check_size;
use crate::images::{Image, Stored};
use crate::regular_file::open_regular;
use crate::{Error, Result};

struct IdxImages {
    path: PathBuf,
    width: usize,
    height: usize,
    pixels: Vec<u8>,
}

pub(super) fn is_idx(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.replace('.', "-").contains("-ubyte")
}

/// Each split's file of images and file of labels. These sets are validated on their test images.
pub(super) fn splits(root: &Path) -> Result<[Vec<PathBuf>; 3]> {
    let entries = walk::entries(root, |name, is_folder| !is_folder && is_idx(name))?;
    let pair = |names: &[&str]| match (
        find(root, &entries, names, "images")?,
        find(root, &entries, names, "labels")?,
    ) {
        (Some(images), Some(labels)) => Ok(vec![images, labels]),
        (Some(only), None) => Err(Error::file(&only, "there is no IDX file of labels beside it")),
        (None, Some(only)) => Err(Error::file(&only, "there is no IDX file of images beside it")),
        (None, None) => Ok(Vec::new()),
    };
    let test = pair(&["t10k", "test"])?;
    Ok([pair(&["train"])?, test.clone(), test])
}

pub(super) fn read(path: &Path, labels_path: &Path) -> Result<Catalog> {
    let ([count, height, width], pixels) = read_file(path)?;
    check_size(width, height).map_err(|error| Error::file(path, error))?;
    let ([label_count], classes) = read_file(labels_path)?;
    if label_count != count {
        let labels_path = labels_path.display();
        let problem = format!("it has {count} images, and {labels_path} has {label_count} labels");
        return Err(Error::file(path, problem));
    }
    let mut labels = Labels::new(LabelKind::Classes);
    for class in 0..=classes.iter().copied().max().unwrap_or(0) {
        labels.declare(&class.to_string());
    }
    classes.into_iter().for_each(|class| labels.push_class(class.into()));
    Ok(Catalog::new(IdxImages { path: path.into(), width, height, pixels }, labels))
}

/// Finds `train-images-idx3-ubyte`, also with a dot for a dash, with a prefix, or with `.gz`.
fn find(
    root: &Path,
    entries: &[PathBuf],
    splits: &[&str],
    content: &str,
) -> Result<Option<PathBuf>> {
    let dimensions = if content == "images" { 3 } else { 1 };
    let mut found: Vec<(String, &PathBuf)> = Vec::new();
    for entry in entries {
        let name = walk::name(entry).to_lowercase();
        let name = name.trim_end_matches(".gz").replace('.', "-");
        let wanted = |split| name.ends_with(&format!("{split}-{content}-idx{dimensions}-ubyte"));
        // A file beside its own gzipped copy is one file.
        if splits.iter().any(wanted) && found.iter().all(|(other, _)| *other != name) {
            found.push((name, entry));
        }
    }
    match &found[..] {
        [(first, _), (second, _), ..] => Err(Error::file(
            root,
            format!("both {first} and {second} are here: keep one data set a folder"),
        )),
        _ => Ok(found.pop().map(|(_, path)| path.clone())),
    }
}

fn read_file<const N: usize>(path: &Path) -> Result<([usize; N], Vec<u8>)> {
    let read = || {
        let mut file = BufReader::with_capacity(1 << 16, open_regular(path)?.0);
        match file.fill_buf()? {
            [0x1F, 0x8B, ..] => parse(MultiGzDecoder::new(file)),
            _ => parse(file),
        }
    };
    read().map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => Error::file(path, "the file is truncated"),
        _ => Error::file(path, error),
    })
}

/// Reads an array of bytes with `N` dimensions.
fn parse<const N: usize>(mut input: impl Read) -> io::Result<([usize; N], Vec<u8>)> {
    let mut word = [0; 4];
    input.read_exact(&mut word)?;
    if word != [0, 0, 0x08, N as u8] {
        return Err(io::Error::other(format!(
            "this is not an IDX file of bytes in {}",
            wording::count(N, "dimension")
        )));
    }
    let mut shape = [0; N];
    for size in &mut shape {
        input.read_exact(&mut word)?;
        *size = u32::from_be_bytes(word) as usize;
    }
    // The header's claim bounds the reading, but memory grows only with what is really there.
    let expected = shape.iter().fold(1_u64, |bytes, &size| bytes.saturating_mul(size as u64));
    let mut values = Vec::new();
    input.take(expected.saturating_add(1)).read_to_end(&mut values)?;
    values.shrink_to_fit();
    match (values.len() as u64).cmp(&expected) {
        std::cmp::Ordering::Less => Err(io::ErrorKind::UnexpectedEof.into()),
        std::cmp::Ordering::Equal => Ok((shape, values)),
        std::cmp::Ordering::Greater => {
            Err(io::Error::other(format!("it holds more than its shape, {shape:?}")))
        }
    }
}

impl Store for IdxImages {
    fn read(&self, index: usize) -> Result<Stored> {
        let length = self.width * self.height;
        let pixels = self.pixels[index * length..][..length].to_vec();
        Image::new(self.width, self.height, 1, pixels).map(Stored::Pixels)
    }

    fn describe(&self, index: usize) -> String {
        format!("{}, image {index}", self.path.display())
    }

    fn fingerprint(&self) -> u64 {
        xxh3_64(&self.pixels)
    }

    fn channels(&self) -> usize {
        1
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::parse;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn only_the_claimed_length_parses(
            shape in prop::array::uniform3(prop_oneof![0..4_u32, any::<u32>()]),
            body in prop::collection::vec(any::<u8>(), 0..10),
        ) {
            let file = [&[0, 0, 8, 3][..], &shape.map(u32::to_be_bytes).concat(), &body].concat();
            let claimed: u128 = shape.iter().map(|&size| u128::from(size)).product();
            let expected = (claimed == body.len() as u128).then_some((shape.map(|size| size as usize), body));
            prop_assert_eq!(parse::<3>(&file[..]).ok(), expected);
        }
    }
}
