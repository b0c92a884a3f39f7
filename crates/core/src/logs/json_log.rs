//! `log.jsonl`, one JSON object a line, and its copy for TensorBoard.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::tensorboard::Events;
use crate::checkpoint::Manifest;
use crate::file_names::LOG_FILE;
use crate::fingerprint::spelled;
use crate::run::{Point, RunProgress, TimeSplit};
use crate::{Result, Summary};

const KEY: &str = "log";
/// More than a run writes between two collectives.
const MOST_UNWRITTEN: usize = 4;

pub struct JsonLog {
    work_dir: PathBuf,
    every: u64,
    files: Option<(fs_err::File, Events)>,
    state: State,
    /// The last lines of a rank that has no files.
    unwritten: VecDeque<Value>,
}

#[derive(Default, Serialize, Deserialize)]
struct State {
    /// The length of the file. A resumed run drops what follows, and writes it again.
    bytes: u64,
    /// The training steps that no line covers yet, and the last one's rates.
    window: Summary,
    time: TimeSplit,
    rates: Map<String, Value>,
}

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as f64 / 1e3
}

impl JsonLog {
    pub fn new(work_dir: &Path, every: u64) -> Self {
        Self {
            work_dir: work_dir.into(),
            every,
            files: None,
            state: State::default(),
            unwritten: VecDeque::new(),
        }
    }

    fn write(
        &mut self,
        run: &RunProgress,
        mode: &str,
        summary: &Summary,
        mut own: Map<String, Value>,
    ) -> Result<()> {
        own.extend(
            (summary.unreadable() > 0).then(|| ("unreadable".into(), summary.unreadable().into())),
        );
        let mut line = json!({"mode": mode, "step": run.step(), "epoch": run.epoch()});
        for (name, mean) in summary.iter() {
            // A model's own `step` or `count` must not displace the runner's.
            let taken = line.get(name).is_some() || own.contains_key(name) || name == "wall_time";
            line[if taken { format!("model.{name}") } else { name.into() }] = mean.value().into();
        }
        own.into_iter().for_each(|(name, value)| line[name] = value);
        line["wall_time"] = now().into();
        self.append(line)
    }

    fn append(&mut self, line: Value) -> Result<()> {
        let Some((file, events)) = &mut self.files else {
            self.unwritten.push_back(line);
            self.unwritten.drain(..self.unwritten.len().saturating_sub(MOST_UNWRITTEN));
            return Ok(());
        };
        // One write a line, so that a killed run leaves whole lines.
        let text = format!("{line}\n");
        file.write_all(text.as_bytes())?;
        self.state.bytes += text.len() as u64;
        events.add(&line)
    }

    fn write_window(&mut self, run: &RunProgress) -> Result<()> {
        let (window, time) =
            (std::mem::take(&mut self.state.window), std::mem::take(&mut self.state.time));
        if window.samples() == 0 && window.skipped() == 0 {
            return Ok(());
        }
        let mut own = self.state.rates.clone();
        own.extend((window.skipped() > 0).then(|| ("skipped".into(), window.skipped().into())));
        own.insert("samples_per_s".into(), (window.samples() as f64 / time.seconds()).into());
        let mut seconds = json!(time);
        for part in seconds
            .as_object_mut()
            .into_iter()
            .flat_map(Map::values_mut)
            .filter_map(Value::as_array_mut)
            .flatten()
        {
            *part = ((part.as_f64().unwrap_or(0.0) * 1e5).round() / 1e5).into();
        }
        own.insert("seconds".into(), seconds);
        own.extend(run.fingerprint.map(|head| ("fingerprint".into(), spelled(head).into())));
        self.write(run, "train", &window, own)
    }

    /// Opens the files, and drops the lines that came after the checkpoint.
    pub fn open(&mut self) -> Result<()> {
        self.open_and_read().map(drop)
    }

    /// Opens the files of a rank 0 that is gone, and adds the lines that it has not written.
    pub fn take_over(&mut self) -> Result<()> {
        self.state.bytes = u64::MAX;
        let place = |line: &Value| (line["step"].as_u64(), line["mode"] == "val");
        let last = place(&self.open_and_read()?);
        let mut missing =
            std::mem::take(&mut self.unwritten).into_iter().filter(|line| place(line) > last);
        missing.try_for_each(|line| self.append(line))
    }

    /// Returns the last line that stays.
    fn open_and_read(&mut self) -> Result<Value> {
        crate::ownership::check(&self.work_dir)?;
        let mut file = fs_err::OpenOptions::new()
            .read(true)
            .append(true)
            .create(true)
            .open(self.work_dir.join(LOG_FILE))?;
        let mut kept = Vec::new();
        (&mut file).take(self.state.bytes).read_to_end(&mut kept)?;
        kept.truncate(kept.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1));
        self.state.bytes = kept.len() as u64;
        file.set_len(self.state.bytes)?;
        let mut events = Events::create(&self.work_dir, now())?;
        let mut last = Value::Null;
        for line in
            kept.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok())
        {
            events.add(&line)?;
            last = line;
        }
        self.files = Some((file, events));
        Ok(last)
    }

    pub fn set_rates<'a>(&mut self, rates: impl IntoIterator<Item = (&'a str, f64)>) {
        for (index, (phase, rate)) in rates.into_iter().enumerate() {
            let name = if index == 0 { "lr".into() } else { format!("{phase}.lr") };
            self.state.rates.insert(name, rate.into());
        }
    }

    pub fn add_late(&mut self, summary: &Summary) {
        self.state.window.absorb(summary);
    }

    pub fn at(&mut self, point: Point, run: &RunProgress) -> Result<()> {
        match point {
            Point::AfterTrainStep => {
                self.state.window.absorb(run.step_summary());
                self.state.time.absorb(run.step_time());
                if run.step().is_multiple_of(self.every) { self.write_window(run) } else { Ok(()) }
            }
            Point::AfterTrainEpoch | Point::BeforeValEpoch => self.write_window(run),
            Point::AfterValEpoch => {
                let summary = run.epoch_summary();
                let count = Map::from_iter([("count".into(), summary.samples().into())]);
                self.write(run, "val", summary, count)
            }
            _ => Ok(()),
        }
    }

    pub fn save(&self, manifest: &mut Manifest) -> Result<()> {
        manifest.put(KEY, &self.state)
    }

    pub fn load(&mut self, manifest: &Manifest) -> Result<()> {
        self.state = manifest.get(KEY)?.unwrap_or_default();
        Ok(())
    }
}
