//! The decisions within a step: seeds, the order of sums, totals, and non-finite values.
//!
//! A step is one or more *phases*, each a loss and an update. For a phase, a loop runs this rank's
//! shards with the seeds of a [`StepControl`], weights their gradients by a [`UnitCount`], and adds
//! them in the flat buckets of a [`Layout`] as the [`SumPlan`] says. The ranks then exchange a
//! [`RankReport`], which gives the [`Totals`].

mod audit;
mod checks;
mod control;
mod layout;
mod newcomer_audit;
mod non_finite;
mod scaler;
mod settings;
mod split;
mod sum_plan;
mod totals;
mod weights;

pub use audit::{Recomputation, ShardResult};
pub(crate) use checks::PhaseDigests;
pub use control::{Draws, RestorePoint, StepControl};
pub use layout::{Bucket, CPU_PIECE, Layout, OverlapBucket, Slot, Span, TensorSpec};
pub use non_finite::Evidence;
pub use scaler::Scaler;
pub use settings::{NonFinite, Precision, Reduce, StepSettings, check_openmp_grants};
pub use split::Split;
pub use sum_plan::{Placement, SumPlan};
pub use totals::{RankReport, ShardReport, Totals};
pub use weights::UnitCount;
