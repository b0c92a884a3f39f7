//! What a run does next.
//!
//! [`RunProgress`] is where a run stands, as hooks see it. [`RunControl`] takes the run's folder,
//! and tells a loop the next [`Action`] until that is to leave.

mod control;
mod diff;
mod options;
mod progress;
mod recorder;
mod rewind;
mod starts;
mod timing;
mod work_dir;
mod workflow;

pub use control::{Action, RunControl};
pub use diff::{Comparison, Mismatch, compare_runs, where_fingerprints_part};
pub use options::{AUDIT_VARIABLE, RunOptions};
pub use progress::{Mode, OpenEpochs, Point, RunProgress};
pub(crate) use rewind::SkippedSteps;
pub use rewind::{Rewound, rewind};
pub use starts::{Start, Starts};
pub use timing::TimeSplit;
pub(crate) use work_dir::stored_identity;
pub use work_dir::{device_of_run, identity_to_resume, shards_of_run};
pub use workflow::Stage;

#[cfg(test)]
mod tests;
