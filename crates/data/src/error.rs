use std::fmt::Display;
use std::path::{Path, PathBuf};

/// The result of reading data.
pub type Result<T> = std::result::Result<T, Error>;

/// Why data could not be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file or folder is missing, unreadable or not what it should be.
    #[error("{}: {problem}", path.display())]
    File {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// Not even one batch can be filled.
    #[error("the data set has {samples} samples, fewer than one batch of {batch_size}")]
    TooFewSamples {
        /// The size of the data set.
        samples: usize,
        /// The global batch size.
        batch_size: usize,
    },
    /// Any other problem, in words.
    #[error("{0}")]
    Other(String),
}

impl Error {
    /// A problem with a file or folder.
    pub fn file(path: &Path, problem: impl Display) -> Self {
        Self::File { path: path.to_owned(), problem: problem.to_string() }
    }

    /// Any other problem.
    pub fn other(problem: impl Display) -> Self {
        Self::Other(problem.to_string())
    }
}
