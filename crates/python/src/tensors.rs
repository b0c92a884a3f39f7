//! Tensors across the boundary, without libtorch and without a copy.
//!
//! A torch tensor comes in as a pointer to its memory. Rust's memory goes out through DLPack.

#![allow(unsafe_code)]

use std::borrow::Cow;
use std::ffi::c_void;
use std::path::PathBuf;
use std::ptr;

use isotrain_comm::DType;
use isotrain_core::tensor::{ElementType, HostTensor, Named, TensorBytes};
use isotrain_core::{Error, Result, tensor_file};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyType};
use pyo3::{ffi, intern};

use crate::errors::{exception, without_gil};

/// Each type, with DLPack's code for it and the collectives' name.
const TYPES: [(ElementType, u8, Option<DType>); 10] = [
    (ElementType::F32, 2, Some(DType::F32)),
    (ElementType::F64, 2, Some(DType::F64)),
    (ElementType::F16, 2, Some(DType::F16)),
    (ElementType::BF16, 4, Some(DType::BF16)),
    (ElementType::I64, 0, Some(DType::I64)),
    (ElementType::I32, 0, Some(DType::I32)),
    (ElementType::I16, 0, None),
    (ElementType::I8, 0, None),
    (ElementType::U8, 1, Some(DType::U8)),
    // As bytes, which `export` then views as truth values: torch 2.1 lacks DLPack's code for them.
    (ElementType::Bool, 1, Some(DType::Bool)),
];

/// The types that not every torch takes through DLPack. They go out as bytes.
const FURTHER_TYPES: [ElementType; 6] = {
    use ElementType::*;
    [U16, U32, U64, F8E4M3, F8E5M2, C64]
};

/// The memory of a contiguous torch tensor on the CPU.
///
/// The package passes only tensors that no other thread uses or resizes until the call returns.
pub struct TorchTensor {
    /// Keeps the memory alive.
    _tensor: Py<PyAny>,
    address: usize,
    length: usize,
    shape: Vec<i64>,
    /// torch's name, such as `torch.float32`.
    type_name: String,
}

impl<'py> FromPyObject<'_, 'py> for TorchTensor {
    type Error = PyErr;

    fn extract(tensor: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        static TENSOR: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        let py = tensor.py();
        if !(tensor.is_instance(TENSOR.import(py, "torch", "Tensor")?)?
            && tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?
            && tensor.call_method0(intern!(py, "is_contiguous"))?.is_truthy()?)
        {
            return Err(PyTypeError::new_err("expected a contiguous tensor on the CPU"));
        }
        let address: usize = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let length: usize = tensor.getattr(intern!(py, "nbytes"))?.extract()?;
        // A subclass that only wraps other tensors has a size, and no memory.
        if address == 0 && length > 0 {
            return Err(PyTypeError::new_err("expected a tensor with memory of its own"));
        }
        Ok(Self {
            address,
            length,
            shape: tensor.getattr(intern!(py, "shape"))?.extract()?,
            type_name: tensor.getattr(intern!(py, "dtype"))?.str()?.to_string(),
            _tensor: tensor.to_owned().unbind(),
        })
    }
}

impl TorchTensor {
    /// Any tensor's values: the tensor itself if it is contiguous on the CPU, or else a copy.
    pub fn of_any(tensor: &Bound<PyAny>) -> PyResult<Self> {
        let steps = ["detach", "cpu", "resolve_conj", "resolve_neg", "contiguous"];
        steps.iter().try_fold(tensor.clone(), |tensor, step| tensor.call_method0(step))?.extract()
    }

    pub fn as_bytes(&self) -> &[u8] {
        if self.length == 0 {
            return &[];
        }
        // SAFETY: `extract` has checked that these are the tensor's bytes, and `self` holds it.
        unsafe {
            std::slice::from_raw_parts(ptr::with_exposed_provenance(self.address), self.length)
        }
    }

