//! Training from a recipe file, on isotrain's public API alone.
//!
//! [`Recipe::load`] reads and checks a TOML file with its overrides. [`train`] then joins one of
//! the built-in [`models`] to the images that the recipe names, on each rank of a job. What it
//! leaves is a [`Run`], which can be scored again, used to predict, [`export`]ed, and shown in a [`report`].
//! [`Data`] is a recipe's images alone, to check, to look at or to time.

mod classify;
mod data;
pub mod models;
mod recipe;
mod report;
mod run;
mod weights;

pub use classify::{
    ClassScore, Details, Evaluation, Guess, Predictor, TrainOptions, Trained, evaluate, train,
};
pub use data::{Data, LoaderSpeed, Preview};
pub use recipe::{ModelName, Recipe, RecipeError};
pub use report::report;
pub use run::{Run, Weights};
pub use weights::{ExportFormat, export, locate_weights};
