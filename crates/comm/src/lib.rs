//! Processes that compute together. This crate does not use libtorch.
//!
//! A [`Launcher`] starts the ranks of one host, or joins those that an [`OuterLauncher`] has
//! started, and hands each a [`Group`]. Between hosts it needs a [`Network`]. The group
//! runs collectives over a transport, and checks that every rank asked for the same one.
//!
//! [`Shards`] says which logical replicas a rank runs. Sums over shards follow one fixed tree: a
//! rank adds what it can with a [`TreeStack`], and [`Group::sum_shards`] finishes the tree, so the
//! result does not depend on the number of ranks.
//!
//! Only what `isotrain` re-exports from here is stable.

mod activity;
mod call;
mod dtype;
mod elastic;
mod error;
mod group;
mod host_memory;
mod kernels;
mod launch;
mod net;
mod notice;
mod os;
mod panics;
mod reduction;
mod shards;
mod shm;
mod transport;
mod tree;
pub mod wording;

pub use dtype::{DType, Element, ReduceOp};
pub use elastic::{AbortWatchdog, LiveChanges, Regrouped, Waiting, resize};
pub use error::{Error, Result};
pub use group::Group;
pub use host_memory::HostMemory;
pub use launch::{
    Failure, KillDelayGuard, Launcher, MAX_RANKS, OuterLauncher, Rank, Relaunch, StopSignals,
};
pub use net::{Backend, Cutter, Network, Store, Traffic, Wire};
pub use os::{keep_freed_memory, memory_of_host, release_freed_memory, unnamed_file};
pub use panics::catch_panic;
pub use shards::{Shards, even_cut};
pub use tree::{TreeStack, tree_sum};