    /// The bytes of each tensor, unless two overlap.
    pub fn all_bytes_mut(tensors: &mut [Self]) -> Result<Vec<&mut [u8]>> {
        let overlap = |a: &Self, b: &Self| {
            a.address < b.address + b.length && b.address < a.address + a.length
        };
        if (0..tensors.len()).any(|at| tensors[..at].iter().any(|b| overlap(&tensors[at], b))) {
            return Err(Error::invalid("the tensors of one collective must not overlap"));
        }
        Ok(tensors.iter_mut().map(Self::as_bytes_mut).collect())
    }

    pub fn as_bytes_mut(&mut self) -> &mut [u8] {
        if self.length == 0 {
            return &mut [];
        }
        let start = ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: as above. Only `all_bytes_mut` has several at once, and those do not overlap.
        unsafe { std::slice::from_raw_parts_mut(start, self.length) }
    }

    /// Its type, if collectives can compute with it.
    pub fn dtype(&self) -> Result<DType> {
        let own = self.element_type().ok();
        let dtype = TYPES.iter().find(|(known, ..)| Some(*known) == own).and_then(|row| row.2);
        dtype.ok_or_else(|| {
            Error::invalid(format!("collectives do not carry {} tensors", self.type_name))
        })
    }
}

impl TensorBytes for TorchTensor {
    fn element_type(&self) -> std::result::Result<ElementType, String> {
        let name = self.type_name.trim_start_matches("torch.");
        let mut known = TYPES.iter().map(|row| row.0).chain(FURTHER_TYPES);
        known.find(|known| known.name() == name).ok_or_else(|| name.into())
    }

    fn shape(&self) -> Vec<i64> {
        self.shape.clone()
    }

    fn bytes(&self) -> Result<Cow<'_, [u8]>> {
        Ok(self.as_bytes().into())
    }
}

/// DLPack's `DLManagedTensor`, followed by what it points to.
#[repr(C)]
struct Exported {
    data: *mut c_void,
    device: [i32; 2],
    ndim: i32,
    type_code: u8,
    type_bits: u8,
    type_lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Exported),
    kept_shape: Vec<i64>,
    kept_memory: Option<HostTensor>,
}

const DLPACK_CPU: [i32; 2] = [1, 0];

unsafe extern "C" fn delete(exported: *mut Exported) {
    // SAFETY: torch calls this once, with the box that `export` has made.
    drop(unsafe { Box::from_raw(exported) });
}

/// # Safety
///
/// `data` holds values of this type and shape, until the tensor's memory is last used.
unsafe fn export(
    py: Python,
    data: *mut u8,
    element_type: ElementType,
    shape: Vec<i64>,
    owner: Option<HostTensor>,
) -> PyResult<Py<PyAny>> {
    static FROM_DLPACK: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let from_dlpack = FROM_DLPACK.import(py, "torch.utils.dlpack", "from_dlpack")?;
    let exported = Box::into_raw(Box::new(Exported {
        data: data.cast(),
        device: DLPACK_CPU,
        ndim: shape.len() as i32,
        type_code: TYPES.iter().find(|row| row.0 == element_type).map_or(0, |row| row.1),
        type_bits: 8 * element_type.size() as u8,
        type_lanes: 1,
        shape: shape.as_ptr(),
        // Null stands for row-major order.
        strides: ptr::null(),
        byte_offset: 0,
        context: ptr::null_mut(),
        deleter: delete,
        kept_shape: shape,
        kept_memory: owner,
    }));
    // SAFETY: the name is static, and the result is a new reference or null. torch takes the box
    // over. If it fails to, the box leaks.
    let capsule = unsafe {
        let capsule = ffi::PyCapsule_New(exported.cast(), c"dltensor".as_ptr(), None);
        Bound::from_owned_ptr_or_err(py, capsule)
    }?;
    let mut tensor = from_dlpack.call1((capsule,))?;
    if element_type == ElementType::Bool {
        tensor = tensor.call_method1("view", (py.import("torch")?.getattr("bool")?,))?;
    }
    Ok(tensor.unbind())
}

