//! Everything about recipes that needs no model. This crate does not use libtorch.
//!
//! [`Recipe::load`] reads and checks a TOML file with its overrides. [`Data`] is a recipe's images,
//! to load, to check or to look at. [`RunInfo`] and [`Details`] are what training leaves beside the
//! weights, and [`report()`] shows runs on one page. [`locate_weights`] fetches from the hub.
//!
//! It serves the command, the crate `isotrain-recipes` and the Python package, and has no stable
//! interface of its own.

// `docs/recipes.md` describes the keys, and a test sees to it that it has them all.
#![allow(missing_docs)]

pub mod alphabet;
pub mod data;
pub mod details;
mod hub;
pub mod path_text;
pub mod recipe;
mod report;
mod run;

use std::path::PathBuf;

pub use data::{Data, Preview};
pub use details::Details;
pub use hub::pinned;
pub use recipe::{ModelName, Recipe, RecipeError, TaskName};
pub use report::report;
pub use run::{RECIPE_FILE, RunInfo, SAMPLES_FOLDER};

/// The path that `source` stands for. `hf:owner/name` is fetched, unless the cache has it.
pub fn locate_weights(source: &str) -> isotrain_core::Result<PathBuf> {
    match source.strip_prefix(hub::SCHEME) {
        Some(name) => hub::fetch(name),
        None => Ok(path_text::decode(source)),
    }
}
