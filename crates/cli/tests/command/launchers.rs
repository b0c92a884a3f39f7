//! Other launchers, and Gloo, on one host.

use std::process::{Command, Output};
use std::sync::LazyLock;

use isotrain_testkit::{free_port, repository};
use rustix::process::{Signal, kill_process};

use crate::job::{Job, isotrain, only_error, ranks_of, stderr};
use crate::resume::{logged_step, wait_until};

/// Large enough for its gradient to leave in several pieces.
pub const RECIPE: [&str; 6] = [
    "model.name=resnet18",
    "train.shards=7",
    "train.batch_size=16",
    "train.steps=6",
    "optimizer.lr=0.01",
    "log.every_steps=1",
];

pub static WEIGHTS_OF_ONE_PROCESS: LazyLock<Vec<u8>> =
    LazyLock::new(|| Job::lenet(1, &RECIPE).succeed().read("model.safetensors"));

const TORCHRUN: [&str; 4] =
    ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--no-python"];

fn torchrun(options: &[&str]) -> Command {
    let mut command = Command::new(repository(".venv/bin/torchrun"));
    command.args(options).args(TORCHRUN);
    command
}

/// Both what `doctor` finds under `launcher`, and the weights that `train` gives.
fn check(launcher: impl Fn() -> Command, name: &str) {
    let mut job = Job::lenet(1, &RECIPE);
    job.run_under(launcher());
    assert!(job.messages().contains("7 shards on 3 ranks"));
    assert!(job.read("model.safetensors") == *WEIGHTS_OF_ONE_PROCESS);

    let output = launcher().arg(isotrain().get_program()).arg("doctor").output().unwrap();
    let found = String::from_utf8_lossy(&output.stdout);
    assert!(found.contains(&format!("launcher    {name}\n")), "{output:?}");
    assert_eq!(found.matches("all 3 ranks reach each other through shared memory").count(), 1);
}

#[test]
fn gloo_on_loopback_gives_the_bits_of_one_process() {
    let mut job = Job::lenet(3, &RECIPE);
    job.command.arg("--backend=gloo");
    assert!(job.succeed().read("model.safetensors") == *WEIGHTS_OF_ONE_PROCESS);
}

#[test]
fn torchrun_gives_the_bits_of_one_process() {
    check(|| torchrun(&["--nproc-per-node=3"]), "torchrun");
}

#[test]
#[ignore = "needs Debian's openmpi-bin"]
fn mpirun_gives_the_bits_of_one_process_with_open_mpi() {
    let mpirun = || {
        let mut command = Command::new("mpirun.openmpi");
        command.args([
            "--allow-run-as-root",
            "--oversubscribe",
            "--mca",
            "oob_tcp_if_include",
            "lo",
            "-n",
            "3",
        ]);
        command
    };
    check(mpirun, "Open MPI");
}

#[test]
#[ignore = "needs Debian's mpich"]
fn mpiexec_gives_the_bits_of_one_process_with_mpich() {
    let mpiexec = || {
        let mut command = Command::new("mpiexec.mpich");
        command.args(["-hosts", "127.0.0.1", "-n", "3"]);
        command
    };
    check(mpiexec, "MPICH");
}

#[test]
fn torchrun_restarts_a_killed_job_through_its_own_store_to_the_same_bits() {
    let mut job = Job::lenet(1, &[&RECIPE[..], &["checkpoint.every_steps=1"]].concat());
    job.command.arg("--backend=gloo");
    job.run_under(torchrun(&["--nproc-per-node=2", "--max-restarts=1"]));
    let mut child = job.command.spawn().unwrap();
    wait_until(&mut child, || logged_step(&job.path("runs/fashion-mnist")) >= 3);
    kill_process(ranks_of(&child)[1], Signal::KILL).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(
        output.status.success() && stderr(&output).contains("resuming the run"),
        "{}",
        stderr(&output)
    );
    assert!(job.read("model.safetensors") == *WEIGHTS_OF_ONE_PROCESS);
}

/// Starts a host for each list of flags, at once.
fn on_loopback(port: u16, hosts: &[&[&str]]) -> Vec<Output> {
    let start = |(index, flags): (usize, &&[&str])| {
        let mut job = Job::lenet(1, &["train.shards=4"]);
        job.command
            .arg(format!("--master=127.0.0.1:{port}"))
            .args(*flags)
            .env("ISOTRAIN_HOST", format!("host{index}"));
        (job.command.spawn().unwrap(), job)
    };
    let started = Vec::from_iter(hosts.iter().enumerate().map(start));
    started.into_iter().map(|(child, _job)| child.wait_with_output().unwrap()).collect()
}

