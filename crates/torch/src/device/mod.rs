//! Devices by libtorch's own names, since tch's enum reports a plug-in's as MPS.
//!
//! `libraries` loads what a device needs, and `stream` orders its work without waiting for it.

pub(crate) mod libraries;
mod stream;

use std::ffi::{CStr, c_char, c_int};
use std::fmt;

pub use stream::{Event, PendingCopy, SideStream};
use tch::{Kind, Tensor};
use torch_sys::C_tensor;

use crate::Result;
use crate::tensor::{checked, made, scalar_type};

unsafe extern "C" {
    fn isotrain_device_of(tensor: *const C_tensor) -> Device;
    fn isotrain_device_kind(device: Device) -> *const c_char;
    fn isotrain_device_count(device: Device) -> c_int;
    fn isotrain_device_use(device: Device) -> *const c_char;
    fn isotrain_device_seed(device: Device, seed: u64) -> *const c_char;
    fn isotrain_generator_state(device: Device, out: *mut *mut C_tensor) -> *const c_char;
    fn isotrain_set_generator_state(device: Device, state: *const C_tensor) -> *const c_char;
    fn isotrain_choose_kernels(deterministic: bool);
    fn isotrain_empty(
        device: Device,
        shape: *const i64,
        dimensions: usize,
        scalar_type: c_int,
        pinned: bool,
        out: *mut *mut C_tensor,
    ) -> *const c_char;
    fn isotrain_place(
        tensor: *const C_tensor,
        device: Device,
        has_streams: bool,
        out: *mut *mut C_tensor,
    ) -> *const c_char;
}

/// Where tensors live. It is shown as libtorch names it: `cpu`, `cuda:1`, `npu:0`.
///
/// Unlike `tch::Device`, which converts into it, it can be a plug-in's device.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Device {
    /// A `c10::DeviceType`.
    pub(crate) kind: i8,
    index: i8,
}

impl Device {
    /// The host's processor.
    pub const CPU: Self = Self { kind: 0, index: -1 };
    pub(crate) const CUDA: Self = Self { kind: 1, index: 0 };
    pub(crate) const MPS: Self = Self { kind: 13, index: 0 };
    pub(crate) const PLUGIN: Self = Self { kind: 20, index: 0 };

    /// That of a tensor. An undefined one is on the CPU.
    pub fn of(tensor: &Tensor) -> Self {
        // SAFETY: the tensor is live.
        unsafe { isotrain_device_of(tensor.as_ptr()) }
    }

    /// The name without the index, such as `cuda`.
    pub fn kind(self) -> String {
        // SAFETY: the shim returns a C string, which is copied at once.
        unsafe { CStr::from_ptr(isotrain_device_kind(self)) }.to_string_lossy().into()
    }

    /// Its kind and, where that is known, its model. Devices that differ in this may round differently.
    pub fn model(self) -> String {
        let name = (self.kind == Self::CUDA.kind)
            .then(|| libraries::gpu_model(self.index.into()))
            .flatten();
        name.map_or(self.kind(), |name| format!("{} ({name})", self.kind()))
    }

    /// Which one of its kind it is, from 0.
    pub fn index(self) -> usize {
        self.index.max(0) as usize
    }

    /// Whether this is the CPU.
    pub fn is_cpu(self) -> bool {
        self == Self::CPU
    }

    /// All of this kind that the process can use, in order.
    pub fn siblings(self) -> Vec<Self> {
        if self.is_cpu() {
            return vec![self];
        }
        // SAFETY: reads a table that has an entry for every type.
        let count = unsafe { isotrain_device_count(self) };
        (0..count as i8).map(|index| Self { index, ..self }).collect()
    }

    /// Whether work can be queued in several orders at once, so that copies overlap kernels.
    fn has_streams(self) -> bool {
        [Self::CUDA.kind, Self::PLUGIN.kind].contains(&self.kind)
    }

    /// Starts the device, and makes it this thread's default of its kind.
    pub fn make_current(self) -> Result<()> {
        if !self.is_cpu() {
            libraries::start(self)?;
            // SAFETY: libtorch checks the device.
            unsafe { checked(isotrain_device_use(self)) }?;
        }
        Ok(())
    }

