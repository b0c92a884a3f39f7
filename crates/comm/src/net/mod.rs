//! Jobs whose ranks no single supervisor watches: on several hosts, or under another launcher.
//!
//! Each rank `join`s by opening a `channel` to the `control_server`, a thread of rank 0, which
//! answers with the `topology`. The channels stay open and idle, so that the kernel reports a dead
//! rank or a cut link, and each rank's `watch` then ends it with the job's first cause. A
//! `link_monitor` does the same for the links that no channel crosses.
//!
//! Data never travels on a channel. `hosts` moves it through shared memory within a host, and
//! between hosts over a `link`: the [`Wire`] that a [`Network`] gives.
//!
//! An elastic job has no control server, since its launchers watch the ranks. It moves data through
//! the `elastic_transport`, on an `abandonable_wire`.

mod abandonable_wire;
mod channel;
mod control_server;
mod elastic_transport;
mod hosts;
mod interface;
mod join;
mod link;
mod link_monitor;
mod network;
mod rendezvous;
mod topology;
mod watch;

pub(crate) use channel::{ControlChannel, VERSION, describe_loss};
pub(crate) use elastic_transport::ElasticTransport;
pub(crate) use join::{Member, Place};
pub use network::{Backend, Cutter, Network, Store, Traffic, Wire};
pub(crate) use rendezvous::{Master, Rendezvous};
pub(crate) use topology::host_name;

const NEEDS_A_LIBRARY: &str = "several hosts need a network library: use `isotrain::launch_with`";

fn with_address_hint(error: &std::io::Error, address: std::net::IpAddr) -> std::io::Error {
    std::io::Error::other(format!(
        "{error}\nhint: the other hosts must reach this one at {address}, or else on the interface that GLOO_SOCKET_IFNAME names"
    ))
}
