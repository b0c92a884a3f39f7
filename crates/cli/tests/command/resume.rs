//! Runs that are killed, signalled, damaged or changed, and then run again.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, Output};
use std::thread::sleep;
use std::time::{Duration, Instant};

use isotrain_testkit::oracle;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::job::{Job, only_error, photos, ranks_of, stderr};

pub fn wait_until(child: &mut Child, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(child.try_wait().unwrap().is_none(), "the run ended first");
        assert!(start.elapsed() < Duration::from_secs(300));
        sleep(Duration::from_millis(2));
    }
}

pub fn logged_step(run: &Path) -> u64 {
    let log = fs::read_to_string(run.join("log.jsonl")).unwrap_or_default();
    let last =
        log.lines().rev().find_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    last.map_or(0, |line| line["step"].as_u64().unwrap())
}

#[test]
fn twenty_kills_on_random_rank_counts_change_no_bit() {
    let photos = photos();
    let recipe = [
        "train.steps=50",
        "train.batch_size=8",
        "train.shards=3",
        "optimizer.name=adamw",
        "optimizer.lr=1e-3",
        "optimizer.clip_norm=1",
        "schedule.lr=cosine",
        "train.ema_decay=0.9",
        "val.every_steps=10",
        "checkpoint.every_steps=2",
        "log.every_steps=1",
    ];
    let unbroken =
        Job::resnet(photos.path(), 2, &[&recipe[..], &["checkpoint.every_steps=100"]].concat())
            .succeed();

    let mut seed = 1_u64;
    let mut random = |bound: u64| {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (seed >> 33) % bound
    };
    let mut job = Job::resnet(photos.path(), 1, &recipe);
    let run = job.path("runs/image-folder");
    let (partial, mut kills_in_a_save) = (run.join("checkpoints/.partial/ema.safetensors"), 0);
    for kill in 0..20 {
        job.set_nproc(1 + random(3) as usize);
        let leftover = partial.metadata().and_then(|found| found.modified()).ok();
        let is_saving = || {
            partial
                .metadata()
                .and_then(|found| found.modified())
                .is_ok_and(|time| Some(time) != leftover)
        };
        let mut child = job.command.process_group(0).spawn().unwrap();
        // Every fourth kill falls in the start, and so in the resume itself.
        if kill % 4 != 3 {
            wait_until(&mut child, || logged_step(&run) > 2 * kill);
        }
        match kill % 4 {
            0 | 2 => wait_until(&mut child, is_saving),
            1 => sleep(Duration::from_millis(random(200))),
            _ => sleep(Duration::from_millis(random(1500))),
        }
        kill_process_group(Pid::from_child(&child), Signal::KILL).unwrap();
        let output = child.wait_with_output().unwrap();
        assert_eq!(output.status.signal(), Some(9), "{}", stderr(&output));
        assert!(!stderr(&output).contains("damaged"), "{}", stderr(&output));
        kills_in_a_save += usize::from(is_saving());
    }
    assert!(kills_in_a_save >= 3, "only {kills_in_a_save} kills fell in a save");

    let job = job.succeed();
    assert_eq!(job.runs().len(), 1);
    for file in ["model.safetensors", "model-ema.safetensors", "model-best.safetensors"] {
        assert!(job.read(file) == unbroken.read(file), "{file}");
    }
    assert_eq!(job.log_without_timings(), unbroken.log_without_timings());
    oracle("tensorboard_events.py", &[&run]);
}

/// Starts the job, calls `act` once it has finished an epoch, and waits for its end.
fn disturb(job: &mut Job, act: impl FnOnce(&Child)) -> Output {
    let mut child = job.command.process_group(0).spawn().unwrap();
    let mut messages = BufReader::new(child.stderr.take().unwrap());
    assert!(messages.by_ref().lines().any(|line| line.unwrap().contains("  val  ")));
    act(&child);
    let mut rest = Vec::new();
    messages.read_to_end(&mut rest).unwrap();
    Output { stderr: rest, ..child.wait_with_output().unwrap() }
}

