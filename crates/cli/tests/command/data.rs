//! `isotrain data`, and runs on data that is broken, cached, mixed or held out.

use std::fs;
use std::path::Path;
use std::process::Output;

use isotrain_testkit::{repository, test_data};
use serde_json::{Value, json};

use crate::job::{Job, isotrain, json_lines, only_error, photos, stderr};

fn on_data(task: &[&str], root: &Path, overrides: &[&str]) -> Output {
    let mut command = isotrain();
    command.args(task).arg(repository("recipes/image-folder.toml"));
    command.arg(format!("--set=data.root={}", root.display()));
    command.args(overrides.iter().flat_map(|text| ["--set", text])).output().unwrap()
}

fn eval(run: &Path, overrides: &[String]) -> Value {
    let output = isotrain().arg("eval").arg(run).arg("--json").args(overrides).output().unwrap();
    assert!(output.status.success(), "{}", stderr(&output));
    json_lines(&output.stdout).remove(0)
}

fn break_some(root: &Path) {
    let whole = fs::read(root.join("train/daisy/3.png")).unwrap();
    fs::write(root.join("train/daisy/3.png"), &whole[..whole.len() / 2]).unwrap();
    fs::write(root.join("train/daisy/0.png"), "").unwrap();
    fs::write(root.join("val/daisy/0.png"), "").unwrap();
}

#[test]
fn a_check_counts_classes_and_lists_every_problem() {
    let root = photos();
    let check = || on_data(&["data", "check", "--json"], root.path(), &["train.batch_size=8"]);
    // The validation pictures repeat the first seven of training.
    for class in ["daisy", "rose", "tulip é"] {
        (0..7).for_each(|n| {
            fs::remove_file(root.path().join(format!("train/{class}/{n}.png"))).unwrap()
        });
    }
    let clean = check();
    let report = json_lines(&clean.stdout).remove(0);
    assert_eq!(
        (clean.status.code(), &report["samples"], &report["problems"]),
        (Some(0), &json!(30), &json!([]))
    );
    assert_eq!(report["classes"], json!({"daisy": 10, "rose": 10, "tulip é": 10}));
    assert_eq!(report["val"]["classes"]["rose"], 7);

    fs::write(root.path().join("train/rose/7.png"), "").unwrap();
    fs::copy(root.path().join("train/rose/8.png"), root.path().join("val/daisy/x.png")).unwrap();
    let (broken, root) = (check(), root.path().display());
    let reason = format!("this is a duplicate of the training image {root}/train/rose/8.png");
    let problems = json!([
        {"path": format!("{root}/train/rose/7.png"), "reason": "the file is empty"},
        {"path": format!("{root}/val/daisy/x.png"), "reason": reason},
    ]);
    assert_eq!(
        (broken.status.code(), &json_lines(&broken.stdout)[0]["problems"]),
        (Some(1), &problems)
    );
}

#[test]
fn a_broken_image_stops_the_run_unless_it_is_skipped_and_then_the_bits_hold() {
    let root = photos();
    break_some(root.path());
    let usual = ["train.epochs=2", "train.batch_size=10", "train.shards=3"];
    let error = Job::resnet(root.path(), 2, &usual).fail(1);
    assert!(
        error.contains("train/daisy/0.png: the file is empty") && error.contains("on_error"),
        "{error}"
    );

    let skipping = |nproc, more: &[&str]| {
        Job::resnet(root.path(), nproc, &[&usual[..], &["data.on_error=skip"], more].concat())
            .succeed()
    };
    let (alone, spread) = (skipping(1, &["data.workers=0"]), skipping(3, &["data.cache=100 kB"]));
    assert!(alone.read("model.safetensors") == spread.read("model.safetensors"));
    assert_eq!(alone.log_without_timings(), spread.log_without_timings());
    assert_eq!(alone.read("unreadable.jsonl"), spread.read("unreadable.jsonl"));
    assert_eq!(json_lines(&spread.read("unreadable.jsonl")).len(), 3);
    let log = spread.log();
    assert!(log[0]["unreadable"].as_u64() >= Some(2), "{}", log[0]);
    let scored = eval(&spread.runs()[0], &[]);
    for line in [log.last().unwrap(), &scored] {
        assert_eq!((&line["count"], &line["unreadable"]), (&json!(20), &json!(1)));
    }
    // Mistakes are numbered as in the data, whose first image was left out.
    let details: Value = serde_json::from_slice(&spread.read("validation.json")).unwrap();
    let mistakes = details["mistakes"].as_array().unwrap();
    assert!(!mistakes.is_empty());
    assert_eq!(details["mistakes"], scored["mistakes"]);
    for mistake in mistakes {
        let index = mistake["index"].as_u64().unwrap();
        let class = ["daisy", "rose", "tulip é"][index as usize / 7];
        assert!(mistake["label"] == class && mistake["prediction"] != class, "{mistake}");
        assert!(mistake["path"].as_str().unwrap().ends_with(&format!("{class}/{}.png", index % 7)));
    }
}

