//! Jobs whose ranks no single supervisor watches: on several hosts, or under another launcher.
//!
//! Each rank `join`s by opening a `line` to the `hub`, a thread of rank 0, which answers with the
//! `roster`. The lines stay open and idle, so that the kernel reports a dead rank or a cut link,
//! and each rank's `watch` then ends it with the job's first cause. A `tripwire` does the same for
//! the links that no line crosses.
//!
//! Data never travels on a line. `hosts` moves it through shared memory within a host, and
//! between hosts over a `link`: the [`Wire`] that a [`Network`] gives.
//!
//! An elastic job has no hub, since its launchers watch the ranks. It moves data by `confirming`.

mod confirming;
mod hosts;
mod hub;
mod interface;
mod join;
mod line;
mod link;
mod network;
mod rendezvous;
mod roster;
mod tripwire;
mod watch;

pub(crate) use confirming::Confirming;
pub(crate) use join::{Member, Place};
pub(crate) use line::{Line, VERSION, describe_loss};
pub use network::{Backend, Cutter, Network, Store, Traffic, Wire};
pub(crate) use rendezvous::{Master, Meeting};
pub(crate) use roster::host_name;

const NEEDS_A_LIBRARY: &str = "several hosts need a network library: use `isotrain::launch_with`";

fn with_address_hint(error: &std::io::Error, address: std::net::IpAddr) -> std::io::Error {
    std::io::Error::other(format!(
        "{error}\nhint: the other hosts must reach this one at {address}, or else on the interface that GLOO_SOCKET_IFNAME names"
    ))
}
