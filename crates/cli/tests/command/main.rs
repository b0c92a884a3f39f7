//! The real binary, driven as a user would.

mod bench;
mod bits;
mod data;
mod faults;
mod job;
mod results;
mod resume;
mod runs;
