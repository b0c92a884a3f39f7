//! The transport between the ranks of one host.
//!
//! The ranks map one anonymous memory file (`segment`), which has no name, opens no port and does
//! not count against `/dev/shm`. They pass data through it in `rounds`, and the `collectives` are
//! loops of rounds, so its size does not depend on what is sent.

mod collectives;
mod rounds;
mod segment;

pub(crate) use collectives::SharedMemory;
pub(crate) use segment::{Request, Segment, Text};
