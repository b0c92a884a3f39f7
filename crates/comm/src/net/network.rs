//! What this crate needs from a network library. `isotrain-torch` gives it with c10d.

use std::fmt::Debug;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};

use serde::{Deserialize, Serialize};

use crate::DType;

/// How ranks exchange data. It never changes a result.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Backend {
    /// Shared memory within a host, Gloo between hosts, and a device's own library between devices.
    #[default]
    Auto,
    /// Shared memory, also for a device's tensors. Ranks on several hosts are an error.
    Shm,
    /// Gloo, also within a host, and for a device's tensors.
    Gloo,
    /// Like `Auto`, but it is an error if NCCL cannot carry the gradients.
    Nccl,
}

/// What a rank has sent to other hosts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Without the network library's own headers.
    pub bytes: u64,
    /// Each to one host.
    pub messages: u64,
}

/// Opens key-value stores. No call may wait for more than a few minutes.
pub trait Network: Debug + Sync {
    /// Connects to the store at `address`. With a `listener`, it first starts that store's server.
    fn open_store(
        &self,
        address: SocketAddr,
        listener: Option<TcpListener>,
    ) -> io::Result<Box<dyn Store>>;

    /// Serves a new store on `listener`, until the result is dropped.
    fn serve_store(&self, listener: TcpListener) -> io::Result<Box<dyn Store>> {
        let mut address = listener.local_addr()?;
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        self.open_store(address, Some(listener))
    }
}

/// Where processes leave their addresses for each other.
pub trait Store: Send {
    /// Replaces a key's value.
    fn set(&self, key: &str, value: &str) -> io::Result<()>;

    /// A key's value, if it has one by now.
    fn get(&self, key: &str) -> io::Result<Option<String>>;

    /// Connects the `count` peers that call this with one `prefix`. This one listens on `address`.
    fn connect(
        &self,
        prefix: &str,
        peer: usize,
        count: usize,
        address: IpAddr,
    ) -> io::Result<Box<dyn Wire>>;
}

/// Closes a [`Wire`], or a device's back end, from another thread. Its current and later calls then fail.
///
/// The exception is a Gloo call in the middle of a message, which keeps waiting.
pub type Cutter = Box<dyn FnOnce() + Send>;

/// Carries bytes between numbered peers. It waits for a live peer however long that takes.
pub trait Wire: Send {
    /// Sends and receives all at once. Messages between two peers keep their order, and one may be
    /// shorter than the room for it. None is empty.
    fn exchange(
        &mut self,
        sends: &[(usize, &[u8])],
        receives: &mut [(usize, &mut [u8])],
    ) -> io::Result<()>;

    /// Adds floating-point values over all peers, in the library's own order.
    fn sum(&mut self, dtype: DType, values: &mut [u8]) -> io::Result<()>;

    /// For when a peer is known to be out of reach.
    fn cutter(&self) -> Cutter;
}
