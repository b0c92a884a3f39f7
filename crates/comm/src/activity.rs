use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};

use crate::call::Call;

/// Which collective a rank is in, for another thread to see.
#[derive(Default)]
pub(crate) struct Activity {
    /// Odd within a collective.
    entries_and_exits: AtomicU64,
    call: Mutex<Call>,
}

impl Activity {
    /// A number that no other collective of this rank has.
    pub fn current(&self) -> Option<u64> {
        Some(self.entries_and_exits.load(Ordering::Relaxed)).filter(|count| count % 2 == 1)
    }

    /// The current or the last one.
    pub fn call(&self) -> Call {
        *self.call.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn during<R>(&self, call: Call, collective: impl FnOnce() -> R) -> R {
        *self.call.lock().unwrap_or_else(PoisonError::into_inner) = call;
        self.entries_and_exits.fetch_add(1, Ordering::Relaxed);
        let result = collective();
        self.entries_and_exits.fetch_add(1, Ordering::Relaxed);
        result
    }
}
