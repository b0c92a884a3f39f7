//! Lets a binary find libtorch at run time, with no `LD_LIBRARY_PATH`.
//!
//! Cargo does not pass link arguments from a library to its dependents, so every package with a
//! binary or tests that use isotrain calls [`link_libtorch`] from its own `build.rs`.

use std::env;
use std::path::PathBuf;

/// Records libtorch's folder in the binaries of the calling package, and returns that folder.
///
/// # Panics
///
/// If the package depends directly on neither `isotrain` nor `torch-sys`.
pub fn link_libtorch() -> PathBuf {
    let folder = ["DEP_ISOTRAIN_LIBTORCH_LIB", "DEP_TCH_LIBTORCH_LIB"]
        .into_iter()
        .find_map(env::var_os)
        .map(PathBuf::from)
        .expect("link_libtorch needs `isotrain` under [dependencies] of the calling package");
    let folder = folder.canonicalize().unwrap_or(folder);
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg=-Wl,-rpath,{}", folder.display());
    folder
}
