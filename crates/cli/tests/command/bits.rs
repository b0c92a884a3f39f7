//! The same recipe gives the same bytes.

use isotrain::files::load_tensors;
use isotrain::tch::Tensor;

use crate::job::{Job, isotrain, json_lines, photos};

/// The weights, and the log without its timings.
fn result(job: Job) -> (Vec<u8>, Vec<serde_json::Value>) {
    let job = job.succeed();
    (job.read("model.safetensors"), job.log_without_timings())
}

fn check(job: impl Fn(usize, &[&str]) -> Job) {
    let mut weights = Vec::new();
    for (shards, rank_counts) in [("train.shards=4", &[2, 3, 4][..]), ("train.shards=7", &[2, 5])] {
        let alone = result(job(1, &[shards]));
        for &nproc in rank_counts {
            let workers = format!("data.workers={}", nproc - 2);
            let together = result(job(nproc, &[shards, &workers]));
            assert_eq!(together.1, alone.1, "{shards} on {nproc} ranks");
            assert!(together.0 == alone.0, "{shards} on {nproc} ranks");
        }
        weights.push(alone.0);
    }
    assert!(result(job(2, &["train.shards=4", "seed=1"])).0 != weights[0]);
}

#[test]
fn lenet_is_the_same_on_any_number_of_ranks() {
    check(|nproc, overrides| Job::lenet(nproc, &[overrides, &["train.steps=30"]].concat()));
}

#[test]
fn resnet18_with_augmentation_is_the_same_on_any_number_of_ranks() {
    let photos = photos();
    check(|nproc, overrides| {
        Job::resnet(
            photos.path(),
            nproc,
            &[overrides, &["train.steps=3", "train.batch_size=15"]].concat(),
        )
    });
}

#[test]
fn fast_kernels_change_only_a_resnets_rounding() {
    let photos = photos();
    let step = |setting: &str| {
        let one_step = ["train.steps=1", "train.batch_size=16", "data.size=48", setting];
        let job = Job::resnet(photos.path(), 2, &one_step).succeed();
        load_tensors(&job.runs()[0].join("model.safetensors")).unwrap()
    };
    let [start, fast, plain] =
        ["optimizer.lr=1e-30", "train.fast_kernels=true", "train.fast_kernels=false"].map(step);
    for name in plain.keys().filter(|name| name.contains("conv")) {
        let distance = |other: &Tensor| (other - &plain[name]).norm().double_value(&[]);
        // Rounding takes a few values across ReLU's corner, which changes the gradient by more.
        let share = distance(&fast[name]) / distance(&start[name]);
        assert!(0.0 < share && share < 0.02, "{name} is off by {share} of its update");
    }
}

#[test]
fn a_split_optimizer_writes_the_same_files_on_any_ranks_and_after_a_resume() {
    let files = |job: Job| {
        let job = job.succeed();
        let saved = |file| job.read(&format!("checkpoints/step-00000012/{file}"));
        (saved("optimizer-0.safetensors"), job.read("model.safetensors"), job.log_without_timings())
    };
    for optimizer in ["optimizer.name=sgd", "optimizer.name=adamw"] {
        let keys = [
            "train.shards=5",
            "train.steps=12",
            "optimizer.lr=1e-3",
            "optimizer.clip_norm=1",
            optimizer,
        ];
        let whole = files(Job::lenet(2, &keys));
        for nproc in [1, 3, 5] {
            let mut job = Job::lenet(nproc, &keys);
            job.command.args(["--split-optimizer", "--set=train.time_limit=1ms"]);
            assert_eq!(job.command.output().unwrap().status.code(), Some(75));
            job.set_nproc(2);
            job.command.arg("--set=train.time_limit=1h");
            assert!(files(job) == whole, "{optimizer} on {nproc} ranks");
        }
    }
}

#[test]
fn two_threads_a_rank_are_the_same_on_any_number_of_ranks() {
    let run = |nproc| result(Job::lenet(nproc, &["train.steps=5", "train.threads=2"]));
    assert!(run(1) == run(2));
}

#[test]
fn synchronised_batch_norm_has_the_same_bits_on_any_ranks_and_after_a_resume() {
    let root = photos();
    // Training ends each epoch, and validation its own, with fewer samples than shards.
    let usual = [
        "model.sync_batch_norm=true",
        "train.shards=3",
        "train.batch_size=4",
        "data.drop_last=false",
    ];
    let job = |nproc, steps: &str| {
        Job::resnet(root.path(), nproc, &[&usual[..], &[steps, "optimizer.lr=1e-4"]].concat())
    };
    let (whole, mut resumed) =
        (job(3, "train.steps=9").succeed(), job(2, "train.steps=2").succeed());
    let alone = job(1, "train.steps=9").succeed();
    assert!(alone.read("model.safetensors") == whole.read("model.safetensors"));
    resumed.command.arg("--set=train.steps=9");
    assert!(resumed.succeed().read("model.safetensors") == whole.read("model.safetensors"));
    let scored = isotrain()
        .arg("eval")
        .arg(&whole.runs()[0])
        .args(["--nproc=1", "--json"])
        .output()
        .unwrap();
    assert_eq!(json_lines(&scored.stdout)[0]["loss"], whole.log().last().unwrap()["loss"]);
}
