//! A job in the background, whose processes a test kills.

use std::collections::BTreeMap;
use std::fs;
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use isotrain::data::SampleKey;
use rustix::process::{Pid, Signal, kill_process};

use crate::job::Job;

/// The launcher's children, oldest first.
pub fn processes(launcher: &Child) -> Vec<Pid> {
    let listed = fs::read_to_string(format!("/proc/{0}/task/{0}/children", launcher.id()));
    let pid = |number: &str| Pid::from_raw(number.parse().ok()?);
    listed.unwrap_or_default().split_whitespace().filter_map(pid).collect()
}

/// A job in the background, whose messages go to a file.
pub struct Running {
    pub job: Job,
    pub launcher: Launcher,
}

/// A test that fails leaves no job running.
pub struct Launcher(Child);

impl Drop for Launcher {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

impl Deref for Launcher {
    type Target = Child;

    fn deref(&self) -> &Child {
        &self.0
    }
}

impl DerefMut for Launcher {
    fn deref_mut(&mut self) -> &mut Child {
        &mut self.0
    }
}

impl Running {
    pub fn start(mut job: Job, flags: &str) -> Self {
        job.command.args(flags.split(' ')).args(["--out", "runs/a"]);
        Self::again(job)
    }

    /// Runs the command of a job that has been started before.
    pub fn again(mut job: Job) -> Self {
        let messages = fs::File::create(job.path("messages")).unwrap();
        let launcher = job.command.stdout(Stdio::null()).stderr(messages).spawn().unwrap();
        Self { job, launcher: Launcher(launcher) }
    }

    pub fn messages(&self) -> String {
        fs::read_to_string(self.job.path("messages")).unwrap()
    }

    /// Returns false if the job ends before it has taken `steps` further steps, or about so many.
    pub fn wait_for_steps(&mut self, steps: u64) -> bool {
        let record = self.job.path("runs/a/fingerprints.bin");
        let length = || record.metadata().map_or(0, |file| file.len());
        let (before, began) = (length(), Instant::now());
        while length() < before + 40 * steps {
            assert!(began.elapsed() < Duration::from_secs(120), "{}", self.messages());
            if self.launcher.try_wait().unwrap().is_some() {
                return false;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        true
    }

    pub fn finish(mut self) -> (Job, String) {
        let (status, messages) = (self.launcher.wait().unwrap(), self.messages());
        assert!(status.success(), "{messages}");
        (self.job, messages)
    }
}

/// Every file of a run, apart from those with times in them.
fn outputs(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let timed =
        ["log.jsonl", "starts.jsonl", "run.json", "state.json", "index.json", "tensorboard"];
    let mut found = BTreeMap::new();
    for entry in folder.read_dir().unwrap().map(Result::unwrap) {
        let (name, path) = (PathBuf::from(entry.file_name()), entry.path());
        if timed.iter().any(|own| name.ends_with(own)) {
            found.insert(name, Vec::new());
        } else if path.is_dir() {
            found
                .extend(outputs(&path).into_iter().map(|(inner, bytes)| (name.join(inner), bytes)));
        } else {
            found.insert(name, fs::read(path).unwrap());
        }
    }
    found
}

pub fn assert_same_outputs(job: &Job, unbroken: &Job, messages: &str) {
    let [own, expected] = [job, unbroken].map(|own| outputs(&own.runs()[0]));
    assert_eq!(Vec::from_iter(own.keys()), Vec::from_iter(expected.keys()), "{messages}");
    for (name, bytes) in &own {
        assert!(*bytes == expected[name], "{name:?} differs:\n{messages}");
    }
    assert_eq!(job.log_without_timings(), unbroken.log_without_timings(), "{messages}");
}

/// Kills processes at random moments, some in pairs. Returns how many, and how many new starts followed.
pub fn kill_at_random(job: Job, unbroken: &Job, seed: usize) -> (usize, usize) {
    let mut running = Running::start(job, "--min-nproc 1 --max-restarts 999");
    let (mut random, mut kills) = (SampleKey::new(seed).rng(), 0);
    while running.wait_for_steps(4) {
        std::thread::sleep(Duration::from_micros(random.below(150_000) as u64));
        // The youngest may not have joined yet, so one of the two oldest is spared.
        let mut all = processes(&running.launcher);
        let trained =
            running.messages().rsplit(", on ").next().is_none_or(|last| !last.starts_with('1'));
        if all.len() < 2 || !trained {
            continue;
        }
        all.remove(random.below(2));
        for _ in 0..all.len().min(1 + random.below(4) / 3) {
            kills += usize::from(
                kill_process(all.remove(random.below(all.len())), Signal::KILL).is_ok(),
            );
            std::thread::sleep(Duration::from_micros(random.below(30_000) as u64));
        }
    }
    let (job, messages) = running.finish();
    assert_same_outputs(&job, unbroken, &messages);
    (kills, messages.matches("again, from the last checkpoint").count())
}
