//! Run folders that releases have written. Never change a fixture: add one.

use std::process::Command;

use isotrain::files::load_tensors;
use isotrain_testkit::repository;

use crate::job::{Job, isotrain, json_lines, stderr};

#[test]
fn a_run_of_version_0_1_is_scored_used_and_resumed() {
    let job = Job::lenet(1, &[]);
    std::fs::create_dir(job.path("runs")).unwrap();
    let fixture = repository("crates/cli/tests/fixtures/run-0.1");
    assert!(
        Command::new("cp")
            .arg("-r")
            .args([&fixture, &job.path("runs")])
            .status()
            .unwrap()
            .success()
    );
    let (scored, logged) = (job.json_of("eval", &["--weights=best"]), job.log());
    let validation = logged.iter().find(|line| line["mode"] == "val").unwrap();
    let gap = scored[0]["loss"].as_f64().unwrap() - validation["loss"].as_f64().unwrap();
    assert!(gap.abs() < 1e-5, "{gap}");
    assert!(job.then("report", &["--out=page.html"]).status.success());
    // Its checkpoints are compared. They were computed on another processor, and so may differ.
    let verified = job.then("verify", &[]);
    let said = stderr(&verified) + &String::from_utf8_lossy(&verified.stdout);
    let findings =
        ["0 fingerprints and 2 checkpoints match\n", "the run has no record of its machine"];
    assert!(said.contains(findings[usize::from(!verified.status.success())]), "{said}");

    let weights = |folder: &str| {
        let mut train = isotrain();
        train.current_dir(job.path("")).arg("train").arg(fixture.join("recipe.toml"));
        let output = train.args(["--out", folder, "--set=train.time_limit=1h"]).output().unwrap();
        assert!(output.status.success(), "{}", stderr(&output));
        assert_eq!(stderr(&output).contains("from step 2 of 4"), folder != "new");
        load_tensors(&job.path(folder).join("model.safetensors")).unwrap()
    };
    let (resumed, new) = (weights("runs/run-0.1"), weights("new"));
    // The first steps were taken on another processor.
    assert!(new.iter().all(|(name, tensor)| tensor.allclose(&resumed[name], 0.0, 1e-5, false)));
}

/// The fixture has three steps, of which a rewind has skipped the second.
#[test]
fn a_record_of_version_1_is_read_and_its_batches_are_hashed_as_today() {
    let fixture = repository("crates/cli/tests/fixtures/fingerprints-1");
    let compare = |other: &std::path::Path| {
        let output = isotrain().arg("diff").args([&*fixture, other]).arg("--json").output();
        json_lines(&output.unwrap().stdout).remove(0)
    };
    assert_eq!(compare(&fixture)["fingerprint"], "bb3ef32ea7c2a6b2");
    let job = Job::lenet(1, &["train.steps=3", "train.batch_size=4"]).succeed();
    let found = compare(&job.runs()[0]);
    // Another processor may round the first step otherwise.
    assert!(
        ["forward", "gradient", "phases"].contains(&found["part"].as_str().unwrap()),
        "{found}"
    );
    assert_eq!(found["settings"][0]["values"], serde_json::json!(["[[2, 2]]", "[]"]));
    assert!(found["machines"].to_string().contains("first-host"), "{found}");
}