#[test]
fn every_sampler_and_augmentation_keeps_the_bits_with_and_without_the_cache() {
    let root = photos();
    let crops = r#"data.train_transforms=[{type="rand_augment"}, {type="color_jitter", hue=0.1},
        {type="random_resized_crop"}, {type="random_erasing", noise=true}, {type="mixup"}, {type="cutmix"}]"#;
    let scales =
        r#"data.train_transforms=[{type="keep_ratio_resize", scales=[[64, 32], [64, 40]]}]"#;
    for (sampler, transforms) in [("data.sampler=balanced", crops), ("data.sampler=group", scales)]
    {
        let weights = |nproc, more: &str| {
            let overrides = [
                "train.steps=5",
                "train.batch_size=12",
                "train.shards=3",
                sampler,
                transforms,
                more,
            ];
            Job::resnet(root.path(), nproc, &overrides).succeed().read("model.safetensors")
        };
        assert!(weights(1, "data.workers=3") == weights(2, "data.cache=true"), "{sampler}");
    }
}

#[test]
fn bare_class_folders_are_validated_on_held_out_images_and_other_data_is_scored_whole() {
    let root = photos();
    let job = Job::resnet(&root.path().join("train"), 1, &["train.steps=1", "train.batch_size=8"])
        .succeed();
    assert_eq!(job.log().last().unwrap()["count"], 3);
    let count_on = |folder: &str| {
        eval(&job.runs()[0], &[format!("--set=data.root={}", root.path().join(folder).display())])["count"].clone()
    };
    fs::remove_dir_all(root.path().join("val/daisy")).unwrap();
    assert_eq!([count_on("train"), count_on("val")], [3, 14]);
    fs::rename(root.path().join("train"), root.path().join("moved")).unwrap();
    assert_eq!(count_on("moved"), 3);
}

#[test]
fn a_preview_shows_the_models_pixels_and_a_box_where_its_object_is() {
    let root = tempfile::tempdir().unwrap();
    let object =
        |x: u32, y: u32| image::Rgb(if x < 60 && y >= 100 { [0, 0, 250] } else { [90; 3] });
    image::RgbImage::from_fn(200, 160, object).save(root.path().join("a.png")).unwrap();
    let coco = json!({
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": 1, "name": "猫"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [0, 100, 60, 60]}],
    });
    fs::write(root.path().join("instances.json"), coco.to_string()).unwrap();
    let out = root.path().join("batch.png");
    let flipped = [r#"data.train_transforms=[{type="flip", probability=1}, {type="pad"}]"#];
    let output =
        on_data(&["data", "preview", "--out", out.to_str().unwrap()], root.path(), &flipped);
    assert!(
        output.stdout.starts_with(" 1  shard 0  200 × 160  1 box(es)".as_bytes()),
        "{output:?}"
    );
    let sheet = image::open(out).unwrap().into_rgb8();
    let at = |x: u32, y: u32| sheet.get_pixel(8 + x, 8 + y).0;
    assert_eq!([at(30, 130), at(170, 130), at(140, 130)], [[90; 3], [0, 0, 250], [230, 159, 0]]);

    let error = Job::resnet(root.path(), 1, &[]).fail(2);
    assert!(error.ends_with("for boxes, `model.name` must be centernet"));
    let refused = on_data(&["data", "preview", "--out", "recipe.toml"], root.path(), &[]);
    assert!(only_error(&refused).starts_with("--out must end in .png"));
}

#[test]
fn the_loaders_benchmark_fills_the_cache_first() {
    let overrides = ["data.size=32", "train.batch_size=10", "data.cache=1 MB"];
    let output =
        on_data(&["bench", "loader", "--seconds=1", "--json"], photos().path(), &overrides);
    let line = json_lines(&output.stdout).remove(0);
    assert!(line["samples_per_s"].as_f64() > Some(0.0) && line["cached"] == 30, "{line}");
}

#[test]
#[ignore = "needs ISOTRAIN_TEST_DATA"]
fn real_sets_check_clean_with_test_data() {
    for (recipe, folder, samples) in [
        ("image-folder", "flowers", 300),
        ("detection", "coco", 26),
        ("text-recognition", "words", 10),
    ] {
        let root = format!("--set=data.root={}", test_data(folder).display());
        let output = isotrain()
            .args(["data", "check", "--json", recipe, &root, "--set=train.batch_size=8"])
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        assert_eq!(json_lines(&output.stdout)[0]["samples"], samples);
    }
}
