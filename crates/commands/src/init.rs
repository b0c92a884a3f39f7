//! `isotrain init`.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::PathBuf;

use clap::builder::PossibleValuesParser;
use isotrain_comm::Failure;
use isotrain_recipe_core::Recipe;

use crate::{Outcome, print_result, usage_error};

#[derive(clap::Args)]
pub struct Args {
    /// The shipped recipe to copy
    #[arg(default_value = "image-folder", value_parser = PossibleValuesParser::new(Recipe::shipped_names()))]
    recipe: String,
    /// The file to write, which must not exist [default: RECIPE.toml]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

pub fn run(Args { recipe, out }: &Args) -> Outcome {
    let out = out.clone().unwrap_or(format!("{recipe}.toml").into());
    let text = Recipe::shipped(recipe).unwrap_or_default();
    match File::create_new(&out).and_then(|mut file| file.write_all(text.as_bytes())) {
        Ok(()) => print_result(format!("recipe: {}", out.display())),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Err(usage_error(format!(
            "{} exists already\nhint: choose another file with --out",
            out.display()
        ))),
        Err(error) => Err(Failure::new(format!("cannot write {}: {error}", out.display()))),
    }
}
