//! Two hosts, which are network namespaces with a link between them.

use std::process::{Child, Command, Output};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Signal, kill_process};

use crate::job::{Job, only_error, ranks_of, stderr};
use crate::launchers::{RECIPE, WEIGHTS_OF_ONE_PROCESS};
use crate::resume::{logged_step, wait_until};

/// The promise that is under test, not a measure of speed.
const DEADLINE: Duration = Duration::from_secs(15);
const NAMES: [&str; 2] = ["alpha", "beta"];

pub struct Hosts([String; 2]);

fn ip(command: &str) {
    assert!(
        Command::new("ip").args(command.split(' ')).status().unwrap().success(),
        "ip {command}"
    );
}

impl Hosts {
    pub fn new() -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let number = MADE.fetch_add(1, Ordering::Relaxed);
        let hosts =
            Self(NAMES.map(|name| format!("isotrain-{}-{number}-{name}", std::process::id())));
        for host in &hosts.0 {
            ip(&format!("netns add {host}"));
            ip(&format!("-n {host} link set lo up"));
        }
        hosts.link("eth0", 0);
        hosts
    }

    pub fn link(&self, name: &str, network: u8) {
        let [first, second] = &self.0;
        ip(&format!("link add {name} netns {first} type veth peer name {name} netns {second}"));
        for (host, number) in self.0.iter().zip(1..) {
            ip(&format!("-n {host} address add 10.0.{network}.{number}/24 dev {name}"));
            ip(&format!("-n {host} link set {name} up"));
        }
    }

    /// A job with a folder of its own, so that the hosts share no file but the recipe and the data.
    fn job(&self, host: usize, nproc: usize, flags: &[&str], overrides: &[&str]) -> Job {
        let mut job = Job::lenet(nproc, overrides);
        job.command.args(flags);
        self.place(host, job)
    }

    /// Limits the bandwidth, so that the hosts spend nearly all their time sending gradients.
    pub fn slow_down(&self) {
        for host in &self.0 {
            let limit = "tbf rate 2mbit burst 4kb latency 2s";
            ip(&format!("netns exec {host} tc qdisc add dev eth0 root {limit}"));
        }
    }

    /// Packets then vanish, and neither side sees its link go down.
    pub fn cut(&self, link: &str) {
        ip(&format!("-n {} address flush dev {link}", self.0[1]));
    }

    pub fn mend(&self) {
        ip(&format!("-n {} address add 10.0.0.2/24 dev eth0", self.0[1]));
    }

    pub fn place(&self, host: usize, mut job: Job) -> Job {
        let mut inside = Command::new("ip");
        job.command.env("ISOTRAIN_HOST", NAMES[host]);
        inside.args(["netns", "exec", &self.0[host]]);
        job.run_under(inside);
        job
    }

    fn two_of_two(&self, flags: &[&str], overrides: &[&str]) -> [Job; 2] {
        let own =
            |host| ["--nnodes=2".into(), "--master=10.0.0.1".into(), format!("--node-rank={host}")];
        [0, 1].map(|host| {
            self.job(
                host,
                2,
                &[&own(host).each_ref().map(String::as_str)[..], flags].concat(),
                overrides,
            )
        })
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        for host in &self.0 {
            let script = r#"ip netns pids "$0" | xargs -r kill -KILL; ip netns delete "$0""#;
            let _ = Command::new("sh").args(["-c", script, host]).status();
        }
    }
}

fn start_and_train(jobs: &mut [Job; 2], step: u64) -> [Child; 2] {
    let mut children = jobs.each_mut().map(|job| job.command.spawn().unwrap());
    wait_until(&mut children[0], || logged_step(&jobs[0].path("runs/fashion-mnist")) >= step);
    children
}

fn finish(children: [Child; 2]) -> [Output; 2] {
    children.map(|child| child.wait_with_output().unwrap())
}

fn errors_within_the_deadline(mut children: [Child; 2]) -> [String; 2] {
    let began = Instant::now();
    while children.iter_mut().any(|child| child.try_wait().unwrap().is_none()) {
        assert!(began.elapsed() < DEADLINE, "a host outlived the deadline");
        std::thread::sleep(Duration::from_millis(50));
    }
    finish(children).each_ref().map(only_error)
}

#[test]
#[ignore = "needs the right to make network namespaces"]
fn a_second_rank_0_is_refused_and_leaves_the_job_alone_with_namespaces() {
    let hosts = Hosts::new();
    let job = |host, node: &str| {
        hosts.job(
            host,
            1,
            &["--nnodes=2", "--nproc", "1", "--master=10.0.0.1", node],
            &["train.steps=1"],
        )
    };
    let mut first = job(0, "--node-rank=0");
    let mut child = first.command.spawn().unwrap();
    wait_until(&mut child, || {
        job(1, "--node-rank=0").fail(1).contains("another rank 0 answers there")
    });
    job(1, "--node-rank=1").succeed();
    assert!(child.wait().unwrap().success());
}

const ENDLESS: [&str; 4] = [
    "train.shards=4",
    "train.steps=1000000",
    "val.every_steps=1000000",
    "checkpoint.every_steps=1000000",
];