    /// Seeds this device's generator. Unlike `tch::manual_seed`, it leaves CUDA alone otherwise.
    pub fn seed(self, seed: u64) -> Result<()> {
        // SAFETY: as above.
        unsafe { checked(isotrain_device_seed(self, seed)) }
    }

    /// The state of its default generator.
    #[doc(hidden)]
    pub fn generator_state(self) -> Result<Tensor> {
        // SAFETY: the shim checks the device, and hands over a new tensor.
        unsafe { made(|out| isotrain_generator_state(self, out)) }
    }

    /// Takes back what [`generator_state`](Self::generator_state) gave.
    #[doc(hidden)]
    pub fn set_generator_state(self, state: &Tensor) -> Result<()> {
        // SAFETY: `state` is a live tensor, whose size and type libtorch checks.
        unsafe { checked(isotrain_set_generator_state(self, state.as_ptr())) }
    }

    /// Chooses between kernels that repeat their bits and the fastest ones, for the whole process.
    ///
    /// The CPU's are deterministic anyway.
    #[doc(hidden)]
    pub fn choose_kernels(self, deterministic: bool) {
        if !self.is_cpu() {
            // SAFETY: sets flags of libtorch.
            unsafe { isotrain_choose_kernels(deterministic) };
        }
    }

    /// The tensor on this device. One that is here already is shared, not copied.
    ///
    /// A copy from the CPU goes through pinned memory, beside the device's other work, and the host
    /// does not wait for it.
    pub fn place(self, tensor: &Tensor) -> Result<Tensor> {
        if Self::of(tensor) == self || !tensor.defined() {
            return Ok(tensor.shallow_clone());
        }
        // SAFETY: the tensor is live, and the shim fills `out` unless it fails.
        unsafe { made(|out| isotrain_place(tensor.as_ptr(), self, self.has_streams(), out)) }
    }

    /// A new tensor of zeros on this device.
    pub fn zeros(self, shape: &[i64], kind: Kind) -> Result<Tensor> {
        Ok(self.empty(shape, kind, false)?.f_zero_()?)
    }

    /// A new tensor on the CPU, of zeros that `fill` has changed in place, and what `fill` returned.
    ///
    /// It is in the memory from which [`place`](Self::place) copies to this device.
    pub fn staged<T: tch::kind::Element + bytemuck::Pod, R>(
        self,
        shape: &[i64],
        fill: impl FnOnce(&mut [T]) -> R,
    ) -> Result<(Tensor, R)> {
        let tensor = match self.has_streams() {
            true => self.empty(shape, T::KIND, true)?,
            false => Self::CPU.empty(shape, T::KIND, false)?,
        };
        assert_eq!(size_of::<T>(), T::KIND.elt_size_in_bytes());
        let (start, length) = (tensor.data_ptr().cast::<T>(), tensor.numel());
        let values = match length {
            0 => &mut [][..],
            // SAFETY: the tensor is new, on the host, contiguous, aligned and not yet shared, and
            // outlives the slice. Its memory is initialised before the slice is made.
            _ => unsafe {
                start.write_bytes(0, length);
                std::slice::from_raw_parts_mut(start, length)
            },
        };
        let outcome = fill(values);
        Ok((tensor, outcome))
    }

    pub(crate) fn empty(self, shape: &[i64], kind: Kind, pinned: bool) -> Result<Tensor> {
        let kind = scalar_type(kind)?;
        // SAFETY: the shape outlives the call, and the shim fills `out` unless it fails.
        unsafe { made(|out| isotrain_empty(self, shape.as_ptr(), shape.len(), kind, pinned, out)) }
    }
}

impl From<tch::Device> for Device {
    fn from(device: tch::Device) -> Self {
        match device {
            tch::Device::Cpu => Self::CPU,
            tch::Device::Cuda(index) => {
                Self { index: index.try_into().unwrap_or(i8::MAX), ..Self::CUDA }
            }
            tch::Device::Mps => Self::MPS,
            tch::Device::Vulkan => Self { kind: 10, index: 0 },
        }
    }
}

impl Default for Device {
    fn default() -> Self {
        Self::CPU
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.index {
            ..0 => f.write_str(&self.kind()),
            index => write!(f, "{}:{index}", self.kind()),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
