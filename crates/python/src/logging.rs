//! Hands Rust's messages to Python's `logging`.

use std::cell::{Cell, RefCell};
use std::io::{self, Write};

use pyo3::prelude::*;
use tracing::{Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;

/// When a call's messages reach Python.
#[derive(Clone, Copy)]
pub enum Delivery {
    AtOnce,
    Afterwards,
}

thread_local! {
    /// `None` on Rust's own threads. They write to standard error, so that none waits for the GIL.
    static DELIVERY: Cell<Option<Delivery>> = const { Cell::new(None) };
    /// Each message, and whether it is a warning.
    static WAITING: RefCell<Vec<(String, bool)>> = const { RefCell::new(Vec::new()) };
}

pub fn forward_to_python() {
    let plain = tracing_subscriber::fmt().without_time().with_level(false).with_target(false);
    let _ = tracing::subscriber::set_global_default(plain.with_writer(Logger).finish());
}

/// Runs `work`, and has Python log its messages.
pub fn capture<R>(py: Python, delivery: Delivery, work: impl FnOnce() -> R) -> PyResult<R> {
    let before = DELIVERY.replace(Some(delivery));
    let result = work();
    DELIVERY.set(before);
    for (message, is_warning) in WAITING.take() {
        log(py, &message, is_warning)?;
    }
    Ok(result)
}

/// `ImageData`'s keywords are the keys of a recipe's `[data]`, which messages quote with that section.
pub fn with_python_names(message: &str) -> String {
    let mut message = message.to_owned();
    for key in isotrain_recipe_core::Recipe::keys() {
        let Some(keyword) = key.strip_prefix("data.") else { continue };
        for end in ["`", " =", "["] {
            message = message.replace(&format!("`{key}{end}"), &format!("`{keyword}{end}"));
        }
    }
    isotrain_comm::wording::for_terminal(&message).into_owned()
}

fn log(py: Python, message: &str, is_warning: bool) -> PyResult<()> {
    let errors = py.import("isotrain._base.errors")?;
    errors.call_method1("log_native", (with_python_names(message), is_warning)).map(drop)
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
        let text = String::from_utf8_lossy(line);
        match DELIVERY.get() {
            None => io::stderr().write_all(line)?,
            Some(Delivery::AtOnce) => {
                Python::attach(|py| log(py, text.trim_end(), self.is_warning))?
            }
            Some(Delivery::Afterwards) => {
                WAITING.with_borrow_mut(|all| all.push((text.trim_end().into(), self.is_warning)));
            }
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
