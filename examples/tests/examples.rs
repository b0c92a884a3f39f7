//! The examples learn, and give the same bytes on any number of processes.

use std::path::Path;
use std::process::Command;

/// Returns what the example printed, which like its weights must not depend on the rank count.
fn run(binary: &str, weights: fn(&Path) -> std::path::PathBuf) -> String {
    let folder = tempfile::tempdir().unwrap();
    let [alone, together] = ["1", "3"].map(|nproc| {
        let out = folder.path().join(nproc);
        let output = Command::new(binary).env_clear().arg(nproc).arg(&out).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        (String::from_utf8(output.stdout).unwrap(), std::fs::read(weights(&out)).unwrap())
    });
    assert!(alone == together);
    alone.0
}

#[test]
fn own_model_learns_the_rings() {
    let printed = run(env!("CARGO_BIN_EXE_own_model"), |out| out.join("model.safetensors"));
    assert!(printed.ends_with("[0, 1, 2]\n"), "{printed}");
}

#[test]
fn own_loop_learns_the_sine() {
    let printed = run(env!("CARGO_BIN_EXE_own_loop"), Path::to_owned);
    let loss: f64 = printed.split_whitespace().last().unwrap().parse().unwrap();
    assert!(loss < 0.01, "{printed}");
}
