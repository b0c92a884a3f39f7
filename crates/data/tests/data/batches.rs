//! Normalising, padding and mixing.

use std::sync::Arc;

use isotrain_data::images::*;
use isotrain_data::{Dataset, Loader, LoaderOptions, OnError};
use isotrain_testkit::oracle;
use serde_json::Value;

use crate::common::{InMemory, json_lines, plain_dataset, png, raw_image, stream, training_key};

/// Holds the mean and the deviation of each part of the draws to the oracle's, within 4 standard
/// errors and a tenth.
pub fn assert_same_distribution(case: &Value, draws: Vec<Vec<f64>>) {
    let count = draws.len() as f64;
    for part in 0..draws[0].len() {
        let mean = draws.iter().map(|draw| draw[part]).sum::<f64>() / count;
        let deviation =
            (draws.iter().map(|draw| (draw[part] - mean).powi(2)).sum::<f64>() / count).sqrt();
        let [their_mean, their_deviation] =
            ["mean", "std"].map(|key| case[key][part].as_f64().unwrap());
        let error = their_deviation * (2.0 / count).sqrt();
        assert!((mean - their_mean).abs() <= 4.0 * error + 1e-4, "{case}: mean {part} is {mean}");
        assert!(
            (deviation - their_deviation).abs() <= 0.1 * their_deviation + 1e-4,
            "{case}: {deviation}"
        );
    }
}

fn shades(images: &[(u32, u32, u8, Target)]) -> ImageDataset {
    let stored = |(width, height, shade, target): &(_, _, _, Target)| {
        (Stored::Encoded(png(*width, *height, *shade)), target.clone())
    };
    plain_dataset(Arc::new(InMemory(images.iter().map(stored).collect())))
}

fn all_of(dataset: &ImageDataset, position: usize) -> isotrain_data::Result<ImageBatch> {
    let sample = |index| {
        let mut key = training_key(position + index, 0);
        key.index = index;
        dataset.sample(&key).unwrap()
    };
    dataset.collate((0..dataset.len()).map(sample).collect())
}

fn three_classes(mix: Mix) -> ImageDataset {
    shades(&[0, 1, 2].map(|class| (24, 16, 100 * class as u8, Target::Class(class)))).mix(mix)
}

#[test]
fn values_and_mixing_weights_match_torchvision() {
    let out = tempfile::tempdir().unwrap();
    oracle("batches.py", &[&out.path()]);
    let source =
        InMemory(vec![(Stored::Pixels(raw_image(out.path().join("image"))), Target::None)]);
    let normalize = Normalize::new(&[0.4, 0.5, 0.6], &[0.2, 0.3, 0.1], 3).unwrap();
    let values =
        all_of(&ImageDataset::new(Arc::new(source), normalize), 0).unwrap().pixels().unwrap();
    let expected = std::fs::read(out.path().join("normalized")).unwrap();
    assert!(values.iter().flat_map(|value| value.to_le_bytes()).eq(expected));

    for case in json_lines(out.path().join("mixes.jsonl")) {
        let (alpha, probability) = (case["alpha"].as_f64().unwrap(), 1.0);
        let dataset = three_classes(match case["name"] == "MixUp" {
            true => Mix::Mixup { alpha, probability },
            false => Mix::CutMix { alpha, probability },
        });
        let draw = |position| {
            let batch = all_of(&dataset, position).unwrap();
            let second_image = &batch.pixels().unwrap()[3 * 24 * 16..][..3 * 24 * 16];
            let mean = second_image.iter().sum::<f32>() / second_image.len() as f32;
            batch.class_shares(3).unwrap().into_iter().chain([mean]).map(f64::from).collect()
        };
        assert_same_distribution(&case, (0..4000).map(draw).collect());
    }
}

#[test]
fn a_normalisation_that_gives_no_numbers_is_refused() {
    for (mean, std) in [(0.5, 0.0), (0.5, -1.0), (0.5, f64::NAN), (f64::INFINITY, 1.0)] {
        assert!(Normalize::new(&[mean], &[std], 3).is_err());
    }
}

#[test]
fn a_mixed_image_holds_as_much_of_each_class_as_its_label_says() {
    let (alpha, probability) = (1.0, 0.7);
    for mix in [Mix::Mixup { alpha, probability }, Mix::CutMix { alpha, probability }] {
        let mut mixed = 0;
        for position in 0..100 {
            let batch = all_of(&three_classes(mix), position).unwrap();
            let (pixels, shares) = (batch.pixels().unwrap(), batch.class_shares(3).unwrap());
            for (image, shares) in pixels.chunks(3 * 24 * 16).zip(shares.chunks(3)) {
                let shade = 255.0 * image.iter().sum::<f32>() / image.len() as f32;
                assert!((shade - 100.0 * shares[1] - 200.0 * shares[2]).abs() < 0.01);
            }
            mixed += usize::from(shares[0] < 1.0);
        }
        assert!((55..85).contains(&mixed), "{mixed}");
    }
}

