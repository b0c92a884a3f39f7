//! The accelerator that tests run on: a plug-in of their own, unless `ISOTRAIN_TEST_DEVICE` names one.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::repository;

/// The name of the kind of accelerator under test.
pub fn test_device() -> String {
    std::env::var("ISOTRAIN_TEST_DEVICE").unwrap_or("mock".into())
}

/// The library of `tests/device/mock.cpp`, which is compiled if it is missing or stale.
pub fn mock_plugin() -> PathBuf {
    if let Some(built) = std::env::var_os("ISOTRAIN_TEST_PLUGIN") {
        return built.into();
    }
    let program = std::env::current_exe().expect("the test has a file");
    let (source, library) =
        (repository("tests/device/mock.cpp"), program.with_file_name("libmock.so"));
    let libtorch = std::env::var_os("LIBTORCH").map_or(repository(".libtorch"), PathBuf::from);
    let turn =
        File::create(library.with_extension("lock")).expect("the build folder can be written");
    turn.lock().expect("it can be locked");
    let changed = |path: &Path| fs::symlink_metadata(path).and_then(|file| file.modified()).ok();
    if changed(&library) < changed(&source).max(changed(&libtorch)) {
        let partial = library.with_extension("partial");
        let mut compiler = Command::new(std::env::var_os("CXX").unwrap_or("c++".into()));
        compiler
            .args(["-std=c++20", "-shared", "-fPIC", "-s", "-isystem"])
            .arg(libtorch.join("include"));
        compiler.arg(source).arg("-o").arg(&partial);
        assert!(compiler.status().expect("there is a C++ compiler").success());
        fs::rename(partial, &library).expect("it was written");
    }
    library
}
