//! Runs a program as a trial, in a scratch folder that is removed afterwards.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use isotrain_comm::{Failure, StopSignals};
use isotrain_core::trial::{self, Request, Trial};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

const LOOK_EVERY: Duration = Duration::from_millis(20);
const MESSAGES_FILE: &str = "messages.txt";

pub(crate) struct Scratch {
    pub trial: Trial,
    folder: TempDir,
}

/// A program that has ended before its trial did.
pub(crate) struct Unfinished {
    /// `None` if a signal ended it.
    pub status: Option<i32>,
    /// What it has printed, if that was kept from the user.
    pub messages: String,
}

impl Unfinished {
    pub fn into_failure(self, what: &str) -> Failure {
        let why = match self.status {
            Some(0) => "the program has ended without a `Runner` or a `Run` that trains".into(),
            Some(status) => format!("the program has ended with status {status}"),
            None => "the program was killed".to_owned(),
        };
        let messages = self.messages.trim_end();
        let end =
            if messages.is_empty() { String::new() } else { format!(", after this:\n{messages}") };
        Failure::new(format!("{what}: {why}{end}"))
    }
}

/// Its status is not 1, which would mean that the runs differ.
fn io_failure(what: &str) -> impl Fn(std::io::Error) -> Failure {
    move |error| crate::usage_error(format!("cannot {what}: {error}"))
}

impl Scratch {
    pub fn new(
        request: Request,
        source: Option<&Path>,
        batches: Option<&Path>,
    ) -> Result<Self, Failure> {
        let folder = tempfile::Builder::new().prefix("isotrain-").tempdir();
        let folder = folder.map_err(io_failure("make a temporary folder"))?;
        Ok(Self { trial: Trial::create(folder.path(), request, source, batches)?, folder })
    }

    /// If it `is_quiet`, the program's output is kept for a failure's message.
    pub fn run(
        &self,
        command: &mut Command,
        is_quiet: bool,
    ) -> Result<Result<trial::Outcome, Unfinished>, Failure> {
        let messages = self.folder.path().join(MESSAGES_FILE);
        if is_quiet {
            let file =
                std::fs::File::create(&messages).and_then(|file| Ok((file.try_clone()?, file)));
            let (stdout, stderr) = file.map_err(io_failure("write to the temporary folder"))?;
            command.stdin(Stdio::null()).stdout(stdout).stderr(stderr);
        }
        // So that the scratch folder is removed.
        let signals = StopSignals::catch().map_err(io_failure("catch signals"))?;
        let start = format!("start {}", command.get_program().display());
        let spawned = command.env(trial::VARIABLE, self.trial.folder()).spawn();
        let mut program = spawned.map_err(io_failure(&start))?;
        let mut is_stopping = false;
        let status = loop {
            if let Some(status) = program.try_wait().map_err(io_failure("wait for the program"))? {
                break status;
            }
            if signals.received() && !std::mem::replace(&mut is_stopping, true) {
                let _ = kill_process(Pid::from_child(&program), Signal::TERM);
            }
            std::thread::sleep(LOOK_EVERY);
        };
        if signals.received() {
            return Err(Failure::new("stopped by a signal").with_exit_code(Failure::INTERRUPTED));
        }
        Ok(self
            .trial
            .outcome()
            .ok_or_else(|| Unfinished { status: status.code(), messages: self.messages() }))
    }

    /// What a quiet program has printed.
    pub fn messages(&self) -> String {
        let bytes = std::fs::read(self.folder.path().join(MESSAGES_FILE)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into()
    }
}

/// The processes that a command starts: those of its flag, unless a trial asks for others.
pub fn nproc(given: Option<usize>) -> Result<Option<usize>, Failure> {
    Ok(Trial::current()?.and_then(|trial| trial.request.nproc).or(given))
}

/// True if this process is a trial's program, and so must not start a trial itself.
pub fn is_running() -> bool {
    std::env::var_os(trial::VARIABLE).is_some()
}
