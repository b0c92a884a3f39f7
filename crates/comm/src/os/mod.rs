//! What only Linux has, and what stands in for it elsewhere.
//!
//! Elsewhere ranks cannot open each other's memory, so each counts as a host of its own.

#[cfg(target_os = "linux")]
mod linux;
mod memory;
#[cfg(not(target_os = "linux"))]
mod portable;

#[cfg(target_os = "linux")]
pub use linux::*;
pub use memory::memory_of_host;
#[cfg(not(target_os = "linux"))]
pub use portable::*;

/// Keeps freed memory for the next step. By default glibc returns large blocks to the kernel, and
/// every step faults them in again.
#[allow(unsafe_code)]
pub fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `mallopt` takes the allocator's lock and only changes its thresholds.
    unsafe {
        libc::mallopt(libc::M_MMAP_MAX, 0);
        libc::mallopt(libc::M_TRIM_THRESHOLD, -1);
    }
}

/// Returns the heap's free pages to the kernel. Using one again costs a page fault.
#[allow(unsafe_code)]
pub fn release_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `malloc_trim` takes the allocator's locks, and touches only free chunks.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// True if the process neither ignores nor handles the signal.
#[allow(unsafe_code)]
pub(crate) fn has_default_action(signal: i32) -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and without a new action the call only fills it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_DFL
    }
}
