//! What `isotrain data check` prints.

use std::collections::BTreeSet;

use isotrain_comm::wording::{count, spelled};
use isotrain_data::images::{CheckReport, LabelKind, Origin, Source, Splits};
use isotrain_recipe_core::Data;
use isotrain_recipe_core::alphabet::{Alphabet, text};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::{Outcome, print_line, print_result};

pub(super) struct Findings {
    pub data: Data,
    pub report: CheckReport,
    /// Why `train` would not take the data.
    pub refusal: Option<String>,
}

/// What a split's text labels are like. Lengths are in characters.
#[derive(Serialize)]
struct Texts {
    alphabet: String,
    shortest: usize,
    median: usize,
    longest: usize,
    empty: usize,
    first_empty: Option<String>,
}

impl Texts {
    fn of(source: &dyn Source) -> Self {
        let mut lengths =
            Vec::from_iter((0..source.len()).map(|at| text(&source.target(at)).chars().count()));
        let first_empty =
            lengths.iter().position(|&length| length == 0).map(|at| source.describe(at));
        lengths.sort_unstable();
        let at = |place: usize| lengths.get(place).copied().unwrap_or(0);
        Self {
            alphabet: Alphabet::of(source).characters().iter().collect(),
            shortest: at(0),
            median: at(lengths.len() / 2),
            longest: at(lengths.len().saturating_sub(1)),
            empty: lengths.partition_point(|&length| length == 0),
            first_empty,
        }
    }

    fn describe(&self) -> String {
        let Self { shortest, median, longest, empty, .. } = self;
        let example = self
            .first_empty
            .as_ref()
            .map(|path| format!(", such as that of {path}"))
            .unwrap_or_default();
        format!("{shortest} to {longest} characters, median {median}; {empty} empty{example}")
    }
}

pub(super) fn lengths(splits: &Splits) -> [usize; 2] {
    [splits.train.len(), splits.val.as_ref().map_or(0, |val| val.len())]
}

fn describe_origin(Origin { files, label_column, images, .. }: &Origin) -> String {
    let mut parts = Vec::from_iter(files.iter().take(2).map(spelled));
    parts.extend((files.len() > 2).then(|| format!("and {} more", files.len() - 2)));
    parts.extend(label_column.as_ref().map(|column| format!("label column: {column}")));
    parts.extend(images.as_ref().map(|folder| format!("images in {}", spelled(folder))));
    parts.join(", ")
}

impl Findings {
    /// Of training and of validation.
    fn texts(&self) -> [Option<Texts>; 2] {
        let Splits { train, val, labels, .. } = &self.data.splits;
        [Some(train), val.as_ref()]
            .map(|source| Some(Texts::of(&**source.filter(|_| *labels == LabelKind::Text)?)))
    }

    /// Each problem's path and reason.
    fn problems(&self) -> Vec<(String, String)> {
        let unreadable =
            self.report.unreadable.iter().map(|image| (image.path.clone(), image.reason.clone()));
        let duplicates = self.report.duplicates.iter().map(|pair| {
            (pair.val.clone(), format!("this is a duplicate of the training image {}", pair.train))
        });
        let root = self.data.recipe.data_root().map(spelled).unwrap_or_default();
        let refusal = self
            .refusal
            .iter()
            .filter_map(|refusal| Some((root.clone(), refusal.lines().next()?.into())));
        unreadable.chain(duplicates).chain(refusal).collect()
    }

    pub fn print_json(&self) -> Outcome {
        let splits = &self.data.splits;
        let [train, val] = lengths(splits);
        let by_class = |count: fn([usize; 2]) -> usize| -> Map<_, _> {
            let classes = self.report.classes.iter();
            classes
                .map(|class| (class.name.clone(), count([class.train, class.val]).into()))
                .collect()
        };
        let problem = |(path, reason)| json!({"path": path, "reason": reason});
        let mut whole = json!({
            "samples": train + val,
            "classes": by_class(|[train, val]| train + val),
            "problems": Value::from_iter(self.problems().into_iter().map(problem)),
            "format": splits.format,
            "labels": splits.labels,
            "train": {"samples": train, "classes": by_class(|[train, _]| train)},
            "val": {"samples": val, "classes": by_class(|[_, val]| val), "held_out": splits.held_out},
        });
        for (split, Origin { files, label_column, images, .. }) in
            ["train", "val"].into_iter().zip(&splits.origins)
        {
            whole[split]["files"] = files.iter().map(spelled).collect();
            whole[split]["label_column"] = json!(label_column);
            whole[split]["images"] = json!(images.as_ref().map(spelled));
        }
        for (split, texts) in
            ["train", "val"].into_iter().zip(self.texts()).filter(|(_, texts)| texts.is_some())
        {
            whole[split]["texts"] = json!(texts);
        }
        print_result(whole)
    }

    pub fn print_table(&self) -> Outcome {
        let splits = &self.data.splits;
        let ([train, val], Splits { format, labels, .. }) = (lengths(splits), splits);
        print_result(format!(
            "{train} training and {val} validation images (format: {format}, labels: {labels})"
        ))?;
        for (split, origin) in ["training", "validation"].into_iter().zip(&splits.origins) {
            print_line(format!("{split}: {}", describe_origin(origin)))?;
        }
        if !self.report.classes.is_empty() {
            let counted = if *labels == LabelKind::Boxes { "boxes of class" } else { "class" };
            print_result(format!("\n    train      val  {counted}"))?;
        }
        for (class, own) in self.report.classes.iter().zip(&splits.classes) {
            let renamed =
                if class.name == *own { String::new() } else { format!(" (the data's {own})") };
            print_line(format!("{:>9}{:>9}  {}{renamed}", class.train, class.val, class.name))?;
        }
        self.print_texts()?;
        let problems = self.problems();
        print_result(if problems.is_empty() { "\nno problems" } else { "" })?;
        problems.iter().try_for_each(|(path, reason)| print_line(format!("{path}: {reason}")))
    }

    fn print_texts(&self) -> Outcome {
        let [Some(train), val] = self.texts() else { return Ok(()) };
        let known = BTreeSet::from_iter(train.alphabet.chars());
        print_result("")?;
        print_line(format!("alphabet of {}: {}", count(known.len(), "character"), train.alphabet))?;
        print_line(format!("training texts: {}", train.describe()))?;
        let Some(val) = val else { return Ok(()) };
        print_line(format!("validation texts: {}", val.describe()))?;
        let unseen =
            String::from_iter(val.alphabet.chars().filter(|letter| !known.contains(letter)));
        if unseen.is_empty() {
            Ok(())
        } else {
            print_line(format!("only in validation, and never read: {unseen}"))
        }
    }
}
