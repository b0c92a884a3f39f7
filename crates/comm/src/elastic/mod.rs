//! Jobs whose ranks come and go, on one host.
//!
//! A rank that dies never finishes its round, so all survivors fail in the same collective, with
//! [`Error::Lost`](crate::Error::Lost). They then wait at the `board`, a part of the launcher's
//! shared memory. The launcher's `membership` decides who forms the next **generation** of the
//! group, and each rank's `seat` takes its new place there.
//!
//! A **newcomer** sets itself up alone, on the `echo` transport, and is let in between two steps.
//! `resize` is how a user asks for another number of ranks.

mod board;
mod echo;
mod membership;
mod resize;
mod seat;
#[cfg(test)]
mod tests;

pub(crate) use board::{Board, POSTS, Seating};
pub(crate) use echo::Echo;
pub use membership::Waiting;
pub(crate) use membership::{Event, Id, Membership, Order};
pub(crate) use resize::ResizeRequests;
pub use resize::resize;
pub use seat::Regrouped;
pub(crate) use seat::{CANNOT_JOIN, Seat};

/// The most ranks that a job can grow to, unless it starts with more.
pub(crate) const MOST_GROWN: usize = 256;
