//! The real binary, driven as a user would.

mod bench;
mod bits;
mod completions;
mod data;
mod detection;
mod elastic;
mod elastic_hosts;
mod faults;
mod fine_tuning;
mod folder;
mod gan;
mod hosts;
mod hub;
mod job;
mod labels;
mod launchers;
mod limits;
mod newcomers;
mod released;
mod results;
mod resume;
mod running;
mod runs;
mod text;
mod verifying;
mod weights;
