//! An idle connection between each two hosts, on the way that their data takes.
//!
//! Gloo would wait for ever on a cut link, and the control channels cross only the links to rank
//! 0's host.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use super::Store;
use super::channel::{ControlChannel, is_closed, ready};

/// The control channels time out this much sooner, since they can tell a lost host from a lost link.
const MARGIN: Duration = Duration::from_secs(2);
/// Gloo has just connected the same hosts.
const CONNECT_WITHIN: Duration = Duration::from_secs(60);

/// The connections last as long as this value.
pub(super) struct LinkMonitor(Vec<TcpStream>);

impl Drop for LinkMonitor {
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
    pub fn start(
        &self,
        hosts: usize,
        limit: Duration,
        on_cut: impl Fn(usize) + Send + 'static,
    ) -> io::Result<LinkMonitor> {
        let (mut channels, mut monitor) = (Vec::new(), LinkMonitor(Vec::new()));
        for (host, socket) in self.connect(hosts)? {
            monitor.0.push(socket.try_clone()?);
            channels
                .push((host, ControlChannel::kept_alive(socket, limit.saturating_add(MARGIN))?));
        }
        let watch = move || {
            while !channels.is_empty() {
                let sockets = Vec::from_iter(channels.iter().map(|(_, channel)| channel.as_fd()));
                let Ok(ended) = ready(&sockets, CONNECT_WITHIN) else { return };
                for (host, mut channel) in
                    ended.into_iter().rev().map(|at| channels.swap_remove(at))
                {
                    // A rank that has ended is for others to report.
                    if channel.receive::<()>(Duration::ZERO).is_err_and(|error| !is_closed(&error))
                    {
                        on_cut(host);
                    }
                }
            }
        };
        std::thread::Builder::new().name("tripwire".into()).spawn(watch).map(|_| monitor)
    }

    /// Calls the hosts before this one, and answers those after it.
    fn connect(&self, hosts: usize) -> io::Result<Vec<(usize, TcpStream)>> {
        let (began, key) = (Instant::now(), |host| format!("{}/tripwire/{host}", self.token));
        let in_time =
            || (began.elapsed() < CONNECT_WITHIN).then_some(()).ok_or(ErrorKind::TimedOut);
        let listener = TcpListener::bind((super::interface::address_in_use(self.address), 0))?;
        self.store.set(&key(self.host), &listener.local_addr()?.to_string())?;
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
            if ready(&[listener.as_fd()], MARGIN)?.is_empty() {
                continue;
            }
            let ((mut socket, _), mut number) = (listener.accept()?, [0; 8]);
            socket.set_read_timeout(Some(CONNECT_WITHIN))?;
            let host = socket.read_exact(&mut number).map(|()| u64::from_le_bytes(number) as usize);
            sockets.extend(host.ok().filter(|&host| host < hosts).map(|host| (host, socket)));
        }
        Ok(sockets)
    }
}
