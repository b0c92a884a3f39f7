//! Words that messages share.

use std::sync::atomic::{AtomicBool, Ordering};

static IS_PYTHON: AtomicBool = AtomicBool::new(false);

/// From now on, this process's hints name the arguments of the Python package.
pub fn address_python_users() {
    IS_PYTHON.store(true, Ordering::Relaxed);
}

/// The same advice for a user of the command or the crate, or for one of the Python package.
pub fn hint_for<T>(command: T, python: T) -> T {
    if IS_PYTHON.load(Ordering::Relaxed) { python } else { command }
}

/// Reads like `1 shard` or `2 shards`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
