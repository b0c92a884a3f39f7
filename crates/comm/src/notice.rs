//! What ranks say on standard error about waiting and ending.

use std::fmt::Display;
use std::io::{self, IsTerminal};
use std::time::Duration;

use crate::Failure;

const FIRST_WARNING_AFTER: Duration = Duration::from_secs(20);

/// Spaces out the warnings about a long wait: each comes after three times as long as the last.
#[derive(Default)]
pub(crate) struct WarningBackoff(u32);

impl WarningBackoff {
    pub fn is_due(&mut self, waited: Duration) -> bool {
        let is_due = waited >= FIRST_WARNING_AFTER.saturating_mul(3_u32.saturating_pow(self.0));
        self.0 += u32::from(is_due);
        is_due
    }
}

pub(crate) fn waiting(who: &str, call: impl Display, waited: Duration) -> String {
    format!("waiting for {who} since {}s ago, in {call}", waited.as_secs())
}

pub(crate) fn stuck(who: &str, call: impl Display, limit: Duration) -> String {
    format!("{who} did not reach {call} within {limit:?}: stopped or stuck")
}

pub(crate) fn info(message: &str) {
    print(message);
}

pub(crate) fn warn(message: String) {
    print(&format!("warning: {message}"));
}

pub(crate) fn last_words(cause: &Failure) {
    print(&format!(
        "{}{cause}",
        if cause.exit_code() == Failure::INTERRUPTED { "" } else { "error: " }
    ));
}

/// Not through `stderr()`, whose lock the working thread may hold.
fn print(line: &str) {
    let clear_progress = if io::stderr().is_terminal() { "\r\x1b[2K" } else { "" };
    let line = crate::wording::for_terminal(line);
    let _ = rustix::io::write(io::stderr(), format!("{clear_progress}{line}\n").as_bytes());
}
