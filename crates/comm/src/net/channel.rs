//! A connection between a rank and the control server, or between two launchers.
//!
//! It carries a few messages, each as one line of JSON.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::sockopt;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::topology::Topology;
use crate::Failure;

pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");
/// This is far above the size of any [`Topology`], which is the longest message.
const LONGEST_MESSAGE: usize = 64 << 20;

/// `Hello` and `Failed` must stay as they are, so that different releases can say that they differ.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum ControlMessage {
    Hello {
        token: String,
        version: String,
        who: String,
        #[serde(rename = "card")]
        info: Value,
    },
    #[serde(rename = "Roster")]
    Topology(Topology),
    /// From a rank that has been in one collective for a while.
    Waiting,
    /// The control server's answer: the ranks that are not waiting.
    Late(Vec<usize>),
    /// From a rank that has finished, and from the control server once all have.
    Done,
    /// The `silent` ranks are dead or stopped, and cannot report it themselves.
    Failed { cause: Failure, silent: Vec<usize> },
}

pub(crate) struct ControlChannel {
    socket: File,
    unread: Vec<u8>,
}

impl ControlChannel {
    pub fn new(socket: impl Into<OwnedFd>) -> Self {
        Self { socket: socket.into().into(), unread: Vec::new() }
    }

    /// The channel breaks once the other host's kernel has been silent for `limit`. That of a stopped
    /// or busy process still answers.
    pub fn kept_alive(socket: TcpStream, limit: Duration) -> io::Result<Self> {
        let every = (limit / 10).clamp(Duration::from_secs(1), Duration::from_secs(10));
        socket.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&socket, true)?;
        sockopt::set_tcp_keepidle(&socket, every)?;
        sockopt::set_tcp_keepintvl(&socket, every)?;
        crate::os::give_up_after(&socket, limit)?;
        Ok(Self::new(socket))
    }

    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let mut text = serde_json::to_vec(message)?;
        text.push(b'\n');
        self.socket.write_all(&text)
    }

    /// Returns the next message, if it comes within about `time`. Fails once the channel has closed.
    pub fn receive<T: DeserializeOwned>(&mut self, time: Duration) -> io::Result<Option<T>> {
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                let message = serde_json::from_slice(&self.unread[..end])?;
                self.unread.drain(..=end);
                return Ok(Some(message));
            }
            if ready(&[self.socket.as_fd()], time)?.is_empty() {
                return Ok(None);
            }
            let mut more = [0; 16 << 10];
            match self.socket.read(&mut more)? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                _ if self.unread.len() > LONGEST_MESSAGE => {
                    return Err(io::ErrorKind::InvalidData.into());
                }
                count => self.unread.extend(&more[..count]),
            }
        }
    }

    /// With anything unread, the kernel would reset the connection, and drop what is yet to be sent.
    pub fn close(mut self) {
        while let Ok(Some(IgnoredAny)) = self.receive(Duration::ZERO) {}
    }
}

impl AsFd for ControlChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// The places of the sockets that have something to read, after waiting up to `time` for one.
pub(super) fn ready(sockets: &[BorrowedFd], time: Duration) -> io::Result<Vec<usize>> {
    let mut polled =
        Vec::from_iter(sockets.iter().map(|socket| PollFd::new(socket, PollFlags::IN)));
    match poll(&mut polled, Some(&time.try_into().map_err(io::Error::other)?)) {
        Ok(_) | Err(rustix::io::Errno::INTR) => {}
        Err(error) => return Err(error.into()),
    }
    Ok((0..polled.len()).filter(|&at| !polled[at].revents().is_empty()).collect())
}

/// Whether the other end's kernel has answered that its process is gone.
pub(super) fn is_closed(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe)
}

/// Describes the failure behind `error`, with which the channel to `who` has ended.
pub(crate) fn describe_loss(who: &str, error: &io::Error) -> Failure {
    Failure::death(match is_closed(error) {
        true => format!("{who} was killed, or crashed"),
        false => format!("lost contact with {who}: its host is down, or the link to it is cut"),
    })
}
