//! Where each rank's time goes, and what that says about a run.

use std::fmt;
use std::time::{Duration, Instant};

use isotrain_comm::wording::hint_for;
use isotrain_comm::{Group, Shards};
use serde::{Deserialize, Serialize};

use crate::Result;

/// The seconds that some training steps took, with one number for each rank.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TimeSplit {
    /// Waiting for the loader.
    pub data: Vec<f64>,
    /// The model, the optimizer and the hooks.
    pub compute: Vec<f64>,
    /// In collectives, which includes waiting for slower ranks.
    pub comm: Vec<f64>,
    /// Held up by a checkpoint.
    pub save: Vec<f64>,
}

impl TimeSplit {
    fn parts(&self) -> [&Vec<f64>; 4] {
        [&self.data, &self.compute, &self.comm, &self.save]
    }

    /// The whole time, which is about the same on every rank.
    pub fn seconds(&self) -> f64 {
        self.parts().iter().filter_map(|part| part.first()).sum()
    }

    /// Extends this to cover the steps of `later` too.
    pub fn absorb(&mut self, later: &Self) {
        for (ours, theirs) in [&mut self.data, &mut self.compute, &mut self.comm, &mut self.save]
            .into_iter()
            .zip(later.parts())
        {
            ours.resize(theirs.len(), 0.0);
            ours.iter_mut().zip(theirs).for_each(|(ours, theirs)| *ours += theirs);
        }
    }

    /// What holds the run back, if anything takes a fifth of its time.
    pub(crate) fn bottleneck(&self, shards: &Shards) -> Option<String> {
        let worst =
            |part: &[f64]| part.iter().copied().enumerate().max_by(|a, b| a.1.total_cmp(&b.1));
        let percent = |seconds: f64| (100.0 * seconds / self.seconds()).round();
        let ((starved, waiting), (slowest, computing)) =
            (worst(&self.data)?, worst(&self.compute)?);
        if percent(waiting) >= 20.0 {
            return Some(format!(
                "the loader holds the run back: rank {starved} waits for data {}% of the time\n\
                 hint: raise {} if there are cores to spare",
                percent(waiting),
                hint_for("data.workers", "num_workers")
            ));
        }
        let mut others: Vec<_> =
            self.compute.iter().enumerate().filter(|(rank, _)| *rank != slowest).collect();
        others.sort_by(|a, b| a.1.total_cmp(b.1));
        let (typical_rank, typical) = *others.get(others.len().saturating_sub(1) / 2)?;
        let hint = if shards.of_rank(slowest).len() > shards.of_rank(typical_rank).len() {
            "it runs more shards; a process count that divides the shards is more even"
        } else {
            "something else may be using its core"
        };
        let lost = percent(computing - typical);
        (lost >= 20.0).then(|| format!("rank {slowest} holds the run back: others wait for it {lost}% of the time\nhint: {hint}"))
    }
}

/// The shares of the time, over all ranks.
impl fmt::Display for TimeSplit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self.parts().map(|part| part.iter().sum::<f64>());
        let [data, compute, comm, save] =
            parts.map(|part| 100.0 * part / parts.iter().sum::<f64>());
        write!(
            f,
            "{compute:.0}% computing, {comm:.0}% communicating, {data:.0}% waiting for data, {save:.0}% saving"
        )
    }
}

pub struct Stopwatch {
    start: Instant,
    comm_at_start: Duration,
    pub data: Duration,
    pub save: Duration,
}

impl Stopwatch {
    pub fn start(group: &Group) -> Self {
        let comm_at_start = group.time_in_collectives();
        Self { start: Instant::now(), comm_at_start, data: Duration::ZERO, save: Duration::ZERO }
    }

    pub fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    /// Discounts what has happened since `pause` was started.
    pub fn leave_out(&mut self, pause: &Self, group: &Group) {
        self.start += pause.start.elapsed();
        self.comm_at_start += group.time_in_collectives() - pause.comm_at_start;
    }

    /// Every rank's time since the start or the last lap.
    pub fn lap(&mut self, group: &Group) -> Result<TimeSplit> {
        let Self { start, comm_at_start, data, save } = std::mem::replace(self, Self::start(group));
        let comm = self.comm_at_start - comm_at_start;
        let compute = (self.start - start).saturating_sub(data + comm + save);
        let all = group.all_gather(&[data, compute, comm, save].map(|part| part.as_secs_f64()))?;
        let [data, compute, comm, save] =
            [0, 1, 2, 3].map(|part| all[part..].iter().step_by(4).copied().collect());
        Ok(TimeSplit { data, compute, comm, save })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(shards: usize, data: [f64; 3], compute: [f64; 3]) -> String {
        let comm = (0..3).map(|rank| 10.0 - data[rank] - compute[rank]).collect();
        let split =
            TimeSplit { data: data.into(), compute: compute.into(), comm, save: vec![0.0; 3] };
        split.bottleneck(&Shards::new(shards, 0, 3).unwrap()).unwrap_or_default()
    }

    #[test]
    fn the_loader_or_a_slow_rank_is_named() {
        assert_eq!(verdict(3, [0.5; 3], [9.0, 8.0, 8.5]), "");
        assert!(
            verdict(3, [0.0, 4.0, 0.0], [6.0; 3])
                .starts_with("the loader holds the run back: rank 1 waits for data 40%")
        );
        let slow = verdict(3, [0.0; 3], [5.0, 5.0, 10.0]);
        assert!(
            slow.starts_with("rank 2 holds the run back: others wait for it 50%")
                && slow.ends_with("its core")
        );
        assert!(verdict(4, [0.0; 3], [10.0, 5.0, 5.0]).contains("it runs more shards"));
    }
}
