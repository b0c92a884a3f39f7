//! The libraries that devices need. None is loaded until it is wanted, and none is ever unloaded.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY, RTLD_NOW};

use crate::tensor::checked;
use crate::{Device, Error, Result};

unsafe extern "C" {
    fn isotrain_libtorch_file() -> *const c_char;
    fn isotrain_load_plugin(path: *const c_char) -> *const c_char;
    fn isotrain_cuda_is_usable() -> bool;
    fn isotrain_start_ascend(
        init: *mut c_void,
        set_option: *mut c_void,
        index: i8,
    ) -> *const c_char;
}

/// `nccl.cpp`, linked. It is empty if libtorch has no NCCL, or its headers were missing.
const NCCL: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libisotrain_nccl.so"));
const BACKEND: &str = "isotrain_device_backend";
/// `torch_npu::init_npu(DeviceIndex)` and `c10_npu::option::SetOption(string, string)`.
const ASCEND: [&str; 2] = [
    "_ZN9torch_npu8init_npuEa",
    "_ZN7c10_npu6option9SetOptionERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEES8_",
];

static HAS_PLUGIN: AtomicBool = AtomicBool::new(false);

fn open(path: impl AsRef<OsStr>, flags: i32) -> std::result::Result<&'static Library, String> {
    // SAFETY: loading runs the library's code, which is libtorch's, NVIDIA's or ours.
    let opened = unsafe { Library::open(Some(path), flags) };
    opened.map(|library| &*Box::leak(library.into())).map_err(|error| error.to_string())
}

fn symbol(library: &Library, name: &str) -> Option<*mut c_void> {
    // SAFETY: only the address is taken.
    unsafe { library.get::<*mut c_void>(name.as_bytes()) }.ok().map(|found| *found)
}

/// Loads a vendor's libtorch plug-in, or a library that connects its c10d back end.
///
/// If its initialiser throws, the process prints why and exits with status 2.
pub fn load_device_plugin(path: &Path) -> Result<()> {
    // A bare name is looked for where the system's libraries are, unless it is a file here.
    let file = std::fs::canonicalize(path).unwrap_or(path.into());
    let loaded = match CString::new(file.as_os_str().as_bytes()) {
        // SAFETY: loading runs the code that the user named.
        Ok(file) if !file.is_empty() => unsafe { checked(isotrain_load_plugin(file.as_ptr())) },
        _ => Err(Error::Tensor("this is no path".into())),
    };
    HAS_PLUGIN.store(true, Ordering::Relaxed);
    loaded.map_err(|error| {
        Error::Tensor(format!("cannot load the device plug-in {}: {error}", path.display()))
    })
}

fn beside_libtorch(name: &str) -> PathBuf {
    // SAFETY: the shim returns the loader's own string, which lives as long as libtorch.
    let own = unsafe { CStr::from_ptr(isotrain_libtorch_file()) };
    Path::new(OsStr::from_bytes(own.to_bytes())).with_file_name(name)
}

fn gpu_library() -> Option<PathBuf> {
    ["libtorch_cuda.so", "libtorch_hip.so"]
        .map(beside_libtorch)
        .into_iter()
        .find(|path| path.exists())
}

/// Whether this host has NVIDIA's or AMD's driver. It loads nothing of libtorch.
#[doc(hidden)]
pub fn has_gpu_driver() -> bool {
    ["/dev/nvidiactl", "/dev/dxg", "/dev/kfd"].iter().any(|path| Path::new(path).exists())
}

/// Loads libtorch's CUDA or ROCm part, and returns the GPUs. It must come before any other use of libtorch.
pub fn load_cuda() -> Result<Vec<Device>> {
    static LOADED: OnceLock<std::result::Result<(), String>> = OnceLock::new();
    let load = || {
        open(gpu_library().ok_or("this libtorch is built without CUDA")?, RTLD_LAZY | RTLD_GLOBAL)?;
        load_nvrtc();
        // SAFETY: only reads.
        unsafe { isotrain_cuda_is_usable() }.then_some(()).ok_or_else(|| {
            "libtorch was used before CUDA was loaded\nhint: make the `DeviceChoice` first in the program".into()
        })
    };
    LOADED.get_or_init(load).clone().map_err(Error::Tensor)?;
    Ok(Device::CUDA.siblings())
}

