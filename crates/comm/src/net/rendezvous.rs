//! How a rank finds the control server.
//!
//! On one host that is a socket with a name, and no port. Otherwise rank 0 leaves the server's port
//! in the master's store, where Gloo's ranks later find each other too.

use std::fmt;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use super::channel::ControlChannel;
use super::{Network, Place, Store, control_server};
use crate::os::{self, is_own_users};
use crate::{Failure, notice};

/// torchrun's store may outlive a restart, so the value can be stale. Its port is then closed.
const CONTROL_SERVER_KEY: &str = "isotrain/hub";
const RETRY_EVERY: Duration = Duration::from_millis(50);
const CONNECT_WITHIN: Duration = Duration::from_secs(3);

/// The address of the store, on rank 0's host.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Master {
    pub host: String,
    pub port: u16,
    /// Whether torchrun's agent serves the store. Otherwise rank 0 does.
    pub is_served: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Rendezvous {
    /// All ranks are on this host, where this tells their job from others.
    OnHost(String),
    At(Master),
}

impl Master {
    pub const USUAL_PORT: u16 = 29500;

    pub fn loopback() -> Self {
        Self { host: Ipv4Addr::LOCALHOST.to_string(), port: Self::USUAL_PORT, is_served: false }
    }

    /// Reads `HOST`, `HOST:PORT` or `[IPV6]:PORT`.
    pub fn parse(text: &str) -> Option<Self> {
        let (host, port) = match text.trim().rsplit_once(':') {
            Some((host, port)) if host.ends_with(']') || !host.contains(':') => {
                (host, port.parse().ok()?)
            }
            _ => (text.trim(), Self::USUAL_PORT),
        };
        let host = host.trim_matches(['[', ']']).to_owned();
        let is_name = !host.is_empty() && !host.contains(['/', ' ']);
        (is_name && port != 0).then_some(Self { host, port, is_served: false })
    }

    /// On all interfaces, unless loopback is spelled out: many hosts resolve their own name to it.
    pub fn listen(&self, port: u16) -> io::Result<TcpListener> {
        let own = if self.host == "localhost" {
            Some(Ipv4Addr::LOCALHOST.into())
        } else {
            self.host.parse().ok()
        };
        match own.filter(IpAddr::is_loopback) {
            Some(loopback) => TcpListener::bind((loopback, port)),
            None => TcpListener::bind((Ipv6Addr::UNSPECIFIED, port))
                .or_else(|_| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))),
        }
    }

    pub fn reach(&self, port: u16) -> io::Result<TcpStream> {
        let mut outcome = Err(io::ErrorKind::NotFound.into());
        for address in (self.host.as_str(), port).to_socket_addrs()? {
            outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_WITHIN));
        }
        outcome
    }

    pub fn cannot_listen(&self, error: &io::Error) -> Failure {
        let (host, port) = (super::host_name(), self.port);
        Failure::new(match error.kind() {
            io::ErrorKind::AddrInUse => format!(
                "port {port} is in use on {host}\nhint: choose another, in --master HOST:PORT or MASTER_PORT"
            ),
            _ => format!("rank 0 cannot listen on port {port} of {host}: {error}"),
        })
    }

    /// For rank 0's host, when this address does not lead back to it.
    pub fn is_elsewhere(&self, error: &io::Error) -> Failure {
        let (Self { host: address, port, .. }, host) = (self, super::host_name());
        Failure::new(format!(
            "rank 0 cannot reach itself at {address}, port {port}: {error}\nhint: the master's address must be that of {host}, where rank 0 runs, and no other host may have --node-rank 0"
        ))
    }
}

impl Rendezvous {
    /// Where rank 0's host is reached.
    pub fn master(&self) -> Master {
        match self {
            Self::At(master) => master.clone(),
            Self::OnHost(_) => Master::loopback(),
        }
    }
}

impl fmt::Display for Rendezvous {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OnHost(_) => f.write_str("rank 0 on this host"),
            Self::At(Master { host, port, .. }) => write!(f, "rank 0 at {host}, port {port}"),
        }
    }
}

/// The socket on which the control server listens until all ranks have joined.
pub(super) enum Listener {
    Unix(UnixListener),
    Tcp(TcpListener),
}

impl Listener {
    /// Returns the next channel, and this end's address if the peer is on another host.
    pub fn accept(
        &self,
        link_timeout: Duration,
    ) -> io::Result<Option<(ControlChannel, Option<IpAddr>)>> {
        match self {
            Self::Unix(listener) => {
                let (socket, _) = listener.accept()?;
                Ok(is_own_users(&socket)?.then(|| (ControlChannel::new(socket), None)))
            }
            Self::Tcp(listener) => {
                let (socket, _) = listener.accept()?;
                let address =
                    Some(socket.local_addr()?.ip().to_canonical()).filter(|own| !own.is_loopback());
                Ok(Some((ControlChannel::kept_alive(socket, link_timeout)?, address)))
            }
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Unix(listener) => listener.as_fd(),
            Self::Tcp(listener) => listener.as_fd(),
        }
    }
}

/// A rank's connections to the control server and to the store.
pub(super) struct ControlSession {
    pub channel: ControlChannel,
    /// Tells this start of the job from others.
    pub token: String,
    /// With the address by which this host reaches it.
    pub store: Option<(Box<dyn Store>, IpAddr)>,
    /// Rank 0's, until all ranks are connected.
    pub server: Option<Box<dyn Store>>,
}

