//! Training from a recipe file, on isotrain's public API alone.
//!
//! [`Recipe::load`] reads and checks a TOML file with its overrides. [`train`] then joins one of
//! the built-in [`models`] to the images that the recipe names, on each rank of a job. What it
//! leaves is a [`Run`], to [`evaluate`], [`export`], [`sample`] from, give to a [`Predictor`] or show
//! in a [`report`].
//! [`Data`] is a recipe's images alone, to check, to look at or to time.
//!
//! The model decides the task. `task` holds what all tasks share, and `classify`, `text`, `detect`
//! and `gan` what each adds.
//!
//! This crate serves the command and the Python package, and has no stable interface of its own.

mod classify;
mod data;
mod detect;
mod gan;
pub mod models;
mod recipe;
mod report;
mod run;
mod task;
mod text;
mod weights;

pub use classify::{ClassDetails, ClassScore, Mistake};
pub use data::{Data, LoaderSpeed, Preview};
pub use detect::{BoxDetails, BoxScore, Detected};
pub use gan::{SAMPLES_FOLDER, sample};
pub use recipe::{ModelName, Recipe, RecipeError, TaskName};
pub use report::report;
pub use run::{Run, Weights};
pub use task::{
    Details, Evaluation, Guess, Prediction, Predictor, TrainOptions, Trained, evaluate, train,
};
pub use text::{Misread, TextDetails};
pub use weights::{ExportFormat, export, locate_weights};
