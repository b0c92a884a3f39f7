//! `--min-nnodes`. Hosts are network namespaces where a link is to be cut, and otherwise only names.

use std::net::TcpListener;
use std::time::{Duration, Instant};

use isotrain::data::SampleKey;
use rustix::process::{Pid, Signal, kill_process};

use crate::elastic::lenet;
use crate::hosts::Hosts;
use crate::job::{Job, stderr};
use crate::running::{Running, assert_same_outputs, processes};

const ENDLESS: u64 = 1_000_000;
const NEW_START: &str = "again, from the last checkpoint";

impl Running {
    /// Returns once its messages have `words` so many `times`.
    fn wait_for(&mut self, words: &str, times: usize) {
        let began = Instant::now();
        loop {
            let has_ended = self.launcher.try_wait().unwrap().is_some();
            if self.messages().matches(words).count() >= times {
                return;
            }
            let is_late = began.elapsed() > Duration::from_secs(60);
            assert!(!has_ended && !is_late, "no `{words}` in:\n{}", self.messages());
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.launcher), signal).unwrap();
    }

    /// Checks how it ends.
    fn end(mut self, status: i32, words: &str) -> Job {
        self.wait_for(words, 1);
        assert_eq!(self.launcher.wait().unwrap().code(), Some(status), "{}", self.messages());
        self.job
    }
}

/// The flags for a job of so many hosts on loopback.
fn on_loopback(hosts: usize, flags: &str) -> String {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    format!("--nnodes={hosts} --master=127.0.0.1:{port} {flags}")
}

fn start_host(mut job: Job, host: usize, flags: &str) -> Running {
    job.command.env("ISOTRAIN_HOST", ["alpha", "beta", "gamma"][host]);
    Running::start(job, &format!("{flags} --node-rank={host}"))
}

fn start_in_namespaces(hosts: &Hosts, make: impl Fn() -> Job, flags: &str) -> [Running; 2] {
    let all = "--nnodes=2 --master=10.0.0.1 --min-nnodes=1 --link-timeout=2s";
    [0, 1].map(|host| {
        Running::start(hosts.place(host, make()), &format!("{all} {flags} --node-rank={host}"))
    })
}

fn assert_replays(job: &Job) {
    let verified = job.then("verify", &["--nproc=1"]);
    assert!(verified.status.success(), "{}", stderr(&verified));
}

#[test]
#[ignore = "needs the right to make network namespaces"]
fn a_host_that_is_cut_off_or_told_to_stop_leaves_and_joins_again_with_namespaces() {
    let hosts = Hosts::new();
    let [mut alpha, beta] = start_in_namespaces(&hosts, || lenet(2, ENDLESS), "--max-restarts=0");
    assert!(alpha.wait_for_steps(3));
    hosts.cut("eth0");
    alpha.wait_for("lost contact with host 1 (beta)", 1);
    let beta = beta.end(1, "error: lost contact with the launcher of rank 0");
    assert!(alpha.wait_for_steps(3));
    hosts.mend();

    let beta = Running::again(beta);
    alpha.wait_for("on 4 processes of 2 hosts", 1);
    kill_process(processes(&alpha.launcher)[0], Signal::KILL).unwrap();
    alpha.wait_for("rank 0 on alpha was killed", 1);
    assert!(alpha.wait_for_steps(3));
    beta.signal(Signal::TERM);
    let beta = beta.end(75, "this host has left the job");
    alpha.wait_for("on 1 process of 1 host", 1);

    // Its processes may have joined one by one.
    let earlier = alpha.messages().matches("on 3 processes of 2 hosts").count();
    let beta = Running::again(beta);
    alpha.wait_for("on 3 processes of 2 hosts", earlier + 1);
    alpha.signal(Signal::TERM);
    assert!(beta.end(75, "stopped by a signal").runs().is_empty());
    assert!(!alpha.messages().contains(NEW_START), "{}", alpha.messages());
    assert_replays(&alpha.end(75, "stopped by a signal"));
}

