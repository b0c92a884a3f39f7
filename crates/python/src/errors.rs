//! The way from Python into Rust, and what becomes of errors on the way back.

use isotrain_comm::catch_panic;
use isotrain_core::{Error, Result};
use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;
use serde::de::DeserializeOwned;

use crate::logging::{self, Delivery};
use crate::network;

/// Runs `work` without the GIL. Its messages are logged afterwards, so that a log handler finds no
/// lock held.
pub fn without_gil<T: Send>(py: Python, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    run_detached(py, Delivery::Afterwards, work)
}

/// The same for long work that holds no lock, such as a download. Its messages are logged at once.
pub fn without_gil_logging_at_once<T: Send>(
    py: Python,
    work: impl FnOnce() -> Result<T> + Send,
) -> PyResult<T> {
    run_detached(py, Delivery::AtOnce, work)
}

fn run_detached<T: Send>(
    py: Python,
    delivery: Delivery,
    work: impl FnOnce() -> Result<T> + Send,
) -> PyResult<T> {
    let outcome = logging::capture(py, delivery, || py.detach(|| catch_panic(work)))?;
    if let Some(exit) = network::take_exit() {
        return Err(exit);
    }
    outcome.unwrap_or_else(|panic| Err(Error::other(panic))).map_err(exception)
}

/// The exception that stands for an error.
pub fn exception(error: Error) -> PyErr {
    use isotrain_data::Error as Data;
    let message = logging::with_python_names(&error.to_string());
    let class = match error {
        Error::Setting(_) | Error::Data(Data::TooFewSamples { .. }) => {
            return PyValueError::new_err(message);
        }
        Error::Io(io) => return std::io::Error::new(io.kind(), message).into(),
        Error::Data(Data::File { .. } | Data::Unreadable { .. }) => {
            return PyOSError::new_err(message);
        }
        Error::NonFinite(_) => "NonFiniteError",
        Error::Interrupted(_) => "Interrupted",
        _ => "Error",
    };
    Python::attach(|py| {
        let errors = py.import("isotrain._base.errors");
        let made = errors.and_then(|errors| errors.call_method1(class, (message,)));
        made.map_or_else(|failure| failure, PyErr::from_value)
    })
}

/// Makes a `ValueError` of any error.
pub fn wrong_setting(error: impl ToString) -> Error {
    Error::Setting(error.to_string())
}

/// Reads what Python has written as JSON. `argument` is its name there.
pub fn parse<T: DeserializeOwned>(argument: &str, json: &str) -> PyResult<T> {
    // In two steps, so that a message has no position in a text that the user never saw.
    serde_json::from_str(json)
        .and_then(serde_json::from_value)
        .map_err(|error| PyValueError::new_err(format!("{argument}: {error}")))
}

/// Reads the name of one of an enum's values.
pub fn parse_name<T: DeserializeOwned>(argument: &str, name: &str) -> PyResult<T> {
    serde_json::from_value(name.into())
        .map_err(|error| PyValueError::new_err(format!("{argument}: {error}")))
}
