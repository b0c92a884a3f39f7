//! `isotrain report`.

use std::path::PathBuf;

use crate::{Outcome, print_result, usage_error};

#[derive(clap::Args)]
pub struct Args {
    /// Runs' folders, or JSON logs of isotrain, mmcv or mmengine
    #[arg(required = true, value_name = "RUN_DIR_OR_LOG")]
    sources: Vec<PathBuf>,
    /// The page to write. An existing file is replaced only if its name ends in .html
    #[arg(long, value_name = "FILE.html")]
    out: PathBuf,
}

pub fn run(Args { sources, out }: &Args) -> Outcome {
    if out.exists() && out.extension().is_none_or(|ending| ending != "html") {
        return Err(usage_error(format!(
            "{} exists, and is not an .html file: choose another --out",
            out.display()
        )));
    }
    let page = isotrain_recipe_core::report(sources)?;
    isotrain_core::files::write_atomically(out, page.as_bytes())?;
    print_result(format!("report: {}", out.display()))
}
