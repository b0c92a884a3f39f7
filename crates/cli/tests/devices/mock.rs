//! What the plug-in's own log shows of the engine, and the rows of the device table that it can play.

use isotrain_testkit::mock_plugin;

use crate::job::{Job, isotrain, only_error, photos};

/// Runs the job on the plug-in under the name `kind`. Returns it with the plug-in's log and its own messages.
fn logged(kind: &str, mut job: Job) -> (Job, String, String) {
    let log = job.path("device.log");
    job.command.arg("--device-plugin").arg(mock_plugin()).arg(format!("--device={kind}"));
    job.command
        .env("MOCK_DEVICE_LOG", &log)
        .env("MOCK_DEVICE_NAME", kind.split(':').next().unwrap());
    let messages = job.messages();
    (job, std::fs::read_to_string(log).unwrap_or_default(), messages)
}

#[test]
fn an_ordinary_step_never_waits_for_the_device() {
    let usual =
        ["train.batch_size=32", "train.shards=3", "optimizer.clip_norm=1", "train.ema_decay=0.9"];
    // The last step is read at once, and validation follows it.
    let waits_in_ten_steps = |ranks: usize, overrides: &[&str]| {
        let job = Job::lenet(ranks, &[&usual[..], overrides, &["train.steps=13"]].concat());
        let (_, log, _) = logged("mock", job);
        let between_updates = Vec::from_iter(log.split("_fused"));
        assert_eq!(between_updates.len(), 13 * ranks + 1);
        between_updates[ranks..11 * ranks].concat().matches("wait: ").count()
    };
    assert_eq!(waits_in_ten_steps(1, &[]), 0);
    assert_eq!(
        waits_in_ten_steps(
            2,
            &["optimizer.name=adamw", "optimizer.lr=1e-3", "train.precision=bf16"]
        ),
        0
    );
    assert!(waits_in_ten_steps(1, &["train.on_non_finite=skip"]) >= 10);
}

#[test]
fn a_batch_goes_to_the_device_only_when_its_step_begins() {
    let keys = ["train.shards=1", "train.batch_size=8", "train.steps=12", "data.workers=6"];
    let (_, log, _) = logged("mock", Job::lenet(1, &keys));
    let uploads = |part: &str| part.matches("upload: unsigned char of 4").count();
    // Before the first step, a validation batch is tried too.
    assert_eq!(
        Vec::from_iter(log.split("_fused").map(uploads))[..12],
        [2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1]
    );
}

#[test]
fn images_travel_as_bytes_and_gradients_beside_the_backward_pass() {
    let photos = photos();
    let overrides = [
        "train.shards=2",
        "train.batch_size=4",
        "train.steps=1",
        "train.precision=bf16",
        "data.size=32",
    ];
    let (_, log, _) = logged("mock", Job::resnet(photos.path(), 2, &overrides));
    assert!(
        log.contains("upload: unsigned char of 4")
            && log.contains("convolution: c10::BFloat16")
            && log.contains("_fused_sgd_")
    );
    let exchanges = Vec::from_iter(log.lines().filter(|line| line.starts_with("all_to_all")));
    assert!(
        exchanges.len() > 10 && !exchanges.contains(&"all_to_all on stream 0"),
        "{exchanges:?}"
    );
}

#[test]
fn a_device_without_fused_kernels_and_native_sums_train_alike() {
    let loss = |change: &dyn Fn(&mut Job), sign: &str, is_there: bool| {
        let mut job = Job::lenet(2, &["train.steps=5"]);
        change(&mut job);
        let (job, log, _) = logged("mock", job);
        assert_eq!(log.contains(sign), is_there);
        job.last("loss")
    };
    let usual = loss(&|_| {}, "all_reduce", false);
    let unfused =
        loss(&|job| _ = job.command.env("MOCK_DEVICE_WITHOUT_FUSED", "1"), "_fused", false);
    let native = loss(&|job| _ = job.command.arg("--set=train.reduce=native"), "all_reduce", true);
    assert!(
        [unfused, native].iter().all(|loss| (loss - usual).abs() < 1e-4),
        "{usual}, {unfused}, {native}"
    );
}

