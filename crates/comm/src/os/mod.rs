//! What only Linux has, and what stands in for it elsewhere.
//!
//! Elsewhere ranks cannot open each other's memory, so each counts as a host of its own.

#[cfg(target_os = "linux")]
mod linux;
#[cfg(not(target_os = "linux"))]
mod portable;

#[cfg(target_os = "linux")]
pub use linux::*;
#[cfg(not(target_os = "linux"))]
pub use portable::*;
