use std::error::Error;
use std::fmt;

use serde::{Deserialize, Serialize};

/// Why a job ended: the first cause, in one message, and the exit status that suits it.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    message: String,
    exit_code: u8,
    is_death: bool,
}

impl Failure {
    /// The exit status of a job that saved and stopped in good order, and can go on later.
    pub const INTERRUPTED: u8 = 75;

    /// A failure with exit status 1.
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), exit_code: 1, is_death: false }
    }

    /// A process or a host is gone, which a restart may mend.
    pub(crate) fn death(message: String) -> Self {
        Self { is_death: true, ..Self::new(message) }
    }

    pub(crate) fn is_death(&self) -> bool {
        self.is_death
    }

    /// Sets the exit status. It reaches the launcher when a rank returns this failure.
    ///
    /// Any status but 1 marks a matter of the whole job, such as a wrong setting, and on one host
    /// the message then names no rank.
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

    /// Where `hosts_differ`, a setting too may be wrong on just one of them.
    pub(crate) fn found_by(self, who: &str, hosts_differ: bool) -> Self {
        match self.exit_code == 1 || (hosts_differ && self.exit_code != Self::INTERRUPTED) {
            true => Self { message: format!("{who}: {}", self.message), ..self },
            false => self,
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&crate::wording::for_terminal(&self.message))
    }
}

// `main` prints the `Debug` form of an error that it returns.
impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error for Failure {}