#[test]
fn signals_save_and_exit_with_75_and_a_dead_rank_is_restarted() {
    let recipe = ["train.epochs=25", "log.every_steps=7"];
    let mut job = Job::lenet(2, &recipe);
    type Act = fn(&Child);
    let acts: [(usize, Act); 4] = [
        (2, |child| kill_process_group(Pid::from_child(child), Signal::INT).unwrap()),
        (2, |child| kill_process(Pid::from_child(child), Signal::TERM).unwrap()),
        (2, |child| kill_process(ranks_of(child)[1], Signal::USR1).unwrap()),
        (1, |child| kill_process(Pid::from_child(child), Signal::TERM).unwrap()),
    ];
    for (nproc, act) in acts {
        job.set_nproc(nproc);
        let output = disturb(&mut job, act);
        let text = stderr(&output);
        assert_eq!(output.status.code(), Some(75), "{text}");
        assert!(
            text.matches("stopped by a signal after step").count() == 1 && !text.contains("error"),
            "{text}"
        );
    }
    job.command.arg("--max-restarts=1");
    let output = disturb(&mut job, |child| kill_process(ranks_of(child)[0], Signal::KILL).unwrap());
    assert!(
        output.status.success() && stderr(&output).contains("restarting the ranks (1 of 1)"),
        "{}",
        stderr(&output)
    );

    let unbroken = Job::lenet(2, &recipe).succeed();
    assert!(job.read("model.safetensors") == unbroken.read("model.safetensors"));
    assert_eq!(job.log_without_timings(), unbroken.log_without_timings());
}

#[test]
fn a_second_ctrl_c_stops_at_once() {
    let output = disturb(&mut Job::lenet(2, &["train.epochs=1000"]), |child| {
        // A stopped rank keeps the first one from being answered.
        kill_process(ranks_of(child)[1], Signal::STOP).unwrap();
        for _ in 0..2 {
            kill_process_group(Pid::from_child(child), Signal::INT).unwrap();
            sleep(Duration::from_millis(700));
        }
    });
    assert_eq!(output.status.signal(), Some(2), "{}", stderr(&output));
}

#[test]
fn a_time_limit_saves_and_exits_with_75() {
    let mut job = Job::lenet(2, &["train.time_limit=0s"]);
    for step in [1, 2] {
        let output = job.command.output().unwrap();
        assert_eq!(output.status.code(), Some(75));
        assert!(
            stderr(&output)
                .contains(&format!("stopped by the time limit after step {step} of 115"))
        );
    }
}

#[test]
fn a_finished_run_says_so_a_longer_one_goes_on_and_another_is_refused() {
    let mut job = Job::lenet(2, &["train.steps=30"]).succeed();
    let (run, log) = (job.runs().remove(0), job.read("log.jsonl"));
    assert!(job.messages().contains("has already finished, at step 30"));
    assert_eq!(job.read("log.jsonl"), log);

    let again = |overrides: &[&str]| {
        let mut job = Job::lenet(1, &[&["train.steps=30"], overrides].concat());
        job.command.arg("--out").arg(&run);
        job
    };
    let message = again(&["optimizer.lr=0.1", "seed=3"]).fail(2);
    assert!(
        message.contains(
            "`optimizer.lr` was 0.05, and is now 0.1\n  `seed` was at its default, and is now 3"
        ),
        "{message}"
    );
    assert!(again(&["train.steps=29"]).fail(2).contains("cannot be shortened"));
    assert!(again(&["train.shards=1"]).fail(2).contains("--reshard"));
    let other_data = tempfile::tempdir().unwrap();
    for file in ["images-idx3-ubyte.gz", "labels-idx1-ubyte.gz"] {
        let test_file =
            isotrain_testkit::repository(&format!("data/fashion-mnist-sample/t10k-{file}"));
        ["train", "t10k"].iter().for_each(|split| {
            drop(fs::copy(&test_file, other_data.path().join(format!("{split}-{file}"))))
        });
    }
    let message = again(&[&format!("data.root={}", other_data.path().display())]).fail(2);
    assert!(
        message.contains("`training data` was 3000 samples")
            && message.contains("is now 1000 samples"),
        "{message}"
    );
    assert_eq!(job.read("log.jsonl"), log);

    assert!(again(&["train.steps=40"]).messages().contains("from step 30 of 40"));
    assert!(
        job.read("model.safetensors")
            == Job::lenet(2, &["train.steps=40"]).succeed().read("model.safetensors")
    );
    let mut resharded = again(&["train.steps=41", "train.shards=1"]);
    resharded.command.arg("--reshard");
    assert!(resharded.messages().contains("the bits will differ"));
}

