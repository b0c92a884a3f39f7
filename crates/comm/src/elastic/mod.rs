//! Jobs whose ranks come and go.
//!
//! A rank that dies never finishes its round, so all survivors fail in the same collective, with
//! [`Error::Lost`](crate::Error::Lost). Over a network, [`Confirming`](crate::net::Confirming) sees
//! to that. They then wait at the `board`, a part of their launcher's shared memory. The master's
//! `membership` decides who forms the next **generation** of the group, and each rank's `seat`
//! takes its new place there. `engine` has the calls that a training loop makes, and `vigil` those
//! around a device's own back end.
//!
//! A **newcomer** sets itself up alone, on the `echo` transport, and is let in between two steps.
//! `resize` is how a user asks for another number of ranks.

mod board;
mod echo;
mod engine;
mod membership;
mod resize;
mod seat;
#[cfg(test)]
mod tests;
mod vigil;

pub use board::LiveChanges;
pub(crate) use board::{Board, Lineup, POSTS, Post};
pub(crate) use echo::Echo;
pub use engine::Regrouped;
pub use membership::Waiting;
pub(crate) use membership::{
    Event, Host, Id, MASTER, Membership, Minimum, Moment, Order, Shortage,
};
pub(crate) use resize::ResizeRequests;
pub use resize::resize;
pub(crate) use seat::{CANNOT_JOIN, Networking, Seat, SeatState, give_up_joining};
pub use vigil::Vigil;

/// The most ranks that a host can grow to, unless it starts with more.
pub(crate) const MOST_GROWN: usize = 256;
