//! Hands the engine's messages to Python's `logging`.

use std::cell::Cell;
use std::io::{self, Write};

use pyo3::prelude::*;
use tracing::{Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;

thread_local! {
    static IS_PYTHONS: Cell<bool> = const { Cell::new(false) };
}

pub fn forward_to_python() {
    let plain = tracing_subscriber::fmt().without_time().with_level(false).with_target(false);
    let _ = tracing::subscriber::set_global_default(plain.with_writer(Logger).finish());
}

/// The engine's own threads write to standard error, so that none ever waits for the GIL.
pub fn on_pythons_thread<R>(work: impl FnOnce() -> R) -> R {
    let before = IS_PYTHONS.replace(true);
    let result = work();
    IS_PYTHONS.set(before);
    result
}

struct Logger;

struct Message {
    is_warning: bool,
}

impl MakeWriter<'_> for Logger {
    type Writer = Message;

    fn make_writer(&self) -> Message {
        Message { is_warning: false }
    }

    fn make_writer_for(&self, event: &Metadata) -> Message {
        Message { is_warning: *event.level() <= Level::WARN }
    }
}

impl Write for Message {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if !IS_PYTHONS.get() {
            return io::stderr().write_all(line).map(|()| line.len());
        }
        let text = String::from_utf8_lossy(line);
        Python::attach(|py| {
            let told = py
                .import("isotrain._errors")
                .and_then(|errors| errors.call_method1("tell", (text.trim_end(), self.is_warning)));
            told.map(|_| line.len()).map_err(io::Error::from)
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
