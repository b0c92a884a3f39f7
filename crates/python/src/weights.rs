//! Reading weight files, and planning how they fit a module.

use isotrain_core::tensor::Named;
use isotrain_core::weights::{self, Change, ClassMap, Head, LoadRules, Outcome, WeightFile};
use pyo3::prelude::*;

use crate::errors::{without_gil, without_gil_logging_at_once};
use crate::tensors::all_to_torch;

/// The tensors, the file's other values as JSON, and its class names.
type Contents = (Named<Py<PyAny>>, String, Option<Vec<String>>);

#[pyfunction]
pub fn read_weights(py: Python, source: &str, section: Option<&str>) -> PyResult<Contents> {
    let file = without_gil_logging_at_once(py, || {
        WeightFile::open(&isotrain_recipe_core::locate_weights(source)?, section)
    })?;
    Ok((all_to_torch(py, file.tensors)?, file.meta.to_string(), file.classes))
}

#[pyfunction]
pub fn class_map(model: Vec<String>, saved: Vec<String>) -> Vec<Option<usize>> {
    ClassMap::by_name(&model, &saved).0
}

/// `_weights.LoadRules`.
#[derive(FromPyObject)]
struct Rules {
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

/// The fields of `_weights.Change`.
type ChangeFields = (String, String, Option<(usize, Vec<i64>, Vec<i64>)>, Vec<i64>, String);

#[pyclass(module = "isotrain._native", frozen)]
pub struct LoadPlan(weights::LoadPlan);

#[pymethods]
impl LoadPlan {
    /// From the shapes of the model's tensors, and of the saved ones.
    #[new]
    fn new(
        py: Python,
        own: Named<Vec<i64>>,
        saved: Named<Vec<i64>>,
        rules: Rules,
    ) -> PyResult<Self> {
        let head = |(name, has_columns): &(String, bool)| {
            if *has_columns { Head::columns(name) } else { Head::rows(name) }
        };
        let rules = LoadRules {
            strict: rules.strict,
            force_matching: rules.force_matching,
            class_maps: rules.class_maps.into_iter().map(ClassMap).collect(),
            heads: rules.heads.map_or_else(Head::usual, |heads| heads.iter().map(head).collect()),
            ignore_prefixes: rules.ignore_prefixes,
            ignore_suffixes: rules.ignore_suffixes,
            show_converted: rules.show_converted,
            renames: rules.renames,
        };
        without_gil(py, || weights::plan(&own, &saved, &rules, &mut |_| Ok(false)).map(Self))
    }

    fn changes(&self) -> Vec<ChangeFields> {
        let fields = |Change { name, key, classes, shape, fit }| {
            (name, key, classes.map(|rows| (rows.dim, rows.from, rows.to)), shape, fit.to_string())
        };
        self.0.changes.iter().cloned().map(fields).collect()
    }

    fn confirm(&self, py: Python, tensor_with_nan: Option<&str>) -> PyResult<()> {
        without_gil(py, || self.0.confirm(tensor_with_nan))
    }

    /// The report in words.
    fn text(&self) -> String {
        self.0.report.to_string()
    }

    fn outcomes(&self) -> Vec<(&str, String)> {
        let word = |outcome| match outcome {
            Outcome::ClassMapped { .. } => "class-mapped".into(),
            other => other.to_string(),
        };
        let entries = self.0.report.entries.iter();
        entries.map(|entry| (entry.key.as_str(), word(entry.outcome))).collect()
    }
}
