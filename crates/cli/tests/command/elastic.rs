//! `--min-nproc` and `isotrain resize`, for recipes.

use rustix::process::{Signal, kill_process};

use crate::job::{Job, only_error, stderr};
use crate::running::{Running, kill_at_random, processes};

/// Much of its time goes on validating and saving.
pub fn lenet(nproc: usize, steps: u64) -> Job {
    let keys =
        ["train.shards=5", "train.batch_size=20", "train.ema_decay=0.9", "log.every_steps=3"];
    let steps = format!("train.steps={steps}");
    Job::lenet(
        nproc,
        &[&keys[..], &["val.every_steps=40", "checkpoint.every_steps=7", &steps]].concat(),
    )
}

#[test]
fn a_job_that_loses_and_gains_ranks_writes_the_files_of_an_unbroken_one() {
    let (kills, new_starts) = kill_at_random(lenet(4, 200), &lenet(2, 200).succeed(), 0);
    // Only a kill after the last step needs a new start.
    assert!(kills >= 3 && new_starts <= 1, "{kills} kills and {new_starts} new starts");
}

#[test]
#[ignore = "takes minutes"]
fn many_kills_leave_the_files_of_a_classifier_and_a_gan_as_they_would_be() {
    let keys = [
        "train.shards=4",
        "train.batch_size=8",
        "train.steps=150",
        "gan.sync_groups=2",
        "train.broadcast_buffers=false",
    ];
    let jobs: [(&dyn Fn(usize) -> Job, usize); 2] =
        [(&|nproc| lenet(nproc, 600), 250), (&|nproc| Job::new("gan", nproc, &keys), 50)];
    for (make, wanted) in jobs {
        let (unbroken, mut totals, mut runs) = (make(2).succeed(), (0, 0), 0);
        while totals.0 < wanted {
            let mut job = make(4);
            job.command.args((runs % 2 == 1).then_some("--backend=gloo"));
            let (kills, new_starts) = kill_at_random(job, &unbroken, runs);
            (totals, runs) = ((totals.0 + kills, totals.1 + new_starts), runs + 1);
        }
        println!("{} kills in {runs} runs, and {} new starts", totals.0, totals.1);
        assert!(totals.1 <= runs);
    }
}

#[test]
fn a_job_with_a_split_optimizer_goes_back_to_its_checkpoint() {
    let mut job = lenet(3, 120);
    job.command.arg("--split-optimizer");
    let mut running = Running::start(job, "--min-nproc 1");
    assert!(running.wait_for_steps(10));
    kill_process(processes(&running.launcher)[1], Signal::KILL).unwrap();
    assert!(running.launcher.wait().unwrap().success(), "{}", running.messages());
    assert!(running.messages().contains("last checkpoint, since the optimizer's state is split"));
    let unbroken = lenet(2, 120).succeed();
    assert!(running.job.read("model.safetensors") == unbroken.read("model.safetensors"));
}

#[test]
fn a_job_is_resized_and_ends_when_too_few_are_left() {
    let mut running = Running::start(lenet(3, 1_000_000), "--min-nproc 2");
    assert!(running.wait_for_steps(2));
    let first = processes(&running.launcher);
    let resize = |job: &Job, nproc: usize| job.then("resize", &[&format!("--nproc={nproc}")]);
    for (nproc, refusal) in [(1, "started with --min-nproc 2"), (6, "has 5 shards")] {
        assert!(only_error(&resize(&running.job, nproc)).contains(refusal));
    }
    for nproc in [5, 2] {
        let output = resize(&running.job, nproc);
        assert!(output.status.success(), "{}", stderr(&output));
        let now = processes(&running.launcher);
        assert!(now.len() == nproc && now[..2] == first[..2] && running.wait_for_steps(3));
    }
    kill_process(first[0], Signal::KILL).unwrap();
    assert_eq!(running.launcher.wait().unwrap().code(), Some(1));
    assert!(
        running.messages().contains("error: too few are left for --min-nproc 2: rank 0 was killed")
    );
    assert!(only_error(&resize(&running.job, 2)).contains("no job of yours"));
    let verified = running.job.then("verify", &["--nproc=1"]);
    assert!(verified.status.success(), "{}", stderr(&verified));
}

#[test]
fn flags_that_cannot_work_are_refused() {
    let on_two_hosts = "--min-nnodes=3 --nnodes=2 --node-rank=0 --master=127.0.0.1";
    for (flags, refusal) in [
        ("--min-nproc=3", "from 1 to the job's 2"),
        (on_two_hosts, "--min-nnodes must be from 1 to the job's 2"),
    ] {
        let output = lenet(2, 1).command.args(flags.split(' ')).output().unwrap();
        assert!(output.status.code() == Some(2) && only_error(&output).contains(refusal));
    }
}
