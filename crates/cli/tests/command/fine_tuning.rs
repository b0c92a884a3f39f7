//! The recipe `finetune` beside a linear probe. `make test-fine-tuning` runs it.

use std::fs;
use std::path::{Path, PathBuf};

use isotrain::data::images::{DecodeOptions, SourceOptions, Splits, find_images};
use isotrain_recipes::locate_weights;
use isotrain_testkit::{ask_oracle, repository, test_data};

use crate::job::Job;

const FLOWERS: [&str; 5] = ["daisy", "dandelion", "roses", "sunflowers", "tulips"];

/// Deals each class's 60 photos anew, by their number.
fn flowers(root: PathBuf, classes: &[&str], is_for_training: fn(usize) -> bool) -> PathBuf {
    for class in classes {
        let of = |split: &str| find_images(&test_data("flowers").join(split).join(class)).unwrap();
        for (number, photo) in [of("train"), of("val")].concat().iter().enumerate() {
            let folder =
                root.join(if is_for_training(number) { "train" } else { "val" }).join(class);
            fs::create_dir_all(&folder).unwrap();
            fs::copy(photo, folder.join(format!("{number}.jpg"))).unwrap();
        }
    }
    root
}

/// Fashion-MNIST's T-shirts and shirts, which are unlike ImageNet's photos and like each other.
fn shirts(root: PathBuf) -> PathBuf {
    let Splits { train, val, .. } =
        Splits::open(&repository("data/fashion-mnist-sample"), &SourceOptions::default()).unwrap();
    for (split, source, count) in [("train", train, 50), ("val", val.unwrap(), 100)] {
        for class in [0, 6] {
            let folder = root.join(split).join(class.to_string());
            fs::create_dir_all(&folder).unwrap();
            let members =
                (0..source.len()).filter(|&index| source.target(index).class() == Some(class));
            for (number, index) in members.take(count).enumerate() {
                let image = source.image(index, DecodeOptions::default()).unwrap();
                let grey = image::GrayImage::from_raw(28, 28, image.pixels().into()).unwrap();
                grey.save(folder.join(format!("{number}.png"))).unwrap();
            }
        }
    }
    root
}

fn last_accuracy(root: &Path, size: usize, seed: u64, weights: &Path) -> f64 {
    let keys = [
        format!("data.root={}", root.display()),
        format!("data.size={size}"),
        format!("seed={seed}"),
        format!("model.weights={}", weights.display()),
        "val.every_epochs=100".into(),
        "checkpoint.every_steps=10000".into(),
    ];
    Job::new("finetune", 2, &keys.each_ref().map(String::as_str)).succeed().last("accuracy")
}

#[test]
#[ignore = "takes 20 minutes, and needs ISOTRAIN_TEST_DATA and the recipe's weights"]
fn fine_tuning_ends_no_worse_than_a_linear_probe() {
    let (weights, folder) =
        (locate_weights("hf:timm/resnet18.a1_in1k").unwrap(), tempfile::tempdir().unwrap());
    let at = |name: &str| folder.path().join(name);
    let sets = [
        flowers(at("daisies or dandelions"), &FLOWERS[..2], |number| number % 2 == 1),
        flowers(at("roses or tulips"), &["roses", "tulips"], |number| number % 2 == 1),
        flowers(at("20 of each flower"), &FLOWERS, |number| number >= 40),
        shirts(at("shirts")),
        test_data("flowers"),
    ];
    let mut shortfalls = Vec::new();
    for (size, root) in
        [112, 224].into_iter().flat_map(|size| sets.iter().map(move |root| (size, root)))
    {
        let probe: f64 = ask_oracle("linear_probe.py", &[&weights, root, &size.to_string()])
            .trim()
            .parse()
            .unwrap();
        let scores = [0, 1, 2].map(|seed| last_accuracy(root, size, seed, &weights));
        let mean = scores.iter().sum::<f64>() / 3.0;
        let line = format!(
            "{:?} at {size} px: {scores:.3?}, mean {mean:.3}, probe {probe:.3}",
            root.file_name().unwrap()
        );
        println!("{line}");
        let is_headline = size == 224 && root.ends_with("flowers");
        if mean < probe - 1e-9 || (is_headline && scores.iter().any(|&score| score < 0.85)) {
            shortfalls.push(line);
        }
    }
    assert!(shortfalls.is_empty(), "{shortfalls:#?}");
}
