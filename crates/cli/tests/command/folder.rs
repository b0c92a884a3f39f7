//! A run owns its folder, and leaves one alone that is no longer its own.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use crate::job::{Job, isotrain, only_error, ranks_of, stderr};

const LONG: [&str; 4] =
    ["train.steps=100000", "checkpoint.every_steps=5", "log.every_steps=1", "val.every_steps=20"];

fn start_until_saved(job: &mut Job, run: &Path) -> Child {
    let mut child = job.command.arg("--out").arg(run).spawn().unwrap();
    let has_saved =
        || fs::read_to_string(run.join("log.jsonl")).is_ok_and(|log| log.lines().count() > 12);
    while !has_saved() {
        assert!(
            child.try_wait().unwrap().is_none(),
            "{}",
            stderr(&child.wait_with_output().unwrap())
        );
        std::thread::sleep(Duration::from_millis(5));
    }
    child
}

fn contents(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = BTreeMap::new();
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        files.append(&mut if path.is_dir() {
            contents(&path)
        } else {
            [(path.clone(), fs::read(path).unwrap())].into()
        });
    }
    files
}

fn send(signal: Signal, child: &Child) {
    kill_process(Pid::from_child(child), signal).unwrap();
}

#[test]
fn a_job_whose_folder_is_replaced_stops_and_leaves_the_new_run_alone() {
    for is_restarted in [false, true] {
        let mut old = Job::lenet(1, &LONG);
        old.command.args(is_restarted.then_some("--max-restarts=1"));
        let run = old.path("run");
        let child = start_until_saved(&mut old, &run);
        // With restarts, the launcher is held up while its rank dies.
        send(Signal::STOP, &child);
        ranks_of(&child).into_iter().for_each(|rank| kill_process(rank, Signal::KILL).unwrap());
        std::thread::sleep(Duration::from_millis(100));
        fs::remove_dir_all(&run).unwrap();
        let mut new = Job::lenet(1, &["train.steps=3", "seed=7"]);
        new.command.arg("--out").arg(&run);
        new.messages();
        let before = contents(&run);
        send(Signal::CONT, &child);
        let output = child.wait_with_output().unwrap();
        assert!(
            only_error(&output).contains("run was moved, removed or taken"),
            "{}",
            stderr(&output)
        );
        assert!(output.status.code() == Some(1) && contents(&run) == before);
    }
}

#[test]
fn a_job_whose_folder_is_emptied_stops() {
    let mut job = Job::lenet(1, &LONG);
    let run = job.path("run");
    let child = start_until_saved(&mut job, &run);
    // To remove all but the lock, as `rm -r run/*` does, would race with a save.
    fs::remove_file(run.join("run.json")).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(
        output.status.code() == Some(1) && only_error(&output).contains("run was moved, removed")
    );
}

#[test]
fn a_run_that_is_moved_stops_and_goes_on_in_its_new_place() {
    let mut job = Job::lenet(2, &LONG);
    let (run, moved) = (job.path("run"), job.path("moved"));
    let child = start_until_saved(&mut job, &run);
    fs::rename(&run, &moved).unwrap();
    assert!(only_error(&child.wait_with_output().unwrap()).contains("run was moved"));
    assert!(!run.exists());
    let mut again = Job::lenet(1, &[&LONG[..], &["train.time_limit=0s"]].concat());
    let output = again.command.arg("--out").arg(&moved).output().unwrap();
    assert!(
        output.status.code() == Some(75) && stderr(&output).contains("resuming"),
        "{}",
        stderr(&output)
    );
}

#[test]
fn without_flock_a_run_starts_and_a_second_start_takes_it_over() {
    let folder = tempfile::tempdir().unwrap();
    let (source, library) = (folder.path().join("flock.cpp"), folder.path().join("flock.so"));
    fs::write(
        &source,
        "#include <cerrno>\nextern \"C\" int flock(int, int) { errno = ENOSYS; return -1; }",
    )
    .unwrap();
    assert!(
        Command::new("c++")
            .args(["-shared", "-fPIC", "-o"])
            .args([&library, &source])
            .status()
            .unwrap()
            .success()
    );
    let without_flock = |more: &[&str]| {
        let mut job =
            Job::lenet(2, &[&LONG[..], &["data.root=bundled:fashion-mnist"], more].concat());
        job.command
            .env("LD_PRELOAD", &library)
            .env("ISOTRAIN_CACHE_DIR", folder.path().join("cache"));
        job
    };
    let (mut first, run) = (without_flock(&[]), folder.path().join("run"));
    let mut child = start_until_saved(&mut first, &run);
    let mut other = without_flock(&["seed=7"]);
    other.command.arg("--out").arg(&run);
    assert!(other.fail(2).contains("seed") && child.try_wait().unwrap().is_none());

    let second =
        without_flock(&["train.time_limit=0s"]).command.arg("--out").arg(&run).output().unwrap();
    assert!(
        second.status.code() == Some(75) && stderr(&second).contains("cannot be locked"),
        "{}",
        stderr(&second)
    );
    assert!(only_error(&child.wait_with_output().unwrap()).contains("taken by another job"));
}

#[test]
fn a_hangup_saves_unless_it_is_ignored() {
    for (launcher, status) in [("env", Some(75)), ("nohup", None)] {
        let mut job = Job::lenet(2, &LONG);
        let mut outer = Command::new("env");
        outer.args(["--default-signal=HUP", launcher]);
        job.run_under(outer);
        let run = job.path("run");
        let mut child = start_until_saved(&mut job, &run);
        let lines = || fs::read_to_string(run.join("log.jsonl")).unwrap().lines().count();
        let before = lines();
        ranks_of(&child).into_iter().for_each(|rank| kill_process(rank, Signal::HUP).unwrap());
        send(Signal::HUP, &child);
        while child.try_wait().unwrap().is_none() && lines() < before + 100 {
            std::thread::sleep(Duration::from_millis(5));
        }
        child.kill().unwrap();
        assert_eq!(child.wait().unwrap().code(), status);
    }
}

#[test]
fn what_a_killed_save_has_left_goes_at_the_next_start() {
    let mut job = Job::lenet(1, &["train.steps=3", "checkpoint.every_steps=1"]).succeed();
    let run = job.runs().remove(0);
    let names = || {
        Vec::from_iter(
            contents(&run).into_keys().filter(|path| !path.starts_with(run.join("tensorboard"))),
        )
    };
    let (clean, saved) = (names(), run.join("checkpoints"));
    assert!(
        Command::new("cp")
            .arg("-r")
            .args(["step-00000002", "step-00000001"])
            .current_dir(&saved)
            .status()
            .unwrap()
            .success()
    );
    fs::rename(saved.join("step-00000003"), saved.join("step-00000003.1")).unwrap();
    fs::create_dir(saved.join(".partial")).unwrap();
    for file in [
        ".model-ema.safetensors.partial",
        "checkpoints/.frozen-1.safetensors.partial",
        "checkpoints/.partial/state.json",
    ] {
        fs::write(run.join(file), "half").unwrap();
    }
    assert!(job.messages().contains("has already finished"));
    assert_eq!(names(), clean);
    assert!(isotrain().arg("eval").arg(&run).output().unwrap().status.success());
}
