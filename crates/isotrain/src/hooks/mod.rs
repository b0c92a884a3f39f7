//! Built-in hooks. A runner adds its log and its progress display by itself.

mod early_stopping;
mod ema;
mod scheduler;

pub use early_stopping::EarlyStopping;
pub use ema::Ema;
pub use scheduler::Scheduler;

/// The methods of a built-in hook that follow from its `settings`, an expression of `self`.
macro_rules! identified_by {
    (|$hook:ident| $settings:expr) => {
        fn identity_settings(&self) -> Option<serde_json::Value> {
            let $hook = self;
            Some($settings)
        }

        fn describe(&self) -> Option<String> {
            self.identity_settings().as_ref().map(isotrain_core::identity::hook_sentence)
        }

        fn waits_for_steps(&self) -> bool {
            false
        }
    };
}
use identified_by;
