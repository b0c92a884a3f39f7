//! Progress on standard error: a bar on a terminal, and plain lines elsewhere.

use std::io::Write;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use isotrain_comm::Shards;

use crate::Summary;
use crate::run::{Point, RunProgress, TimeSplit};

const BAR_EVERY: Duration = Duration::from_millis(250);
/// Training time after which it is fair to say what holds a run back.
const JUDGE_AFTER_SECONDS: f64 = 10.0;
const LINE_EVERY: Duration = Duration::from_secs(10);

pub struct ProgressDisplay {
    shards: Shards,
    bar: ProgressBar,
    /// When and at which step the run began.
    start: (Instant, u64),
    /// The training steps since the last display, and when that was.
    recent: Summary,
    shown: Instant,
    /// The samples and seconds of this epoch's training, and the run's time, since the program began.
    epoch: (usize, f64),
    time: TimeSplit,
    has_warned: bool,
}

impl ProgressDisplay {
    pub fn new(shards: Shards) -> Self {
        let style =
            ProgressStyle::with_template("{prefix} {bar:20.cyan/dim} {pos}/{len} {wide_msg}");
        let bar = ProgressBar::no_length()
            .with_style(style.expect("a valid template").progress_chars("━╸─"));
        let now = Instant::now();
        Self {
            shards,
            bar,
            start: (now, 0),
            recent: Summary::default(),
            shown: now,
            epoch: (0, 0.0),
            time: TimeSplit::default(),
            has_warned: false,
        }
    }

    /// The times so far are those of other ranks.
    pub fn regroup(&mut self, shards: Shards) {
        (self.shards, self.time) = (shards, TimeSplit::default());
    }

    fn print(&self, line: &str) {
        // A closed standard error is no reason to end a run.
        self.bar.suspend(|| {
            drop(writeln!(std::io::stderr(), "{}", isotrain_comm::wording::for_terminal(line)))
        });
    }

    /// Judged by the run so far, its validation included.
    fn time_left(&self, run: &RunProgress) -> String {
        if !run.knows_length() {
            return String::new();
        }
        let (began, first_step) = self.start;
        let per_step = began.elapsed().as_secs_f64() / (run.step() - first_step).max(1) as f64;
        duration(per_step * run.max_steps().saturating_sub(run.step()) as f64) + " left"
    }

    fn is_due(&self) -> bool {
        self.shown.elapsed() >= if self.bar.is_hidden() { LINE_EVERY } else { BAR_EVERY }
    }

    fn show(&mut self, run: &RunProgress, status: String) {
        self.shown = Instant::now();
        if self.bar.is_hidden() {
            let all =
                if run.knows_length() { format!("/{}", run.max_steps()) } else { String::new() };
            self.print(&format!(
                "{}  step {}{all}  {}",
                epoch(run),
                run.step(),
                status.trim_start()
            ));
        }
        self.bar.set_prefix(epoch(run));
        self.bar.set_message(status);
    }
}

fn epoch(run: &RunProgress) -> String {
    if run.knows_epoch_length() || run.length_in_epochs().is_some() {
        format!("epoch {}/{}", run.epoch(), run.max_epochs())
    } else {
        format!("epoch {}", run.epoch())
    }
}

fn speed((samples, seconds): (usize, f64)) -> String {
    match samples as f64 / seconds {
        // A resume at an epoch's end has timed none of its steps.
        _ if samples == 0 => String::new(),
        slow if slow < 100.0 => format!("{slow:.1} samples/s"),
        fast => format!("{fast:.0} samples/s"),
    }
}

fn duration(seconds: f64) -> String {
    match seconds.round() as u64 {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
    }
}

impl ProgressDisplay {
    pub fn at(&mut self, point: Point, run: &RunProgress) {
        match point {
            Point::BeforeRun => {
                self.start = (Instant::now(), run.step());
                if run.knows_length() {
                    self.bar.set_length(run.max_steps());
                } else if let Ok(style) =
                    ProgressStyle::with_template("{prefix} step {pos} {wide_msg}")
                {
                    self.bar.set_style(style);
                }
                self.bar.set_position(run.step());
            }
            Point::AfterRun if run.step() > self.start.1 && self.time.seconds() > 0.0 => {
                self.print(&format!("time in training: {}", self.time));
            }
            Point::BeforeTrainEpoch => {
                self.epoch = (0, 0.0);
                self.shown = Instant::now();
                self.recent = Summary::default();
            }
            Point::AfterTrainStep => self.after_train_step(run),
            Point::AfterTrainEpoch => self.after_train_epoch(run),
            Point::AfterValStep if self.is_due() => {
                let (done, all) = (run.step_in_epoch(), run.steps_per_epoch());
                let all = if all > 0 { format!("/{all}") } else { String::new() };
                self.show(run, format!("validating {done}{all}"));
            }
            Point::AfterValEpoch => {
                let summary = run.epoch_summary();
                let samples = summary.describe_samples();
                self.print(&format!("{}  val    {summary}  {samples}", epoch(run)));
            }
            _ => {}
        }
    }

    fn after_train_step(&mut self, run: &RunProgress) {
        self.recent.absorb(run.step_summary());
        self.epoch =
            (self.epoch.0 + run.step_summary().samples(), self.epoch.1 + run.step_time().seconds());
        self.time.absorb(run.step_time());
        if !self.has_warned
            && self.time.seconds() > JUDGE_AFTER_SECONDS
            && let Some(verdict) = self.time.bottleneck(&self.shards)
        {
            self.has_warned = true;
            self.print(&format!("warning: {verdict}"));
        }
        self.bar.set_position(run.step());
        if self.is_due() || (run.step() == self.start.1 + 1 && !self.bar.is_hidden()) {
            let recent = std::mem::take(&mut self.recent);
            self.show(run, format!("{}  {}  {recent}", self.time_left(run), speed(self.epoch)));
        }
    }

    fn after_train_epoch(&self, run: &RunProgress) {
        let (summary, left) = (run.epoch_summary(), self.time_left(run));
        let replaced = match summary.unreadable() {
            0 => String::new(),
            count => format!("  {count} unreadable replaced"),
        };
        self.print(&format!(
            "{}  train  {summary}{replaced}  {}  {left}",
            epoch(run),
            speed(self.epoch)
        ));
    }
}

impl Drop for ProgressDisplay {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
