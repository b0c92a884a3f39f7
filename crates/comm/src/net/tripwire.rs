//! An idle connection between each two hosts, on the way that their data takes.
//!
//! Gloo would wait for ever on a cut link, and the hub's lines cross only those to rank 0's host.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use super::Store;
use super::line::{Line, is_closed, ready};

/// By how much the hub's lines break first, since they can tell a lost host from a lost link.
const MARGIN: Duration = Duration::from_secs(2);
/// Gloo has just connected the same hosts.
const CONNECT_WITHIN: Duration = Duration::from_secs(60);

/// The connections last as long as this value.
pub(super) struct Tripwire(Vec<TcpStream>);

impl Drop for Tripwire {
    fn drop(&mut self) {
        self.0.iter().for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }
}

/// A host's first rank.
pub(super) struct End<'a> {
    pub store: &'a dyn Store,
    pub token: &'a str,
    pub host: usize,
    /// Where Gloo listens, unless an interface is named.
    pub address: IpAddr,
}

impl End<'_> {
    /// `on_cut` gets the other end of a link that has been cut, as one of the `hosts`.
    pub fn lay(
        &self,
        hosts: usize,
        limit: Duration,
        on_cut: impl Fn(usize) + Send + 'static,
    ) -> io::Result<Tripwire> {
        let (mut lines, mut laid) = (Vec::new(), Tripwire(Vec::new()));
        for (host, socket) in self.connect(hosts)? {
            laid.0.push(socket.try_clone()?);
            lines.push((host, Line::kept_alive(socket, limit.saturating_add(MARGIN))?));
        }
        let watch = move || {
            while !lines.is_empty() {
                let sockets = Vec::from_iter(lines.iter().map(|(_, line)| line.as_fd()));
                let Ok(ended) = ready(&sockets, CONNECT_WITHIN) else { return };
                for (host, mut line) in ended.into_iter().rev().map(|at| lines.swap_remove(at)) {
                    // A rank that has ended is for others to report.
                    if line.receive::<()>(Duration::ZERO).is_err_and(|error| !is_closed(&error)) {
                        on_cut(host);
                    }
                }
            }
        };
        std::thread::Builder::new().name("tripwire".into()).spawn(watch).map(|_| laid)
    }

    /// Calls the hosts before this one, and answers those after it.
    fn connect(&self, hosts: usize) -> io::Result<Vec<(usize, TcpStream)>> {
        let (began, key) = (Instant::now(), |host| format!("{}/tripwire/{host}", self.token));
        let in_time =
            || (began.elapsed() < CONNECT_WITHIN).then_some(()).ok_or(ErrorKind::TimedOut);
        let door = TcpListener::bind((super::interface::address_in_use(self.address), 0))?;
        self.store.set(&key(self.host), &door.local_addr()?.to_string())?;
        let mut sockets = Vec::new();
        while sockets.len() < self.host {
            let Some(address) = self.store.get(&key(sockets.len()))? else {
                in_time()?;
                std::thread::sleep(Duration::from_millis(5));
                continue;
            };
            let address: SocketAddr = address.parse().map_err(io::Error::other)?;
            let mut socket = TcpStream::connect_timeout(&address, CONNECT_WITHIN)?;
            socket.write_all(&(self.host as u64).to_le_bytes())?;
            sockets.push((sockets.len(), socket));
        }
        while sockets.len() < hosts - 1 {
            in_time()?;
            if ready(&[door.as_fd()], MARGIN)?.is_empty() {
                continue;
            }
            let ((mut socket, _), mut number) = (door.accept()?, [0; 8]);
            socket.set_read_timeout(Some(CONNECT_WITHIN))?;
            let host = socket.read_exact(&mut number).map(|()| u64::from_le_bytes(number) as usize);
            sockets.extend(host.ok().filter(|&host| host < hosts).map(|host| (host, socket)));
        }
        Ok(sockets)
    }
}
