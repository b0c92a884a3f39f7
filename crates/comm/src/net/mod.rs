//! Jobs whose ranks no single supervisor watches: on several hosts, or under another launcher.
//!
//! Each rank `join`s by opening a `line` to the `hub`, a thread of rank 0, which answers with the
//! `roster`. The lines stay open and idle, so that the kernel reports a dead rank or a cut link,
//! and each rank's `watch` then ends it with the job's first cause. A `tripwire` does the same for
//! the links that no line crosses.
//!
//! Data never travels on a line. `hosts` moves it through shared memory within a host, and
//! between hosts over a `link`: the [`Wire`] that a [`Network`] gives.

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

pub(crate) use join::{Member, Place};
pub use network::{Backend, Network, Store, Traffic, Wire};
pub(crate) use rendezvous::{Master, Meeting};
pub(crate) use roster::host_name;
