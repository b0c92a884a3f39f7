//! Turns SIGINT, SIGTERM, SIGUSR1 and SIGHUP into a request to stop, while some code is ready for one.
//!
//! At any other time, and on a second Ctrl-C, they end the process as they always do.

use std::io::{self, Read};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};

use crate::elastic::MAX_PROCESSES;
use crate::shm::Segment;

/// Tools that signal both a process and its group send two at once, which is not a second Ctrl-C.
const DUPLICATE_WITHIN: Duration = Duration::from_millis(100);

/// With the time that it takes to notice a lost host, this keeps a job's end within 15 seconds.
const LONGEST_KILL_DELAY: Duration = Duration::from_secs(3);

/// This process's index in [`GuardCounts`]. In a job that is not elastic, all processes share one.
static OWN_SLOT: AtomicUsize = AtomicUsize::new(0);

/// How many guards each process holds, so that those of a killed one can be forgotten.
#[repr(C)]
struct GuardCounts([AtomicU32; MAX_PROCESSES]);

impl GuardCounts {
    const fn none() -> Self {
        Self([const { AtomicU32::new(0) }; MAX_PROCESSES])
    }

    fn any(&self) -> bool {
        self.0.iter().any(|count| count.load(Relaxed) > 0)
    }

    fn take(&self) {
        self.0[OWN_SLOT.load(Relaxed)].fetch_add(1, Relaxed);
    }

    fn release(&self) {
        let own = &self.0[OWN_SLOT.load(Relaxed)];
        let _ = own.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1));
    }
}

/// Whether the job can stop in good order, and whether it has been asked to.
#[repr(C)]
pub(crate) struct StopState {
    listeners: GuardCounts,
    requested: AtomicBool,
    kill_delays: GuardCounts,
    /// True if a request makes only this host leave, which its launcher sees to.
    is_for_this_host: AtomicBool,
    /// True if the launcher itself wants the job to stop, in order to start other ranks.
    is_for_a_change: AtomicBool,
}

impl StopState {
    pub fn is_requested(&self) -> bool {
        self.requested.load(Relaxed)
    }

    pub fn set_requested(&self, is_requested: bool) {
        self.requested.store(is_requested, Relaxed);
    }

    /// Clears the guards of the process in this slot, which has ended.
    pub fn forget(&self, slot: usize) {
        [&self.listeners, &self.kill_delays].iter().for_each(|all| all.0[slot].store(0, Relaxed));
    }

    pub fn keep_requests_to_this_host(&self) {
        self.is_for_this_host.store(true, Relaxed);
    }

    /// Returns whether that is a new request, and one that some code is ready for.
    pub fn request_for_a_change(&self) -> bool {
        self.listeners.any() && !self.is_for_a_change.swap(true, Relaxed)
    }

    pub fn is_for_a_change(&self) -> bool {
        self.is_for_a_change.load(Relaxed)
    }

    fn stops_the_job(&self) -> bool {
        (self.is_requested() && !self.is_for_this_host.load(Relaxed)) || self.is_for_a_change()
    }
}

/// The job that this process launches or belongs to. Its processes share one state.
static JOB: Mutex<Option<Arc<Segment>>> = Mutex::new(None);
static ALONE: StopState = StopState {
    listeners: GuardCounts::none(),
    requested: AtomicBool::new(false),
    kill_delays: GuardCounts::none(),
    is_for_this_host: AtomicBool::new(false),
    is_for_a_change: AtomicBool::new(false),
};

static LEFT_TO_THE_PROGRAM: AtomicBool = AtomicBool::new(false);

fn with_state<R>(read: impl FnOnce(&StopState) -> R) -> R {
    let job = JOB.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    read(job.as_ref().map_or(&ALONE, |segment| segment.stop_state()))
}

pub(super) fn share_with(job: Option<&Arc<Segment>>) {
    *JOB.lock().unwrap_or_else(|poisoned| poisoned.into_inner()) = job.cloned();
}

