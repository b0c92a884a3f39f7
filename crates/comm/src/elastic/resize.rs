//! `isotrain resize`: a socket of the launcher's, which is named after its run's folder.
//!
//! A request is a number of ranks on a line. The answer is an empty line once the job has that many,
//! or else the reason why it will not.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use crate::wording::shown;
use crate::{Failure, os};

fn socket_name([device, inode]: [u64; 2]) -> String {
    format!("resize {device} {inode}")
}

/// Asks the job that trains in `folder` for so many `ranks`, and returns once it has them.
pub fn resize(folder: &Path, ranks: usize) -> Result<(), Failure> {
    let refuse = |problem: String| Failure::new(problem).with_exit_code(2);
    let found = folder.metadata().map_err(|error| refuse(format!("{}: {error}", shown(folder))))?;
    let socket = os::connect_to(&socket_name([found.dev(), found.ino()])).ok();
    let mut socket =
        socket.filter(|own| os::is_own_users(own).unwrap_or(false)).ok_or_else(|| {
            refuse(format!(
                "no job of yours that can be resized is training in {}\n\
             hint: start it with --min-nproc, and run this on its host, as the same user",
                shown(folder)
            ))
        })?;
    let mut answer = String::new();
    let _ = writeln!(socket, "{ranks}").and_then(|()| socket.read_to_string(&mut answer));
    match answer.strip_suffix('\n') {
        Some("") => Ok(()),
        Some(problem) => Err(Failure::new(problem)),
        None => Err(Failure::new("the job has ended, or is starting again")),
    }
}

/// The launcher's side.
#[derive(Default)]
pub(crate) struct ResizeRequests {
    folder: [u64; 2],
    listener: Option<UnixListener>,
    /// The request that is being carried out.
    current: Option<(UnixStream, usize)>,
}

impl ResizeRequests {
    /// The next request for the run in `folder`, unless one is still unanswered.
    pub fn next(&mut self, folder: [u64; 2]) -> Option<usize> {
        if folder != self.folder {
            let listen = || {
                let listener = os::listen_for(&socket_name(folder))?;
                listener.set_nonblocking(true).map(|()| listener)
            };
            (self.folder, self.listener) = (folder, listen().ok());
        }
        let (socket, _) =
            self.listener.as_ref().filter(|_| self.current.is_none())?.accept().ok()?;
        let ranks = read_request(&socket).ok().flatten()?;
        self.current = Some((socket, ranks));
        Some(ranks)
    }

    /// The ranks that the unanswered request asks for.
    pub fn asked(&self) -> Option<usize> {
        self.current.as_ref().map(|(_, ranks)| *ranks)
    }

    /// With an empty `problem`, it says that the request has been met.
    pub fn answer(&mut self, problem: &str) {
        if let Some((mut socket, _)) = self.current.take() {
            let _ = writeln!(socket, "{problem}");
        }
    }
}

fn read_request(socket: &UnixStream) -> io::Result<Option<usize>> {
    if !os::is_own_users(socket)? {
        return Ok(None);
    }
    socket.set_read_timeout(Some(Duration::from_millis(200)))?;
    let mut line = String::new();
    BufReader::new(socket.take(32)).read_line(&mut line)?;
    Ok(line.trim().parse().ok())
}
