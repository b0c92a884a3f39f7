//! An accelerator, through the library and the command: the tests' own plug-in, or the kind that
//! `ISOTRAIN_TEST_DEVICE` names. Tests in `mock` need what only the plug-in can show.

mod collectives;
mod command;
mod cuda;
#[allow(dead_code)]
#[path = "../command/job.rs"]
mod job;
mod library;
mod mock;
#[allow(dead_code)]
#[path = "../command/running.rs"]
mod running;

use std::sync::LazyLock;

use isotrain::{DeviceChoice, Launcher, ProcessGroup};
use isotrain_testkit::{launcher, mock_plugin, test_device};
use job::{Job, isotrain};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

fn plugin_flags() -> Vec<String> {
    Vec::from_iter(
        (test_device() == "mock").then(|| format!("--device-plugin={}", mock_plugin().display())),
    )
}

/// The name that gives each of `ranks` a device, or all the same one if there are too few.
fn device_for(ranks: usize) -> String {
    static COUNT: LazyLock<usize> = LazyLock::new(|| {
        let output = isotrain().arg("doctor").args(plugin_flags()).output().unwrap();
        String::from_utf8_lossy(&output.stdout).matches(&format!("; {}:", test_device())).count()
    });
    assert!(*COUNT > 0, "there is no {} device", test_device());
    test_device() + if ranks <= *COUNT { "" } else { ":0" }
}

/// Moves a job of so many ranks to the device.
fn on_device(ranks: usize, mut job: Job) -> Job {
    job.command.args(plugin_flags()).arg(format!("--device={}", device_for(ranks)));
    job
}

/// Even one rank gets a process of its own, since libtorch's generators and switches are global.
fn ranks(count: usize) -> Launcher {
    launcher(count).max_restarts(usize::from(count == 1))
}

fn launch(
    launcher: &Launcher,
    work: impl FnOnce(ProcessGroup, DeviceChoice) -> Outcome,
) -> Result<(), isotrain::Failure> {
    // Before any rank waits for another, since it may have to be compiled.
    let plugin = (test_device() == "mock").then(mock_plugin);
    isotrain::launch_with(launcher, |group| {
        plugin.iter().try_for_each(|path| isotrain::load_device_plugin(path))?;
        let each = DeviceChoice::new(&test_device())?;
        let is_shared = each.count() < Some(group.world_size());
        // Hosts that a test makes up have the same devices.
        let index = if is_shared { 0 } else { group.rank() };
        let by_host = group.host().hosts() == 1 && !is_shared;
        work(
            group,
            if by_host { each } else { DeviceChoice::new(&format!("{}:{index}", test_device()))? },
        )
    })
}
