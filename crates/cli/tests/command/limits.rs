//! The limits of `docs/limits.md`, under a cap on memory and on processor time.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;

use crate::job::{isotrain, json_lines, only_error, stderr};

fn capped(folder: &Path, megabytes: u64, variables: &[&str], line: &str) -> Output {
    let (own, mut command) = (isotrain(), Command::new("prlimit"));
    command
        .args([format!("--data={megabytes}000000"), "--cpu=120".into(), "env".into()])
        .args(variables);
    command.envs(own.get_envs().filter_map(|(key, value)| Some((key, value?))));
    command.arg(own.get_program()).args(line.split(' ')).current_dir(folder).output().unwrap()
}

#[test]
fn what_cannot_fit_or_would_overflow_is_refused_by_its_key() {
    let folder = tempfile::tempdir().unwrap();
    let stretch = |size: &str| format!("data.train_transforms=[{{type='stretch',size={size}}}]");
    let nested = format!("data.classes={}{}", "[".repeat(30_000), "]".repeat(30_000));
    for (keys, variables, named) in [
        (
            "data.sampler=group --set train.batch_size=16000000",
            &[][..],
            "`train.batch_size` is 16000000",
        ),
        (&stretch("[16384,16384]"), &[], "images of 16384 × 16384 need"),
        (&stretch("[2048,2048]"), &[], "such batches of 2048 × 2048 images need"),
        (&stretch("[20000,1]"), &[], "`size` must be from 1 to 16384"),
        (
            "data.size=8192 --set data.train_transforms=[{type='resize',crop_ratio=0.1}]",
            &[],
            "data.size / crop_ratio",
        ),
        ("data.size=9000", &[], "`data.size` must be from 1 to 8192"),
        (&nested, &[], "data.classes"),
        ("schedule.lr={type='cosine',end=1e300}", &[], "`schedule.lr` reaches"),
        ("optimizer.lr=1e38", &[], "`optimizer.lr` must be from"),
        (
            "optimizer.groups=[{prefix='fc',lr_mult=1e38}]",
            &[],
            "`optimizer.groups` must keep rates",
        ),
        (
            "loss.class_weights=[0,0,0,0,0,0,0,0,0,0]",
            &[],
            "`loss.class_weights` must have a value above 0",
        ),
        (
            "train.threads=2",
            &["OMP_THREAD_LIMIT=1"],
            "`train.threads` is 2, but with OMP_THREAD_LIMIT=1",
        ),
        ("train.threads=2", &["OMP_DYNAMIC=TRUE"], "unset OMP_DYNAMIC"),
    ] {
        let output = capped(
            folder.path(),
            1000,
            variables,
            &format!("train fashion-mnist --nproc 1 --set train.steps=3 --set {keys}"),
        );
        assert!(
            output.status.code() == Some(2) && only_error(&output).contains(named),
            "{named}: {:.300}",
            stderr(&output)
        );
    }
    for text in [format!("a = {}", "[".repeat(500_000)), format!("a{} = 1", ".a".repeat(400_000))] {
        fs::write(folder.path().join("deep.toml"), text).unwrap();
        let output = capped(folder.path(), 1000, &[], "train deep.toml");
        assert!(output.status.code() == Some(2) && only_error(&output).starts_with("deep.toml"));
    }
}

#[test]
fn activations_that_cannot_fit_name_the_keys() {
    let folder = tempfile::tempdir().unwrap();
    let keys = "--set model.name=resnet50 --set data.size=600 --set train.batch_size=8 --set train.shards=1";
    let transforms = "--set data.train_transforms=[{type='stretch'}] --set data.val_transforms=[{type='stretch'}]";
    let output = capped(
        folder.path(),
        1200,
        &[],
        &format!("train fashion-mnist --nproc 1 {keys} {transforms}"),
    );
    assert!(
        output.status.code() == Some(1)
            && only_error(&output).contains("hint: lower `train.batch_size`"),
        "{}",
        stderr(&output)
    );
}

/// Trains, validates and reports with one image for each class. Returns the validation's details.
fn with_classes(classes: usize, validated: usize, megabytes: u64) -> Value {
    let folder = tempfile::tempdir().unwrap();
    let data = folder.path().join("data");
    fs::create_dir(&data).unwrap();
    let mut png = Vec::new();
    image::GrayImage::new(12, 12)
        .write_to(&mut std::io::Cursor::new(&mut png), image::ImageFormat::Png)
        .unwrap();
    for (split, count) in [("train", classes), ("val", validated)] {
        let mut tar = tar::Builder::new(std::io::BufWriter::new(
            fs::File::create(data.join(format!("{split}.tar"))).unwrap(),
        ));
        for class in 0..count {
            for (ending, bytes) in [("png", &png), ("cls", &format!("n{class:08}").into_bytes())] {
                let mut header = tar::Header::new_gnu();
                header.set_size(bytes.len() as u64);
                tar.append_data(&mut header, format!("{class}.{ending}"), &bytes[..]).unwrap();
            }
        }
        tar.finish().unwrap();
    }
    let recipe = "[model]\nname = 'lenet'\n[data]\nroot = 'data'\n[train]\nsteps = 2\nshards = 1\n[val]\ntop_k = [5]\n";
    fs::write(folder.path().join("r.toml"), recipe).unwrap();
    for line in ["train r.toml --out run", "report run --out r.html"] {
        let output = capped(folder.path(), megabytes, &[], line);
        assert!(output.status.success(), "{line}: {}", stderr(&output));
    }
    assert!(folder.path().join("r.html").metadata().unwrap().len() < 100_000);
    json_lines(&fs::read(folder.path().join("run/validation.json")).unwrap()).remove(0)
}

#[test]
fn validation_and_reports_grow_with_the_samples_and_not_with_the_classes() {
    let ordinary = with_classes(1000, 50, 700);
    assert!(
        ordinary["confusion"][999].as_array().unwrap().len() == 1000
            && ordinary.get("confusion_pairs").is_none()
    );
    // Their logits alone would be 1.9 and 1.7 GB, and a matrix 1.9 and 190 GB.
    for (classes, validated, megabytes) in [(21_841, 21_841, 700), (218_410, 2000, 1500)] {
        let details = with_classes(classes, validated, megabytes);
        let counts = details["confusion_pairs"]
            .as_array()
            .unwrap()
            .iter()
            .map(|pair| pair[2].as_u64().unwrap());
        assert_eq!(
            (details["classes"].as_array().unwrap().len(), counts.sum::<u64>()),
            (classes, validated as u64)
        );
    }
}
