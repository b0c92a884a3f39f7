//! The core's decisions within a step, and the values that a step gives.

use isotrain_core::Result;
use isotrain_core::agreement::Description;
use isotrain_core::step::{
    self, Draws, Evidence, RankReport, ShardReport, ShardResult, SumPlan, UnitCount,
};
use pyo3::prelude::*;

use crate::errors::{exception, parse, without_gil};
use crate::job::Job;

/// The loss and the logged values of one or more steps, over all shards.
#[pyclass(module = "isotrain._native", from_py_object)]
#[derive(Clone, Default)]
pub struct Summary(pub isotrain_core::Summary);

#[pymethods]
impl Summary {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    #[staticmethod]
    fn of_phases(phases: Vec<(String, Self)>) -> Self {
        let phases = phases.iter().map(|(name, summary)| (name.as_str(), summary.0.clone()));
        Self(isotrain_core::Summary::of_phases(phases.collect()))
    }

    #[getter]
    fn loss(&self) -> f64 {
        self.0.loss()
    }

    #[getter]
    fn is_skipped(&self) -> bool {
        self.0.skipped() > 0
    }

    /// What the loss is the mean over, or without a loss the number of samples.
    #[getter]
    fn count(&self) -> f64 {
        let loss = self.0.iter().find(|(name, _)| *name == "loss");
        loss.map_or(self.0.samples() as f64, |(_, mean)| mean.count)
    }

    fn values(&self) -> Vec<(&str, f64)> {
        self.0.iter().map(|(name, mean)| (name, mean.value())).collect()
    }

    fn set(&mut self, name: &str, value: f64) {
        self.0.set(name, value);
    }

    fn absorb(&mut self, later: &Self) {
        self.0.absorb(&later.0);
    }

    fn prefixed(&self, prefix: &str) -> Self {
        Self(self.0.clone().prefixed(prefix))
    }

    fn require_samples(&self) -> PyResult<()> {
        self.0.require_samples().map_err(exception)
    }
}

/// A shard's samples, what its values are means over, and those values.
type ShardValues = (usize, f64, Vec<(String, f64)>);

fn shard_report((samples, count, values): ShardValues) -> Result<ShardReport> {
    let mut report = ShardReport::new(samples, count)?;
    values.iter().try_for_each(|(name, value)| report.record(name, *value, count, count))?;
    Ok(report)
}

#[pyclass(module = "isotrain._native")]
pub struct StepControl(pub step::StepControl, UnitCount);

/// All ranks' values together. See the core's `Totals`.
#[pyclass(module = "isotrain._native", frozen)]
pub struct Totals {
    all: step::Totals,
    /// What the gradient's sum is divided by.
    #[pyo3(get)]
    divisor: f64,
}

#[pymethods]
impl Totals {
    #[getter]
    fn summary(&self) -> Summary {
        Summary(self.all.summary.clone())
    }

    #[getter]
    fn used(&self) -> Vec<bool> {
        self.all.used.clone()
    }

    #[getter]
    fn changed(&self) -> Vec<usize> {
        self.all.changed.clone()
    }

    #[getter]
    fn has_late_gradient(&self) -> bool {
        self.all.has_late_gradient
    }
}

/// See the core's `RestorePoint`.
#[pyclass(module = "isotrain._native", frozen)]
pub struct RestorePoint(step::RestorePoint);

/// The fields of the core's `ShardResult`.
type Computed = (usize, Vec<usize>, f64, u64, f64, Option<String>, Vec<Option<u64>>);

fn shard_result(
    (shard, indices, loss, gradient, largest, parameter, sent): Computed,
) -> ShardResult {
    ShardResult { shard, indices, loss, gradient, largest, parameter, sent }
}

#[pymethods]
impl StepControl {
    /// `settings` is the JSON of the core's `StepSettings`.
    #[new]
    fn new(py: Python, job: &Job, settings: &str) -> PyResult<Self> {
        let settings: step::StepSettings = parse("settings", settings)?;
        isotrain_comm::keep_freed_memory();
        let control = without_gil(py, || step::StepControl::new(&job.group, settings, 0))?;
        Ok(Self(control, UnitCount::default()))
    }

    fn compare_models(
        &self,
        py: Python,
        variables: Description,
        parameters: Vec<String>,
    ) -> PyResult<()> {
        without_gil(py, || self.0.compare_models(&variables, &parameters))
    }

    fn compare_devices(
        &mut self,
        py: Python,
        kind: &str,
        model: &str,
        torch: &str,
    ) -> PyResult<()> {
        without_gil(py, || self.0.compare_devices(kind, model, torch))
    }

    #[getter]
    fn bucket_cap_bytes(&self) -> usize {
        self.0.settings.bucket_cap_bytes()
    }

    /// For each of this rank's shards: its number, whether it pushes a sum, and how many then fold.
    fn sum_plan(&self) -> Vec<(usize, bool, usize)> {
        let placements = SumPlan::new(self.0.shards, self.0.settings.reduce).0;
        let shards = self.0.shards.local().zip(placements);
        shards.map(|(shard, placement)| (shard, placement.pushes, placement.folds)).collect()
    }

    #[getter]
    fn step(&self) -> u64 {
        self.0.step()
    }

    #[getter]
    fn position(&self) -> (u64, u64) {
        self.0.position()
    }

    fn go_to(&mut self, step: u64, phases: u64) {
        self.0.go_to((step, phases));
    }

