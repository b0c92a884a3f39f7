//! Messages for the user. They go to `tracing`, or to standard error if nothing listens there.

use std::fmt::Display;
use std::io::Write;

use isotrain_comm::wording::for_terminal;

/// Says something that needs no action.
pub fn info(message: impl Display) {
    tracing::info!("{message}");
    print_if_unheard(message);
}

/// Says something that the user may want to change.
pub fn warn(message: impl Display) {
    tracing::warn!("{message}");
    print_if_unheard(format_args!("warning: {message}"));
}

fn print_if_unheard(message: impl Display) {
    if tracing::dispatcher::get_default(|current| current.is::<tracing::subscriber::NoSubscriber>())
    {
        let _ = writeln!(std::io::stderr(), "{}", for_terminal(&message.to_string()));
    }
}
