//! Turns serde's complaints into ones that name the key and the nearest valid word.

use super::Recipe;
use super::error::KeyProblem;

/// What other programs call a key or a value, where spelling would lead to the wrong one.
const OTHER_NAMES: [(&str, &str); 12] = [
    ("lr", "optimizer.lr"),
    ("train.lr", "optimizer.lr"),
    ("model.pretrained", "model.weights"),
    ("model.checkpoint", "model.weights"),
    ("model.type", "model.name"),
    ("optimizer.type", "optimizer.name"),
    ("data.path", "data.root"),
    ("data.dir", "data.root"),
    ("data.folder", "data.root"),
    ("randomhorizontalflip", "flip"),
    ("horizontal_flip", "flip"),
    ("randomflip", "flip"),
];

/// For a value of the wrong type, by its key.
const HINTS: [(&str, &str); 3] = [
    ("data.val_split", "the share that is held out is `data.val_share`"),
    ("schedule.lr", "this is a curve, such as cosine, and the rate is `optimizer.lr`"),
    ("train.time_limit", "give its unit, as in \"90s\" or \"3h 30m\""),
];

/// The last part counts most, so that a key in the wrong section finds its own.
fn nearest<'a>(word: &str, choices: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase().replace("learning_rate", "lr");
    let known = OTHER_NAMES.iter().find(|(other, _)| *other == word);
    let word = known.map_or(word, |(_, own)| (*own).into());
    let last = |key: &str| key.rsplit('.').next().unwrap_or_default().to_owned();
    let likeness = |choice: &str| {
        let (typed, valid) = (last(&word), last(choice));
        let contained =
            typed.len().min(valid.len()) > 2 && (typed.contains(&valid) || valid.contains(&typed));
        2.0 * strsim::normalized_damerau_levenshtein(&typed, &valid)
            + strsim::normalized_damerau_levenshtein(&word, choice)
            + if contained { 0.5 } else { 0.0 }
    };
    choices.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

/// Finds the first key of `table`, or of one of its sections, that no recipe has.
pub(super) fn check_keys(table: &toml::Table) -> Result<(), KeyProblem> {
    let valid: Vec<_> = Recipe::keys().chain([super::layers::EXTENDS.into()]).collect();
    let is_section = |name: &str| {
        valid.iter().any(|key| key.split_once('.').is_some_and(|(section, _)| section == name))
    };
    for (name, value) in table {
        let keys = match value.as_table() {
            Some(section) if !section.is_empty() => {
                section.keys().map(|key| format!("{name}.{key}")).collect()
            }
            _ if is_section(name) => Vec::new(),
            _ => vec![name.clone()],
        };
        if let Some(key) = keys.iter().find(|key| !valid.contains(key)) {
            let nearest = nearest(key, valid.iter().map(String::as_str)).unwrap_or_default();
            return Err(KeyProblem::new(
                key,
                format!("unknown key `{key}`\nhint: the nearest valid key is `{nearest}`"),
            ));
        }
    }
    Ok(())
}

pub(super) fn explain(error: &serde_path_to_error::Error<toml::de::Error>) -> KeyProblem {
    let (key, message) = (error.path().to_string(), error.inner().message());
    // serde quotes what it found, then each word that it would have taken.
    let quoted: Vec<_> = message.split('`').skip(1).step_by(2).collect();
    let problem = match &quoted[..] {
        ["size", ..] if message.starts_with("unknown field") && key.contains("_transforms") => {
            "unknown key `size`\nhint: the size is `data.size`".into()
        }
        [found, choices @ ..] if message.starts_with("unknown ") => {
            let what = if message.starts_with("unknown field") { "key" } else { "value" };
            let hint = nearest(found, choices.iter().copied()).map(|nearest| {
                format!(
                    "\nhint: the nearest valid {what} is `{nearest}` (of {})",
                    choices.join(", ")
                )
            });
            format!("unknown {what} `{found}`{}", hint.unwrap_or_default())
        }
        _ => [
            ("invalid type: ", "found "),
            ("invalid value: ", "found "),
            ("expected usize", "expected a whole number, 0 or more"),
            ("expected u64", "expected a whole number, 0 or more"),
            ("expected f64", "expected a number"),
            ("expected a sequence", "expected a list in [brackets]"),
            ("expected a boolean", "expected true or false"),
            ("unit variant, expected string only", "something other than a name in quotes"),
        ]
        .iter()
        .fold(message.to_owned(), |message, (jargon, plain)| message.replace(jargon, plain)),
    };
    let hint = HINTS.iter().find(|(own, _)| *own == key && message.starts_with("invalid type"));
    let hint = hint.map(|(_, hint)| format!("\nhint: {hint}")).unwrap_or_default();
    KeyProblem::new(&key, format!("`{key}`: {problem}{hint}"))
}
