//! Training from a recipe file, on isotrain's public API alone.
//!
//! [`train`] joins one of the built-in [`models`] to the images that a [`Recipe`] names, on each
//! rank of a job. What it leaves is a [`Run`], to [`evaluate`], [`export`], [`sample`] from or give
//! to a [`Predictor`].
//!
//! The model decides the task. `task` holds what all tasks share, and `classify`, `text`, `detect`
//! and `gan` what each adds.
//!
//! This crate serves the command, and has no stable interface of its own.

mod classify;
mod detect;
mod gan;
mod loader_speed;
pub mod models;
mod run;
mod task;
mod text;
mod weights;

pub use detect::Detected;
pub use gan::sample;
pub use isotrain_recipe_core::{
    Data, Details, ModelName, Recipe, RunInfo, SAMPLES_FOLDER, TaskName, locate_weights,
};
pub use loader_speed::{LoaderSpeed, time_loader};
pub use run::{Run, Weights};
pub use task::{Evaluation, Guess, Prediction, Predictor, TrainOptions, Trained, evaluate, train};
pub use weights::{ExportFormat, export};
