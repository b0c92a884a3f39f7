//! A checkpoint that Python fills, or restores from.

use isotrain_core::checkpoint::{self, OptimizerSettings};
use isotrain_core::tensor::{HostTensor, Named, TensorBytes};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::errors::exception;
use crate::tensors::{all_to_torch, copy_all};

type Contents = checkpoint::Checkpoint<HostTensor>;

/// Empty once it has gone to the writer.
#[pyclass(module = "isotrain._native")]
pub struct Checkpoint(pub Option<Contents>);

impl Checkpoint {
    pub fn contents(&mut self) -> PyResult<&mut Contents> {
        self.0.as_mut().ok_or_else(|| PyValueError::new_err("the checkpoint has been written"))
    }
}

#[pymethods]
impl Checkpoint {
    /// Copies the tensors, as `put_optimizer` does.
    fn put_tensors(
        &mut self,
        py: Python,
        name: &str,
        tensors: Named<Bound<PyAny>>,
    ) -> PyResult<()> {
        self.contents()?.put_tensors(name, copy_all(py, tensors)?).map_err(exception)
    }

    fn put_optimizer(
        &mut self,
        py: Python,
        settings: (String, f64, f64),
        state: Named<Bound<PyAny>>,
    ) -> PyResult<()> {
        let (phase, lr, momentum) = settings;
        let settings = OptimizerSettings { phase, lr, momentum };
        self.contents()?.put_optimizer(settings, copy_all(py, state)?).map_err(exception)
    }

    /// Fails unless the weights have the model's `shapes`.
    fn take_weights(&mut self, py: Python, shapes: Named<Vec<i64>>) -> PyResult<Named<Py<PyAny>>> {
        let contents = self.contents()?;
        contents.check_fits(&shapes, HostTensor::shape).map_err(exception)?;
        all_to_torch(py, contents.take_weights())
    }

    /// Empty if there are none of that name.
    fn take_tensors(&mut self, py: Python, name: &str) -> PyResult<Named<Py<PyAny>>> {
        all_to_torch(py, self.contents()?.take_tensors(name).unwrap_or_default())
    }

    /// The rate, the momentum and the state of the optimizer of phase number `index`.
    fn take_optimizer(
        &mut self,
        py: Python,
        index: usize,
        phase: &str,
    ) -> PyResult<(f64, f64, Named<Py<PyAny>>)> {
        let (settings, file) = self.contents()?.optimizer(index, phase).map_err(exception)?;
        Ok((settings.lr, settings.momentum, self.take_tensors(py, &file)?))
    }
}
