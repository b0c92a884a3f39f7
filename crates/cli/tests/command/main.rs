//! The real binary, driven as a user would.

mod bench;
mod bits;
mod data;
mod faults;
mod hub;
mod job;
mod results;
mod resume;
mod runs;
mod weights;
