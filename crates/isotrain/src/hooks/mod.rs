//! The hooks that a runner adds by itself, on rank 0.

mod json_log;
mod progress;

pub(crate) use json_log::JsonLog;
pub(crate) use progress::Progress;

/// Late, so that they show what other hooks have done.
const PRIORITY: u8 = 90;