    fn reseed(&mut self, seed: u64) {
        self.0.reseed(seed);
    }

    fn end_phase(&mut self) {
        self.0.end_phase();
    }

    fn end_validation_batch(&mut self) -> String {
        self.0.end_validation_batch()
    }

    fn name_phase(&self, phase: &str) -> String {
        self.0.name_phase(phase)
    }

    #[getter]
    fn compares_batch_contents(&self) -> bool {
        self.0.compares_batch_contents()
    }

    fn shard_seed(&self, shard: usize, training: bool) -> u64 {
        self.0.seed(if training { Draws::Training(shard) } else { Draws::Validation(shard) })
    }

    fn seed_before(&self, training: bool) -> u64 {
        self.0.seed(if training { Draws::BeforeStep } else { Draws::BeforeValidation })
    }

    fn seed_between(&self) -> u64 {
        self.0.seed(Draws::Between)
    }

    #[getter]
    fn loss_scale(&self) -> f64 {
        self.0.loss_scale()
    }

    /// Begins a phase in which this rank's largest shard has `most_samples`.
    fn begin_weighing(&mut self, py: Python, most_samples: usize) -> PyResult<()> {
        self.1 = without_gil(py, || UnitCount::of_samples(&self.0.group, most_samples))?;
        Ok(())
    }

    /// The weight of a shard whose loss is the mean over `count` things.
    fn weigh(&self, count: f64) -> f64 {
        self.1.weight(count)
    }

    /// The same in a phase whose gradients cross shards, given all shards' `counts`.
    fn weigh_among(&mut self, counts: Vec<f64>, count: f64) -> f64 {
        self.1 = UnitCount::mean_of(&counts);
        self.1.weight(count)
    }

    /// Adds up all ranks' values.
    #[pyo3(signature = (position, shards, used = vec![], changed = vec![], has_late_gradient = false))]
    fn total(
        &self,
        py: Python,
        position: String,
        shards: Vec<ShardValues>,
        used: Vec<bool>,
        changed: Vec<usize>,
        has_late_gradient: bool,
    ) -> PyResult<Totals> {
        let totals = without_gil(py, || {
            let shards = shards.into_iter().map(shard_report).collect::<Result<_>>()?;
            RankReport { position, used, changed, has_late_gradient, shards }.total(&self.0.group)
        })?;
        Ok(Totals {
            divisor: self.1.divisor(totals.denominator) * self.0.loss_scale(),
            all: totals,
        })
    }

    #[getter]
    fn takes_fingerprints(&self) -> bool {
        self.0.takes_fingerprints()
    }

    fn note_phase(&mut self, py: Python, totals: &Totals, gradient_share: u64) -> PyResult<()> {
        without_gil(py, || self.0.note_phase(&totals.all, gradient_share))
    }

    fn restore_point(&self) -> RestorePoint {
        RestorePoint(self.0.restore_point())
    }

    fn roll_back(&mut self, point: &RestorePoint) {
        self.0.roll_back(point.0);
    }

    fn skips(&self, step: u64) -> bool {
        self.0.skips(step)
    }

    fn skipped_phase(&self) -> Option<Summary> {
        self.0.skipped_phase().map(Summary)
    }

    fn leave_run(&mut self) {
        self.0.leave_run();
    }

    #[getter]
    fn audits(&self) -> bool {
        self.0.audits()
    }

    /// The shard and the rank of this step's audit, if one is due.
    fn audit(&self) -> Option<(usize, usize)> {
        self.0.audit().map(|audit| (audit.shard, audit.rank))
    }

    fn note_result(&mut self, result: Computed) {
        self.0.note_result(shard_result(result));
    }

    fn warn_that_shards_stay(&mut self, py: Python, cause: &str) -> PyResult<()> {
        without_gil(py, || {
            self.0.warn_that_shards_stay(cause);
            Ok(())
        })
    }

    fn disputed_shard(&mut self, py: Python) -> PyResult<Option<usize>> {
        without_gil(py, || self.0.disputed_shard())
    }

    fn verdict(&mut self, py: Python, phase: &str) -> PyResult<()> {
        without_gil(py, || self.0.verdict(phase))
    }

    fn second_opinion(&self, py: Python, own: Vec<Computed>) -> PyResult<Option<(usize, usize)>> {
        let own = Vec::from_iter(own.into_iter().map(shard_result));
        Ok(without_gil(py, || self.0.second_opinion(&own))?.map(|next| (next.shard, next.rank)))
    }

    #[getter]
    fn always_stops_on_non_finite(&self) -> bool {
        self.0.always_stops_on_non_finite()
    }

    fn accept_phase(&mut self) {
        self.0.accept_phase();
    }

    fn skip_overflow(&mut self, summary: &mut Summary) -> bool {
        self.0.skip_overflow(&mut summary.0)
    }

    /// The last three are the fields of the core's `Evidence`.
    fn reject_phase(
        &mut self,
        py: Python,
        phase: &str,
        summary: &mut Summary,
        own: Vec<Computed>,
        guest: Option<Computed>,
        is_same_step: bool,
    ) -> PyResult<()> {
        let (own, guest) = (own.into_iter().map(shard_result).collect(), guest.map(shard_result));
        let evidence = Evidence { own, guest, is_same_step };
        without_gil(py, || self.0.reject_phase(phase, &mut summary.0, &evidence))
    }
}