#[test]
#[ignore = "needs the right to make network namespaces"]
fn a_host_is_lost_in_the_middle_of_a_message_with_namespaces() {
    let hosts = Hosts::new();
    hosts.slow_down();
    let [mut alpha, _beta] = start_in_namespaces(&hosts, || lenet(1, ENDLESS), "--nproc=1");
    assert!(alpha.wait_for_steps(2));
    std::thread::sleep(Duration::from_millis(200));
    hosts.cut("eth0");
    alpha.wait_for("on 1 process of 1 host", 1);
    assert!(alpha.wait_for_steps(3));
    alpha.signal(Signal::TERM);
    assert!(!alpha.messages().contains(NEW_START), "{}", alpha.messages());
    assert_replays(&alpha.end(75, "stopped by a signal"));
}

#[test]
#[ignore = "needs the right to make network namespaces"]
fn a_host_whose_data_link_alone_is_cut_is_dropped_with_namespaces() {
    let hosts = Hosts::new();
    hosts.link("fast", 1);
    let make = || {
        let mut job = lenet(1, ENDLESS);
        job.command.env("GLOO_SOCKET_IFNAME", "fast");
        job
    };
    let [mut alpha, beta] = start_in_namespaces(&hosts, make, "--nproc 1");
    assert!(alpha.wait_for_steps(3));
    hosts.cut("fast");
    beta.end(1, "error: a link that carries the data of host 1 (beta) is cut");
    assert!(alpha.wait_for_steps(3));
}

#[test]
fn three_hosts_go_on_without_one_and_stop_without_two_or_the_master() {
    let flags = on_loopback(3, "--min-nnodes=2");
    let [mut alpha, beta, mut gamma] =
        [0, 1, 2].map(|host| start_host(lenet(1, ENDLESS), host, &flags));
    assert!(alpha.wait_for_steps(3));
    gamma.launcher.kill().unwrap();
    alpha.wait_for("warning: host 2 (gamma) was killed, or crashed: going on", 1);
    beta.signal(Signal::TERM);
    let jobs = [alpha, beta].map(|host| host.end(75, "too few would be left"));

    let ([mut alpha, beta], gamma) = (jobs.map(Running::again), Running::again(gamma.job));
    assert!(alpha.wait_for_steps(3));
    alpha.launcher.kill().unwrap();
    let jobs = [beta, gamma].map(|host| host.end(1, "error: the launcher of rank 0"));

    let ([mut beta, mut gamma], mut alpha) = (jobs.map(Running::again), Running::again(alpha.job));
    assert!(alpha.wait_for_steps(3));
    [&mut beta, &mut gamma].iter_mut().for_each(|host| host.launcher.kill().unwrap());
    assert_replays(&alpha.end(1, "error: too few hosts are left for --min-nnodes 2: host"));
}

#[test]
fn a_host_that_does_not_fit_is_refused_or_made_to_round_alike_while_the_job_goes_on() {
    let flags = on_loopback(2, "--min-nnodes=1 --link-timeout=1s");
    let mut narrow = lenet(1, ENDLESS);
    narrow.command.env("MKL_CBWR", "COMPATIBLE");
    let mut alpha = start_host(narrow, 0, &flags);
    alpha.wait_for("starting on 1 of 2 hosts", 1);
    assert!(alpha.wait_for_steps(3));

    start_host(lenet(2, ENDLESS), 1, &flags).end(2, "--nproc 1, and beta has 2 and 2");
    start_host(lenet(1, 99), 1, &flags).end(1, "`train.steps` is 1000000 on rank 0, but 99 here");
    let slower = flags.replace("=1s", "=2s");
    start_host(lenet(1, ENDLESS), 1, &slower).end(2, "beta has another --link-timeout");
    let fixed = start_host(lenet(1, ENDLESS), 1, &flags.replace("--min-nnodes=1 ", ""));
    alpha.wait_for("if it is to be one, give it the same --min-nnodes", 1);
    drop(fixed);
    let mut unwired = lenet(1, ENDLESS);
    unwired.command.env("GLOO_SOCKET_IFNAME", "nowhere0");
    start_host(unwired, 1, &flags).end(1, "error: the network does not let host 1 (beta) join");
    assert!(alpha.wait_for_steps(3));
    let mut beta = start_host(lenet(1, ENDLESS), 1, &flags);
    beta.wait_for("starting again with MKL_CBWR=COMPATIBLE", 1);
    beta.wait_for("on 2 processes of 2 hosts", 1);
    start_host(lenet(1, ENDLESS), 1, &flags).end(2, "beta has --node-rank 1 already");
    assert!(alpha.wait_for_steps(3) && !alpha.messages().contains("may round differently"));
}

