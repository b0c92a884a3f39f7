use std::fs;
use std::io::Cursor;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use isotrain_comm::Shards;
use isotrain_data::images::*;
use isotrain_data::{Loader, Result, SampleKey};
use proptest::prelude::ProptestConfig;
use proptest::test_runner::RngSeed;
use serde_json::Value;
use tempfile::TempDir;

pub fn seeded(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(1);
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..Default::default() }
}

/// For each step, each shard's number and batch, put together from all ranks.
pub fn stream<B: Send + 'static>(
    loader: &Loader<B>,
    shards: usize,
    ranks: usize,
    steps: Range<u64>,
) -> Vec<Vec<(usize, B)>> {
    let mut all: Vec<_> = steps.clone().map(|_| Vec::new()).collect();
    for rank in 0..ranks {
        let batches = loader.steps(Shards::new(shards, rank, ranks).unwrap(), steps.clone());
        for (step, batch) in batches.enumerate() {
            all[step].extend(batch.unwrap().into_iter().map(|batch| (batch.shard, batch.data)));
        }
    }
    all
}

pub fn training_key(position: usize, shard: usize) -> SampleKey {
    let mut key = SampleKey::new(0);
    (key.training, key.position, key.shard) = (true, position, shard);
    key
}

/// A PNG file of one shade.
pub fn png(width: u32, height: u32, shade: u8) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    let pixels = image::RgbImage::from_pixel(width, height, image::Rgb([shade; 3]));
    pixels.write_to(&mut file, image::ImageFormat::Png).unwrap();
    file.into_inner()
}

pub fn write(path: impl AsRef<Path>, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

/// A folder of 30 × 20 images, whose shades count up from 0.
pub fn photos(files: &[&str]) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    (0..).zip(files).for_each(|(shade, file)| write(root.path().join(file), png(30, 20, shade)));
    root
}

/// Options that hold nothing out, after `change`.
pub fn options(change: impl FnOnce(&mut SourceOptions)) -> SourceOptions {
    let mut options = SourceOptions::default();
    options.val_share = 0.0;
    change(&mut options);
    options
}

pub fn open(root: &impl AsRef<Path>) -> Splits {
    Splits::open(root.as_ref(), &options(|_| ())).unwrap_or_else(|error| panic!("{error}"))
}

/// Why `name` in `root` does not open, with `ROOT` for the folder.
pub fn problem(root: &TempDir, name: &str) -> String {
    let path = if name.is_empty() { root.path().into() } else { root.path().join(name) };
    let message = Splits::open(&path, &options(|_| ())).err().expect("an error").to_string();
    message.replace(&root.path().display().to_string(), "ROOT")
}

/// Each image's shade with its class's name or its text, as in `0 cat`.
pub fn contents(splits: &Splits, source: &Arc<dyn Source>) -> Vec<String> {
    let entry = |index| {
        let shade = source.image(index, DecodeOptions::default()).unwrap().pixels()[0];
        match source.target(index) {
            Target::Class(class) => format!("{shade} {}", splits.classes[class as usize]),
            Target::Text(text) => format!("{shade} {text:?}"),
            other => format!("{shade} {} box(es)", other.boxes().len()),
        }
    };
    (0..source.len()).map(entry).collect()
}

pub fn train(splits: &Splits) -> Vec<String> {
    contents(splits, &splits.train)
}

pub fn val(splits: &Splits) -> Vec<String> {
    contents(splits, splits.val.as_ref().expect("validation images"))
}

pub fn json_lines(path: impl AsRef<Path>) -> Vec<Value> {
    let text = fs::read_to_string(path).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// An image as the oracles write it: its width, its height and its bytes.
pub fn raw_image(path: impl AsRef<Path>) -> Image {
    let bytes = fs::read(path).unwrap();
    let side = |at: usize| u32::from_le_bytes(bytes[at..at + 4].try_into().unwrap()) as usize;
    Image::new(side(0), side(4), (bytes.len() - 8) / (side(0) * side(4)), bytes[8..].to_vec())
        .unwrap()
}

/// How far each byte is from the other image's.
pub fn gaps(ours: &Image, theirs: &Image) -> Vec<u8> {
    assert_eq!((ours.size(), ours.channels()), (theirs.size(), theirs.channels()));
    ours.pixels().iter().zip(theirs.pixels()).map(|(a, b)| a.abs_diff(*b)).collect()
}

pub struct InMemory(pub Vec<(Stored, Target)>);

impl Source for InMemory {
    fn len(&self) -> usize {
        self.0.len()
    }

    fn read(&self, index: usize) -> Result<Stored> {
        Ok(self.0[index].0.clone())
    }

    fn target(&self, index: usize) -> Target {
        self.0[index].1.clone()
    }
}

/// A data set whose values are its bytes over 255.
pub fn plain_dataset(source: Arc<dyn Source>) -> ImageDataset {
    ImageDataset::new(source, Normalize::new(&[0.0], &[1.0], 3).unwrap())
}
