use std::fmt::Display;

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
    /// An operation on tensors failed.
    #[error(transparent)]
    Tensor(#[from] isotrain_torch::Error),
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

    pub(crate) fn invalid(problem: impl Display) -> Self {
        Self::Invalid(problem.to_string())
    }
}

impl From<tch::TchError> for Error {
    fn from(error: tch::TchError) -> Self {
        Self::Tensor(error.into())
    }
}
