//! `isotrain completions`.

use clap::builder::PossibleValuesParser;
use clap::{Arg, Command};
use clap_complete::Shell;
use isotrain_recipe_core::Recipe;

use crate::{Outcome, print_result};

pub fn print(shell: Shell, command: Command) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut with_usual_values(command, shell), "isotrain", &mut script);
    print_result(String::from_utf8_lossy(&script))
}

/// The parser takes other values too, so only the script is told of these.
fn with_usual_values(command: Command, shell: Shell) -> Command {
    let offer = |arg: Arg| {
        // Only bash goes on to files' names where none of the values fits.
        let values: Vec<String> = match (arg.get_id().as_str(), shell) {
            ("overrides", _) => Recipe::keys().collect(),
            ("device", _) => ["cpu", "cuda", "mps", "npu", "mlu", "auto"].map(Into::into).into(),
            ("recipe", Shell::Bash) => Recipe::shipped_names().map(Into::into).collect(),
            ("weights", Shell::Bash) => ["last", "best", "ema"].map(Into::into).into(),
            _ => return arg,
        };
        let values = values.into_iter().map(|value| &*value.leak());
        arg.value_parser(PossibleValuesParser::new(values))
    };
    command.mut_args(offer).mut_subcommands(|inner| with_usual_values(inner, shell))
}
