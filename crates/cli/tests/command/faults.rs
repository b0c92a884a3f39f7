//! Killing any process of a job ends all of them.

use std::io::{BufRead, BufReader, Read};
use std::process::Output;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::job::{Job, only_error, ranks_of};

/// The promise that is under test, not a measure of speed.
const DEADLINE: Duration = Duration::from_secs(2);

fn is_running(pid: i32) -> bool {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat"));
    stat.is_ok_and(|stat| !stat.contains(") Z "))
}

fn send(pid: i32, signal: Signal) {
    kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
}

/// Calls `fault` with the launcher and its three ranks, once they are training.
fn outcome_of(fault: impl FnOnce(i32, &[i32])) -> Output {
    let mut job = Job::lenet(3, &["train.shards=3", "train.epochs=1000"]);
    let mut child = job.command.spawn().unwrap();
    let mut stderr = BufReader::new(child.stderr.take().unwrap());
    assert!(stderr.by_ref().lines().any(|line| line.unwrap().starts_with("epoch 1/")));
    let launcher = child.id() as i32;
    let ranks: Vec<i32> = ranks_of(&child).iter().map(|pid| pid.as_raw_pid()).collect();
    assert_eq!(ranks.len(), 3);

    fault(launcher, &ranks);
    let start = Instant::now();
    let survivors = || {
        ranks.iter().copied().chain([launcher]).filter(|&pid| is_running(pid)).collect::<Vec<_>>()
    };
    while !survivors().is_empty() && start.elapsed() < DEADLINE {
        std::thread::sleep(Duration::from_millis(10));
    }
    let late = survivors();
    late.iter().for_each(|&pid| send(pid, Signal::KILL));
    assert!(late.is_empty(), "{late:?} outlived the deadline");

    let mut output = child.wait_with_output().unwrap();
    stderr.read_to_end(&mut output.stderr).unwrap();
    output
}

#[test]
fn a_killed_rank_ends_the_job() {
    let output = outcome_of(|_, ranks| send(ranks[2], Signal::KILL));
    assert_eq!(output.status.code(), Some(1));
    assert!(only_error(&output).starts_with("rank 2 was killed by signal 9"));
}

#[test]
fn a_killed_launcher_ends_its_ranks_even_a_stopped_one() {
    let output = outcome_of(|launcher, ranks| {
        send(ranks[1], Signal::STOP);
        send(launcher, Signal::KILL);
    });
    assert!(only_error(&output).starts_with("the launcher (process"));
}
