//! Whatever goes wrong on one rank, the job ends, with one message that names the first cause.

use std::error::Error;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use isotrain_comm::{Failure, Group, Launcher, ReduceOp};
use isotrain_testkit::launcher;
use rustix::process::{Signal, getpid, kill_process};

type Outcome = Result<(), Box<dyn Error>>;

/// Runs `fault` on rank 1 of 3 while the others wait, and checks that no process survives.
fn failure_after(launcher: Launcher, fault: fn(&Group) -> Outcome) -> Failure {
    let folder = tempfile::tempdir().unwrap();
    let work = |group: Group| -> Outcome {
        let folder = PathBuf::from(std::env::var_os("FOLDER").unwrap());
        std::fs::write(folder.join(std::process::id().to_string()), "")?;
        group.barrier()?;
        match group.rank() {
            1 => fault(&group),
            _ => Ok(group.all_reduce(&mut [0.0_f32; 4], ReduceOp::Sum)?),
        }
    };
    let failure = launcher.env("FOLDER", folder.path()).run(work).unwrap_err();
    let pids: Vec<_> =
        folder.path().read_dir().unwrap().map(|file| file.unwrap().file_name()).collect();
    assert_eq!(pids.len(), 3);
    assert!(pids.iter().all(|pid| !Path::new("/proc").join(pid).exists()), "a rank survived");
    failure
}

/// Another thread may take the signal, so this one must not run on meanwhile.
fn signal_self(signal: Signal) -> Outcome {
    kill_process(getpid(), signal)?;
    loop {
        std::thread::park();
    }
}

fn message_after(fault: fn(&Group) -> Outcome) -> String {
    failure_after(launcher(3), fault).to_string()
}

#[test]
fn an_error_arrives_with_its_exit_code() {
    let failure =
        failure_after(launcher(3), |_| Err(Failure::new("no data").with_exit_code(2).into()));
    assert_eq!((failure.to_string().as_str(), failure.exit_code()), ("no data", 2));
}

#[test]
fn a_plain_error_names_its_rank() {
    assert_eq!(message_after(|_| Err("no data".into())), "rank 1: no data");
}

#[test]
fn a_panic_is_reported_with_its_place() {
    let message = message_after(|_| panic!("out of cheese"));
    assert!(message.starts_with("rank 1: panicked at crates/comm/tests/faults.rs"), "{message}");
    assert!(message.ends_with(": out of cheese"), "{message}");
}

#[test]
fn a_killed_rank_is_named() {
    let message = message_after(|_| signal_self(Signal::KILL));
    assert!(message.starts_with("rank 1 was killed by signal 9 (SIGKILL)"), "{message}");
}

#[test]
fn an_exit_with_a_status_is_named() {
    assert_eq!(message_after(|_| std::process::exit(3)), "rank 1 exited with status 3");
}

#[test]
fn a_rank_that_returns_early_is_named() {
    let message = message_after(|_| Ok(()));
    assert!(message.starts_with("rank 1 finished early"), "{message}");
    assert!(message.ends_with("in all_reduce(4 × f32, sum)"), "{message}");
}

#[test]
fn a_rank_that_exits_cleanly_but_early_is_named() {
    let message = message_after(|_| std::process::exit(0));
    assert!(message.starts_with("rank 1 finished early"), "{message}");
}

#[test]
fn a_stopped_rank_is_named_after_the_time_limit() {
    let launcher = launcher(3).timeout(Duration::from_secs(3));
    let failure = failure_after(launcher, |_| signal_self(Signal::STOP));
    let expected = "rank 1 did not reach all_reduce(4 × f32, sum) within 3s: stopped or stuck";
    assert_eq!(failure.to_string(), expected);
}

fn assert_mismatch(odd_call: &str, fault: fn(&Group) -> Outcome) {
    let expected = format!(
        "the ranks disagree at collective 2: ranks 0, 2 called all_reduce(4 × f32, sum); \
         rank 1 called {odd_call}"
    );
    assert_eq!(message_after(fault), expected);
}

#[test]
fn another_collective_is_a_mismatch() {
    assert_mismatch("barrier", |group| Ok(group.barrier()?));
}

#[test]
fn another_size_is_a_mismatch() {
    assert_mismatch("all_reduce(0 × f32, sum)", |group| {
        Ok(group.all_reduce::<f32>(&mut [], ReduceOp::Sum)?)
    });
}

#[test]
fn another_type_of_the_same_width_is_a_mismatch() {
    assert_mismatch("all_reduce(4 × i32, sum)", |group| {
        Ok(group.all_reduce(&mut [0_i32; 4], ReduceOp::Sum)?)
    });
}

#[test]
fn another_operation_is_a_mismatch_even_if_the_error_is_ignored() {
    assert_mismatch("all_reduce(4 × f32, max)", |group| {
        let _ = group.all_reduce(&mut [0.0_f32; 4], ReduceOp::Max);
        loop {
            std::thread::park();
        }
    });
}

#[test]
fn a_rank_may_work_on_after_the_last_collective() {
    let work = |group: Group| -> Outcome {
        group.barrier()?;
        if group.rank() == 0 {
            std::thread::sleep(Duration::from_millis(300));
            return Err("still here".into());
        }
        Ok(())
    };
    assert_eq!(launcher(2).run(work).unwrap_err().to_string(), "rank 0: still here");
}

#[test]
fn ranks_hold_no_socket_and_their_memory_has_no_name() {
    let work = |_: Group| -> Outcome {
        let mut segments = 0;
        for entry in std::fs::read_dir("/proc/self/fd")? {
            let link = entry?.path();
            let target = link.read_link()?.display().to_string();
            let inherited = ["0", "1", "2"].iter().any(|fd| link.ends_with(fd));
            assert!(inherited || !target.starts_with("socket:"), "{target}");
            if target.starts_with("/memfd:isotrain") {
                assert_eq!(link.metadata()?.permissions().mode() & 0o777, 0o600);
                segments += 1;
            }
        }
        assert_eq!(segments, 1);
        assert!(!std::fs::read_to_string("/proc/self/maps")?.contains("/dev/shm"));
        Ok(())
    };
    launcher(2).run(work).unwrap();
}

#[test]
fn a_single_rank_reports_a_panic_as_a_failure() {
    let failure = launcher(1).run(|_| -> Outcome { panic!("alone") }).unwrap_err();
    assert!(failure.to_string().contains(": alone"), "{failure}");
    let failure = launcher(0).run(|group| group.barrier()).unwrap_err();
    assert_eq!(failure.to_string(), "nproc must be from 1 to 1024, not 0");
}
