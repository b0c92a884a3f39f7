use std::fmt::Display;
use std::path::{Path, PathBuf};

use isotrain_comm::wording::shown;

/// The result of reading data.
pub type Result<T> = std::result::Result<T, Error>;

/// Why data could not be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file or folder is missing, unreadable or not what it should be.
    #[error("{}: {problem}", shown(path))]
    File {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// A line of a text file is wrong or ambiguous.
    #[error("{}:{line}: {problem}", shown(path))]
    Line {
        /// The file.
        path: PathBuf,
        /// The line's number, from 1.
        line: usize,
        /// What is wrong with it.
        problem: String,
    },
    /// One sample is missing or damaged, and would be on every try. A loader may skip it.
    #[error("{}: {reason}", shown(path))]
    Unreadable {
        /// Its file, or its place in one.
        path: String,
        /// What is wrong with it.
        reason: String,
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

    /// A problem with a line of a text file.
    pub fn line(path: &Path, line: usize, problem: impl Display) -> Self {
        Self::Line { path: path.to_owned(), line, problem: problem.to_string() }
    }

    /// A sample that is missing or damaged.
    pub fn unreadable(path: impl Display, reason: impl Display) -> Self {
        Self::Unreadable { path: path.to_string(), reason: reason.to_string() }
    }

    /// Any other problem.
    pub fn other(problem: impl Display) -> Self {
        Self::Other(problem.to_string())
    }
}
