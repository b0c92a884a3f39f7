//! Hashes for fingerprints, and what `isotrain verify` and `--check` ask of the loop.

use std::path::PathBuf;

use isotrain_core::fingerprint::{hash, pieces, seed_of};
use isotrain_core::trial;
use pyo3::prelude::*;

use crate::errors::{exception, without_gil};
use crate::job::Job;
use crate::tensors::TorchTensor;

/// The sum of the hashes of some `text`, and of contiguous tensors on the CPU. Each comes with its
/// place, and with the shape that it stands for.
#[pyfunction]
pub fn digest_all(py: Python, tensors: Vec<(usize, Vec<i64>, TorchTensor)>, text: &[u8]) -> u64 {
    let of_text = if text.is_empty() { 0 } else { hash(text, 0) };
    let hashes =
        tensors.iter().map(|(place, shape, own)| hash(own.as_bytes(), seed_of(*place, shape)));
    py.detach(|| hashes.fold(of_text, u64::wrapping_add))
}

/// This rank's share of the digest of `parts` that all ranks have. Each is one of the contiguous
/// `tensors`, and a start and a length in its bytes.
#[pyfunction]
pub fn digest_share(
    py: Python,
    job: &Job,
    tensors: Vec<Option<TorchTensor>>,
    parts: Vec<(usize, usize, usize)>,
) -> PyResult<u64> {
    let bytes_of = |&(tensor, start, length): &(usize, usize, usize)| match length {
        0 => Some(&[][..]),
        _ => tensors.get(tensor)?.as_ref()?.as_bytes().get(start..start + length),
    };
    let parts = parts.iter().map(bytes_of).collect::<Option<Vec<_>>>();
    without_gil(py, || {
        let parts =
            parts.ok_or_else(|| isotrain_core::Error::invalid("a part is not in its tensor"))?;
        let own = pieces(parts.iter().map(|bytes| bytes.len()), &job.group);
        Ok(own
            .map(|piece| hash(&parts[piece.tensor][piece.bytes], piece.seed))
            .fold(0, u64::wrapping_add))
    })
}

/// The folder that a run works in, which in a trial is not the one that its script names.
#[pyfunction]
pub fn work_dir_for(py: Python, named: Option<PathBuf>) -> PyResult<Option<std::ffi::OsString>> {
    Ok(without_gil(py, || trial::work_dir_for(named.as_deref()))?.map(Into::into))
}

/// See the core's `Trial`.
#[pyclass(module = "isotrain._native", frozen)]
pub struct Trial(trial::Trial);

#[pymethods]
impl Trial {
    #[staticmethod]
    fn current() -> PyResult<Option<Self>> {
        Ok(trial::Trial::current().map_err(exception)?.map(Self))
    }

    #[getter]
    fn is_replay(&self) -> bool {
        self.0.request.new_steps.is_none()
    }

    #[getter]
    fn changes_workers(&self) -> bool {
        self.0.request.changes_workers
    }

    #[getter]
    fn traces(&self) -> Option<PathBuf> {
        self.0.request.traces.then(|| self.0.traces())
    }

    #[getter]
    fn folder(&self) -> PathBuf {
        self.0.folder().into()
    }

    fn pauses_before(&self, step: u64) -> bool {
        self.0.request.pauses && self.0.request.from.unwrap_or(1) == step
    }

    fn batches_of(&self, step: u64) -> Option<PathBuf> {
        self.0.batches_of(step)
    }
}
