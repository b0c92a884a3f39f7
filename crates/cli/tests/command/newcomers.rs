//! The mistakes of a first day, each of which must lead somewhere.

use std::fs;

use crate::job::{Job, isotrain, stderr};

#[test]
fn wrong_command_lines_say_what_to_do() {
    let job = Job::lenet(1, &["train.steps=1"]).succeed();
    fs::create_dir(job.path("photos")).unwrap();
    for (line, hint) in [
        ("train finetune photos", "changed with --set"),
        ("train finetune --epochs 1", "changed with --set"),
        ("train finetune --nprocs 1", "'--nproc'"),
        ("train finetune --resume", "resumes by itself"),
        ("train photos", "`finetune --set data.root=photos`"),
        ("train runs/fashion-mnist", "this is a run"),
        ("train recipes/gan.toml", "the shipped recipes are"),
        ("train gan --set lr=1", "`optimizer.lr`"),
        ("train gan --set model.pretrained=true", "`model.weights`"),
        ("train gan --set schedule.lr=0.1", "the rate is `optimizer.lr`"),
        ("train gan --set data.val_split=0.2", "`data.val_share`"),
        ("train gan --set train.time_limit=60", "give its unit"),
        ("train gan --set data.val_transforms=[{type='resize',size=8}]", "is `data.size`"),
        ("eval fashion-mnist", "hint: try runs/fashion-mnist"),
        ("report runs --out page.html", "hint: try runs/fashion-mnist"),
    ] {
        let output = isotrain().current_dir(job.path("")).args(line.split(' ')).output().unwrap();
        assert!(
            output.status.code() == Some(2) && stderr(&output).contains(hint),
            "{line}: {}",
            stderr(&output)
        );
    }
}

#[test]
fn what_may_come_as_a_surprise_is_said() {
    let job = Job::lenet(1, &["train.steps=1", "train.precision=fp32"]).succeed();
    let says = |line: &str, notice: &str| {
        let output = isotrain().current_dir(job.path("")).args(line.split(' ')).output().unwrap();
        assert!(stderr(&output).contains(notice), "{line}: {}", stderr(&output));
    };
    let train = "train fashion-mnist --set train.steps=1";
    says(
        &format!("{train} --set seed=1"),
        "new run in runs/fashion-mnist-2, since runs/fashion-mnist",
    );
    says(&format!("{train} --set optimizer.eps=1e-3"), "are for Adam alone");
    let missing = job.path("").canonicalize().unwrap().join("no/such.pth");
    says(&format!("{train} --nproc 2 --set model.weights=no/such.pth"), missing.to_str().unwrap());
    fs::write(job.path("fashion-mnist.toml"), "seed = 5").unwrap();
    says("data check fashion-mnist", "to use your copy, name it `fashion-mnist.toml`");
    says("data check gan --set train.batch_size=4000", "fewer than one batch of 4000");
}

#[test]
fn reshard_finds_its_run_without_out() {
    let mut job = Job::lenet(1, &["train.steps=1"]).succeed();
    job.command.args(["--set=train.steps=2", "--set=train.shards=4", "--reshard"]);
    assert!(job.messages().contains("from step 1 of 2"));
    assert_eq!(job.runs().len(), 1);
}