#[test]
fn ascend_is_started_on_each_ranks_device_without_jit_compile() {
    let (_, log, messages) = logged("npu", Job::lenet(2, &["train.steps=1"]));
    assert!(
        ["init_npu 0", "init_npu 1", "jitCompile = disable", "all_to_all"]
            .iter()
            .all(|line| log.contains(line))
    );
    assert!(
        messages.contains("on 2 ranks, with npu") && !messages.contains("warning"),
        "{messages}"
    );
    let (_, log, messages) = logged("mlu:2", Job::lenet(2, &["train.steps=1"]));
    assert!(!log.contains("init_npu") && !log.contains("all_to_all"));
    assert!(
        messages.contains("through the host's memory, which is slower: ranks share a device"),
        "{messages}"
    );
}

#[test]
fn the_ranks_default_to_the_devices_and_doctor_checks_them() {
    let plugin = format!("--device-plugin={}", mock_plugin().display());
    let folder = tempfile::tempdir().unwrap();
    let mut train = isotrain();
    train
        .current_dir(&folder)
        .arg("train")
        .arg(isotrain_testkit::repository("recipes/fashion-mnist.toml"));
    let output = train
        .args([&plugin, "--device=mock", "--set=train.steps=1", "--set=train.shards=8"])
        .output()
        .unwrap();
    assert!(crate::job::stderr(&output).contains("8 shards on 3 ranks, with mock"), "{output:?}");

    let output =
        isotrain().args(["doctor", &plugin, "--device=mock", "--nproc=2"]).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(
        text.contains("; mock:0; mock:1; mock:2\n")
            && text.ends_with("a sum of 2 ranks on mock, through the plug-in's back end\n"),
        "{text}"
    );
}

#[test]
fn a_device_that_cannot_be_had_is_an_error_that_lists_those_present() {
    let plugin = format!("--device-plugin={}", mock_plugin().display());
    // Its initialiser throws, since the device has been registered.
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(mock_plugin(), folder.path().join("twin.so")).unwrap();
    let twin = format!("--device-plugin={}/twin.so", folder.path().display());
    let present = "those present are: cpu";
    let cases: [(usize, &[&str], &[&str]); 12] = [
        (
            1,
            &["--device=tpu"],
            &["there is no device `tpu`; ", present, "hint: a device is cpu, cuda"],
        ),
        (1, &["--device=cuda:99"], &["there is no device `cuda:99`", present]),
        (1, &["--device=mps"], &["there is no device `mps`; ", present]),
        (1, &["--device=npu"], &[present, "with --device-plugin"]),
        (
            1,
            &["--device=mock:3", &plugin],
            &["there is no device `mock:3`", "mock:0, mock:1, mock:2"],
        ),
        (1, &["--device=npu", &plugin], &["the plug-in has registered none"]),
        (1, &["--device=cuda", &plugin], &["beside another accelerator"]),
        (1, &[&plugin, &twin], &["cannot load the device plug-in ", "twin.so: "]),
        (1, &["--device-plugin=nowhere.so"], &["cannot load the device plug-in nowhere.so: "]),
        (
            4,
            &["--device=mock", &plugin, "--set=train.shards=4"],
            &["4 ranks are too many for this host's 3 mock devices"],
        ),
        (2, &["--device=ipu"], &["`ipu` cannot be used by 2 ranks"]),
        (2, &["--backend=nccl"], &["NCCL connects GPUs, and the model is on cpu"]),
    ];
    for (ranks, flags, parts) in cases {
        let output = Job::lenet(ranks, &["train.steps=1"]).command.args(flags).output().unwrap();
        let message = only_error(&output);
        assert!(
            output.status.code() == Some(2) && parts.iter().all(|part| message.contains(part)),
            "{message}"
        );
    }
    let mut ipu = Job::lenet(1, &["train.steps=1"]);
    ipu.command.arg("--device=ipu");
    assert_eq!(ipu.messages().matches("the model stays on the CPU").count(), 1);
    let mut best = Job::lenet(1, &["train.steps=1"]);
    best.command.args(["--device=auto", &plugin]);
    assert!(best.messages().contains("1 rank, with "));
}
