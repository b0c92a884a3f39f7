//! Where tensors lie in flat buckets.

use isotrain_core::schedule::ParamGroups;
use isotrain_core::step::{self, Span, TensorSpec};
use pyo3::prelude::*;

use crate::errors::exception;

#[pyclass(module = "isotrain._native", frozen)]
pub struct Layout(step::Layout<String>);

/// A tensor's names, shape, strides, type and bytes an element.
type Spec = (Vec<String>, Vec<i64>, Vec<i64>, String, usize);
/// A bucket, and a range of its elements.
type Range = (usize, i64, i64);

fn range(span: &Span) -> Range {
    (span.bucket, span.elements.start, span.elements.end)
}

#[pymethods]
impl Layout {
    #[new]
    fn new(tensors: Vec<Spec>, cap_bytes: usize) -> Self {
        let spec = |(names, shape, strides, kind, element_bytes): Spec| TensorSpec {
            names,
            shape,
            strides,
            kind,
            element_bytes,
        };
        Self(step::Layout::new(tensors.into_iter().map(spec), cap_bytes))
    }

    /// Each tensor's range, with its padding, and its strides there.
    fn slots(&self) -> Vec<(Range, Vec<i64>)> {
        let place = |slot: &step::Slot| {
            ((slot.bucket, slot.elements.start, slot.elements.end), slot.strides.clone())
        };
        self.0.slots.iter().map(place).collect()
    }

    /// Each bucket's length and slots.
    fn buckets(&self) -> Vec<(i64, Vec<usize>)> {
        self.0.buckets.iter().map(|bucket| (bucket.length, bucket.slots.clone())).collect()
    }

    /// The fewest ranges that cover the selected slots and no others.
    fn spans(&self, selected: Vec<bool>) -> Vec<Range> {
        self.0.spans(|slot| selected.get(slot) == Some(&true)).iter().map(range).collect()
    }

    fn slots_outside(&self, phase: &str, prefixes: Vec<String>) -> PyResult<Vec<usize>> {
        self.0.slots_outside(phase, &prefixes).map_err(exception)
    }

    fn overlap_buckets(&self, peers: usize, trained: Vec<bool>) -> Vec<(Range, Vec<usize>)> {
        let buckets = self.0.overlap_buckets(peers, |slot| trained.get(slot) == Some(&true));
        buckets.into_iter().map(|bucket| (range(&bucket.span), bucket.slots)).collect()
    }

    /// The rank that updates each slot, if the optimizer is split.
    fn owners(&self, ranks: usize, trained: Vec<bool>) -> Vec<usize> {
        step::Split::new(&self.0, |slot| trained.get(slot) == Some(&true), 0, ranks).owners
    }

    /// Each slot's multipliers of the rate and the decay, given the `rules` by prefix.
    fn multipliers(
        &self,
        rules: Vec<(String, f64, f64)>,
        decays_vectors: bool,
    ) -> PyResult<Vec<(f64, f64)>> {
        let add =
            |groups: ParamGroups, rule: &(String, f64, f64)| groups.scale(&rule.0, rule.1, rule.2);
        let groups = rules.iter().fold(ParamGroups::new(), add);
        let groups = if decays_vectors { groups } else { groups.no_decay_on_biases_and_norms() };
        let multipliers = groups.resolve(&self.0.slots).map_err(exception)?;
        Ok(multipliers.iter().map(|own| (own.lr, own.decay)).collect())
    }
}
