//! Compiles the C++ shim against the libtorch that tch uses.

use std::env;
use std::path::PathBuf;

fn main() {
    let lib = isotrain_build::link_libtorch();
    // The same two variables as tch reads, so that both halves of the C++ agree.
    let root = env::var_os("LIBTORCH_INCLUDE").map_or_else(|| lib.join(".."), PathBuf::from);
    let abi = env::var("LIBTORCH_CXX11_ABI").unwrap_or_else(|_| "1".into());
    println!("cargo::rerun-if-changed=src/shim.cpp");
    cc::Build::new()
        .cpp(true)
        .std("c++20")
        .flag("-isystem")
        .flag(root.join("include"))
        .define("_GLIBCXX_USE_CXX11_ABI", abi.as_str())
        .define("GLOG_USE_GLOG_EXPORT", None)
        .file("src/shim.cpp")
        .compile("isotrain_shim");
}
