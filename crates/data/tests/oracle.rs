//! Decoding and the transforms, against Pillow and torchvision.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use isotrain_comm::Shards;
use isotrain_data::images::*;
use isotrain_data::{Dataset, Loader, LoaderOptions, Result, Rng, SampleKey};
use isotrain_testkit::{oracle, test_data};

struct One(Image);

impl Source for One {
    fn labels(&self) -> &[u32] {
        &[0]
    }
    fn channels(&self) -> usize {
        3
    }
    fn image(&self, _: usize) -> Result<Image> {
        Ok(self.0.clone())
    }
    fn describe(&self, _: usize) -> String {
        String::new()
    }
    fn fingerprint(&self) -> u64 {
        0
    }
}

fn first_batch<D: Dataset>(dataset: D) -> D::Batch {
    let loader = Loader::new(dataset, LoaderOptions::validation(1)).unwrap();
    loader.epoch(Shards::new(1, 0, 1).unwrap(), 0).next().unwrap().unwrap().remove(0).data
}

fn some_rng() -> Rng {
    struct Generators;
    impl Dataset for Generators {
        type Batch = Rng;
        fn len(&self) -> usize {
            1
        }
        fn load(&self, samples: &[SampleKey]) -> Result<Rng> {
            Ok(samples[0].rng())
        }
    }
    first_batch(Generators)
}

/// The largest and the mean difference between two images' bytes.
fn difference(ours: &Image, theirs: &Image) -> (u8, f64) {
    assert_eq!((ours.width(), ours.height()), (theirs.width(), theirs.height()));
    let gaps = || ours.pixels().iter().zip(theirs.pixels()).map(|(a, b)| a.abs_diff(*b));
    (gaps().max().unwrap(), gaps().map(f64::from).sum::<f64>() / ours.pixels().len() as f64)
}

fn compare_with_pillow(out: &Path, images: &[PathBuf]) {
    let mut args: Vec<&dyn AsRef<OsStr>> = vec![&out];
    args.extend(images.iter().map(|path| path as &dyn AsRef<OsStr>));
    oracle("pillow_images.py", &args);
    for (number, path) in fs::read_to_string(out.join("images.txt")).unwrap().lines().enumerate() {
        let read = |step: &str| fs::read(out.join(format!("{number}.{step}"))).unwrap();
        let expected = |step: &str| {
            let bytes = read(step);
            let side =
                |at: usize| u32::from_le_bytes(bytes[at..at + 4].try_into().unwrap()) as usize;
            Image::new(side(0), side(4), 3, bytes[8..].to_vec()).unwrap()
        };
        let (file, image) = (fs::read(path).unwrap(), expected("decode"));
        let (largest, mean) =
            difference(&decode(&file).unwrap_or_else(|error| panic!("{path}: {error}")), &image);
        // JPEG leaves the rounding of its transform and of upsampling to the decoder.
        assert!(
            if path.ends_with("png") { largest == 0 } else { mean < 0.5 },
            "{path}: {largest}, {mean}"
        );
        assert!(decode(&file[..file.len() * 2 / 3]).is_err(), "{path} decodes when cut short");

        let apply =
            |transform: &dyn Transform| transform.apply(image.clone(), &mut some_rng()).unwrap();
        let window = image.crop(2, 1, image.width() / 2, image.height() * 2 / 3).unwrap();
        for (step, ours, tolerance) in [
            ("resize", apply(&Resize(48)), 2),
            ("resized_crop", window.resize(32, 32).unwrap(), 2),
            ("center_crop", apply(&CenterCrop(38)), 0),
            ("flip", apply(&Flip(1.0)), 0),
            ("decode", apply(&Flip(0.0)), 0),
        ] {
            let (largest, _) = difference(&ours, &expected(step));
            assert!(largest <= tolerance, "{path}, {step}: off by {largest}");
        }

        let normalize = Normalize::new(&[0.4, 0.5, 0.6], &[0.2, 0.3, 0.1], 3).unwrap();
        let batch = first_batch(ImageDataset::new(Box::new(One(image)), Vec::new(), normalize));
        assert!(
            batch.pixels.iter().flat_map(|value| value.to_le_bytes()).eq(read("normalize")),
            "{path}"
        );
    }
}

#[test]
fn generated_images_match_pillow_and_windows_match_torchvision() {
    let out = tempfile::tempdir().unwrap();
    compare_with_pillow(out.path(), &[]);

    let mut rng = some_rng();
    for line in fs::read_to_string(out.path().join("windows.txt")).unwrap().lines() {
        let numbers: Vec<f64> = line.split(' ').map(|number| number.parse().unwrap()).collect();
        let (width, height) = (numbers[0] as usize, numbers[1] as usize);
        let windows: Vec<_> = (0..20_000)
            .map(|_| RandomResizedCrop::new(8).window(width, height, &mut rng))
            .collect();
        assert!(windows.iter().all(|[left, top, w, h]| left + w <= width && top + h <= height));
        for part in 0..4 {
            let mean = windows.iter().map(|window| window[part] as f64).sum::<f64>() / 20_000.0;
            let (theirs, side) = (numbers[2 + part], numbers[part % 2]);
            assert!((mean - theirs).abs() < 0.015 * side, "{line}: part {part} has mean {mean}");
        }
    }
}

#[test]
#[ignore = "needs ISOTRAIN_TEST_DATA"]
fn real_photos_match_pillow_with_test_data() {
    let folders =
        ["flowers/val/daisy", "flowers/val/roses", "coco/images", "image-formats/image-rs/jpeg"];
    let files = folders.iter().flat_map(|folder| test_data(folder).read_dir().unwrap());
    let photos: Vec<_> = files.map(|entry| entry.unwrap().path()).collect();
    assert!(photos.len() > 50);
    compare_with_pillow(tempfile::tempdir().unwrap().path(), &photos);
}
