//! `torch.Tensor` and tch's, as two handles to one tensor.

#![allow(unsafe_code)]

use std::collections::BTreeMap;

use isotrain::NamedTensors;
use isotrain::tch::Tensor;
use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;

pub struct PyTensor(pub Tensor);

pub type Named = BTreeMap<String, PyTensor>;

pub fn from_python(tensors: Named) -> NamedTensors {
    tensors.into_iter().map(|(name, tensor)| (name, tensor.0)).collect()
}

pub fn to_python(tensors: &NamedTensors) -> Named {
    tensors.iter().map(|(name, tensor)| (name.clone(), PyTensor::of(tensor))).collect()
}

impl PyTensor {
    pub fn of(tensor: &Tensor) -> Self {
        Self(tensor.shallow_clone())
    }

    /// `None` for anything but a tensor.
    pub fn find(value: &Bound<PyAny>) -> PyResult<Option<Tensor>> {
        static BASE: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        let (py, base) = (value.py(), BASE.import(value.py(), "torch._C", "TensorBase")?);
        if !value.get_type().is_subclass(base)? {
            return Ok(None);
        }
        // The base's own getter, which a subclass cannot replace.
        let address =
            base.getattr(intern!(py, "_cdata"))?.call_method1(intern!(py, "__get__"), (value,))?;
        // SAFETY: that is the `_cdata` of a tensor, which `value` keeps alive.
        let shared = unsafe { isotrain_torch::python::share(address.extract()?) };
        shared.map(Some).map_err(|error| PyRuntimeError::new_err(error.to_string()))
    }
}

impl<'py> FromPyObject<'_, 'py> for PyTensor {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        match Self::find(&value)? {
            Some(tensor) => Ok(Self(tensor)),
            None => Err(PyTypeError::new_err(format!(
                "expected a tensor, not {}",
                value.get_type().name()?
            ))),
        }
    }
}

impl<'py> IntoPyObject<'py> for PyTensor {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        // SAFETY: `py` shows that the GIL is held, and the module imports torch as it is loaded.
        // The result is a new reference, and not null.
        unsafe {
            isotrain_torch::python::wrap(&self.0)
                .map(|object| Bound::from_owned_ptr(py, object.cast()))
        }
        .map_err(|error| PyRuntimeError::new_err(error.to_string()))
    }
}
