//! Notices labels that are not what they would be taken for: one class or one text for an image.

use std::collections::HashSet;

use super::LabelKind;
use super::labels::Labels;
use super::walk::has_image_ending;
use crate::images::Target;

const TEXTS_TO_JUDGE_BY: usize = 200;
/// What stands between the labels of a set.
const JOINERS: [char; 5] = ['|', ';', ',', '+', ' '];
const MULTI_LABEL: &str = "several labels for one image, and multi-label data is not read";
const FIELDS: &str = "several fields, and not one label";

pub(super) struct LabelIssue {
    pub problem: String,
    /// False if correct labels may well look like this too, so that a warning is enough.
    pub is_strong: bool,
}

fn issue(label: &str, looks_like: &str, is_strong: bool) -> LabelIssue {
    let label: String = label.chars().take(80).collect();
    LabelIssue { problem: format!("a label such as `{label}` looks like {looks_like}"), is_strong }
}

fn is_number(word: &str) -> bool {
    word.ends_with(|last: char| last.is_ascii_digit()) && word.parse::<f64>().is_ok()
}

fn fields(label: &str) -> Vec<&str> {
    label
        .split(|letter: char| letter.is_whitespace() || ",;|".contains(letter))
        .filter(|word| !word.is_empty())
        .collect()
}

/// The first label for which `holds`, if it holds for nine in ten.
fn if_nearly_all(labels: &[String], holds: impl Fn(&str) -> bool) -> Option<&String> {
    let count = labels.iter().filter(|label| holds(label)).count();
    labels.iter().find(|label| holds(label)).filter(|_| 10 * count >= 9 * labels.len())
}

/// True for several numbers in a row with spaces between, as in `3 1 2`.
pub(super) fn is_numbers(label: &str) -> bool {
    label.split_whitespace().all(is_number) && label.split_whitespace().count() > 1
}

fn of_any_kind(labels: &[String]) -> Option<LabelIssue> {
    let is_json = |label: &str| {
        let mut marks = label.chars().filter(|letter| !letter.is_whitespace());
        matches!(
            (marks.next(), marks.next()),
            (Some('{'), Some('"' | '\'')) | (Some('['), Some('{' | '['))
        )
    };
    if let Some(label) = if_nearly_all(labels, |label| is_json(label) || label == "[]")
        .filter(|label| *label != "[]")
    {
        return Some(issue(label, "JSON, such as boxes or polygons, and not one label", true));
    }
    let label = if_nearly_all(labels, |label| has_image_ending(label))?;
    Some(issue(label, "another image, and masks are not read", true))
}

/// A row of numbers such as a box, among words. Numbers alone may be a text, as on a bank card.
fn of_columns(labels: &[String], kind: LabelKind) -> Option<LabelIssue> {
    let has_a_box =
        |label: &str| fields(label).windows(4).any(|run| run.iter().all(|word| is_number(word)));
    let label = if_nearly_all(labels, has_a_box)?;
    let has_words = !fields(label).into_iter().all(is_number);
    Some(issue(label, FIELDS, kind == LabelKind::Classes || has_words || fields(label).len() > 6))
}

fn of_classes(names: &[String]) -> Option<LabelIssue> {
    let is_listed =
        |name: &str| name.starts_with(['[', '(', '{']) && name.ends_with([']', ')', '}']);
    // An interval such as `(0, 10]` is one class.
    let is_a_set = |name: &&String| {
        name.contains(['\'', '"']) || names.iter().take(1000).any(|other| !other.contains(','))
    };
    if let Some(name) = if_nearly_all(names, is_listed)
        .and(names.iter().find(|name| name.contains(',')).filter(is_a_set))
    {
        return Some(issue(name, MULTI_LABEL, true));
    }
    if names.iter().all(|name| name.split_whitespace().all(is_number)) {
        let name = names.iter().find(|name| is_numbers(name))?;
        return Some(issue(name, &format!("{FIELDS}, or like {MULTI_LABEL}"), true));
    }
    let known = HashSet::<_>::from_iter(names.iter().map(String::as_str));
    JOINERS.into_iter().find_map(|joiner| {
        let joined = Vec::from_iter(names.iter().filter(|name| name.contains(joiner)));
        let is_of_classes =
            |name: &&&String| name.split(joiner).all(|part| known.contains(part.trim()));
        let sets = Vec::from_iter(joined.iter().filter(is_of_classes));
        // `orange juice` may be a class beside `orange` and `juice`.
        let is_strong = sets.len() > 1 || "|;".contains(joiner);
        let first = sets.first().filter(|_| 2 * sets.len() >= joined.len() || joiner == '|');
        first.map(|name| issue(name, MULTI_LABEL, is_strong)).or_else(|| {
            joined.first().filter(|_| joiner == '|').map(|name| issue(name, MULTI_LABEL, false))
        })
    })
}

/// Sets whose labels never come alone. Classes such as `ace of spades` share their words too.
fn of_tags(names: &[String], column: Option<&str>) -> Option<LabelIssue> {
    let words = HashSet::<_>::from_iter(names.iter().flat_map(|name| fields(name)));
    let lengths = HashSet::<_>::from_iter(names.iter().map(|name| fields(name).len()));
    let uses: usize = names.iter().map(|name| fields(name).len()).sum();
    let is_named_so =
        column.is_some_and(|column| column.eq_ignore_ascii_case("tags")) && uses > words.len();
    let longest = names.iter().max_by_key(|name| fields(name).len())?;
    (is_named_so || (words.len() < names.len() && lengths.len() > 2))
        .then(|| issue(longest, MULTI_LABEL, is_named_so))
}

pub(super) fn find(labels: &Labels, column: Option<&str>) -> Option<LabelIssue> {
    let kind = labels.kind();
    let all = match kind {
        LabelKind::Classes => labels.names(),
        _ => {
            let spread = (0..labels.len()).step_by(labels.len().div_ceil(TEXTS_TO_JUDGE_BY).max(1));
            let text = |index| match labels.target(index) {
                Target::Text(text) if !text.is_empty() => Some(text),
                _ => None,
            };
            spread.filter_map(text).collect()
        }
    };
    let as_classes = || (kind == LabelKind::Classes).then(|| of_classes(&all)).flatten();
    let as_tags = || (kind == LabelKind::Classes).then(|| of_tags(&all, column)).flatten();
    let issues = [of_any_kind(&all), as_classes(), of_columns(&all, kind), as_tags()];
    issues.into_iter().flatten().min_by_key(|issue| !issue.is_strong)
}
