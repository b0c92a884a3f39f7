//! The real binary, driven as a user would.

mod bench;
mod bits;
mod data;
mod detection;
mod faults;
mod gan;
mod hub;
mod job;
mod results;
mod resume;
mod runs;
mod text;
mod weights;
