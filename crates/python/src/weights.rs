//! Reading weights, and fitting them to a module.

use isotrain::weights::{self, ClassMap, Head, LoadOptions, Outcome, WeightFile};
use pyo3::prelude::*;

use crate::errors::engine;
use crate::tensors::{Named, from_python, to_python};

/// The tensors, the file's other values as JSON, and its class names.
#[pyfunction]
pub fn read_weights(
    py: Python,
    source: &str,
    section: Option<&str>,
) -> PyResult<(Named, String, Option<Vec<String>>)> {
    engine(py, || {
        let file = WeightFile::open_section(&isotrain_recipes::locate_weights(source)?, section)?;
        Ok((to_python(&file.tensors), file.meta.to_string(), file.classes))
    })
}

#[pyfunction]
pub fn class_map(model: Vec<String>, saved: Vec<String>) -> Vec<Option<usize>> {
    ClassMap::by_name(&model, &saved).0
}

#[derive(FromPyObject)]
pub struct Options {
    strict: bool,
    force_matching: bool,
    class_maps: Vec<Vec<Option<usize>>>,
    /// Each one's name, and whether its classes are columns.
    heads: Option<Vec<(String, bool)>>,
    ignore_prefixes: Vec<String>,
    ignore_suffixes: Vec<String>,
    show_converted: bool,
    renames: Vec<(String, String)>,
}

/// The report in words, and each key's outcome.
#[pyfunction]
pub fn load_weights(
    py: Python,
    variables: Named,
    saved: Named,
    given: Options,
) -> PyResult<(String, Vec<(String, String)>)> {
    engine(py, move || {
        let mut options =
            LoadOptions::default().strict(given.strict).force_matching(given.force_matching);
        let head = |(name, has_columns): &(String, bool)| {
            if *has_columns { Head::columns(name) } else { Head::rows(name) }
        };
        options.heads = given.heads.map_or(options.heads, |heads| heads.iter().map(head).collect());
        options.class_maps = given.class_maps.into_iter().map(ClassMap).collect();
        (options.ignore_prefixes, options.ignore_suffixes) =
            (given.ignore_prefixes, given.ignore_suffixes);
        (options.show_converted, options.renames) = (given.show_converted, given.renames);
        let report = weights::load(&from_python(variables), &from_python(saved), &options)?;
        let word = |outcome| match outcome {
            Outcome::ClassMapped { .. } => "class-mapped".into(),
            other => other.to_string(),
        };
        Ok((
            report.to_string(),
            report.entries.iter().map(|entry| (entry.key.clone(), word(entry.outcome))).collect(),
        ))
    })
}
