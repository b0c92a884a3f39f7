//! Compiles the C++ shim against the libtorch that tch uses.

use std::path::PathBuf;
use std::{env, fs};

const SOURCES: [&str; 2] = ["src/shim.cpp", "src/c10d.cpp"];
/// c10d includes these, and the wheel lacks them. `c10d.cpp` declares what little is needed.
const GLOO_HEADERS: [&str; 5] =
    ["algorithm.h", "common/error.h", "context.h", "rendezvous/store.h", "transport/device.h"];

fn main() {
    let lib = isotrain_build::link_libtorch();
    // The same two variables as tch reads, so that both halves of the C++ agree.
    let root = env::var_os("LIBTORCH_INCLUDE").map_or_else(|| lib.join(".."), PathBuf::from);
    let abi = env::var("LIBTORCH_CXX11_ABI").unwrap_or_else(|_| "1".into());
    for file in SOURCES.iter().chain(&["src/guarded.h"]) {
        println!("cargo::rerun-if-changed={file}");
    }
    let stand_ins = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it")).join("include");
    for header in GLOO_HEADERS.map(|name| stand_ins.join("gloo").join(name)) {
        let made =
            fs::create_dir_all(header.with_file_name("")).and_then(|()| fs::write(&header, ""));
        made.expect("the build folder can be written");
    }
    cc::Build::new()
        .cpp(true)
        .std("c++20")
        .flag("-isystem")
        .flag(root.join("include"))
        .flag("-isystem")
        .flag(root.join("include/torch/csrc/api/include"))
        // It only forwards calls, and higher levels slow its build.
        .opt_level(1)
        .define("_GLIBCXX_USE_CXX11_ABI", abi.as_str())
        .define("GLOG_USE_GLOG_EXPORT", None)
        .include(stand_ins)
        .files(SOURCES)
        .compile("isotrain_shim");
}
