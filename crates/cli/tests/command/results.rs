//! `eval`, `predict` and `report`.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use isotrain_testkit::test_data;
use serde_json::Value;
use tempfile::TempDir;

use crate::job::{Job, isotrain, json_lines, only_error, photos, stderr};

const HOSTILE: &str = "=<img src=x onerror=alert(1)>, \"<!--";

fn stdout(command: &str, run: &Path, args: &[&dyn AsRef<OsStr>]) -> Vec<u8> {
    let output = isotrain().arg(command).arg(run).args(args).output().unwrap();
    assert!(output.status.success(), "{}", stderr(&output));
    output.stdout
}

/// LeNet on photos, one of whose classes has a name that is a formula and markup.
fn small_run() -> (Job, PathBuf, TempDir) {
    let photos = photos();
    for split in ["train", "val"] {
        fs::rename(photos.path().join(split).join("rose"), photos.path().join(split).join(HOSTILE))
            .unwrap();
    }
    let recipe = [
        "model.name=lenet",
        "train.batch_size=10",
        "train.shards=4",
        "train.epochs=4",
        "train.ema_decay=0.9",
        "val.top_k=[2]",
    ];
    let job = Job::resnet(photos.path(), 2, &recipe).succeed();
    let run = job.runs().remove(0);
    (job, run, photos)
}

#[test]
fn eval_repeats_the_logged_validation_on_any_rank_count() {
    let (job, run, _photos) = small_run();
    let eval = |weights: &dyn AsRef<OsStr>, nproc: &str| {
        json_lines(&stdout("eval", &run, &[&"--json", &"--weights", weights, &"--nproc", &nproc]))
            .remove(0)
    };
    let scores = |line: &Value| {
        ["count", "loss", "accuracy", "top2", "precision", "recall"]
            .map(|key| line[key].as_f64().unwrap())
    };
    let validations: Vec<_> = job
        .log()
        .into_iter()
        .filter(|line| line["mode"] == "val")
        .map(|line| scores(&line))
        .collect();
    assert_eq!(validations[3][0], 21.0);
    for nproc in ["1", "2", "4"] {
        assert_eq!(scores(&eval(&"last", nproc)), validations[3]);
    }
    assert_eq!(scores(&eval(&run.join("checkpoints/step-00000009"), "2")), validations[2]);
    let best = validations.iter().rev().max_by(|a, b| a[2].total_cmp(&b[2])).unwrap();
    assert_eq!(scores(&eval(&"best", "1")), *best);
    assert_eq!(eval(&"ema", "1"), eval(&run.join("model-ema.safetensors"), "1"));
    assert_ne!(scores(&eval(&"ema", "1")), validations[3]);
}

#[test]
fn predict_agrees_with_eval_and_needs_no_training_data() {
    let (_job, run, photos) = small_run();
    let evaluation = json_lines(&stdout("eval", &run, &[&"--json"])).remove(0);
    let elsewhere = tempfile::tempdir().unwrap();
    let images = elsewhere.path().join("val");
    fs::rename(photos.path().join("val"), &images).unwrap();
    drop(photos);

    let lines = json_lines(&stdout("predict", &run, &[&images, &"--json", &"--top-k=9"]));
    let classes: Vec<String> =
        serde_json::from_slice(&fs::read(run.join("classes.json")).unwrap()).unwrap();
    let mut confusion = [[0; 3]; 3];
    for (index, line) in lines.iter().enumerate() {
        confusion[index / 7][classes.iter().position(|class| line["label"] == **class).unwrap()] +=
            1;
        let total: f64 = line["top_k"]
            .as_array()
            .unwrap()
            .iter()
            .map(|guess| guess["score"].as_f64().unwrap())
            .sum();
        assert!((total - 1.0).abs() < 1e-9 && line["score"] == line["top_k"][0]["score"]);
    }
    assert_eq!(serde_json::json!(confusion), evaluation["confusion"]);

    let table = stdout("predict", &run, &[&images.join("daisy/0.png"), &"--csv", &"--top-k=3"]);
    let row = csv::Reader::from_reader(&table[..]).into_records().next().unwrap().unwrap();
    assert!(row.len() == 7 && row.iter().any(|cell| cell == format!("'{HOSTILE}")), "{row:?}");

    let output = isotrain()
        .arg("predict")
        .arg(&run)
        .arg("missing.png")
        .arg(images.join("daisy"))
        .output()
        .unwrap();
    assert_eq!(
        (output.status.code(), output.stdout.iter().filter(|&&byte| byte == b'\n').count()),
        (Some(1), 7)
    );
    assert!(stderr(&output).contains("missing.png") && only_error(&output).starts_with("1 of 8"));
}

