//! What rank 0 tells of a run: the JSON log, its copy for TensorBoard, the list of unreadable
//! samples, and the progress on standard error.

mod display;
mod json_log;
mod tensorboard;
mod unreadable;

use display::ProgressDisplay;
use isotrain_comm::Shards;
use json_log::JsonLog;
use unreadable::UnreadableLog;

use crate::Result;
use crate::checkpoint::Manifest;
use crate::run::{Point, RunOptions, RunProgress};
use crate::step::StepControl;

/// All of a run's logs. A loop calls them as one hook, at every point.
pub struct Logs {
    json: Option<JsonLog>,
    unreadable: UnreadableLog,
    display: Option<ProgressDisplay>,
    shows_progress: bool,
    /// False on a rank that only follows along, in case it becomes rank 0.
    is_master: bool,
}

impl Logs {
    /// Their priority as a hook: late, so that they show what other hooks have done.
    pub const PRIORITY: u8 = 90;

    /// The logs of a run, if this rank keeps them. No file is touched before the first point.
    pub fn new(options: &RunOptions, run: &RunProgress, steps: &StepControl) -> Option<Self> {
        let is_master = run.is_master();
        steps.group.keeps_masters_state().then(|| Self {
            json: run.work_dir().map(|folder| JsonLog::new(folder, options.log_every)),
            unreadable: UnreadableLog::default(),
            display: (is_master && options.shows_progress)
                .then(|| ProgressDisplay::new(steps.shards)),
            shows_progress: options.shows_progress,
            is_master,
        })
    }

    /// Follows a change of the ranks. A new rank 0 writes what the last one had not got to.
    pub(crate) fn regroup(&mut self, run: &RunProgress, shards: Shards) -> Result<()> {
        if run.is_master() && !std::mem::replace(&mut self.is_master, true) {
            self.json.iter_mut().try_for_each(JsonLog::take_over)?;
            self.unreadable.at(Point::BeforeRun, run)?;
            self.unreadable.at(Point::AfterTrainStep, run)?;
            self.display = self.shows_progress.then(|| ProgressDisplay::new(shards));
            self.display.iter_mut().for_each(|display| display.at(Point::BeforeRun, run));
        }
        self.display.iter_mut().for_each(|display| display.regroup(shards));
        Ok(())
    }

    /// Notes each phase's learning rate, before a training step.
    pub fn set_rates<'a>(&mut self, rates: impl IntoIterator<Item = (&'a str, f64)>) {
        if let Some(json) = &mut self.json {
            json.set_rates(rates);
        }
    }

    /// Writes and shows whatever is due at `point`.
    pub fn at(&mut self, point: Point, run: &RunProgress) -> Result<()> {
        if self.is_master && point == Point::BeforeRun {
            self.json.iter_mut().try_for_each(JsonLog::open)?;
        }
        self.json.iter_mut().try_for_each(|json| json.at(point, run))?;
        if self.is_master {
            self.unreadable.at(point, run)?;
        }
        self.display.iter_mut().for_each(|display| display.at(point, run));
        Ok(())
    }

    /// Takes values that were recorded after their step's point had passed.
    pub fn add_late(&mut self, summary: &crate::Summary) {
        self.json.iter_mut().for_each(|json| json.add_late(summary));
    }

    /// Adds their state to a checkpoint.
    pub fn save(&self, manifest: &mut Manifest) -> Result<()> {
        self.json.iter().try_for_each(|json| json.save(manifest))
    }

    /// Takes their state back.
    pub fn load(&mut self, manifest: &Manifest) -> Result<()> {
        self.json.iter_mut().try_for_each(|json| json.load(manifest))
    }
}