pub(super) fn find_control_server(
    place: &Place,
    network: Option<&dyn Network>,
) -> Result<ControlSession, Failure> {
    let no_network = || Failure::new(super::NEEDS_A_LIBRARY);
    match (&place.rendezvous, place.rank) {
        (Rendezvous::OnHost(job), 0) => {
            let listener = os::listen_for(job).map_err(|error| {
                Failure::new(format!("cannot start job `{job}` on this host: {error}\nhint: give each job its own MASTER_PORT"))
            })?;
            let channel = start_control_server(Listener::Unix(listener), job, place)?;
            Ok(ControlSession { channel, token: job.clone(), store: None, server: None })
        }
        (Rendezvous::OnHost(job), _) => retry(place, || {
            let socket = os::connect_to(job)?;
            is_own_users(&socket)?.then_some(()).ok_or(io::ErrorKind::PermissionDenied)?;
            Ok(ControlSession {
                channel: ControlChannel::new(socket),
                token: job.clone(),
                store: None,
                server: None,
            })
        }),
        (Rendezvous::At(master), 0) => host_at(master, place, network.ok_or_else(no_network)?),
        (Rendezvous::At(master), _) => visit(master, place, network.ok_or_else(no_network)?),
    }
}

fn start_control_server(
    listener: Listener,
    token: &str,
    place: &Place,
) -> Result<ControlChannel, Failure> {
    let start = || {
        let ((own, server_end), token, place) =
            (UnixStream::pair()?, token.to_owned(), place.clone());
        std::thread::Builder::new().name("hub".into()).spawn(move || {
            control_server::serve(listener, ControlChannel::new(server_end), token, place)
        })?;
        Ok(ControlChannel::new(own))
    };
    start()
        .map_err(|error: io::Error| Failure::new(format!("rank 0 cannot start its job: {error}")))
}

/// Probes first, since the library's own retries fill the terminal with warnings.
fn open_store(master: &Master, network: &dyn Network) -> io::Result<(Box<dyn Store>, IpAddr)> {
    let probe = master.reach(master.port)?;
    let (there, here): (SocketAddr, _) = (probe.peer_addr()?, probe.local_addr()?.ip());
    drop(probe);
    Ok((network.open_store(there, None)?, here))
}

fn host_at(
    master: &Master,
    place: &Place,
    network: &dyn Network,
) -> Result<ControlSession, Failure> {
    let cannot_listen = |error| master.cannot_listen(&error);
    let serve = || network.serve_store(master.listen(master.port)?);
    let server = (!master.is_served).then(serve).transpose().map_err(cannot_listen)?;
    let listener = master.listen(0).map_err(cannot_listen)?;
    let token =
        format!("{}-{}", std::process::id(), UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos());
    let announce = || {
        let (store, address) = open_store(master, network)?;
        if let Some(server) = &server {
            server.set(&token, "")?;
            // Nothing answers a `set`, so only this shows that it has been done.
            server.get(&token)?;
            let elsewhere = || io::Error::other("another rank 0 answers there");
            store.get(&token)?.ok_or_else(elsewhere)?;
        }
        store.set(CONTROL_SERVER_KEY, &format!("{} {token}", listener.local_addr()?.port()))?;
        Ok((store, address))
    };
    let store = announce().map_err(|error| master.is_elsewhere(&error))?;
    Ok(ControlSession {
        channel: start_control_server(Listener::Tcp(listener), &token, place)?,
        token,
        store: Some(store),
        server,
    })
}

fn visit(master: &Master, place: &Place, network: &dyn Network) -> Result<ControlSession, Failure> {
    let mut kept = None;
    retry(place, || {
        // A store that has failed is opened anew.
        let (store, address) = kept.take().map_or_else(|| open_store(master, network), Ok)?;
        let value = store.get(CONTROL_SERVER_KEY)?.unwrap_or_default();
        let (port, token) = value.split_once(' ').unwrap_or_default();
        let port = port.parse().map_err(|_| io::Error::other("it has not started"));
        match port.and_then(|port| master.reach(port)) {
            Ok(socket) => {
                let channel = ControlChannel::kept_alive(socket, place.link_timeout)?;
                Ok(ControlSession {
                    channel,
                    token: token.into(),
                    store: Some((store, address)),
                    server: None,
                })
            }
            Err(error) => {
                kept = Some((store, address));
                Err(error)
            }
        }
    })
}

fn retry<T>(place: &Place, mut attempt: impl FnMut() -> io::Result<T>) -> Result<T, Failure> {
    let (began, limit, mut backoff) =
        (Instant::now(), place.join_limit(), notice::WarningBackoff::default());
    loop {
        match attempt() {
            Ok(found) => return Ok(found),
            Err(error) if began.elapsed() > limit => return Err(place.cannot_reach(error)),
            Err(error) if backoff.is_due(began.elapsed()) => {
                notice::warn(format!(
                    "rank {} is waiting for {}: {error}",
                    place.rank, place.rendezvous
                ));
            }
            Err(_) => std::thread::sleep(RETRY_EVERY),
        }
    }
}
