use crate::DType;
use crate::wording::{count, hint_for};

/// The result of a collective.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a collective failed.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The arguments are wrong on this rank. Nothing was sent, and the group still works.
    #[error("{0}")]
    Argument(String),
    /// A mean of integers or booleans was asked for.
    #[error("a mean needs floating-point values, not {0}: convert them, or take the sum")]
    MeanOf(DType),
    /// Some ranks would have no shard to run.
    #[error(
        "{ranks} ranks are too many for {}, since every rank needs one\n\
         hint: use --nproc {shards} or fewer (on several hosts, as their total), or raise {} (which changes the result)",
        count(*shards, "shard"),
        hint_for("train.shards", "shards")
    )]
    TooManyRanks {
        /// The world size.
        ranks: usize,
        /// The number of shards.
        shards: usize,
    },
    /// A rank of an [elastic](crate::Launcher::min_nproc) job is gone. Pass the error on:
    /// a runner then goes on with the other ranks, or else they are started again.
    #[error("rank {0} is gone")]
    Lost(usize),
    /// The job cannot go on: ranks disagree, or one has left. Every later collective fails too.
    #[error("{0}")]
    Broken(String),
}