/// A torch tensor that owns the memory.
pub fn to_torch(py: Python, mut tensor: HostTensor) -> PyResult<Py<PyAny>> {
    let data = tensor.values_mut::<u8>().as_mut_ptr();
    let (element_type, shape) = (tensor.element_type, tensor.shape());
    let is_direct = !FURTHER_TYPES.contains(&element_type);
    let (exported_type, exported_shape) = if is_direct {
        (element_type, shape.clone())
    } else {
        (ElementType::U8, vec![tensor.numel() as i64, element_type.size() as i64])
    };
    // SAFETY: the memory is on the heap, and lives as long as its owner, which goes along.
    let exported = unsafe { export(py, data, exported_type, exported_shape, Some(tensor)) }?;
    if is_direct {
        return Ok(exported);
    }
    let name = element_type.name();
    let dtype = (py.import("torch")?.getattr(name)).map_err(|_| {
        PyTypeError::new_err(format!("a tensor of type {name} needs a later torch"))
    })?;
    exported.call_method1(py, "view", (dtype,))?.call_method1(py, "reshape", (shape,))
}

pub fn all_to_torch(py: Python, tensors: Named<HostTensor>) -> PyResult<Named<Py<PyAny>>> {
    tensors.into_iter().map(|(name, tensor)| Ok((name, to_torch(py, tensor)?))).collect()
}

/// A flat torch tensor on the `length` bytes at `data`.
///
/// # Safety
///
/// Python must not use the tensor after those bytes' borrow has ended, or write to shared ones.
pub unsafe fn lend(
    py: Python,
    data: *const u8,
    length: usize,
    dtype: DType,
) -> PyResult<Py<PyAny>> {
    let element_type = TYPES.iter().find(|row| row.2 == Some(dtype)).map(|row| row.0);
    let element_type = element_type.unwrap_or(ElementType::U8);
    let shape = vec![(length / element_type.size()) as i64];
    // SAFETY: the caller's promise.
    unsafe { export(py, data.cast_mut(), element_type, shape, None) }
}

/// Copies of tensors on any device, made one at a time.
pub fn copy_all(py: Python, tensors: Named<Bound<PyAny>>) -> PyResult<Named<HostTensor>> {
    let copy = |(name, tensor): (String, Bound<PyAny>)| {
        let tensor = TorchTensor::of_any(&tensor)?;
        let element_type = (tensor.element_type())
            .map_err(|other| exception(tensor_file::unsupported_type(&name, &other)))?;
        let copy = || HostTensor::new(element_type, &tensor.shape, tensor.as_bytes());
        Ok((name, without_gil(py, copy)?))
    };
    tensors.into_iter().map(copy).collect()
}

pub fn borrow_all(tensors: Named<Bound<PyAny>>) -> PyResult<Named<TorchTensor>> {
    tensors.into_iter().map(|(name, tensor)| Ok((name, TorchTensor::of_any(&tensor)?))).collect()
}

/// Writes a safetensors file that is whole or absent.
#[pyfunction]
pub fn save_tensors(py: Python, path: PathBuf, tensors: Named<Bound<PyAny>>) -> PyResult<()> {
    let tensors = borrow_all(tensors)?;
    without_gil(py, || tensor_file::save(&path, &tensors, &[]))
}

/// The bytes of a safetensors file, for a message to other ranks.
#[pyfunction]
pub fn encode_tensors<'py>(
    py: Python<'py>,
    tensors: Named<Bound<PyAny>>,
) -> PyResult<Bound<'py, PyBytes>> {
    let tensors = borrow_all(tensors)?;
    Ok(PyBytes::new(py, &without_gil(py, || tensor_file::encode(&tensors))?))
}

#[pyfunction]
pub fn decode_tensors(py: Python, bytes: &[u8]) -> PyResult<Named<Py<PyAny>>> {
    all_to_torch(py, without_gil(py, || tensor_file::decode(bytes))?)
}

/// A hash of a dense tensor's values.
#[pyfunction]
pub fn checksum(py: Python, tensor: &Bound<PyAny>) -> PyResult<u64> {
    let tensor = TorchTensor::of_any(tensor)?;
    Ok(py.detach(|| xxhash_rust::xxh3::xxh3_64(tensor.as_bytes())))
}
