//! What a run does next.
//!
//! [`RunProgress`] is where a run stands, as hooks see it. [`RunControl`] takes the run's folder,
//! and tells a loop the next [`Action`] until that is to leave.

mod control;
mod progress;
mod timing;
mod work_dir;
mod workflow;

pub use control::{Action, RunControl, RunOptions};
pub use progress::{Mode, OpenEpochs, Point, RunProgress};
pub use timing::TimeSplit;
pub use work_dir::{identity_to_resume, shards_of_run};
pub use workflow::Stage;

#[cfg(test)]
mod tests;