#[test]
fn a_damaged_checkpoint_is_named_and_the_one_before_is_used() {
    let mut job = Job::lenet(2, &["train.epochs=3"]).succeed();
    let (checkpoints, weights) = (job.runs()[0].join("checkpoints"), job.read("model.safetensors"));
    let flip_a_bit = |step: u64| {
        let file = checkpoints.join(format!("step-{step:08}/optimizer-0.safetensors"));
        let mut bytes = fs::read(&file).unwrap();
        bytes[5000] ^= 1;
        fs::write(file, bytes).unwrap();
    };
    flip_a_bit(69);
    let messages = job.messages();
    assert!(
        messages.contains("step-00000069 is damaged") && messages.contains("from step 46 of 69"),
        "{messages}"
    );
    assert!(
        job.read("model.safetensors") == weights
            && checkpoints.join("damaged-1-step-00000069").exists()
    );

    [46, 69].into_iter().for_each(flip_a_bit);
    assert!(job.fail(1).contains("every checkpoint"));
    fs::write(checkpoints.join("step-00000069/index.json"), r#"{"format_version": 99}"#).unwrap();
    assert!(job.fail(1).contains("its format is version 99"));
}

#[test]
fn a_full_disk_fails_the_job_and_leaves_the_earlier_checkpoint() {
    let first = Job::lenet(2, &["train.epochs=1"]).succeed();
    let mut longer = Job::lenet(2, &["train.epochs=3"]);
    longer.command.arg("--out").arg(&first.runs()[0]);
    // With the signal ignored, a write beyond the size limit fails as on a full disk.
    let mut limited = Command::new("sh");
    limited
        .args(["-c", "trap '' XFSZ; ulimit -f 200; exec \"$@\" --nproc=1", "sh"])
        .arg(longer.command.get_program());
    let output = limited
        .args(longer.command.get_args().filter(|argument| *argument != "--nproc=2"))
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(only_error(&output).contains("step-00000046: File too large"), "{}", stderr(&output));
    assert!(longer.messages().contains("from step 23 of 69"));
}

#[test]
fn the_same_command_finds_its_own_run_among_shorter_ones() {
    let mut job = Job::lenet(1, &["train.steps=4"]).succeed();
    job.command.arg("--set=train.steps=2");
    job.messages();
    fs::rename(job.path("runs/fashion-mnist"), job.path("runs/fashion-mnist-3")).unwrap();
    fs::write(job.path("runs/fashion-mnist-3/run.json"), "").unwrap();
    job.command.args(["--set=train.steps=4", "--set=val.every_epochs=1"]);
    assert!(job.messages().contains("the run in runs/fashion-mnist-3 has already finished"));
}

#[test]
fn a_run_outlives_a_broken_validation_image() {
    let photos = photos();
    let broken = photos.path().join("val/tulip é/6.png");
    fs::write(&broken, "").unwrap();
    let mut job = Job::resnet(
        photos.path(),
        1,
        &["model.name=lenet", "train.batch_size=10", "train.epochs=2"],
    );
    assert!(job.fail(1).contains("6.png: the file is empty\nhint: `isotrain data check`"));
    fs::remove_file(broken).unwrap();
    assert!(job.fail(2).contains("--new-data"));
    job.command.arg("--new-data");
    job.messages();
    assert_eq!(job.log().pop().unwrap()["count"], 20);
}

#[test]
fn the_validation_at_a_runs_end_does_not_stop_a_longer_one() {
    let mut job =
        Job::lenet(1, &["val.patience=1", "val.min_delta=0.9", "train.steps=24"]).succeed();
    job.command.arg("--set=train.steps=99");
    assert!(job.messages().contains("stopping early"));
    assert_eq!(job.log().pop().unwrap()["step"], 46);
}

#[test]
fn two_jobs_cannot_write_one_folder() {
    let mut job = Job::lenet(2, &["train.epochs=1000"]);
    let mut second = Job::lenet(1, &["train.epochs=1000"]);
    second.command.arg("--out").arg(job.path("runs/fashion-mnist"));
    disturb(&mut job, |child| {
        let output = second.command.output().unwrap();
        kill_process(Pid::from_child(child), Signal::TERM).unwrap();
        assert!(only_error(&output).starts_with("another job is writing to"));
    });
}

/// Returns the unbroken run, and one that was killed twice and went on with the next rank count.
fn killed_and_resumed(recipe: &str, overrides: &[&str], rank_counts: [usize; 3]) -> [Job; 2] {
    let overrides =
        [overrides, &["train.steps=24", "checkpoint.every_steps=5", "log.every_steps=1"]].concat();
    let unbroken = Job::new(recipe, rank_counts[2], &overrides).succeed();
    let mut job = Job::new(recipe, 1, &overrides);
    let run = job.path(&format!("runs/{recipe}"));
    for (nproc, step) in rank_counts.into_iter().zip([7, 13]) {
        job.set_nproc(nproc);
        let mut child = job.command.process_group(0).spawn().unwrap();
        wait_until(&mut child, || logged_step(&run) >= step);
        kill_process_group(Pid::from_child(&child), Signal::KILL).unwrap();
        child.wait_with_output().unwrap();
    }
    job.set_nproc(rank_counts[2]);
    assert!(job.messages().contains("resuming the run"));
    assert_eq!(job.log_without_timings(), unbroken.log_without_timings());
    assert!(job.read("model.safetensors") == unbroken.read("model.safetensors"));
    [unbroken, job]
}

#[test]
fn text_recognition_and_detection_resume_to_the_same_bits_on_other_rank_counts() {
    killed_and_resumed("text-recognition", &["train.shards=3", "train.batch_size=7"], [3, 1, 2]);
    let [unbroken, resumed] = killed_and_resumed("detection", &["train.shards=4"], [3, 1, 2]);
    assert!(resumed.read("detections.json") == unbroken.read("detections.json"));
}

#[test]
fn a_gan_resumes_to_the_same_bits() {
    for (sync, rank_counts) in [("gan.sync_groups=32", [2, 1, 2]), ("gan.sync_groups=0", [1, 1, 2])]
    {
        let [unbroken, resumed] = killed_and_resumed("gan", &[sync], rank_counts);
        for file in ["model-ema.safetensors", "samples/epoch-0001.png"] {
            assert!(resumed.read(file) == unbroken.read(file), "{file}");
        }
    }
}

#[test]
fn an_error_on_any_rank_right_after_a_save_does_not_cut_it_short() {
    // The second validation batch has daisies 4 and 5 in shard 0, and the last with the first rose in shard 1.
    for (broken, backend) in [("daisy/4.png", "shm"), ("rose/0.png", "shm"), ("rose/0.png", "gloo")]
    {
        let photos = photos();
        fs::write(photos.path().join("val").join(broken), "no image").unwrap();
        let mut job = Job::resnet(
            photos.path(),
            2,
            &["train.batch_size=4", "train.steps=1", "checkpoint.every_steps=1"],
        );
        job.command.args(["--backend", backend]);
        assert!(job.fail(1).contains(broken));
        assert!(job.runs()[0].join("checkpoints/step-00000001").exists(), "{broken}, {backend}");
    }
}
