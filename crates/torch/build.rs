//! Compiles the C++ shim against the libtorch that tch uses, and NCCL's library if that has CUDA.

use std::path::{Path, PathBuf};
use std::{env, fs, thread};

const SOURCES: [&str; 3] = ["src/shim.cpp", "src/c10d.cpp", "src/device.cpp"];
const NCCL_SOURCE: &str = "src/nccl.cpp";
/// c10d includes these, and the wheel lacks them. `c10d.cpp` declares what little is needed.
const GLOO_HEADERS: [&str; 5] =
    ["algorithm.h", "common/error.h", "context.h", "rendezvous/store.h", "transport/device.h"];

fn main() {
    let lib = isotrain_build::link_libtorch();
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    for file in SOURCES.iter().chain(&["src/guarded.h", NCCL_SOURCE]) {
        println!("cargo::rerun-if-changed={file}");
    }
    println!("cargo::rerun-if-env-changed=CUDA_HOME");
    let stand_ins = out.join("include");
    for header in GLOO_HEADERS.map(|name| stand_ins.join("gloo").join(name)) {
        let made =
            fs::create_dir_all(header.with_file_name("")).and_then(|()| fs::write(&header, ""));
        made.expect("the build folder can be written");
    }
    thread::scope(|scope| {
        scope.spawn(|| link_nccl(&lib, &out.join("libisotrain_nccl.so")));
        compiler(&lib).include(stand_ins).files(SOURCES).compile("isotrain_shim");
    });
}

fn compiler(lib: &Path) -> cc::Build {
    // The same two variables as tch reads, so that both halves of the C++ agree.
    let root = env::var_os("LIBTORCH_INCLUDE").map_or_else(|| lib.join(".."), PathBuf::from);
    let abi = env::var("LIBTORCH_CXX11_ABI").unwrap_or_else(|_| "1".into());
    let mut build = cc::Build::new();
    build
        .cpp(true)
        .std("c++20")
        .flag("-isystem")
        .flag(root.join("include"))
        .flag("-isystem")
        .flag(root.join("include/torch/csrc/api/include"))
        // It only forwards calls, and higher levels slow its build.
        .opt_level(1)
        .define("_GLIBCXX_USE_CXX11_ABI", abi.as_str())
        .define("GLOG_USE_GLOG_EXPORT", None);
    build
}

/// Leaves `library` empty if it cannot be built, since all else works without it.
fn link_nccl(lib: &Path, library: &Path) {
    fs::write(library, "").expect("the build folder can be written");
    if !lib.join("libtorch_cuda.so").exists() {
        return;
    }
    // NVIDIA's wheels beside torch's, or else a toolkit.
    let nvidia = lib.join("../../nvidia");
    let wheels = fs::read_dir(&nvidia).into_iter().flatten().flatten();
    let toolkit = env::var_os("CUDA_HOME").unwrap_or("/usr/local/cuda".into());
    let mut command = compiler(lib).opt_level(0).get_compiler().to_command();
    for folder in wheels.map(|wheel| wheel.path()).chain([toolkit.into()]) {
        command.arg("-isystem").arg(folder.join("include"));
    }
    command.args([NCCL_SOURCE, "-shared", "-s", "-Wl,--no-undefined", "-o"]).arg(library);
    command.arg("-L").arg(lib).args(["-ltorch_cuda", "-ltorch_cpu", "-lc10_cuda", "-lc10"]);
    let output = command.output().expect("the C++ compiler can be run");
    if !output.status.success() {
        // So that installing the headers is enough.
        if nvidia.exists() {
            println!("cargo::rerun-if-changed={}", nvidia.display());
        }
        let errors = String::from_utf8_lossy(&output.stderr);
        let first = errors.lines().find(|line| line.contains("error")).unwrap_or_default();
        println!(
            "cargo::warning=building without NCCL, which needs CUDA's headers (pip install nvidia-cuda-crt nvidia-cuda-cccl): {first}"
        );
        fs::write(library, "").expect("the build folder can be written");
    }
}
