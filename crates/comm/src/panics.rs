//! Panics as failures.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::cell::{Cell, RefCell};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use crate::Failure;

thread_local! {
    static CATCHING: Cell<bool> = const { Cell::new(false) };
    static LAST_PANIC: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Turns a panic of this thread into a failure, unprinted, so that a job gives one message.
pub fn catch_panic<R>(work: impl FnOnce() -> R) -> Result<R, Failure> {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let print = panic::take_hook();
        panic::set_hook(Box::new(move |info| match CATCHING.get() && cfg!(panic = "unwind") {
            true => LAST_PANIC.set(Some(describe(info))),
            false => print(info),
        }));
    });
    let was_catching = CATCHING.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    CATCHING.set(was_catching);
    outcome.map_err(|_| Failure::new(LAST_PANIC.take().unwrap_or("panicked".into())))
}

fn describe(info: &panic::PanicHookInfo) -> String {
    let place = info.location().map(|place| format!(" at {place}")).unwrap_or_default();
    let message = format!("panicked{place}: {}", info.payload_as_str().unwrap_or("(no message)"));
    match Backtrace::capture() {
        trace if trace.status() == BacktraceStatus::Captured => format!("{message}\n{trace}"),
        _ => message,
    }
}
