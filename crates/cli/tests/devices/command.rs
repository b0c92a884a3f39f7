//! The command's promises and tasks, on a device.

use std::time::Duration;

use isotrain_testkit::test_device;
use rustix::process::{Signal, kill_process};

use crate::job::{Job, only_error, photos, ranks_of, stderr};
use crate::running::kill_at_random;
use crate::{device_for, on_device, plugin_flags};

const SEVEN_SHARDS: [&str; 5] = [
    "train.shards=7",
    "train.steps=20",
    "optimizer.clip_norm=1",
    "train.ema_decay=0.9",
    "log.every_steps=4",
];

fn result(job: &Job) -> ([Vec<u8>; 2], Vec<serde_json::Value>) {
    (
        ["model.safetensors", "model-ema.safetensors"].map(|file| job.read(file)),
        job.log_without_timings(),
    )
}

fn first_loss(job: &Job) -> f64 {
    job.log()[0]["loss"].as_f64().unwrap()
}

#[test]
fn seven_shards_give_the_same_bits_on_any_ranks_and_transport_and_after_a_stop() {
    let job = |ranks, flags: &[&str]| {
        let mut job = on_device(ranks, Job::lenet(ranks, &SEVEN_SHARDS));
        job.command.args(flags);
        job
    };
    let alone = job(1, &[]).succeed();
    let expected = result(&alone);
    let nccl = (test_device() == "cuda").then_some((1, &["--backend=nccl"][..]));
    for (ranks, flags) in
        [(2, &[][..]), (3, &[]), (3, &["--split-optimizer"]), (5, &[]), (2, &["--backend=gloo"])]
            .into_iter()
            .chain(nccl)
    {
        assert!(result(&job(ranks, flags).succeed()) == expected, "{ranks} ranks, {flags:?}");
    }
    let on_cpu = Job::lenet(2, &SEVEN_SHARDS).succeed();
    assert!((first_loss(&alone) - first_loss(&on_cpu)).abs() < 1e-3);

    // The limit is found between two steps, when one is still queued.
    let mut stopped = job(2, &["--set=train.time_limit=1ms"]);
    let output = stopped.command.output().unwrap();
    assert!(
        output.status.code() == Some(75) && stderr(&output).contains("after step 2 of 20"),
        "{}",
        stderr(&output)
    );
    stopped.set_nproc(1);
    stopped.command.arg("--set=train.time_limit=1h");
    assert!(result(&stopped.succeed()) == expected);
}

#[test]
fn ranks_are_lost_and_replaced_to_the_same_bits() {
    // A GPU would finish the fewer steps before a replacement has started.
    let steps = if test_device() == "mock" { "train.steps=80" } else { "train.steps=3000" };
    let keys = [&SEVEN_SHARDS[..], &[steps, "train.batch_size=14", "val.every_steps=50"]].concat();
    let unbroken = on_device(1, Job::lenet(1, &keys)).succeed();
    let (kills, new_starts) = kill_at_random(on_device(3, Job::lenet(3, &keys)), &unbroken, 0);
    println!("{kills} kills, and {new_starts} new starts");
    assert!(kills >= 3 && new_starts <= 1);
}

#[test]
fn half_precision_trains_to_the_same_bits_on_any_ranks() {
    let photos = photos();
    // fp16 skips steps until its loss scale has come down.
    for (precision, batch, steps) in [("bf16", 6, 2), ("fp16", 15, 24)] {
        let overrides = [
            &format!("train.precision={precision}")[..],
            &format!("train.batch_size={batch}"),
            &format!("train.steps={steps}"),
            "train.shards=3",
        ];
        // The plug-in computes on the CPU, where a ResNet's step in fp16 takes seconds.
        let job = |ranks| match (precision, &test_device()[..]) {
            ("fp16", "mock") => Job::lenet(ranks, &overrides),
            _ => Job::resnet(photos.path(), ranks, &overrides),
        };
        let [alone, together] = [1, 2].map(|ranks| on_device(ranks, job(ranks)).succeed());
        assert!(
            alone.read("model.safetensors") == together.read("model.safetensors"),
            "{precision}"
        );
        let skipped: u64 = alone.log().iter().filter_map(|line| line["skipped"].as_u64()).sum();
        assert!(skipped + 2 <= steps, "{precision} has skipped {skipped} of {steps} steps");
    }
}

