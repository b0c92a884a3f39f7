//! The library's tests, in one program, since each costs a compilation and a link.

mod audit;
mod collate;
mod cross_shard;
mod elastic;
mod group;
mod nested;
mod network;
mod optim;
mod resume;
mod runner;
mod two_loops;
mod weights;
mod wrapper;
