//! Lends the memory of `float32` tensors to the kernels.

#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

pub type Tensor<'a, 'py> = &'a Bound<'py, PyAny>;

/// The addresses of a plain tensor on the CPU that is contiguous, or channels-last.
fn memory_of(tensor: Tensor) -> PyResult<Range<usize>> {
    static NAMES: [PyOnceLock<Py<PyAny>>; 3] = [const { PyOnceLock::new() }; 3];
    let py = tensor.py();
    let is_channels_last = || {
        let keywords = PyDict::new(py);
        let format = NAMES[0].import(py, "torch", "channels_last")?;
        keywords.set_item(intern!(py, "memory_format"), format)?;
        tensor.call_method(intern!(py, "is_contiguous"), (), Some(&keywords))?.is_truthy()
    };
    let fits = tensor.is_instance(NAMES[1].import(py, "torch", "Tensor")?)?
        && tensor.getattr(intern!(py, "dtype"))?.is(NAMES[2].import(py, "torch", "float32")?)
        && tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?
        && (tensor.call_method0(intern!(py, "is_contiguous"))?.is_truthy()? || is_channels_last()?);
    let address: usize = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
    if !fits || address == 0 || !address.is_multiple_of(align_of::<f32>()) {
        return Err(PyTypeError::new_err("expected a dense tensor of float32 on the CPU"));
    }
    Ok(address..address + tensor.getattr(intern!(py, "nbytes"))?.extract::<usize>()?)
}

/// Runs `kernel` without the GIL, on the values as they lie in memory.
///
/// The package passes only tensors that no other thread uses or resizes until the call returns.
pub fn with_floats<const GIVEN: usize, const RESULTS: usize, T: Send>(
    py: Python,
    given: [Tensor; GIVEN],
    results: [Tensor; RESULTS],
    kernel: impl FnOnce([&[f32]; GIVEN], [&mut [f32]; RESULTS]) -> T + Send,
) -> PyResult<T> {
    let all: Vec<_> = given.into_iter().chain(results).map(memory_of).collect::<PyResult<_>>()?;
    let overlap = |a: &Range<usize>, b: &Range<usize>| a.start < b.end && b.start < a.end;
    if (GIVEN..all.len()).any(|at| all[..at].iter().any(|other| overlap(&all[at], other))) {
        return Err(PyTypeError::new_err("a kernel's result must have memory of its own"));
    }
    let floats = |at: usize| {
        let start = with_exposed_provenance_mut::<f32>(all[at].start);
        std::ptr::slice_from_raw_parts_mut(start, all[at].len() / size_of::<f32>())
    };
    // SAFETY: `memory_of` has checked that these are aligned values of the tensors, which the
    // caller holds. Only the results are written to, and each overlaps no other slice.
    let (given, results) = unsafe {
        (std::array::from_fn(|at| &*floats(at)), std::array::from_fn(|at| &mut *floats(GIVEN + at)))
    };
    Ok(py.detach(|| kernel(given, results)))
}