/// As `import torch` does, since NVRTC in NVIDIA's wheels may not find its own built-ins.
fn load_nvrtc() {
    let inside = |folder: PathBuf| std::fs::read_dir(folder).into_iter().flatten().flatten();
    let files =
        inside(beside_libtorch("../../nvidia")).flat_map(|wheel| inside(wheel.path().join("lib")));
    for file in files {
        let name = file.file_name();
        if ["libnvrtc-builtins.so.", "libnvrtc.so."]
            .iter()
            .any(|start| name.as_bytes().starts_with(start.as_bytes()))
        {
            // Most kernels need neither, and those that do report it themselves.
            let _ = open(file.path(), RTLD_LAZY);
        }
    }
}

/// What NVIDIA's driver calls a GPU.
pub(super) fn gpu_model(index: c_int) -> Option<String> {
    let (driver, mut gpu, mut name) = (open("libcuda.so.1", RTLD_LAZY).ok()?, 0, [0_u8; 256]);
    // SAFETY: the signatures are those of the driver's stable interface, and `name` is as long as is said.
    let statuses = unsafe {
        let init = driver.get::<unsafe extern "C" fn(u32) -> c_int>(b"cuInit").ok()?;
        let get =
            driver.get::<unsafe extern "C" fn(*mut c_int, c_int) -> c_int>(b"cuDeviceGet").ok()?;
        let read = driver
            .get::<unsafe extern "C" fn(*mut u8, c_int, c_int) -> c_int>(b"cuDeviceGetName")
            .ok()?;
        [init(0), get(&mut gpu, index), read(name.as_mut_ptr(), name.len() as c_int, gpu)]
    };
    let name = CStr::from_bytes_until_nul(&name).ok().filter(|_| statuses == [0; 3])?;
    Some(name.to_string_lossy().into())
}

/// Whether a library has been loaded as a plug-in.
pub fn has_device_plugin() -> bool {
    HAS_PLUGIN.load(Ordering::Relaxed)
}

/// The devices of a loaded plug-in, and Apple's GPU.
pub fn other_accelerators() -> Vec<Device> {
    [Device::PLUGIN, Device::MPS].into_iter().flat_map(Device::siblings).collect()
}

/// Whether this build has NCCL.
pub fn has_nccl() -> bool {
    !NCCL.is_empty()
}

/// Loads NCCL, and with it CUDA. This works without a GPU.
pub fn load_nccl() -> Result<()> {
    nccl().map(drop)
}

fn nccl() -> Result<*mut c_void> {
    static LOADED: OnceLock<std::result::Result<&Library, String>> = OnceLock::new();
    let load = || {
        if !has_nccl() {
            return Err("this build has none: it needs CUDA's and NCCL's headers".into());
        }
        let (mut file, path) = isotrain_comm::unnamed_file().map_err(|error| error.to_string())?;
        file.write_all(NCCL).map_err(|error| error.to_string())?;
        // It stays open, since the loader knows libraries by their paths.
        std::mem::forget(file);
        open(path, RTLD_NOW)
    };
    load_cuda()?;
    let library = LOADED.get_or_init(load).clone();
    let entry = library.and_then(|library| symbol(library, BACKEND).ok_or(format!("no {BACKEND}")));
    entry.map_err(|error| Error::Tensor(format!("cannot load NCCL: {error}")))
}

/// The function that makes a c10d back end for `device`.
pub(crate) fn backend_maker(device: Device) -> Result<*mut c_void> {
    match device.kind == Device::CUDA.kind {
        true => nccl(),
        false => symbol(&Library::this(), BACKEND)
            .ok_or_else(|| Error::Tensor(format!("no plug-in exports `{BACKEND}`"))),
    }
}

/// Does what a vendor's Python package would do before a device's first use.
pub(super) fn start(device: Device) -> Result<()> {
    if device.kind() == "npu" && has_device_plugin() {
        let [Some(init), Some(set_option)] = ASCEND.map(|name| symbol(&Library::this(), name))
        else {
            return Err(Error::Tensor(
                "the npu plug-in must export `torch_npu::init_npu` and `c10_npu::option::SetOption`".into(),
            ));
        };
        // SAFETY: the symbols' names spell the signatures that the shim calls them with.
        unsafe { checked(isotrain_start_ascend(init, set_option, device.index)) }?;
    }
    Ok(())
}
