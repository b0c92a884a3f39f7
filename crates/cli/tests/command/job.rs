//! Starts `isotrain train`, and reads what it leaves.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use isotrain_testkit::repository;
use rustix::process::Pid;
use serde_json::Value;
use tempfile::TempDir;

/// The binary, with no variable exported but the one that keeps it out of the user's cache.
pub fn isotrain() -> Command {
    let is_bundled = std::env::var_os("ISOTRAIN_TEST_ROOT").is_some();
    let mut command = Command::new(if is_bundled {
        repository("target/release/isotrain")
    } else {
        env!("CARGO_BIN_EXE_isotrain").into()
    });
    // A bundle's script has set where libtorch, the drivers and the cache are.
    if !is_bundled {
        command.env_clear().env("ISOTRAIN_CACHE_DIR", env!("CARGO_TARGET_TMPDIR"));
    }
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// The folder of a generated set, once a job has used it.
pub fn generated(set: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("generated/{set}-1"))
}

pub fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

pub struct Job {
    pub command: Command,
    folder: TempDir,
}

impl Job {
    /// Runs a shipped recipe in a folder of its own, without `--out`.
    pub fn new(recipe: &str, nproc: usize, overrides: &[&str]) -> Self {
        let (mut command, folder) = (isotrain(), tempfile::tempdir().unwrap());
        command
            .current_dir(&folder)
            .arg("train")
            .arg(repository(&format!("recipes/{recipe}.toml")));
        command
            .arg(format!("--nproc={nproc}"))
            .args(overrides.iter().flat_map(|text| ["--set", text]));
        Self { command, folder }
    }

    pub fn lenet(nproc: usize, overrides: &[&str]) -> Self {
        Self::new("fashion-mnist", nproc, overrides)
    }

    pub fn resnet(photos: &Path, nproc: usize, overrides: &[&str]) -> Self {
        let root = format!("data.root={}", photos.display());
        Self::new("image-folder", nproc, &[&[root.as_str(), "data.size=32"], overrides].concat())
    }

    pub fn set_nproc(&mut self, nproc: usize) {
        let mut command = isotrain();
        let others = self
            .command
            .get_args()
            .filter(|argument| !argument.to_string_lossy().starts_with("--nproc"));
        command.current_dir(&self.folder).args(others).arg(format!("--nproc={nproc}"));
        self.command = command;
    }

    /// Has `launcher` start the job's command.
    pub fn run_under(&mut self, mut launcher: Command) {
        // torchrun would take this flag for one of its own.
        let args = self.command.get_args().filter(|argument| *argument != "--nproc=1");
        launcher.arg(self.command.get_program()).args(args).current_dir(&self.folder);
        launcher.envs(self.command.get_envs().filter_map(|(key, value)| Some((key, value?))));
        launcher.stdout(Stdio::piped()).stderr(Stdio::piped());
        self.command = launcher;
    }

    /// Runs the job to a good end, and returns its standard error.
    pub fn messages(&mut self) -> String {
        let output = self.command.output().unwrap();
        assert!(output.status.success(), "{}", stderr(&output));
        stderr(&output)
    }

    pub fn succeed(mut self) -> Self {
        self.messages();
        self
    }

    /// A path from the folder in which the job runs.
    pub fn path(&self, path: &str) -> PathBuf {
        self.folder.path().join(path)
    }

    pub fn log_without_timings(&self) -> Vec<Value> {
        let mut log = self.log();
        let is_timing = |key: &str| ["samples_per_s", "seconds", "wall_time"].contains(&key);
        log.iter_mut()
            .for_each(|line| line.as_object_mut().unwrap().retain(|key, _| !is_timing(key)));
        log
    }

    /// Returns what follows `error: `, after checking that there is one such message.
    pub fn fail(&mut self, status: i32) -> String {
        let output = self.command.output().unwrap();
        assert_eq!(output.status.code(), Some(status), "{}", stderr(&output));
        assert!(output.stdout.is_empty());
        only_error(&output)
    }

    pub fn runs(&self) -> Vec<PathBuf> {
        let entries = self.folder.path().join("runs").read_dir().into_iter().flatten();
        let mut runs: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
        runs.sort();
        runs
    }

    /// Runs another of the commands on this job's run.
    pub fn then(&self, command: &str, args: &[&str]) -> Output {
        let mut then = isotrain();
        then.current_dir(&self.folder)
            .arg(command)
            .arg(&self.runs()[0])
            .args(args)
            .output()
            .unwrap()
    }

    /// The same with `--json`, to a good end.
    pub fn json_of(&self, command: &str, args: &[&str]) -> Vec<Value> {
        let output = self.then(command, &[args, &["--json"]].concat());
        assert!(output.status.success(), "{}", stderr(&output));
        json_lines(&output.stdout)
    }

    /// A number of the log's last line.
    pub fn last(&self, key: &str) -> f64 {
        self.log().last().unwrap()[key].as_f64().unwrap()
    }

    pub fn read(&self, file: &str) -> Vec<u8> {
        fs::read(self.runs()[0].join(file)).unwrap()
    }

    pub fn log(&self) -> Vec<Value> {
        json_lines(&self.read("log.jsonl"))
    }
}

pub fn ranks_of(launcher: &std::process::Child) -> Vec<Pid> {
    let children =
        fs::read_to_string(format!("/proc/{0}/task/{0}/children", launcher.id())).unwrap();
    children.split_whitespace().map(|pid| Pid::from_raw(pid.parse().unwrap()).unwrap()).collect()
}

pub fn json_lines(bytes: &[u8]) -> Vec<Value> {
    str::from_utf8(bytes).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub fn only_error(output: &Output) -> String {
    let text = stderr(output);
    assert_eq!(text.matches("error: ").count(), 1, "{text}");
    text.split_once("error: ").unwrap().1.trim_end().to_owned()
}

/// Striped pictures of several sizes in three classes: 30 to train on, and 21 to validate.
pub fn photos() -> TempDir {
    let root = tempfile::tempdir().unwrap();
    for (split, count) in [("train", 10), ("val", 7)] {
        for (class, name) in (0..).zip(["rose", "daisy", "tulip é"]) {
            let folder = root.path().join(split).join(name);
            fs::create_dir_all(&folder).unwrap();
            for index in 0..count {
                let stripes = |x: u32, y: u32| {
                    image::Rgb([x * (class + 3), y * (index + 2), x * y].map(|value| value as u8))
                };
                let picture = image::RgbImage::from_fn(40 + 3 * index, 60 - 2 * index, stripes);
                picture.save(folder.join(format!("{index}.png"))).unwrap();
            }
        }
    }
    root
}
