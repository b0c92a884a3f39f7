use std::ffi::{CStr, c_char};
use std::sync::Once;

unsafe extern "C" {
    fn isotrain_omit_cpp_traces();
    fn isotrain_libtorch_version() -> *const c_char;
}

/// The version of libtorch that this was built against, such as `2.15.0`.
pub fn libtorch_version() -> &'static str {
    // SAFETY: the shim returns a string literal.
    unsafe { CStr::from_ptr(isotrain_libtorch_version()) }.to_str().unwrap_or_default()
}

/// Sets the process up for training. Call it before other threads use libtorch.
///
/// Freed memory is kept for the next step, and libtorch's errors lose their C++ stack traces
/// unless `TORCH_SHOW_CPP_STACKTRACES` is set.
pub fn prepare_process() {
    static PREPARE: Once = Once::new();
    PREPARE.call_once(|| {
        isotrain_comm::keep_freed_memory();
        if std::env::var_os("TORCH_SHOW_CPP_STACKTRACES").is_none() {
            // SAFETY: replaces a global that libtorch reads only while it builds an error.
            unsafe { isotrain_omit_cpp_traces() };
        }
    });
}
