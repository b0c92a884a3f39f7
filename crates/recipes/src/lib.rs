//! Training from a recipe file, on isotrain's public API alone.
//!
//! [`Recipe::load`] reads and checks a TOML file with its overrides. [`train`] then joins one of
//! the built-in [`models`] to the images that the recipe names, on each rank of a job.

mod classify;
pub mod models;
mod recipe;

pub use classify::{RUN_FILES, train};
pub use recipe::{ModelName, Recipe, RecipeError};
