use std::fmt::Display;

use isotrain_comm::Failure;

/// The result of anything in this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a run cannot go on. Each loop turns it into an error of its own.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A setting is out of range, or does not suit the model or the data.
    #[error("{0}")]
    Setting(String),
    /// A model, batch or saved state is not what isotrain needs, or the ranks differ in one.
    #[error("{0}")]
    Invalid(String),
    /// A loss or a gradient is NaN or infinite.
    #[error("{0}\nhint: look at those samples, lower the learning rate, or clip the gradient")]
    NonFinite(String),
    /// A signal or the time limit ended the run, after it was saved.
    #[error("{0}")]
    Interrupted(String),
    /// A collective failed.
    #[error(transparent)]
    Comm(#[from] isotrain_comm::Error),
    /// Data could not be read.
    #[error(transparent)]
    Data(#[from] isotrain_data::Error),
    /// A file could not be read or written.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// Any other error, such as a loop's own on its way through this crate.
    #[error(transparent)]
    Other(#[from] Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// Makes an [`Other`](Self::Other) of an error or a message.
    pub fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Other(error.into())
    }

    /// Makes an [`Invalid`](Self::Invalid) of a message.
    pub fn invalid(problem: impl Display) -> Self {
        Self::Invalid(problem.to_string())
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::new(error.to_string()).with_exit_code(match error {
            Error::Setting(_) => 2,
            Error::Interrupted(_) => Self::INTERRUPTED,
            _ => 1,
        })
    }
}
