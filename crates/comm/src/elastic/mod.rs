//! Jobs whose ranks come and go.
//!
//! A rank that dies never finishes its round, so all survivors fail in the same collective, with
//! [`Error::Lost`](crate::Error::Lost). Over a network,
//! [`ElasticTransport`](crate::net::ElasticTransport) ensures that. The survivors then wait on the
//! `table`, a part of their launcher's shared memory. The master's `membership` decides who forms
//! the next **generation** of the group, and each process reads its new rank through its `context`.
//! `engine` has the calls that a training loop makes, and `watchdog` those around a device's own
//! back end.
//!
//! A **newcomer** sets itself up alone, on the `stub` transport, and is let in between two steps.
//! `resize` is how a user asks for another number of ranks.

mod context;
mod engine;
mod membership;
mod resize;
mod stub;
mod table;
#[cfg(test)]
mod tests;
mod watchdog;

pub(crate) use context::{CANNOT_JOIN, ElasticContext, ElasticState, Networking, give_up_joining};
pub use engine::Regrouped;
pub use membership::Waiting;
pub(crate) use membership::{
    Event, Host, Id, MASTER, Membership, Minimum, Order, RunPosition, Shortage,
};
pub(crate) use resize::ResizeRequests;
pub use resize::resize;
pub(crate) use stub::StubTransport;
pub use table::LiveChanges;
pub(crate) use table::{MAX_PROCESSES, MembershipTable, ProcessSlot, RankAssignment};
pub use watchdog::AbortWatchdog;

/// The most ranks that a host can grow to, unless it starts with more.
pub(crate) const MOST_GROWN: usize = 256;
