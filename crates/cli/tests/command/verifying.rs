//! Fingerprints, `verify`, `diff`, `rewind` and `--check`, for recipes.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::{Value, json};

use crate::job::{Job, json_lines, only_error, photos, stderr};

const RECORD: &str = "fingerprints.bin";

/// Twelve steps in four shards, with checkpoints after steps 4, 8 and 12.
fn brief(nproc: usize, more: &[&str]) -> Job {
    let keys =
        ["train.steps=12", "train.shards=4", "train.batch_size=16", "checkpoint.every_steps=4"];
    Job::lenet(nproc, &[&keys[..], &["checkpoint.keep_last=3"], more].concat())
}

fn results(output: &Output) -> String {
    assert!(output.status.success(), "{}", stderr(output));
    String::from_utf8_lossy(&output.stdout).into()
}

fn failure(output: &Output, status: i32) -> String {
    assert_eq!(output.status.code(), Some(status), "{}", stderr(output));
    only_error(output)
}

fn diff(first: &Job, second: &Job) -> Value {
    let output = first.then("diff", &[second.runs()[0].to_str().unwrap(), "--json"]);
    let found = json_lines(&output.stdout).remove(0);
    assert_eq!(output.status.code(), Some(i32::from(found["equal"] == false)));
    found
}

fn contents(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let entries = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let read = |path: PathBuf| match path.is_dir() {
        true => contents(&path),
        false => [(path.clone(), fs::read(path).unwrap())].into(),
    };
    entries.flat_map(read).collect()
}

/// Leaves the run as a kill after its last step but before any later checkpoint would.
fn lose_checkpoints_after(job: &Job, step: u64) {
    for later in (step + 1..=12).map(|own| job.runs()[0].join(format!("checkpoints/step-{own:08}")))
    {
        let _ = fs::remove_dir_all(later);
    }
}

#[test]
fn a_run_is_verified_on_other_ranks_and_left_as_it_is() {
    let mut job = brief(3, &[]);
    let messages = job.messages();
    let head = job.log()[0]["fingerprint"].as_str().unwrap().to_owned();
    assert!(messages.contains(&format!("fingerprint after step 12: {head}")), "{messages}");
    assert_eq!(job.read(RECORD).len(), 24 + 12 * (20 + 8 * 4));

    let mut audited = brief(2, &["data.workers=0"]);
    audited.command.arg("--audit-every=1");
    assert_eq!(audited.succeed().read(RECORD), job.read(RECORD));

    let before = contents(&job.runs()[0]);
    let verified = "verified: steps 1 to 12, on 4 ranks: 12 fingerprints and 3 checkpoints match";
    assert_eq!(
        results(&job.then("verify", &["--nproc=4"])),
        format!("{verified}\nfingerprint: {head}\n")
    );
    let one = results(&job.then("verify", &["--step=10", "--nproc=1", "--write-batches=shown"]));
    assert!(one.starts_with("verified: steps 9 to 10, on 1 rank: 2 fingerprints"), "{one}");
    let batch =
        isotrain::files::load_tensors(&job.path("shown/step-10-shard-3.safetensors")).unwrap();
    assert_eq!(
        (batch["data.0"].size(), contents(&job.path("shown")).len()),
        (vec![4, 1, 28, 28], 4)
    );
    assert!(
        failure(&job.then("verify", &["--steps=5-13"]), 2)
            .contains("has got to step 12, and not to 13")
    );
    let refusal = job.then("verify", &["--set=optimizer.lr=0.5"]);
    assert!(
        refusal.status.code() == Some(2) && stderr(&refusal).contains("`optimizer.lr` was 0.05")
    );
    assert!(contents(&job.runs()[0]) == before);

    // A run that is still training may prune the checkpoint at which a replay is about to begin.
    let (run, program) = (job.runs()[0].clone(), job.command.get_program().to_str().unwrap());
    let script = format!("rm -r {0:?}/checkpoints/*8 && {program:?} train {0:?}/recipe.toml", run);
    let late = job.then("verify", &["--step=10", "--", "/bin/sh", "-c", &script]);
    assert!(
        stderr(&late).contains("meanwhile removed its checkpoint of step 8"),
        "{}",
        stderr(&late)
    );
}

