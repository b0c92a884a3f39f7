//! The transforms, against torchvision, Pillow, OpenCV and the expected values.

use std::ffi::OsStr;
use std::path::PathBuf;

use isotrain_data::SampleKey;
use isotrain_data::images::transforms::*;
use isotrain_data::images::*;
use isotrain_testkit::{oracle, repository, test_data};
use proptest::prelude::*;
use serde_json::Value;

use crate::common::{gaps, json_lines, raw_image, seeded, training_key};

fn blank(width: usize, height: usize, key: SampleKey) -> Sample {
    Sample::new(key, Image::filled(width, height, 3, [9; 3]).unwrap(), Target::None)
}

fn apply(transform: &dyn Transform, mut sample: Sample) -> Sample {
    let mut rng = sample.key.rng();
    transform.apply(&mut sample, &mut rng).unwrap();
    sample
}

/// Does what the oracle did, and returns by how much of 255 a byte may differ.
fn perform(case: &Value, sample: &mut Sample) -> u8 {
    let number = |at: usize| case["args"][at].as_f64().unwrap();
    let size = || [number(0) as usize, number(1) as usize];
    let window = Window { left: -3, top: 2, width: 30, height: 25 };
    let (transform, tolerance): (Box<dyn Transform>, _) = match case["name"].as_str().unwrap() {
        "resize" => (Box::new(Resize(48, Filter::Antialiased)), 2),
        "stretch" => (Box::new(Stretch(size(), Filter::Antialiased)), 2),
        "opencv_stretch" => (Box::new(Stretch(size(), Filter::Plain)), 2),
        "opencv_keep_ratio" => (Box::new(KeepRatioResize::new(vec![size()])), 2),
        "opencv_text_line" => {
            let scale = LineScale { height: 32, min_width: Some(48), max_width: Some(160) };
            (Box::new(TextLine::new(vec![scale]).pad_value(7)), 2)
        }
        "center_crop" => (Box::new(CenterCrop(38)), 0),
        "crop" => (Box::new(move |sample: &mut Sample, _: &mut _| sample.crop(window, [0; 3])), 0),
        "pad" => (Box::new(Pad::to_multiple(32).size([70, 1]).fill([114; 3])), 0),
        "flip" => (Box::new(Flip(1.0)), 0),
        "vertical_flip" => (Box::new(VerticalFlip(1.0)), 0),
        "hue" => {
            Adjust::Hue(number(0)).change(&mut sample.image);
            return 1;
        }
        name => {
            let operation = Augmentation::ALL.iter().find(|known| format!("{known:?}") == name);
            operation.unwrap().apply(sample, number(0));
            return if ["Brightness", "Color", "Contrast", "Sharpness"].contains(&name) {
                1
            } else {
                0
            };
        }
    };
    *sample = apply(&*transform, sample.clone());
    tolerance
}

