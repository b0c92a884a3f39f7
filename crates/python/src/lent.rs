//! The engine's collectives on a group of `torch.distributed`.

use isotrain::tch::Tensor;
use isotrain_torch::{Collectives, Error, Result};
use pyo3::call::PyCallArgs;
use pyo3::prelude::*;

use crate::tensors::PyTensor;

#[derive(Debug)]
pub struct Lent(pub Py<PyAny>);

impl Lent {
    fn call(&self, method: &str, args: impl for<'py> PyCallArgs<'py>) -> Result<()> {
        // On any thread, so an exception comes out as its words.
        Python::attach(|py| self.0.call_method1(py, method, args).map(drop))
            .map_err(|error| Error::Tensor(error.to_string()))
    }
}

impl Collectives for Lent {
    fn broadcast(&self, values: &Tensor, root: usize) -> Result<()> {
        self.call("broadcast", (PyTensor::of(values), root))
    }

    fn all_gather(&self, output: &Tensor, input: &Tensor) -> Result<()> {
        self.call("all_gather", (PyTensor::of(output), PyTensor::of(input)))
    }

    fn all_to_all(
        &self,
        (output, received): (&Tensor, &[i64]),
        (input, sent): (&Tensor, &[i64]),
    ) -> Result<()> {
        self.call(
            "all_to_all",
            (PyTensor::of(output), PyTensor::of(input), received.to_vec(), sent.to_vec()),
        )
    }

    fn sum(&self, values: &Tensor) -> Result<()> {
        self.call("sum", (PyTensor::of(values),))
    }
}
