//! Runs that start from weights, and their exports.

use std::ffi::OsStr;
use std::fs;
use std::process::Output;

use isotrain::files::load_tensors;
use isotrain_testkit::oracle;
use serde_json::{Value, json};

use crate::job::{Job, isotrain, json_lines, only_error, photos, stderr};

const SHORT: [&str; 2] = ["train.steps=2", "train.batch_size=8"];

fn run(args: &[&dyn AsRef<OsStr>]) -> Output {
    isotrain().args(args).output().unwrap()
}

fn succeed(args: &[&dyn AsRef<OsStr>]) -> Vec<u8> {
    let output = run(args);
    assert!(output.status.success(), "{}", stderr(&output));
    output.stdout
}

#[test]
fn a_head_follows_its_class_names_from_a_run_or_an_export_on_any_rank_count() {
    let root = photos();
    let first = Job::resnet(root.path(), 1, &SHORT).succeed();
    let (source, pth) = (&first.runs()[0], first.path("net.pth"));
    succeed(&[&"export", source, &"--format=mmcv", &"--out", &pth]);
    assert!(
        only_error(&run(&[&"export", source, &"--format=mmcv", &"--out", &pth]))
            .contains("net.pth exists")
    );
    oracle("torch_files.py", &[&"same", &pth, &source.join("model.safetensors")]);
    let listed = json_lines(&succeed(&[&"weights", &"inspect", &pth, &"--json"])).remove(0);
    assert_eq!(listed["tensors"]["fc.weight"], json!({"shape": [3, 512], "dtype": "float32"}));
    assert_eq!(listed["meta"]["CLASSES"], json!(["daisy", "rose", "tulip é"]));
    let converted = first.path("net.safetensors");
    succeed(&[&"weights", &"convert", &pth, &converted]);

    // Now `rose` is the first class and not the second.
    for split in ["train", "val"] {
        fs::rename(root.path().join(split).join("daisy"), root.path().join(split).join("violet"))
            .unwrap();
    }
    let start_from = |weights: &std::path::Path, nproc, more: &str| {
        let weights = format!("model.weights={}", weights.display());
        Job::resnet(
            root.path(),
            nproc,
            &[SHORT[0], SHORT[1], "optimizer.lr=0", "train.ema_decay=0.5", &weights, more],
        )
    };
    let mut jobs = [
        start_from(source, 1, "seed=0"),
        start_from(&pth, 2, "seed=0"),
        start_from(&converted, 2, "load.strict=true"),
    ];
    for job in &mut jobs {
        assert!(job.messages().contains("120 matched, 2 class-mapped (2 of 3 classes)"));
    }
    assert!(
        jobs.iter().all(|job| job.read("model.safetensors") == jobs[0].read("model.safetensors"))
    );
    let [old, new] =
        [source.join("model.safetensors"), jobs[1].runs()[0].join("model-ema.safetensors")]
            .map(|path| load_tensors(&path).unwrap());
    assert!(
        new["conv1.weight"] == old["conv1.weight"]
            && new["fc.weight"].narrow(0, 0, 2) == old["fc.weight"].narrow(0, 1, 2)
    );

    let mut wrong = start_from(&pth, 2, "model.name=resnet34");
    wrong.command.arg("--set=load.strict=true");
    assert!(wrong.fail(2).contains("do not fit strictly") && wrong.runs().is_empty());

    fs::remove_file(&pth).unwrap();
    jobs[1].command.arg("--set=train.steps=3");
    assert!(jobs[1].messages().contains("from step 2 of 3"), "a resume needs no starting weights");
}

#[test]
fn exports_predict_the_same_in_timm_and_onnxruntime() {
    let root = photos();
    let images = ["daisy/0.png", "rose/3.png", "tulip é/6.png"]
        .map(|name| root.path().join("val").join(name));
    for model in ["model.name=resnet18", "model.name=vit_tiny_patch16_224"] {
        let job = Job::resnet(root.path(), 2, &[SHORT[0], SHORT[1], "optimizer.lr=1e-3", model])
            .succeed();
        let (source, out) = (&job.runs()[0], job.path("exported"));
        succeed(&[&"export", source, &"--format=timm", &"--out", &out]);
        let [first, second, third] = &images;
        oracle("timm_models.py", &[&"exported", &out, first, second, third]);
        let theirs: Value =
            serde_json::from_slice(&fs::read(job.path("predictions.json")).unwrap()).unwrap();
        let ours = json_lines(&succeed(&[
            &"predict",
            source,
            &"--json",
            &"--top-k=3",
            first,
            second,
            third,
        ]));
        assert_eq!(ours.len(), 3);
        for (at, line) in ours.iter().enumerate() {
            for guess in line["top_k"].as_array().unwrap() {
                let their_score = theirs[at][guess["label"].as_str().unwrap()].as_f64().unwrap();
                // Resizing differs by up to 2 of 255.
                assert!(
                    (guess["score"].as_f64().unwrap() - their_score).abs() < 2e-3,
                    "{line} and {theirs}"
                );
            }
        }
    }
}

#[test]
fn a_vit_trains_to_the_same_bits_from_weights_of_another_size() {
    let (root, vit) = (photos(), "model.name=vit_tiny_patch16_224");
    let first = Job::resnet(root.path(), 1, &[SHORT[0], SHORT[1], vit]).succeed();
    let weights = format!("model.weights={}", first.runs()[0].display());
    let [alone, spread] = [1, 2].map(|nproc| {
        let mut job = Job::resnet(
            root.path(),
            nproc,
            &[SHORT[0], SHORT[1], vit, "data.size=48", "load.strict=true", &weights],
        );
        assert!(job.messages().contains("pos_embed  [1, 10, 192]  [1, 5, 192]"));
        job.read("model.safetensors")
    });
    assert!(alone == spread);
}

#[test]
fn a_head_that_shares_no_class_with_the_file_starts_from_the_probe_too() {
    let root = photos();
    let first = Job::resnet(root.path(), 1, &SHORT).succeed();
    for split in ["train", "val"].map(|split| root.path().join(split)) {
        for class in ["rose", "daisy", "tulip é"] {
            fs::rename(split.join(class), split.join(format!("wild {class}"))).unwrap();
        }
    }
    let start = format!("model.weights={}", first.runs()[0].display());
    let keys = [&SHORT[..], &["model.probe_head=true", &start]].concat();
    let messages = Job::resnet(root.path(), 1, &keys).messages();
    assert!(messages.contains("the head starts from a linear probe on"), "{messages}");
}

#[test]
fn a_new_head_starts_from_the_linear_probe_on_any_rank_count() {
    let root = photos();
    let first = Job::resnet(root.path(), 1, &SHORT).succeed();
    let weights = first.runs()[0].join("model.safetensors");
    let start = format!("model.weights={}", weights.display());
    let [mut one, mut two] = [1, 2].map(|nproc| {
        let keys = ["model.probe_head=true", "model.freeze_statistics=true", "optimizer.lr=0"];
        let keys = [&SHORT[..], &keys, &[&start, "load.ignore_prefixes=['fc.']"]].concat();
        Job::resnet(root.path(), nproc, &keys)
    });
    assert!(one.messages().contains("the head starts from a linear probe on"));
    assert!(
        two.messages().contains("linear probe")
            && one.read("model.safetensors") == two.read("model.safetensors")
    );
    oracle(
        "linear_probe.py",
        &[&one.runs()[0].join("model.safetensors"), &root.path(), &"32", &"same"],
    );
}
