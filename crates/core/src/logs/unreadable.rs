//! Names each sample that the loaders skip, once.

use std::collections::HashSet;
use std::io::Write;

use serde_json::{Value, json};

use crate::file_names::UNREADABLE_FILE;
use crate::run::{Mode, Point, RunProgress};
use crate::{Result, notice};

const MOST_WARNINGS: usize = 10;

#[derive(Default)]
pub struct UnreadableLog {
    /// The paths that this start has met.
    met: HashSet<String>,
    /// Those in the file, from earlier starts too.
    listed: HashSet<String>,
}

impl UnreadableLog {
    pub fn at(&mut self, point: Point, run: &RunProgress) -> Result<()> {
        match point {
            Point::BeforeRun => self.read_earlier(run),
            Point::AfterTrainStep | Point::AfterValStep => self.record(run),
            _ => Ok(()),
        }
    }

    fn record(&mut self, run: &RunProgress) -> Result<()> {
        let (mode, action) =
            if run.mode() == Mode::Train { ("train", "replaced") } else { ("val", "left out") };
        for sample in &run.unreadable {
            if !self.met.insert(sample.path.clone()) {
                continue;
            }
            let file = run.work_dir().map(|folder| folder.join(UNREADABLE_FILE));

            match (self.met.len(), &file) {
                (..=MOST_WARNINGS, _) | (_, None) => {
                    notice::warn(format!("{action} {}: {}", sample.path, sample.reason));
                }
                (count, Some(file)) if count == MOST_WARNINGS + 1 => {
                    notice::warn(format!("more samples are unreadable: see {}", file.display()));
                }
                _ => {}
            }
            if let Some(file) = file.filter(|_| self.listed.insert(sample.path.clone())) {
                crate::ownership::check(&file)?;
                let line = json!({"path": sample.path, "reason": sample.reason, "mode": mode});
                let mut file = fs_err::OpenOptions::new().append(true).create(true).open(file)?;
                file.write_all(format!("{line}\n").as_bytes())?;
            }
        }
        Ok(())
    }
    fn read_earlier(&mut self, run: &RunProgress) -> Result<()> {
        let file = run.work_dir().map(|folder| folder.join(UNREADABLE_FILE));
        let Some(file) = file.filter(|file| file.exists()) else { return Ok(()) };
        let text = fs_err::read(&file)?;
        let path = |line: &[u8]| {
            Some(serde_json::from_slice::<Value>(line).ok()?["path"].as_str()?.into())
        };
        self.listed = text.split(|&byte| byte == b'\n').filter_map(path).collect();
        if text.last().is_some_and(|&last| last != b'\n') {
            fs_err::OpenOptions::new().append(true).open(file)?.write_all(b"\n")?;
        }
        Ok(())
    }
}
