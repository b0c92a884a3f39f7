//! The IDX files of MNIST and its relatives, plain or gzipped.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::image::check_size;
use super::{Image, Source, Splits};
use crate::{Error, Result};

struct IdxImages {
    path: PathBuf,
    width: usize,
    height: usize,
    pixels: Vec<u8>,
    labels: Vec<u32>,
    fingerprint: u64,
}

/// Returns `None` if `entries` has no IDX file of training images.
pub(super) fn open(root: &Path, entries: &[PathBuf]) -> Result<Option<Splits>> {
    let Some(train) = open_split(root, entries, &["train"])? else { return Ok(None) };
    let val = open_split(root, entries, &["t10k", "test"])?;
    let labels = [Some(&train), val.as_ref()].into_iter().flatten().flat_map(|split| &split.labels);
    let classes = (0..=labels.copied().max().unwrap_or(0)).map(|label| label.to_string()).collect();
    let val = val.map(|val| Box::new(val) as Box<dyn Source>);
    Ok(Some(Splits { classes, train: Box::new(train), val, notices: Vec::new() }))
}

fn open_split(root: &Path, entries: &[PathBuf], names: &[&str]) -> Result<Option<IdxImages>> {
    let (path, labels_path) =
        match (find(root, entries, names, "images")?, find(root, entries, names, "labels")?) {
            (Some(images), Some(labels)) => (images, labels),
            (Some(images), None) => {
                return Err(Error::file(&images, "there is no IDX file of labels beside it"));
            }
            (None, Some(labels)) => {
                return Err(Error::file(&labels, "there is no IDX file of images beside it"));
            }
            (None, None) => return Ok(None),
        };
    let ([count, height, width], pixels) = read_file(&path)?;
    check_size(width, height).map_err(|error| Error::file(&path, error))?;
    let ([label_count], labels) = read_file(&labels_path)?;
    if label_count != count || count == 0 {
        let problem = format!(
            "it has {count} images, and {} has {label_count} labels",
            labels_path.display()
        );
        return Err(Error::file(&path, problem));
    }
    let fingerprint = xxh3_64_with_seed(&pixels, xxh3_64(&labels));
    let labels = labels.into_iter().map(u32::from).collect();
    Ok(Some(IdxImages { path, width, height, pixels, labels, fingerprint }))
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
    for entry in entries.iter().filter(|entry| !entry.is_dir()) {
        let name = entry.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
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
        let mut file = BufReader::with_capacity(1 << 16, File::open(path)?);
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
            "this is not an IDX file of bytes in {N} dimension(s)"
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

impl Source for IdxImages {
    fn labels(&self) -> &[u32] {
        &self.labels
    }

    fn channels(&self) -> usize {
        1
    }

    fn image(&self, index: usize) -> Result<Image> {
        let pixels = self.pixels.chunks(self.width * self.height).nth(index);
        let pixels =
            pixels.ok_or_else(|| Error::file(&self.path, format!("there is no image {index}")))?;
        Image::new(self.width, self.height, 1, pixels.to_vec())
    }

    fn describe(&self, index: usize) -> String {
        format!("{}, image {index}", self.path.display())
    }

    fn fingerprint(&self) -> u64 {
        self.fingerprint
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
