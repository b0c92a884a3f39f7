//! Object detection.

use std::fs;
use std::path::Path;

use isotrain_testkit::{oracle, test_data};
use serde_json::{Value, json};

use crate::job::{Job, generated, only_error, photos};

fn job(overrides: &[&str]) -> Job {
    Job::new("detection", 2, overrides)
}

fn read(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn assert_pycocotools_agrees(job: &Job, annotations: &Path, overrides: &[&str]) -> Value {
    let scored =
        job.json_of("eval", &[overrides, &["--coco-results=found.json"]].concat()).remove(0);
    assert!((0.01..0.99).contains(&scored["map"].as_f64().unwrap()), "{scored}");
    oracle("coco_scores.py", &[&annotations, &job.path("found.json"), &scored.to_string()]);
    scored
}

#[test]
fn shapes_are_found_scored_as_by_pycocotools_and_drawn() {
    let job = job(&["train.epochs=2"]).succeed();
    assert!(job.last("ap50") >= 0.5, "{}", job.last("ap50"));
    let (shapes, annotations) =
        (generated("shapes"), generated("shapes").join("instances_val.json"));
    assert_eq!(assert_pycocotools_agrees(&job, &annotations, &[])["map"], job.last("map"));
    assert!(fs::read(job.path("found.json")).unwrap() == job.read("detections.json"));
    let page = crate::results::report(&job.runs()[0], &job.path("report.html"));
    let (examples, images) = (page["details"]["examples"].as_array().unwrap(), &page["images"]);
    assert!(
        examples.len() == 12 && images[11]["url"].as_str().unwrap().starts_with("data:image/png")
    );
    assert!(examples.iter().any(|example| example["boxes"][0]["score"].as_f64() >= Some(0.3)));

    // Other ids in another order, crowds, doubled boxes and wrong classes, at another scale.
    let mut coco = read(&annotations);
    let renumber = |id: &mut Value| *id = (90_000 - 7 * id.as_i64().unwrap()).into();
    for list in ["images", "categories"] {
        coco[list].as_array_mut().unwrap().iter_mut().for_each(|entry| renumber(&mut entry["id"]));
    }
    let boxes = coco["annotations"].as_array_mut().unwrap();
    boxes.extend(Vec::from_iter(boxes.iter().step_by(6).cloned()));
    for (number, found) in (1..).zip(boxes) {
        found["id"] = number.into();
        match number % 5 {
            0 => (found["iscrowd"], found["bbox"]) = (1.into(), json!([0, 0, 64, 64])),
            1 => found["category_id"] = 2.into(),
            _ => {}
        }
        ["image_id", "category_id"].iter().for_each(|key| renumber(&mut found[key]));
    }
    fs::write(job.path("odd.json"), coco.to_string()).unwrap();
    let images = format!("--set=data.images={}", shapes.display());
    let other = ["--set=data.root=odd.json", &images, "--set=data.size=160"];
    let scored = assert_pycocotools_agrees(&job, &job.path("odd.json"), &other);
    assert!(scored["ap50"].as_f64() > Some(0.3), "boxes are not mapped back: {scored}");
    let refused = job.then("eval", &["--coco-results=odd.json"]);
    assert_eq!(only_error(&refused), "odd.json exists, and holds something other than results");

    let image = shapes.join("val/02001.png");
    let args = [image.to_str().unwrap(), image.to_str().unwrap(), "--min-score=0", "--draw=drawn"];
    let predicted = &job.json_of("predict", &args)[0];
    let validated = read(&job.runs()[0].join("detections.json"));
    let validated = validated.as_array().unwrap().iter().filter(|found| found["image_id"] == 2002);
    let boxes = predicted["boxes"].as_array().unwrap();
    assert!(boxes.iter().map(|found| &found["bbox"]).eq(validated.map(|found| &found["bbox"])));
    assert_eq!(predicted["label"], boxes[0]["label"]);
    let drawn = image::open(job.path("drawn/02001-2.boxes.png")).unwrap().into_rgb8();
    let [left, top, width, height] =
        [0, 1, 2, 3].map(|at| 5.0 * boxes[0]["bbox"][at].as_f64().unwrap());
    let edge = drawn.get_pixel((left + width / 2.0) as u32, (top + height).round() as u32 - 1);
    assert!([[230, 159, 0], [86, 180, 233], [0, 158, 115]].contains(&edge.0), "{edge:?}");
}

#[test]
fn the_loss_is_over_all_shards_boxes_and_so_that_of_one_whole_batch() {
    let losses = |shards: usize| {
        let overrides = [
            &format!("train.shards={shards}"),
            "train.batch_size=4",
            "train.steps=6",
            "log.every_steps=1",
            "model.sync_batch_norm=true",
            "optimizer.name=sgd",
            "data.sampler=shuffle",
            "data.train_transforms=[{ type = \"stretch\" }]",
        ];
        let log = Job::new("detection", shards, &overrides).succeed().log();
        Vec::from_iter(log.iter().map(|line| line["loss"].as_f64().unwrap()))
    };
    // With an image a shard, some shards have no box.
    for (whole, sharded) in losses(1).into_iter().zip(losses(4)) {
        assert!((whole - sharded).abs() < 1e-3 * whole, "{whole} and {sharded}");
    }
}

#[test]
#[ignore = "needs ISOTRAIN_TEST_DATA"]
fn real_photos_are_trained_on_and_scored_as_by_pycocotools_with_test_data() {
    let [root, val] =
        ["root", "val_root"].map(|key| format!("data.{key}={}", test_data("coco").display()));
    let job =
        job(&[&root, &val, "train.epochs=40", "val.every_epochs=40", "data.cache=true"]).succeed();
    assert_eq!(
        assert_pycocotools_agrees(&job, &test_data("coco/instances.json"), &[])["count"],
        26
    );
}

#[test]
fn data_without_boxes_is_refused_with_the_model_that_would_take_it() {
    let root = photos();
    let message = job(&[&format!("data.root={}", root.path().display())]).fail(2);
    assert!(
        message.ends_with("hint: for classes, `model.name` must be a classifier, such as resnet18"),
        "{message}"
    );
    let empty = root.path().join("empty.json");
    let coco = json!({"images": [{"id": 1, "file_name": "train/rose/0.png"}], "categories": [{"id": 1, "name": "a"}]});
    fs::write(&empty, coco.to_string()).unwrap();
    assert!(
        job(&[&format!("data.root={}", empty.display()), "data.format=coco"])
            .fail(2)
            .ends_with("no training image has a box")
    );
    let message = job(&["model.name=resnet18"]).fail(2);
    assert!(message.ends_with("hint: for boxes, `model.name` must be centernet"), "{message}");
}