#[test]
fn a_changed_image_is_found_by_verify_by_a_resume_and_by_diff() {
    let root = photos();
    let keys =
        ["model.name=lenet", "train.batch_size=10", "train.steps=4", "checkpoint.every_steps=1"];
    let start = || {
        Job::resnet(
            root.path(),
            2,
            &[&keys[..], &["checkpoint.keep_last=4", "data.sampler=in_order"]].concat(),
        )
    };
    // Its size stays, and with it the run's identity.
    let changed = root.path().join("train/rose/7.bmp");
    let paint =
        |shade| image::RgbImage::from_pixel(40, 40, image::Rgb([shade; 3])).save(&changed).unwrap();
    fs::remove_file(changed.with_extension("png")).unwrap();
    paint(100);
    let mut job = start().succeed();
    paint(101);

    let expected = "step 2: the data differs in shard 1. Shard 1 has 5 samples: 15, 16, 17, 18, 19";
    assert!(failure(&job.then("verify", &[]), 1).contains(expected));
    assert!(results(&job.then("verify", &["--steps=3-"])).contains("steps 3 to 4"));
    let other = start().succeed();
    let found = diff(&job, &other);
    assert_eq!(
        [&found["step"], &found["part"], &found["shards"]],
        [&json!(2), &json!("data"), &json!([1])]
    );
    let page = [other.runs()[0].to_str().unwrap().to_owned(), "--out=page.html".into()];
    results(&job.then("report", &page.each_ref().map(String::as_str)));
    assert!(fs::read_to_string(job.path("page.html")).unwrap().contains(r#""parting":{"step":2,"#));

    lose_checkpoints_after(&job, 1);
    assert!(job.messages().contains(&format!(
        "warning: the resume does not repeat what the run had computed, at {expected}"
    )));
    let found = diff(&job, &other);
    assert_eq!(
        [&found["equal"], &found["repeated_differently"][0][0]["step"]],
        [&json!(true), &json!(2)]
    );
}

#[test]
fn a_resume_continues_the_record_whatever_is_left_of_it() {
    let mut job = brief(2, &[]).succeed();
    let (whole, path) = (job.read(RECORD), job.runs()[0].join(RECORD));
    let step = (whole.len() - 24) / 12;
    let mut flipped = whole.clone();
    flipped[24 + 9 * step + 5] ^= 1;
    for (left, message) in [
        (&whole[..], "steps 9 to 12 were repeated, and match"),
        (&whole[..whole.len() - step - 3], "steps 9 to 10 were repeated, and match"),
        (&flipped[..], "step 9 was repeated, and matches"),
        (&whole[..24 + 5 * step + 7], "so steps 6 to 8 cannot be verified"),
    ] {
        fs::write(&path, left).unwrap();
        lose_checkpoints_after(&job, 8);
        let messages = job.messages();
        assert!(messages.contains(message) && !messages.contains("does not repeat"), "{messages}");
        assert_eq!(job.read(RECORD) == whole, message.contains("repeated"));
        assert!(job.read(RECORD).ends_with(&whole[whole.len() - 4 * step..]));
    }
    assert!(results(&job.then("verify", &[])).contains("9 fingerprints and 3 checkpoints match"));
}

#[test]
fn a_run_without_fingerprints_is_verified_by_its_checkpoints() {
    let (job, other) = (
        brief(2, &["log.fingerprints=false"]).succeed(),
        brief(1, &["optimizer.lr=0.04"]).succeed(),
    );
    assert!(!job.runs()[0].join(RECORD).exists());
    assert!(
        results(&job.then("verify", &[])).ends_with("0 fingerprints and 3 checkpoints match\n")
    );
    assert!(failure(&job.then("verify", &["--step=2"]), 2).contains("nothing was verified"));
    assert!(results(&job.then("verify", &["--steps=1-7"])).starts_with("verified: steps 1 to 4,"));
    let found = diff(&job, &other);
    assert_eq!([&found["step"], &found["part"]], [&json!(4), &json!("checkpoint")]);
    assert_eq!(found["settings"][0], json!({"name": "optimizer.lr", "values": ["0.05", "0.04"]}));

    let last = |job: &Job| job.runs()[0].join("checkpoints/step-00000012");
    fs::remove_dir_all(last(&job)).unwrap();
    assert!(
        Command::new("cp").arg("-r").args([last(&other), last(&job)]).status().unwrap().success()
    );
    assert!(
        failure(&job.then("verify", &[]), 1)
            .contains("step 12: the saved state differs in `conv1.bias`")
    );
}

#[test]
fn a_rewound_run_skips_steps_loses_nothing_and_is_verified() {
    let (mut job, unbroken) = (brief(2, &[]).succeed(), brief(1, &[]).succeed());
    for (flags, problem) in [
        (
            &["--skip=2-3"][..],
            "no checkpoint before step 2: it has kept those of the steps [4, 8, 12]",
        ),
        (&["--to=8", "--skip=7-9"], "step 7 cannot be skipped"),
        (&["--skip=13"], "the run has only 12 steps"),
    ] {
        assert!(failure(&job.then("rewind", flags), 2).contains(problem));
    }
    assert!(results(&job.then("rewind", &["--skip=7-8"])).starts_with("rewound to step 4"));
    assert_eq!(job.read("rewound-1/model.safetensors"), unbroken.read("model.safetensors"));
    assert_eq!(diff(&job, &unbroken)["part"], "length");
    assert!(job.messages().contains("steps 5 to 6 were repeated, and match"));
    assert_eq!(
        (job.log()[0]["skipped"].as_u64(), diff(&job, &unbroken)["step"].as_u64()),
        (Some(2), Some(7))
    );
    assert!(results(&job.then("verify", &[])).contains("12 fingerprints and 3 checkpoints"));

    let upstreams = ["best_mAP_iter_4.pth", "best_acc_iter_8.pth"];
    upstreams.iter().for_each(|name| fs::write(job.runs()[0].join(name), name).unwrap());
    let warnings = stderr(&job.then("rewind", &["--to=4"]));
    assert!(warnings.contains("no longer skipping steps 7 to 8"));
    assert_eq!(upstreams.map(|name| warnings.contains(name)), [false, true], "{warnings}");
    assert_eq!(upstreams.map(|name| job.runs()[0].join(name).exists()), [true, false]);
    assert_eq!(job.read("rewound-2/best_acc_iter_8.pth"), b"best_acc_iter_8.pth");
    assert!(!job.messages().contains("warning"));
    assert_eq!(diff(&job, &unbroken)["equal"], true);
}

#[test]
fn a_changed_file_of_weights_is_found() {
    let [job, other] = [1, 2].map(|nproc| brief(nproc, &["train.ema_decay=0.9"]).succeed());
    for name in ["model.safetensors", "model-ema.safetensors", "model-best.safetensors"] {
        let (path, sound) = (job.runs()[0].join(name), job.read(name));
        let (last, rest) = sound.split_last().unwrap();
        fs::write(&path, [rest, &[last ^ 1]].concat()).unwrap();
        assert!(failure(&job.then("verify", &["--steps=9-"]), 1).contains(&format!("` of {name}")));
        assert_eq!(diff(&job, &other)["tensor"], name);
        fs::write(&path, sound).unwrap();
    }
}

#[test]
fn a_run_that_has_grown_is_verified_from_there_on() {
    let mut job = brief(1, &[]).succeed();
    job.command.arg("--set=train.steps=14");
    job.messages();
    assert!(results(&job.then("verify", &[])).contains("steps 13 to 14"));
    assert!(failure(&job.then("verify", &["--step=6"]), 2).contains("was made longer"));
    results(&job.then("rewind", &["--to=8"]));
    assert!(!job.messages().contains("repeat"));
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_resume_and_a_replay_take_the_runs_instruction_sets() {
    let limits = [("ATEN_CPU_CAPABILITY", "default"), ("ONEDNN_MAX_CPU_ISA", "SSE41")];
    let (plain, mut limited, mut resumed) = (brief(1, &[]).succeed(), brief(1, &[]), brief(2, &[]));
    for job in [&mut limited, &mut resumed] {
        job.command.envs(limits);
        job.messages();
    }
    let found = diff(&plain, &limited);
    assert_eq!([&found["step"], &found["machines"][0]["name"]], [&json!(1), &json!("ATen")]);

    lose_checkpoints_after(&resumed, 4);
    resumed.command.env_remove(limits[0].0).env_remove(limits[1].0);
    let messages = resumed.messages();
    assert!(
        messages.contains("going on with ATEN_CPU_CAPABILITY=default, ONEDNN_MAX_CPU_ISA=SSE41")
    );
    assert!(
        !messages.contains("warning") && diff(&resumed, &limited)["equal"] == true,
        "{messages}"
    );
    results(&limited.then("verify", &[]));
}

#[test]
#[cfg(target_arch = "x86_64")]
fn hosts_take_the_instruction_sets_that_they_share_and_other_differences_are_named() {
    let on_two_hosts = |(name, value)| {
        let port = isotrain_testkit::free_port().to_string();
        let [mut first, mut second] = ["first", "second"].map(|name| {
            let mut job = brief(1, &[]);
            job.command.args(["--nnodes=2", "--master", &format!("127.0.0.1:{port}")]);
            job.command
                .arg(format!("--node-rank={}", u8::from(name == "second")))
                .env("ISOTRAIN_HOST", name);
            job
        });
        let mut second = second.command.env(name, value).spawn().unwrap();
        let messages = first.messages();
        assert!(second.wait().unwrap().success());
        (first, messages)
    };
    let (limit, mut limited) = (("ATEN_CPU_CAPABILITY", "default"), brief(1, &[]));
    limited.command.envs([limit]);
    limited.messages();
    let (job, messages) = on_two_hosts(limit);
    assert!(messages.contains("starting again with ATEN_CPU_CAPABILITY=default"), "{messages}");
    assert!(!messages.contains("warning") && diff(&job, &limited)["equal"] == true, "{messages}");

    let (_, messages) = on_two_hosts(("MKL_CBWR", "COMPATIBLE"));
    let named = "rank 0 on first and rank 1 on second may round differently";
    assert!(messages.contains(named) && messages.contains("MKL_CBWR is not set"), "{messages}");
}

#[test]
fn check_tries_a_recipe_and_trains_nothing() {
    let mut job = brief(2, &[]);
    let output = results(&job.command.arg("--check").output().unwrap());
    let tried = "the same on 1 rank\nthe same with other workers\nthe same resumed after step 3\ncheck passed\n";
    assert_eq!(output, format!("trained 6 steps in 4 shards on 2 ranks\n{tried}"));
    assert!(job.runs().is_empty());
}
