use std::error::Error;
use std::fmt;

/// Why a job ended: the first cause, in one message, and the exit status that suits it.
#[derive(Clone, PartialEq, Eq)]
pub struct Failure {
    message: String,
    exit_code: u8,
}

impl Failure {
    /// A failure with exit status 1.
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), exit_code: 1 }
    }

    /// Sets the exit status. It reaches the launcher when a rank returns this failure.
    ///
    /// Any status but 1 marks a matter of the whole job, such as a wrong setting, and the message
    /// then names no rank.
    pub fn with_exit_code(self, exit_code: u8) -> Self {
        Self { exit_code, ..self }
    }

    /// The status with which a command should exit.
    pub fn exit_code(&self) -> u8 {
        self.exit_code
    }

    pub(super) fn from_error(error: &(dyn Error + 'static)) -> Self {
        if let Some(failure) = error.downcast_ref::<Self>() {
            return failure.clone();
        }
        let mut message = error.to_string();
        for cause in std::iter::successors(error.source(), |&cause| cause.source()) {
            let cause = cause.to_string();
            if !message.contains(&cause) {
                message = format!("{message}: {cause}");
            }
        }
        Self::new(message)
    }

    pub(super) fn on_rank(self, rank: usize) -> Self {
        match self.exit_code {
            1 => Self { message: format!("rank {rank}: {}", self.message), ..self },
            _ => self,
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

// `main` prints the `Debug` form of an error that it returns.
impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error for Failure {}