#[test]
fn every_task_trains_scores_and_predicts_as_on_the_cpu() {
    let photos = photos();
    let (root, image) =
        (format!("data.root={}", photos.path().display()), photos.path().join("val/rose/0.png"));
    let few = ["train.steps=2", "log.every_steps=1", "train.batch_size=4", "train.shards=2"];
    let tasks: [(_, &[&str]); 5] = [
        ("image-folder", &[&root, "data.size=32", "model.name=vit_tiny_patch16_224"]),
        (
            "image-folder",
            &[&root, "data.size=32", "model.sync_batch_norm=true", "loss.class_weights=[1, 2, 3]"],
        ),
        ("text-recognition", &["data.val_share=0.002"]),
        ("detection", &["data.size=48", "data.val_share=0.005"]),
        ("gan", &["train.batch_size=8", "gan.sync_groups=8"]),
    ];
    let flags = [plugin_flags(), vec![format!("--device={}", device_for(1))]].concat();
    let flags = Vec::from_iter(flags.iter().map(String::as_str));
    for (recipe, overrides) in tasks {
        let job = || Job::new(recipe, 2, &[&few[..], overrides].concat());
        let there = on_device(2, job()).succeed();
        if recipe == "gan" {
            // Its noise is the device's own.
            assert!(
                first_loss(&there).is_finite() && !there.read("samples/epoch-0001.png").is_empty()
            );
            // It has a gradient penalty, and a layer that crosses shards.
            let alone = Job::new(recipe, 1, &[&few[..], overrides].concat());
            let alone = on_device(1, alone).succeed();
            assert!(alone.read("model.safetensors") == there.read("model.safetensors"));
            continue;
        }
        let (actual, expected) = (first_loss(&there), first_loss(&job().succeed()));
        assert!((actual / expected - 1.0).abs() < 1e-2, "{recipe}: {actual} and {expected}");
        assert_eq!(
            there.json_of("eval", &[&flags[..], &["--nproc=1"]].concat())[0]["loss"],
            there.last("loss"),
            "{recipe}"
        );
        assert_eq!(
            there.json_of("predict", &[&flags[..], &[image.to_str().unwrap()]].concat()).len(),
            1
        );
    }
}

#[test]
fn a_killed_rank_ends_the_job() {
    let mut job = on_device(2, Job::lenet(2, &["train.steps=1000000", "log.every_steps=1"]));
    let mut child = job.command.spawn().unwrap();
    let has_logged = || {
        std::fs::metadata(job.path("runs/fashion-mnist/log.jsonl")).is_ok_and(|log| log.len() > 0)
    };
    while !has_logged() {
        assert!(child.try_wait().unwrap().is_none());
        std::thread::sleep(Duration::from_millis(20));
    }
    kill_process(ranks_of(&child)[1], Signal::KILL).unwrap();
    assert!(only_error(&child.wait_with_output().unwrap()).starts_with("rank 1 was killed"));
}

#[test]
fn a_run_resumes_on_another_kind_of_device_and_says_so() {
    let mut job = on_device(1, Job::lenet(1, &["train.steps=2"])).succeed();
    let mut again = Job::lenet(1, &["train.steps=4"]);
    again.command.arg("--out").arg(&job.runs()[0]);
    let said = again.messages();
    let (_, notice) = said.split_once("the run was on ").expect(&said);
    let (before, _) = notice.split_once(", and resumes on cpu").expect(&said);
    // A GPU comes with its model, as in `cuda (NVIDIA H100)`.
    let (kind, model) = before.split_once(" (").unzip();
    assert_eq!(kind.unwrap_or(before), test_device());
    assert_eq!(model.is_some(), test_device() == "cuda", "{before}");
    job = on_device(1, Job::lenet(1, &["train.steps=1", "train.deterministic=false"]));
    assert!(job.messages().contains("the fastest kernels are on"));
}
