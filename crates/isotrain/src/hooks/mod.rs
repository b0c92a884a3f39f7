//! Built-in hooks. A runner adds its log and its progress display by itself.

mod early_stopping;
mod ema;
mod json_log;
mod progress;
mod scheduler;
mod tensorboard;
mod unreadable;

pub use early_stopping::EarlyStopping;
pub use ema::Ema;
pub(crate) use json_log::JsonLog;
pub(crate) use progress::Progress;
pub use scheduler::Scheduler;
pub(crate) use unreadable::UnreadableLog;

/// Of the log and the progress display: late, so that they show what other hooks have done.
const PRIORITY: u8 = 90;