fn compare_with_oracles(images: &[PathBuf]) -> tempfile::TempDir {
    let out = tempfile::tempdir().unwrap();
    let folder = out.path();
    let mut args: Vec<&dyn AsRef<OsStr>> = vec![&folder];
    args.extend(images.iter().map(|path| path as &dyn AsRef<OsStr>));
    oracle("transforms.py", &args);
    let (cases, mut wrong) = (json_lines(folder.join("cases.jsonl")), Vec::new());
    assert!(cases.len() > 200);
    for case in cases {
        let file = |key: &str| raw_image(folder.join(case[key].as_str().unwrap()));
        let edges = |key: &str| serde_json::from_value::<Vec<[f32; 4]>>(case[key].clone()).ok();
        let boxes =
            edges("boxes_before").unwrap().into_iter().map(|edges| BoundingBox::new(edges, 0));
        let mut sample =
            Sample::new(SampleKey::new(0), file("before"), Target::Boxes(boxes.collect()));
        let tolerance = perform(&case, &mut sample);
        let gaps = gaps(&sample.image, &file("after"));
        let beyond = gaps.iter().filter(|&&gap| gap > tolerance).count() as f64 / gaps.len() as f64;
        // Where a point falls between two pixels, Pillow's fixed-point numbers may take the other.
        let name = case["name"].as_str().unwrap();
        let allowed = if name == "Rotate" || name.starts_with("Shear") { 0.01 } else { 0.0 };
        if beyond > allowed {
            wrong.push(format!(
                "{case}: {beyond} of the bytes are off, by up to {:?}",
                gaps.iter().max()
            ));
        }
        if let Some(theirs) = edges("boxes_after") {
            let ours: Vec<_> = sample.target.boxes().iter().map(|found| found.edges).collect();
            let mut pairs = ours.iter().flatten().zip(theirs.iter().flatten());
            if ours.len() != theirs.len() || pairs.any(|(a, b)| (a - b).abs() > 1e-2) {
                wrong.push(format!("{case}: the boxes are {ours:?}"));
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    out
}

#[test]
fn pixels_boxes_and_draws_match_the_oracles() {
    let out = compare_with_oracles(&[]);
    for case in json_lines(out.path().join("draws.jsonl")) {
        let [width, height] = serde_json::from_value(case["size"].clone()).unwrap();
        let draw = |position| -> Vec<f64> {
            let sample = blank(width, height, training_key(position, 0));
            let window = |transform: &dyn Transform| {
                let sample = apply(transform, sample.clone());
                let [w, h] = sample.image.size().map(|side| side as f32);
                sample.mapping.inverse().edges([0.0, 0.0, w, h]).map(f64::from).to_vec()
            };
            let shades = |transform: &dyn Transform| {
                let image = apply(transform, sample.clone()).image;
                vec![
                    image.pixels().iter().map(|&byte| f64::from(byte)).sum::<f64>()
                        / image.pixels().len() as f64,
                ]
            };
            match case["name"].as_str().unwrap() {
                "random_resized_crop" => window(&RandomResizedCrop::new(4)),
                "random_crop" => window(&RandomCrop::new(16).padding(4)),
                "random_erasing" => shades(&RandomErasing::default().fill(Some([255; 3]))),
                "color_jitter" => shades(&ColorJitter::default().brightness(1.5)),
                "rand_augment" => shades(&RandAugment::default()),
                other => panic!("{other}"),
            }
        };
        crate::batches::assert_same_distribution(&case, (0..4000).map(draw).collect());
    }
}

#[test]
#[ignore = "needs ISOTRAIN_TEST_DATA"]
fn real_photos_match_the_oracles_with_test_data() {
    let some = |folder| find_images(&test_data(folder)).unwrap().into_iter().take(4);
    compare_with_oracles(&Vec::from_iter(some("flowers/val").chain(some("words"))));
}

#[test]
fn text_lines_have_the_expected_widths() {
    let cases = json_lines(repository("tests/expected/text-resize.jsonl"));
    assert_eq!(cases.len(), 66);
    for case in cases {
        let maybe = |key: &str| case[key].as_u64().map(|number| number as usize);
        let number = |key: &str| maybe(key).unwrap();
        let height = number("height");
        let scale =
            LineScale { height, min_width: maybe("min_width"), max_width: maybe("max_width") };
        let resize = TextLine::new(vec![scale]).width_divisor(number("width_divisor"));
        let line = apply(
            &resize,
            blank(number("source_width"), number("source_height"), SampleKey::new(0)),
        );
        assert_eq!(line.unpadded_size, [number("resized_width"), height], "{case}");
        assert_eq!(line.image.size(), [number("padded_width"), height], "{case}");
        assert!((line.valid_ratio - case["valid_ratio"].as_f64().unwrap()).abs() < 1e-12, "{case}");
    }
}

#[test]
fn a_text_line_is_never_empty_and_can_ignore_its_proportions() {
    let scale = LineScale { height: 32, min_width: None, max_width: None };
    let thin = || blank(1, 200, SampleKey::new(0));
    assert_eq!(apply(&TextLine::new(vec![scale]), thin()).image.size(), [16, 32]);
    let fixed = TextLine::new(vec![scale]).keep_aspect_ratio(false);
    assert!(fixed.apply(&mut thin(), &mut SampleKey::new(0).rng()).is_err());
    let fixed = fixed.scales(vec![LineScale { max_width: Some(100), ..scale }]);
    let line = apply(&fixed, thin());
    assert_eq!((line.unpadded_size, line.valid_ratio), ([100, 32], 1.0));
}

#[test]
fn a_shard_has_one_scale_and_validation_the_first() {
    let scales = [32, 48, 64].map(|height| LineScale { height, min_width: None, max_width: None });
    let by_shard = KeepRatioResize::new(vec![[99, 32], [48, 99], [99, 64]]);
    for transform in [&TextLine::new(scales.into()) as &dyn Transform, &by_shard] {
        let height = |key| apply(transform, blank(20, 20, key)).image.height();
        assert_eq!(
            [0, 1, 2, 3, 4].map(|shard| height(training_key(7, shard))),
            [32, 48, 64, 32, 48]
        );
        let mut key = training_key(7, 2);
        key.training = false;
        assert_eq!(height(key), 32);
    }
    let by_sample = by_shard.per_sample(true);
    let heights =
        (0..30).map(|at| apply(&by_sample, blank(20, 20, training_key(at, 0))).image.height());
    assert_eq!(std::collections::BTreeSet::from_iter(heights), [32, 48, 64].into());
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_box_stays_round_its_object(
        (left, top, width, height) in (0..40_isize, 0..30_isize, 12..40_usize, 12..30_usize),
        chosen in prop::collection::vec(0..9_usize, 1..4),
        position in 0..1000_usize,
    ) {
        let mut image = Image::filled(80, 60, 1, [0; 3])?;
        image.fill(Window { left, top, width, height }, [255; 3]);
        let edges = [left, top, left + width as isize, top + height as isize].map(|edge| edge as f32);
        let target = Target::Boxes(vec![BoundingBox::new(edges, 3)]);
        let mut sample = Sample::new(training_key(position, 0), image, target);
        let all: [&dyn Transform; 9] = [
            &Flip(0.5),
            &VerticalFlip(0.5),
            &Resize(50, Filter::Plain),
            &Stretch([70, 90], Filter::Antialiased),
            &KeepRatioResize::new(vec![[90, 70]]),
            &Pad::to_multiple(32),
            &CenterCrop(50),
            &RandomCrop::new(64).padding(8),
            &RandomResizedCrop::new(60).scale([0.5, 1.0]),
        ];
        let mut rng = sample.key.rng();
        chosen.iter().try_for_each(|&at| all[at].apply(&mut sample, &mut rng))?;

        let across = sample.image.width();
        let bright = sample.image.pixels().iter().enumerate().filter(|(_, shade)| **shade > 100);
        let (xs, ys): (Vec<_>, Vec<_>) = bright.map(|(at, _)| (at % across, at / across)).unzip();
        let span = |all: &[usize]| Some((*all.iter().min()? as f32, *all.iter().max()? as f32 + 1.0));
        match (span(&xs).zip(span(&ys)), sample.target.boxes()) {
            (Some(((left, right), (top, bottom))), [found]) => {
                let mut pairs = found.edges.into_iter().zip([left, top, right, bottom]);
                prop_assert!(found.class == 3 && pairs.all(|(a, b)| (a - b).abs() <= 1.5), "{found:?}");
            }
            (Some(((left, right), (top, bottom))), _) => prop_assert!((right - left).min(bottom - top) <= 2.0),
            (None, boxes) => prop_assert!(boxes.iter().all(|found| found.area() < 10.0), "{boxes:?}"),
        }
    }

    #[test]
    fn tiny_and_grey_images_pass_every_transform(width in 1..5_usize, height in 1..5_usize, grey: bool, position in 0..1000_usize) {
        let mut sample = blank(width, height, training_key(position, 0));
        sample.image = if grey { sample.image.into_grey() } else { sample.image };
        let jitter = ColorJitter::default().brightness(0.4).contrast(0.4).saturation(0.4).hue(0.5);
        let same_size: [&dyn Transform; 3] = [&RandAugment::default().operations(6).magnitude(30.0), &jitter, &RandomErasing::default()];
        for transform in same_size {
            prop_assert_eq!(apply(transform, sample.clone()).image.size(), [width, height]);
        }
        for transform in [&RandomResizedCrop::new(3) as &dyn Transform, &RandomCrop::new(3).padding(1), &CenterCrop(3)] {
            prop_assert_eq!(apply(transform, sample.clone()).image.size(), [3, 3]);
        }
    }
}