#[test]
fn mixed_images_get_the_boxes_of_what_shows() {
    let whole = |class| Target::Boxes(vec![BoundingBox::new([0.0, 0.0, 24.0, 16.0], class)]);
    let pair = |mix| shades(&[(24, 16, 0, whole(0)), (24, 16, 255, whole(1))]).mix(mix);
    let (alpha, probability) = (0.5, 1.0);
    let blended = all_of(&pair(Mix::Mixup { alpha, probability }), 0).unwrap();
    assert_eq!(blended.samples()[0].target.boxes(), [whole(0).boxes(), whole(1).boxes()].concat());
    let mut hidden = 0;
    for position in 0..300 {
        let batch = all_of(&pair(Mix::CutMix { alpha, probability }), position).unwrap();
        let pasted = batch.pixels().unwrap()[..24 * 16].iter().sum::<f32>();
        let boxes = batch.samples()[0].target.boxes();
        let area = |class| {
            boxes.iter().filter(|bbox| bbox.class == class).map(|bbox| bbox.area()).sum::<f32>()
        };
        assert_eq!([area(0), area(1)], [if pasted > 288.0 { 0.0 } else { 384.0 }, pasted]);
        hidden += usize::from(area(0) == 0.0);
    }
    assert!(hidden > 0);
}

#[test]
fn a_batch_is_padded_at_the_right_and_the_bottom_only_if_asked() {
    let images = [(2, 1, 255, Target::None), (1, 2, 255, Target::None)];
    let error = all_of(&shades(&images), 0).unwrap_err().to_string();
    assert!(error.contains("image 1 is 1 × 2, but in the same batch image 0 is 2 × 1"), "{error}");
    let batch = all_of(&shades(&images).pad_batches(true), 0).unwrap();
    let mut values = vec![f32::NAN; 24];
    batch.write_pixels(&mut values).unwrap();
    assert_eq!(batch.shape(), [2, 3, 2, 2]);
    assert_eq!(values, [[1.0, 1.0, 0.0, 0.0].repeat(3), [1.0, 0.0, 1.0, 0.0].repeat(3)].concat());
}

#[test]
fn wide_images_form_a_group_so_that_no_batch_needs_padding() {
    let sizes = [(3, 2), (2, 3), (3, 2), (2, 3), (3, 2)].map(|(w, h)| (w, h, 0, Target::None));
    let dataset = shades(&sizes).group_by_aspect().unwrap();
    assert_eq!(dataset.groups().unwrap(), [1, 0, 1, 0, 1]);
    let loader = Loader::new(dataset, LoaderOptions::per_shard(2, 2, 0)).unwrap();
    assert_eq!(stream(&loader, 2, 2, 0..6).concat().len(), 12);
}

#[test]
fn a_broken_or_absurdly_thin_image_can_be_skipped_under_every_sampler() {
    for balanced in [false, true] {
        let files = [(png(3, 2, 0), 0), (png(3, 2, 0), 0), (Vec::new(), 1), (png(9000, 1, 0), 0)];
        let source = InMemory(
            files.map(|(file, class)| (Stored::Encoded(file), Target::Class(class))).into(),
        );
        let dataset =
            plain_dataset(Arc::new(source)).transform(transforms::Resize(200, Filter::Plain));
        let dataset = if balanced { dataset } else { dataset.group_by_aspect().unwrap() };
        let options = LoaderOptions::training(4, 0).balanced(balanced).on_error(OnError::Skip);
        assert_eq!(
            stream(&Loader::new(dataset, options).unwrap(), 1, 1, 0..1)[0][0].1.shape(),
            [4, 3, 200, 300]
        );
    }
}

#[test]
fn an_image_with_boxes_counts_for_its_rarest_class() {
    let with = |classes: &[u32]| {
        let boxes = classes.iter().map(|&class| BoundingBox::new([0.0, 0.0, 1.0, 1.0], class));
        (1, 1, 0, Target::Boxes(boxes.collect()))
    };
    let dataset = shades(&[with(&[0, 0]), with(&[0, 5]), with(&[])]);
    assert_eq!(dataset.classes().unwrap(), [0, 5, u32::MAX]);
}
