use std::fmt::Display;

use isotrain_comm::Failure;

/// The exit status of a run that saved and stopped, and wants to be run again (`EX_TEMPFAIL`).
pub const INTERRUPTED: u8 = Failure::INTERRUPTED;

/// The result of anything in isotrain.
pub type Result<T> = std::result::Result<T, Error>;

/// Why training cannot go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is out of range, or does not suit the model or the data.
    #[error("{0}")]
    Setting(String),
    /// A model, batch or saved state is not what isotrain needs, or the ranks differ in one.
    #[error("{0}")]
    Invalid(String),
    /// A loss or a gradient is NaN or infinite. The parameters and buffers are still sound.
    #[error("{0}\nhint: look at those samples, lower the learning rate, or clip the gradient")]
    NonFinite(String),
    /// A signal or the time limit ended the run, after it was saved. Running it again resumes it.
    #[error("{0}")]
    Interrupted(String),
    /// An operation on tensors failed.
    #[error(transparent)]
    Tensor(isotrain_torch::Error),
    /// A collective failed.
    #[error(transparent)]
    Comm(#[from] isotrain_comm::Error),
    /// Data could not be read.
    #[error(transparent)]
    Data(#[from] isotrain_data::Error),
    /// A file could not be read or written.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// An error of a model's or a hook's own.
    #[error(transparent)]
    Other(#[from] Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// Wraps an error, or a message, from a model or a hook.
    pub fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Other(error.into())
    }

    /// The exit status that suits the error: 2 for a setting, 75 for an interruption, or else 1.
    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Setting(_) => 2,
            Self::Interrupted(_) => INTERRUPTED,
            _ => 1,
        }
    }

    pub(crate) fn invalid(problem: impl Display) -> Self {
        Self::Invalid(problem.to_string())
    }
}

impl From<tch::TchError> for Error {
    fn from(error: tch::TchError) -> Self {
        Self::Tensor(error.into())
    }
}

impl From<isotrain_torch::Error> for Error {
    fn from(error: isotrain_torch::Error) -> Self {
        match error {
            isotrain_torch::Error::Comm(error) => Self::Comm(error),
            other => Self::Tensor(other),
        }
    }
}

impl From<isotrain_core::Error> for Error {
    fn from(error: isotrain_core::Error) -> Self {
        use isotrain_core::Error as Core;
        match error {
            Core::Setting(message) => Self::Setting(message),
            Core::Invalid(message) => Self::Invalid(message),
            Core::NonFinite(message) => Self::NonFinite(message),
            Core::Interrupted(message) => Self::Interrupted(message),
            Core::Comm(error) => Self::Comm(error),
            Core::Data(error) => Self::Data(error),
            Core::Io(error) => Self::Io(error),
            // One of ours comes back as it went in.
            Core::Other(error) => error.downcast().map_or_else(Self::Other, |own| *own),
        }
    }
}

/// Wraps an error for its way through the core.
pub(crate) fn into_core(error: impl Into<Error>) -> isotrain_core::Error {
    isotrain_core::Error::other(error.into())
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::new(error.to_string()).with_exit_code(error.exit_code())
    }
}
