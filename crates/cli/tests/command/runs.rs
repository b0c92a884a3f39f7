//! What a run learns, writes and refuses.

use std::fs;

use isotrain_testkit::test_data;

use crate::job::{Job, isotrain, photos};

fn last_validation(job: &Job) -> (f64, u64) {
    let line = job.log().pop().unwrap();
    assert_eq!(line["mode"], "val");
    (line["accuracy"].as_f64().unwrap(), line["count"].as_u64().unwrap())
}

#[test]
fn the_demo_learns_and_its_resolved_recipe_repeats_it() {
    let job = Job::lenet(2, &[]).succeed();
    let (accuracy, count) = last_validation(&job);
    assert!(accuracy > 0.7 && count == 1000, "{accuracy} on {count}");
    let first = &job.log()[0];
    assert_eq!(
        (&first["mode"], &first["step"], &first["epoch"], &first["lr"]),
        (&"train".into(), &23.into(), &1.into(), &0.05.into())
    );
    assert!(first["loss"].as_f64() > Some(0.0) && first["samples_per_s"].as_f64() > Some(0.0));
    let classes: Vec<String> = serde_json::from_slice(&job.read("classes.json")).unwrap();
    assert_eq!((classes.len(), classes[9].as_str()), (10, "Ankle boot"));

    let again = job.runs()[0].with_file_name("repeat");
    let output = isotrain()
        .arg("train")
        .arg(job.runs()[0].join("recipe.toml"))
        .arg("--out")
        .arg(&again)
        .output()
        .unwrap();
    let weights = again.join("model.safetensors");
    assert!(
        String::from_utf8(output.stdout)
            .unwrap()
            .ends_with(&format!("weights: {}\n", weights.display()))
    );
    assert!(fs::read(weights).unwrap() == job.read("model.safetensors"));
}

#[test]
#[ignore = "is for `make test-long`, and needs the full Fashion-MNIST"]
fn five_epochs_reach_88_percent_at_length() {
    let root = std::env::var("FASHION_MNIST").unwrap_or("/usr/share/datasets/fashion-mnist".into());
    let (accuracy, count) =
        last_validation(&Job::lenet(2, &[&format!("data.root={root}")]).succeed());
    assert!(accuracy >= 0.88 && count == 10_000, "{accuracy} on {count}");
}

#[test]
#[ignore = "is for `make test-long`, and needs ISOTRAIN_TEST_DATA"]
fn resnet18_learns_real_photos_at_length() {
    let job = Job::resnet(&test_data("flowers"), 2, &["train.epochs=10"]).succeed();
    let best = job
        .log()
        .iter()
        .filter(|line| line["mode"] == "val")
        .map(|line| line["accuracy"].as_f64().unwrap())
        .fold(0.0, f64::max);
    assert!(best > 0.4, "{best}, where guessing gives 0.2");
    assert_eq!(last_validation(&job).1, 60);
}

#[test]
fn two_jobs_run_side_by_side_with_default_options() {
    let mut job = Job::lenet(2, &["train.epochs=2"]);
    let children = [job.command.spawn().unwrap(), job.command.spawn().unwrap()];
    assert!(children.map(|child| child.wait_with_output().unwrap().status.success()) == [true; 2]);
    let weights: Vec<_> =
        job.runs().iter().map(|run| fs::read(run.join("model.safetensors")).unwrap()).collect();
    assert!(weights.len() == 2 && weights[0] == weights[1]);
}

#[test]
fn files_that_are_not_a_runs_are_left_alone() {
    for name in ["model.safetensors", "log.jsonl", "recipe.toml"] {
        let mut job = Job::lenet(2, &["train.steps=1"]);
        fs::write(job.path(name), "mine").unwrap();
        job.command.args(["--out", "."]);
        assert!(job.fail(2).contains(name));
        assert_eq!(job.path("").read_dir().unwrap().count(), 1);
        assert_eq!(fs::read(job.path(name)).unwrap(), b"mine");
    }
}

#[test]
fn a_run_folder_inside_the_data_is_refused() {
    let photos = photos();
    let mut job = Job::resnet(&photos.path().join("train"), 1, &[]);
    job.command.current_dir(photos.path().join("train"));
    assert!(
        job.fail(2).contains("is inside `data.root`") && !photos.path().join("train/runs").exists()
    );
}

#[test]
fn mistakes_in_the_recipe_exit_with_2_and_leave_nothing() {
    for (nproc, overrides, expected) in [
        (
            2,
            "train.epoch=1",
            "fashion-mnist.toml, --set train.epoch=1: unknown key `train.epoch`\nhint: the nearest valid key is `train.epochs`",
        ),
        (3, "train.shards=2", "3 ranks are too many for 2 shards"),
        (
            2,
            "train.batch_size=3001",
            "3000 samples, fewer than one batch of 3001\nhint: lower train.batch_size",
        ),
        (2, "data.mean=[0, 0, 0]", "mean has 3 values, but the images have 1 channel"),
        (1, "data.classes=['a']", "`data.classes` has 1 names, but the data has 10 classes"),
    ] {
        let mut job = Job::lenet(nproc, &[overrides]);
        let message = job.fail(2);
        assert!(message.contains(expected), "{message}");
        assert!(job.runs().is_empty());
    }
}

#[test]
fn a_shard_too_small_for_batch_norm_says_which_key_to_change() {
    let photos = photos();
    let mut job = Job::resnet(photos.path(), 2, &["train.batch_size=3", "train.steps=1"]);
    job.command.args(["--out", "run"]);
    let message = job.fail(2);
    assert!(
        message.contains("shard 1 has one sample") && message.contains("train.batch_size"),
        "{message}"
    );
    job.command.arg("--set=train.batch_size=4");
    job.succeed();
}

#[test]
fn a_broken_image_ends_the_job_and_is_named() {
    let photos = photos();
    fs::write(photos.path().join("train/rose/7.png"), "not a picture").unwrap();
    let message = Job::resnet(photos.path(), 2, &["train.batch_size=30"]).fail(1);
    assert!(
        message
            .contains("train/rose/7.png: this is not a JPEG, PNG, GIF, TIFF, WebP or BMP image\n"),
        "{message}"
    );
}

#[test]
fn a_run_that_only_skips_is_ended() {
    let message = Job::lenet(1, &["optimizer.lr=1e30", "train.on_non_finite=skip"]).fail(1);
    assert!(message.contains("after 30 skips in a row"), "{message}");
}

#[test]
fn a_diverged_run_stops_and_saves_no_weights() {
    for (steps, expected) in [
        ("train.steps=9", "step 2: the loss is NaN in shard 0, on samples ["),
        ("train.steps=1", "the validation loss after step 1 is NaN"),
    ] {
        let mut job = Job::lenet(2, &["optimizer.lr=1e30", steps]);
        let message = job.fail(1);
        assert!(message.contains(expected), "{message}");
        assert!(
            ["model.safetensors", "checkpoints"]
                .iter()
                .all(|name| !job.runs()[0].join(name).exists())
        );
    }
}
