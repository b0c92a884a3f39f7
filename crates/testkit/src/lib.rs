//! Helpers that the workspace's tests share: real ranks, Python oracles and test data.

mod device;

use std::ffi::OsStr;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

pub use device::{mock_plugin, test_device};
use isotrain_comm::{Launcher, OuterLauncher};

/// A launcher whose ranks run the calling test alone.
///
/// A rank serves the first launch that it reaches, so the launches of one test may differ only in
/// their rank count and their environment.
pub fn launcher(nproc: usize) -> Launcher {
    Launcher::new(nproc).args(this_test_alone()).env("RUST_BACKTRACE", "0")
}

fn this_test_alone() -> [String; 5] {
    let test = std::thread::current().name().expect("tests run on named threads").to_owned();
    ["--exact", &test, "--nocapture", "--include-ignored", "--quiet"].map(String::from)
}

/// A port of loopback that was free a moment ago.
pub fn free_port() -> u16 {
    let probe = TcpListener::bind("127.0.0.1:0").expect("loopback has a free port");
    probe.local_addr().expect("it is bound").port()
}

/// Runs the calling test again as a rank for each letter of `hosts`, which names its host.
///
/// In those processes, this calls `launch` and exits. Call it before any other launch.
pub fn on_hosts(hosts: &str, launch: impl FnOnce()) -> Vec<Output> {
    if Launcher::started_this_process()
        || OuterLauncher::detect().is_ok_and(|outer| outer.is_some())
    {
        launch();
        std::process::exit(0);
    }
    let (size, port) = (hosts.len().to_string(), free_port().to_string());
    let start = |(rank, host): (usize, char)| {
        Command::new(std::env::current_exe().expect("the test has a file"))
            .args(this_test_alone())
            .envs([
                ("WORLD_SIZE", &*size),
                ("MASTER_ADDR", "127.0.0.1"),
                ("MASTER_PORT", &port),
                ("RUST_BACKTRACE", "0"),
            ])
            .envs([("RANK", rank.to_string()), ("ISOTRAIN_HOST", host.into())])
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .expect("the test can be run")
    };
    let ranks = Vec::from_iter(hosts.chars().enumerate().map(start));
    ranks.into_iter().map(|rank| rank.wait_with_output().expect("it was started")).collect()
}

/// [`on_hosts`], where all ranks must succeed.
pub fn succeed_on_hosts(hosts: &str, launch: impl FnOnce()) {
    let outputs = on_hosts(hosts, launch);
    assert!(outputs.iter().all(|output| output.status.success()), "on {hosts}: {outputs:?}");
}

/// A path from the root of the repository, or of the bundle that `ISOTRAIN_TEST_ROOT` names.
pub fn repository(path: &str) -> PathBuf {
    let own = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("a crate in crates/");
    std::env::var_os("ISOTRAIN_TEST_ROOT").map_or(own.into(), PathBuf::from).join(path)
}

/// A path in the folder that `ISOTRAIN_TEST_DATA` names.
pub fn test_data(path: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("ISOTRAIN_TEST_DATA").expect("ISOTRAIN_TEST_DATA is set"))
        .join(path)
}

/// Runs a script of `tests/oracles` in the project's Python, and fails the test if it fails.
pub fn oracle(script: &str, args: &[&dyn AsRef<OsStr>]) {
    print!("{}", ask_oracle(script, args));
}

/// The same, for what the script prints.
pub fn ask_oracle(script: &str, args: &[&dyn AsRef<OsStr>]) -> String {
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
    stdout.into_owned()
}
