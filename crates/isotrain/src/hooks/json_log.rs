//! `log.jsonl`: one JSON object a line.

use std::io::Write;
use std::path::Path;
use std::time::Instant;

use serde_json::{Value, json};

use crate::{Hook, Result, RunState, Summary};

pub(crate) struct JsonLog {
    file: fs_err::File,
    every: u64,
    /// The training steps that no line covers yet, when they began, and the last one's rate.
    window: Summary,
    window_start: Instant,
    lr: f64,
}

impl JsonLog {
    /// Fails if the file exists, which also keeps two jobs out of one folder.
    pub fn create(path: &Path, every: u64) -> Result<Self> {
        let file = fs_err::OpenOptions::new().write(true).create_new(true).open(path)?;
        Ok(Self { file, every, window: Summary::default(), window_start: Instant::now(), lr: 0.0 })
    }

    fn write(&mut self, mut line: Value, summary: &Summary) -> Result<()> {
        for (name, mean) in summary.iter() {
            // A model's own `step` or `count` must not displace the runner's.
            let key = if line.get(name).is_some() { format!("model.{name}") } else { name.into() };
            line[key] = mean.value().into();
        }
        // One write a line, so that a killed run leaves whole lines.
        Ok(self.file.write_all(format!("{line}\n").as_bytes())?)
    }

    fn write_window(&mut self, run: &RunState) -> Result<()> {
        let window = std::mem::take(&mut self.window);
        let seconds =
            std::mem::replace(&mut self.window_start, Instant::now()).elapsed().as_secs_f64();
        let samples_per_s = window.samples() as f64 / seconds;
        let line = json!({"mode": "train", "step": run.step(), "epoch": run.epoch(), "lr": self.lr, "samples_per_s": samples_per_s});
        self.write(line, &window)
    }
}

impl Hook for JsonLog {
    fn priority(&self) -> u8 {
        super::PRIORITY
    }

    fn before_train_epoch(&mut self, _: &mut RunState) -> Result<()> {
        self.window_start = Instant::now();
        Ok(())
    }

    fn before_train_step(&mut self, run: &mut RunState) -> Result<()> {
        self.lr = run.optimizer().lr();
        Ok(())
    }

    fn after_train_step(&mut self, run: &mut RunState) -> Result<()> {
        self.window.absorb(run.step_summary());
        if run.step().is_multiple_of(self.every) { self.write_window(run) } else { Ok(()) }
    }

    fn after_train_epoch(&mut self, run: &mut RunState) -> Result<()> {
        if self.window.samples() > 0 { self.write_window(run) } else { Ok(()) }
    }

    fn after_val_epoch(&mut self, run: &mut RunState) -> Result<()> {
        let summary = run.epoch_summary();
        self.write(json!({"mode": "val", "step": run.step(), "epoch": run.epoch(), "count": summary.samples()}), summary)
    }
}