pub fn report(run: &Path, out: &Path) -> Value {
    stdout("report", run, &[&"--out", &out]);
    let page = fs::read_to_string(out).unwrap();
    let data =
        page.split_once("type=\"application/json\">").unwrap().1.split_once("</script>").unwrap().0;
    assert!(!data.contains('<'));
    serde_json::from_str::<Value>(data).unwrap()[0].take()
}

#[test]
fn the_report_holds_the_curves_and_the_mistakes() {
    let (job, run, _photos) = small_run();
    let data = report(&run, &job.path("report.html"));
    assert_eq!(
        data["log"]["curves"]["accuracy"]["val"][3],
        serde_json::json!([12.0, job.log().pop().unwrap()["accuracy"]])
    );
    assert_eq!(data["details"]["classes"][0]["name"], HOSTILE);
    assert_eq!(
        data["images"].as_array().unwrap().len(),
        data["details"]["mistakes"].as_array().unwrap().len()
    );

    let output = isotrain()
        .arg("report")
        .arg(&run)
        .arg("--out")
        .arg(run.join("log.jsonl"))
        .output()
        .unwrap();
    assert!(only_error(&output).contains("is not an .html file"));
}

/// What a browser makes of the job's `report.html`.
fn drawn(job: &Job) -> String {
    let mut browser = Command::new("chromium");
    browser.args([
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--dump-dom",
    ]);
    browser.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
    let output = browser
        .arg(format!("--user-data-dir={}", job.path("profile").display()))
        .arg(job.path("report.html"))
        .output()
        .unwrap();
    let page = String::from_utf8(output.stdout).unwrap();
    page.split_once("<main>").unwrap().1.split_once("</main>").unwrap().0.into()
}

#[test]
#[ignore = "needs Chromium"]
fn the_report_has_a_detectors_boxes_and_map_beside_mmcvs_with_chromium() {
    let job = Job::new("detection", 1, &["train.steps=1", "train.batch_size=4", "data.size=32"])
        .succeed();
    fs::write(
        job.path("mmcv.json"),
        r#"{"mode": "val", "epoch": 1, "iter": 4, "bbox_mAP": 0.375}"#,
    )
    .unwrap();
    assert!(job.then("report", &["mmcv.json", "--out=report.html"]).status.success());
    let drawn = drawn(&job);
    for expected in [
        "<th>Best mAP</th>",
        "<td>0.375</td>",
        "<rect class=\"truth\"",
        "<image href=\"data:image/png",
    ] {
        assert!(drawn.contains(expected), "{expected}");
    }
}

#[test]
#[ignore = "needs Chromium"]
fn the_report_draws_itself_and_names_stay_text_with_chromium() {
    let (job, run, _photos) = small_run();
    report(&run, &job.path("report.html"));
    let drawn = drawn(&job);
    for expected in [
        "<polyline",
        "Confusion matrix",
        "Worst mistakes",
        "rank 1",
        "<th>=&lt;img src=x onerror=alert(1)&gt;",
    ] {
        assert!(drawn.contains(expected), "{expected}");
    }
    assert!(!drawn.contains("NaN") && !drawn.contains("undefined"));
}

#[test]
#[ignore = "needs ISOTRAIN_TEST_DATA"]
fn a_real_mmcv_log_is_read_with_test_data() {
    let folder = tempfile::tempdir().unwrap();
    let log = test_data("checkpoints/mmcv-lenet5-mnist/20220619_180816.log.json");
    let curves = &report(&log, &folder.path().join("report.html"))["log"]["curves"];
    assert_eq!(curves["loss"]["train"][0], serde_json::json!([150.0, 1.21615]));
    assert_eq!(curves["loss"]["train"].as_array().unwrap().len(), 15);
    assert!((curves["accuracy"]["val"][0][1].as_f64().unwrap() - 0.9863).abs() < 1e-4);
}
