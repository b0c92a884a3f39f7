//! What steers training from outside a step: schedules, early stopping and parameter groups.

mod curve;
mod early_stopping;
mod groups;
mod scheduler;

pub use curve::{Curve, Schedule, Warmup, WarmupShape};
pub use early_stopping::EarlyStopping;
pub use groups::{Multipliers, ParamGroups, check_not_negative};
pub use scheduler::{HIGHEST_RATE, Scheduler, Target};