#[test]
fn each_mistake_in_starting_a_job_has_its_own_message_on_every_host() {
    let (first, second) = (["--nnodes=2", "--node-rank=0"], ["--nnodes=2", "--node-rank=1"]);
    let with = |flags: [&'static str; 2], more: &'static str| [flags[0], flags[1], more];
    let photos = crate::job::photos();
    let other_data = format!("--set=data.root={}", photos.path().display());
    let any_data = [
        "--set=data.classes=['a', 'b', 'c']",
        "--set=data.size=32",
        "--set=data.train_transforms=[{ type = 'stretch' }]",
        "--set=data.val_transforms=[{ type = 'stretch' }]",
        "--set=train.batch_size=8",
    ];
    let fewer = crate::job::photos();
    std::fs::remove_file(fewer.path().join("train/rose/0.png")).unwrap();
    let fewer_data = format!("--set=data.root={}", fewer.path().display());
    let cases: [(&[&[&str]], &str); 10] = [
        (
            &[&first, &with(second, "--set=model.weights=x.pt")],
            "`model.weights` is not set on rank 0",
        ),
        (
            &[&with(first, "--set=train.shards=1"), &with(second, "--set=train.shards=1")],
            "1 or fewer (on several hosts, as their total)",
        ),
        (&[&with(first, "--timeout=2s")], "rank 1 of 2 did not join within 2s"),
        (
            &[&with(second, "--timeout=1s")],
            "rank 1 on host0 could not reach rank 0 at 127.0.0.1, port",
        ),
        (
            &[&first, &["--nnodes=3", "--node-rank=1"]],
            "rank 0 expects 2 ranks, and rank 1 on host1 expects 3",
        ),
        (
            &[
                &["--nnodes=3", "--node-rank=0"],
                &["--nnodes=3", "--node-rank=1"],
                &["--nnodes=3", "--node-rank=1"],
            ],
            "there are two of rank 1",
        ),
        (
            &[&with(first, "--backend=shm"), &with(second, "--backend=shm")],
            "rank 0 on host0 and rank 1 on host1 cannot share memory",
        ),
        (
            &[&first, &with(second, "--set=optimizer.lr=0.5")],
            "recipes differ: `optimizer.lr` is 0.05 on rank 0, but 0.5 on rank 1",
        ),
        (&[&first, &with(second, "--set=data.root=/nowhere")], "rank 1 on host1: "),
        (
            &[
                &[&first[..], &any_data, &[&other_data]].concat(),
                &[&second[..], &any_data, &[&fewer_data]].concat(),
            ],
            "`training data` is 30 samples",
        ),
    ];
    for (hosts, expected) in cases {
        for output in on_loopback(free_port(), hosts) {
            assert!(only_error(&output).contains(expected), "{expected}: {output:?}");
        }
    }
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    assert!(
        only_error(&on_loopback(port, &[&first])[0])
            .starts_with(&format!("port {port} is in use on host0"))
    );
}

#[test]
fn eval_spans_hosts_only_if_all_have_the_same_run() {
    let job = Job::lenet(2, &["train.steps=2"]).succeed();
    let eval = |flag: &str| {
        let master = format!("--master=127.0.0.1:{}", free_port());
        let start = |(node, flag)| {
            let mut command = isotrain();
            command.arg("eval").arg(&job.runs()[0]).args([
                "--nnodes=2",
                "--nproc=1",
                &master,
                node,
                flag,
            ]);
            command.env("ISOTRAIN_HOST", node).spawn().unwrap()
        };
        [("--node-rank=0", "--json"), ("--node-rank=1", flag)]
            .map(start)
            .map(|child| child.wait_with_output().unwrap())
    };
    assert_eq!(crate::job::json_lines(&eval("--json")[0].stdout)[0]["loss"], job.last("loss"));
    assert!(only_error(&eval("--set=data.mean=[5]")[0]).contains("recipes differ: `data.mean`"));
    assert!(only_error(&eval("--set=train.bach=1")[0]).contains("unknown key `train.bach`"));
}

#[test]
fn another_version_is_told_that_it_differs() {
    use std::io::{BufRead, BufReader, Write};
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixStream};

    let port = free_port().to_string();
    let variables =
        [("RANK", "0"), ("WORLD_SIZE", "2"), ("LOCAL_WORLD_SIZE", "2"), ("MASTER_PORT", &port)];
    let mut child = isotrain().arg("doctor").envs(variables).spawn().unwrap();
    let token = format!("RANK and WORLD_SIZE {port}");
    let name = SocketAddr::from_abstract_name(format!(
        "isotrain {} {token}",
        rustix::process::geteuid().as_raw()
    ))
    .unwrap();
    let mut line = None;
    wait_until(&mut child, || {
        line = UnixStream::connect_addr(&name).ok();
        line.is_some()
    });
    let mut line = line.unwrap();
    let hello = serde_json::json!({"Hello": {"token": token, "version": "9.9.9", "who": "rank 1 on later", "card": "of another form"}});
    writeln!(line, "{hello}").unwrap();
    let answer = BufReader::new(line).lines().next().unwrap().unwrap();
    let message = only_error(&child.wait_with_output().unwrap());
    assert!(
        message.ends_with("and rank 1 on later runs 9.9.9") && answer.contains(&message),
        "{message}"
    );
}