#[test]
fn the_default_shards_count_the_hosts_that_are_yet_to_come() {
    let flags = on_loopback(2, "--min-nnodes=1 --link-timeout=1s");
    let open = || Job::lenet(1, &["train.steps=1000000"]);
    let mut alpha = start_host(open(), 0, &flags);
    alpha.wait_for("in 2 shards on 1 rank", 1);
    assert!(alpha.wait_for_steps(3));
    start_host(open(), 1, &flags).wait_for("on 2 processes of 2 hosts", 1);
}

#[test]
fn a_stopped_rank_of_another_host_is_named_and_ends_the_job() {
    let flags = on_loopback(2, "--min-nnodes=1 --timeout=6s");
    let [mut alpha, beta] = [0, 1].map(|host| start_host(lenet(2, ENDLESS), host, &flags));
    assert!(alpha.wait_for_steps(3));
    kill_process(processes(&beta.launcher)[1], Signal::STOP).unwrap();
    for host in [alpha, beta] {
        host.end(1, "error: rank 3 on beta did not reach a collective within 6s");
    }
}

/// Returns how many processes were killed, how often a host was, and how many new starts followed.
fn disturb_at_random(make: &dyn Fn(usize) -> Job, unbroken: &Job, seed: usize) -> [usize; 3] {
    let (hosts, mut random) = (Hosts::new(), SampleKey::new(seed).rng());
    let [mut alpha, mut beta] = start_in_namespaces(&hosts, || make(2), "--max-restarts=999");
    let (mut kills, mut lost_hosts) = (0, 0);
    while alpha.wait_for_steps(4) {
        std::thread::sleep(Duration::from_micros(random.below(300_000) as u64));
        if beta.launcher.try_wait().unwrap().is_some() {
            beta = Running::again(beta.job);
            continue;
        }
        let messages = alpha.messages();
        let is_whole = messages.rsplit_once(", on ").is_none_or(|(_, last)| last.starts_with('4'));
        // The master's host must keep a process that has the run's state.
        let mut all = processes(&beta.launcher);
        all.extend(processes(&alpha.launcher).into_iter().skip(usize::from(!is_whole)));
        match random.below(12) {
            0 => {
                hosts.cut("eth0");
                std::thread::sleep(Duration::from_millis(500 + random.below(4000) as u64));
                hosts.mend();
            }
            1 => beta.signal(Signal::TERM),
            2 => beta.signal(Signal::KILL),
            _ if all.is_empty() => continue,
            _ => {
                kills +=
                    usize::from(kill_process(all[random.below(all.len())], Signal::KILL).is_ok());
                continue;
            }
        }
        lost_hosts += 1;
    }
    let (job, messages) = alpha.finish();
    assert_same_outputs(&job, unbroken, &messages);
    [kills, lost_hosts, messages.matches(NEW_START).count()]
}

#[test]
#[ignore = "takes minutes, and needs the right to make network namespaces"]
fn many_kills_and_cut_links_leave_the_files_of_two_hosts_as_they_would_be() {
    let make = |nproc| lenet(nproc, 1500);
    let (unbroken, mut totals, mut runs) = (make(2).succeed(), [0; 3], 0);
    while totals[0] < 150 {
        let counts = disturb_at_random(&make, &unbroken, runs);
        (totals, runs) = (std::array::from_fn(|kind| totals[kind] + counts[kind]), runs + 1);
    }
    let [kills, hosts, new_starts] = totals;
    println!(
        "{kills} kills and {hosts} faults of a host in {runs} runs, and {new_starts} new starts"
    );
    assert!(new_starts <= runs);
}