pub(super) fn count_as(slot: usize) {
    OWN_SLOT.store(slot, Relaxed);
}

pub(super) fn listen() -> io::Result<()> {
    static STARTED: OnceLock<Result<(), io::ErrorKind>> = OnceLock::new();
    let start = || {
        let ((alarm, bell), latest) = (io::pipe()?, Arc::new(AtomicUsize::new(0)));
        // Under `nohup`, or if the program has a use for it, a hangup is no request to stop.
        let hangup = crate::os::has_default_action(SIGHUP).then_some(SIGHUP);
        for signal in [SIGINT, SIGTERM, SIGUSR1].into_iter().chain(hangup) {
            signal_hook::flag::register_usize(signal, Arc::clone(&latest), signal as usize)?;
            signal_hook::low_level::pipe::register(signal, bell.try_clone()?)?;
        }
        std::thread::Builder::new()
            .name("signals".into())
            .spawn(move || handle(alarm, &latest))
            .map(drop)
    };
    Ok((*STARTED.get_or_init(|| start().map_err(|error| error.kind())))?)
}

fn handle(mut alarm: io::PipeReader, latest: &AtomicUsize) {
    let mut first_interrupt = None;
    while alarm.read_exact(&mut [0]).is_ok() {
        let signal = latest.load(Relaxed) as i32;
        let insists = signal == SIGINT
            && first_interrupt.get_or_insert_with(Instant::now).elapsed() > DUPLICATE_WITHIN;
        if insists || with_state(|state| !state.listeners.any()) {
            let _ = signal_hook::low_level::emulate_default_handler(signal);
        }
        with_state(|state| state.set_requested(true));
    }
}

/// While this lives, SIGINT, SIGTERM, SIGUSR1 or SIGHUP to any of the job's processes asks it to stop.
///
/// The request stands for the rest of the process, so that a program with several runs starts no
/// further one. A second Ctrl-C still ends it at once.
#[derive(Debug)]
pub struct StopSignals(());

impl StopSignals {
    /// Starts to catch the signals.
    pub fn catch() -> io::Result<Self> {
        if !LEFT_TO_THE_PROGRAM.load(Relaxed) {
            listen()?;
        }
        with_state(|state| state.listeners.take());
        Ok(Self(()))
    }

    /// Keeps this process's handlers as they are, for an interpreter that has its own.
    ///
    /// Those then call [`set_received`](Self::set_received).
    pub fn leave_to_the_program() {
        LEFT_TO_THE_PROGRAM.store(true, Relaxed);
    }

    /// Asks the job to stop, or forgets a request that has been met.
    pub fn set_received(received: bool) {
        with_state(|state| state.set_requested(received));
    }

    /// [`received`](Self::received), for code that only waits while another part catches them.
    pub fn is_pending() -> bool {
        with_state(StopState::stops_the_job)
    }

    /// Whether one has come. Ranks may see it at different steps, and must agree before they act.
    pub fn received(&self) -> bool {
        Self::is_pending()
    }
}

impl Drop for StopSignals {
    fn drop(&mut self) {
        with_state(|state| state.listeners.release());
    }
}

/// While this lives, a failure of the job ends this host's ranks up to 3 seconds later.
///
/// It is for work that should not be cut short, such as writing a checkpoint.
#[derive(Debug)]
pub struct KillDelayGuard(());

impl KillDelayGuard {
    /// Starts to delay the kill.
    pub fn begin() -> Self {
        with_state(|state| state.kill_delays.take());
        Self(())
    }

    /// Returns once all guards are dropped, or their time is up, or `is_worth_it` returns false.
    pub(crate) fn wait(mut is_worth_it: impl FnMut() -> bool) {
        let began = Instant::now();
        while with_state(|state| state.kill_delays.any())
            && began.elapsed() < LONGEST_KILL_DELAY
            && is_worth_it()
        {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

impl Drop for KillDelayGuard {
    fn drop(&mut self) {
        with_state(|state| state.kill_delays.release());
    }
}
