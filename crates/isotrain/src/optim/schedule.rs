use isotrain_core::schedule;
use serde::Serialize;

use crate::{Curve, Result, Warmup};

/// A [`Curve`], its unit of time and its warm-up. A [`Scheduler`](crate::hooks::Scheduler) applies it.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(transparent)]
pub struct Schedule(pub(crate) schedule::Schedule);

impl Schedule {
    /// Moves along the curve at every step.
    pub fn by_step(curve: Curve) -> Self {
        Self(schedule::Schedule::by_step(curve))
    }

    /// Moves along the curve at every epoch.
    pub fn by_epoch(curve: Curve) -> Self {
        Self(schedule::Schedule::by_epoch(curve))
    }

    /// Sets the warm-up, which always counts steps.
    pub fn with_warmup(self, warmup: impl Into<Option<Warmup>>) -> Self {
        Self(self.0.with_warmup(warmup))
    }

    /// Fails if a number is out of range.
    pub fn check(&self) -> Result<()> {
        Ok(self.0.check()?)
    }

    /// The multiple for the step that follows `step` finished ones. A plateau's cuts come on top.
    pub fn multiple(&self, step: u64, steps_per_epoch: u64, max_steps: u64) -> f64 {
        self.0.multiple(step, steps_per_epoch, max_steps)
    }
}
