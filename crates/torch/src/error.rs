use tch::TchError;

/// The result of an operation on tensors.
pub type Result<T> = std::result::Result<T, Error>;

/// Why an operation on tensors failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// libtorch refused, or the tensor does not suit the operation.
    #[error("{0}")]
    Tensor(String),
    /// A collective failed.
    #[error(transparent)]
    Comm(#[from] isotrain_comm::Error),
}

impl From<TchError> for Error {
    fn from(error: TchError) -> Self {
        match error {
            TchError::Torch(message) => Self::Tensor(without_cpp_trace(&message).into()),
            other => Self::Tensor(other.to_string()),
        }
    }
}

/// A libtorch message without the C++ stack trace that follows it.
pub(crate) fn without_cpp_trace(message: &str) -> &str {
    message.split("\nException raised from").next().unwrap_or(message).trim_end()
}
