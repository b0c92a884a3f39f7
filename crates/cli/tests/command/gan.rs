//! The GAN.

use std::fs;

use isotrain_testkit::{oracle, repository};

use crate::job::{Job, only_error, photos};

fn job(overrides: &[&str]) -> Job {
    Job::new("gan", 2, overrides)
}

#[test]
fn two_shards_judge_and_penalise_as_pytorch_does_on_the_whole_batch() {
    let usual = [
        "data.sampler=in_order",
        "gan.r1_every=1",
        "gan.r1_gamma=1e9",
        "optimizer.name=sgd",
        "train.steps=1",
    ];
    let [before, after] = ["optimizer.lr=0", "optimizer.lr=1e-6"]
        .map(|rate| job(&[&usual[..], &[rate]].concat()).succeed());
    oracle(
        "gan_step.py",
        &[&repository("data/fashion-mnist-sample"), &before.runs()[0], &after.runs()[0]],
    );
}

#[test]
fn each_network_gains_on_the_other_while_that_stands_still() {
    for (still, gains) in [("generator", 1.0), ("discriminator", -1.0)] {
        let groups = format!("optimizer.groups=[{{ prefix = \"{still}.\", lr_mult = 0 }}]");
        let log = job(&[&groups, "train.steps=30", "log.every_steps=5"]).succeed().log();
        let rise = |key: &str| log[5][key].as_f64().unwrap() - log[0][key].as_f64().unwrap();
        assert!(gains * rise("discriminator.fake") < 0.0, "{log:?}");
        assert!(still == "discriminator" || rise("discriminator.real") > 0.0, "{log:?}");
    }
}

#[test]
fn each_epoch_has_a_grid_that_sample_repeats() {
    let root = photos();
    let flat = format!("data.root={}", root.path().join("train/rose").display());
    fs::write(root.path().join("train/rose/0.txt"), "a caption").unwrap();
    let crop = "data.train_transforms=[{ type = \"random_crop\" }]";
    let small = [&flat, crop, "data.size=32", "train.batch_size=8", "train.epochs=2"];
    let trained = job(&small).succeed();
    assert!(trained.read("samples/epoch-0001.png") != trained.read("samples/epoch-0002.png"));
    let sample = |args: &[&str]| {
        assert!(trained.then("sample", &[args, &["--out=grid.png"]].concat()).status.success());
        fs::read(trained.path("grid.png")).unwrap()
    };
    assert!(sample(&[]) == trained.read("samples/epoch-0002.png"));
    assert!(sample(&["--weights=last"]) != sample(&[]) && sample(&["--seed=1"]) != sample(&[]));
    let five = image::load_from_memory(&sample(&["--count=5"])).unwrap();
    assert_eq!((five.width(), five.height()), (304, 204));
    for (command, args) in [("eval", &[][..]), ("predict", &["grid.png"])] {
        assert!(
            only_error(&trained.then(command, args)).ends_with("`isotrain sample` draws from it")
        );
    }

    for (wrong, message) in [
        ("data.size=30", "the GAN needs sides that are multiples of 4, not 30 × 30"),
        ("gan.group_size=3", "cannot cut 8 samples in the window of rank 0 into groups of 3"),
    ] {
        let found = job(&[&small[..], &[wrong]].concat()).fail(2);
        assert!(found.contains(message), "{found}");
    }
}
