//! The two crossings between Python and the engine, and what becomes of errors on the way.

use std::cell::RefCell;
use std::sync::{Mutex, MutexGuard, PoisonError};

use isotrain::comm::catch_panic;
use isotrain::{Error, data};
use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;
use serde::de::DeserializeOwned;

thread_local! {
    /// The exception that is on its way out through the engine, whose own errors are only words.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work` without the GIL. An exception from [`python`] comes out as it was raised.
pub fn engine<T: Send>(
    py: Python,
    work: impl FnOnce() -> isotrain::Result<T> + Send,
) -> PyResult<T> {
    let outcome = py.detach(|| crate::logging::on_pythons_thread(|| catch_panic(work)));
    let raised = RAISED.take();
    match (raised, outcome.unwrap_or_else(|panic| Err(Error::other(panic)))) {
        (Some(raised), _) => Err(raised),
        (None, outcome) => outcome.map_err(|error| exception(py, &error)),
    }
}

/// Runs `work` with the GIL, on the thread that has called [`engine`].
///
/// After an exception that its caller had no way to pass on, it fails at once.
pub fn python<T>(work: impl FnOnce(Python) -> PyResult<T>) -> isotrain::Result<T> {
    if RAISED.with_borrow(Option::is_some) {
        return Err(Error::other("Python has raised an exception"));
    }
    Python::attach(|py| work(py).map_err(keep))
}

/// Keeps an exception for [`engine`] to raise. The first is the cause of any others.
pub fn keep(raised: PyErr) -> Error {
    let words = Error::other(raised.to_string());
    let first = RAISED.take().unwrap_or(raised);
    RAISED.set(Some(first));
    words
}

fn exception(py: Python, error: &Error) -> PyErr {
    let own = |class: &str| {
        let made = py
            .import("isotrain._errors")
            .and_then(|errors| errors.call_method1(class, (error.to_string(),)));
        made.map_or_else(|failure| failure, PyErr::from_value)
    };
    match error {
        Error::Setting(_) | Error::Data(data::Error::TooFewSamples { .. }) => {
            PyValueError::new_err(error.to_string())
        }
        Error::Io(io) => std::io::Error::new(io.kind(), error.to_string()).into(),
        Error::Data(data::Error::File { .. } | data::Error::Unreadable { .. }) => {
            PyOSError::new_err(error.to_string())
        }
        Error::NonFinite(_) => own("NonFiniteError"),
        Error::Interrupted(_) => own("Interrupted"),
        _ => own("Error"),
    }
}

/// Reads what Python has written as JSON. `argument` is its name there.
pub fn parse<T: DeserializeOwned>(argument: &str, json: &str) -> PyResult<T> {
    serde_json::from_str(json)
        .and_then(serde_json::from_value)
        .map_err(|error| PyValueError::new_err(format!("{argument}: {error}")))
}