#[test]
#[ignore = "needs the right to make network namespaces"]
fn ranks_in_blocks_stop_restart_and_resume_from_one_hosts_disk_to_the_same_bits_with_namespaces() {
    let hosts = Hosts::new();
    let mut jobs = hosts
        .two_of_two(&["--max-restarts=1"], &[&RECIPE[..], &["checkpoint.every_steps=1"]].concat());
    let children = start_and_train(&mut jobs, 1);
    kill_process(rustix::process::Pid::from_child(&children[1]), Signal::USR1).unwrap();
    assert_eq!(finish(children).map(|output| output.status.code()), [Some(75); 2]);

    let step = logged_step(&jobs[0].runs()[0]) + 1;
    let children = start_and_train(&mut jobs, step);
    kill_process(ranks_of(&children[1])[1], Signal::KILL).unwrap();
    for output in finish(children) {
        let messages = stderr(&output);
        assert!(
            output.status.success() && messages.contains("warning: rank 3 on beta was killed"),
            "{messages}"
        );
    }
    assert!(jobs[0].read("model.safetensors") == *WEIGHTS_OF_ONE_PROCESS);
    assert!(jobs[1].runs().is_empty());
}

#[test]
#[ignore = "needs the right to make network namespaces"]
fn ranks_in_turn_give_the_same_bits_with_namespaces() {
    let hosts = Hosts::new();
    let mut jobs = [0, 1, 2, 3].map(|rank| {
        let mut job = hosts.job(rank % 2, 1, &[], &[&RECIPE[..], &["data.cache=true"]].concat());
        job.command.envs([
            ("WORLD_SIZE", "4"),
            ("MASTER_ADDR", "10.0.0.1"),
            ("RANK", &rank.to_string()),
        ]);
        job
    });
    let outputs = jobs
        .each_mut()
        .map(|job| job.command.spawn().unwrap())
        .map(|child| child.wait_with_output().unwrap());
    assert!(outputs.iter().all(|output| output.status.success()), "{outputs:?}");
    assert!(stderr(&outputs[0]).contains("on 4 ranks of 2 hosts"));
    assert!(jobs[0].read("model.safetensors") == *WEIGHTS_OF_ONE_PROCESS);
}

#[test]
#[ignore = "needs the right to make network namespaces"]
fn a_killed_rank_0_or_a_cut_link_ends_both_hosts_with_namespaces() {
    let hosts = Hosts::new();
    let mut jobs = hosts.two_of_two(&[], &ENDLESS);
    let children = start_and_train(&mut jobs, 1);
    kill_process(ranks_of(&children[0])[0], Signal::KILL).unwrap();
    assert!(
        errors_within_the_deadline(children)
            .iter()
            .all(|error| error.starts_with("rank 0 on alpha was killed"))
    );

    let mut jobs = hosts.two_of_two(&[], &ENDLESS);
    let children = start_and_train(&mut jobs, 1);
    hosts.cut("eth0");
    let [first, second] = errors_within_the_deadline(children);
    assert!(first.starts_with("lost contact with rank") && first.contains("on beta"), "{first}");
    assert!(second.starts_with("lost contact with rank 0 on alpha"), "{second}");
}

#[test]
#[ignore = "needs the right to make network namespaces"]
fn a_cut_link_that_only_the_data_takes_names_both_hosts_with_namespaces() {
    let hosts = Hosts::new();
    hosts.link("fast", 1);
    let mut jobs = hosts.two_of_two(&[], &ENDLESS);
    jobs.iter_mut().for_each(|job| _ = job.command.env("GLOO_SOCKET_IFNAME", "fast"));
    let children = start_and_train(&mut jobs, 1);
    hosts.cut("fast");
    assert_eq!(
        errors_within_the_deadline(children),
        ["the link between rank 0 on alpha and rank 2 on beta is cut"; 2]
    );
}

#[test]
#[ignore = "needs the right to make network namespaces"]
fn a_stopped_rank_0_is_not_taken_for_dead_but_named_and_then_given_up_with_namespaces() {
    let hosts = Hosts::new();
    let mut jobs = hosts.two_of_two(&["--timeout=22s", "--link-timeout=3s"], &ENDLESS);
    let children = start_and_train(&mut jobs, 1);
    kill_process(ranks_of(&children[0])[0], Signal::STOP).unwrap();
    for output in finish(children) {
        assert_eq!(
            stderr(&output).matches("warning: waiting for rank 0 on alpha").count(),
            1,
            "{output:?}"
        );
        let error = only_error(&output);
        assert!(
            error.starts_with("rank 0 on alpha did not reach")
                && error.ends_with("within 22s: stopped or stuck"),
            "{error}"
        );
    }
}

#[test]
#[ignore = "needs the right to make network namespaces"]
fn nccl_is_told_the_interface_that_leads_to_the_master_with_namespaces() {
    let hosts = Hosts::new();
    hosts.link("fast", 1);
    for (variable, expected) in [
        ("NOTHING=1", "fast"),
        ("GLOO_SOCKET_IFNAME=eth0", "eth0"),
        ("NCCL_SOCKET_IFNAME=ib", "ib"),
    ] {
        let doctors = [0, 1].map(|host| {
            let mut inside = Command::new("ip");
            inside
                .args(["netns", "exec", &hosts.0[host], "env", "-i", variable])
                .arg(crate::job::isotrain().get_program());
            inside.args([
                "doctor",
                "--nnodes=2",
                "--nproc=1",
                "--master=10.0.1.1",
                &format!("--node-rank={host}"),
            ]);
            inside.stdout(std::process::Stdio::piped()).spawn().unwrap()
        });
        let shown = String::from_utf8(finish(doctors)[0].stdout.clone()).unwrap();
        assert!(shown.contains(&format!("interface   {expected}, for NCCL")), "{shown}");
    }
}
