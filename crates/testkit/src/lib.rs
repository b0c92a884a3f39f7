//! Helpers that the workspace's tests share: real ranks, Python oracles and test data.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use isotrain_comm::Launcher;

/// A launcher whose ranks run the calling test alone.
///
/// A rank serves the first launch that it reaches, so the launches of one test may differ only in
/// their rank count and their environment.
pub fn launcher(nproc: usize) -> Launcher {
    let test = std::thread::current().name().expect("tests run on named threads").to_owned();
    let args = ["--exact", &test, "--nocapture", "--include-ignored", "--quiet"];
    Launcher::new(nproc).args(args).env("RUST_BACKTRACE", "0")
}

/// A path from the root of the repository.
pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("a crate in crates/").join(path)
}

/// A path in the folder that `ISOTRAIN_TEST_DATA` names.
pub fn test_data(path: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("ISOTRAIN_TEST_DATA").expect("ISOTRAIN_TEST_DATA is set"))
        .join(path)
}

/// Runs a script of `tests/oracles` in the project's Python, and fails the test if it fails.
pub fn oracle(script: &str, args: &[&dyn AsRef<OsStr>]) {
    let output = Command::new(repository(".venv/bin/python"))
        .arg(repository("tests/oracles").join(script))
        .args(args)
        .env("PYTHONPATH", repository("bench"))
        .env("GLOO_SOCKET_IFNAME", "lo")
        .output()
        .expect("`make setup` has made .venv");
    let (stdout, stderr) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "{script} failed:\n{stdout}{stderr}");
    print!("{stdout}");
}
