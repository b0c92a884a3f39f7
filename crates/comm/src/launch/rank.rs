//! The life of a rank: join, work, report, exit.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::{self, Write};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Once};
use std::time::Duration;

use rustix::process::{Signal, getpid, kill_process, set_parent_process_death_signal};

use super::Failure;
use super::ticket::Ticket;
use crate::Group;
use crate::shm::{Segment, SharedMemory};

pub(super) fn serve(
    ticket: Ticket,
    timeout: Duration,
    work: impl FnOnce(Group) -> Result<(), Failure>,
) -> ! {
    let (segment, group) = join(ticket, timeout).unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "error: rank {} cannot join its job: {error}", ticket.rank);
        std::process::exit(1)
    });
    let outcome = catch_panic(|| work(group)).flatten();
    let _ = io::stdout().flush();
    match outcome {
        Ok(()) => {
            segment.seats()[ticket.rank].left.store(true, Ordering::Release);
            std::process::exit(0)
        }
        Err(failure) => {
            segment.first_cause().offer(&failure.on_rank(ticket.rank));
            std::process::exit(1)
        }
    }
}

fn join(ticket: Ticket, timeout: Duration) -> io::Result<(Arc<Segment>, Group)> {
    let [segment, lifeline] = ticket.redeem()?;
    let segment = Arc::new(Segment::open(segment, ticket.world_size)?);
    super::signals::share_with(Some(&segment));
    let watched = Arc::clone(&segment);
    std::thread::Builder::new()
        .name("lifeline".into())
        .spawn(move || die_with_launcher(lifeline.into(), &watched, ticket.launcher))?;
    // From here that thread ends the rank, and says why. A stopped rank must be woken to do so.
    set_parent_process_death_signal(Some(Signal::CONT))?;
    let transport = SharedMemory::new(Arc::clone(&segment), ticket.rank, timeout);
    let group = Group::new(ticket.rank, ticket.world_size, Box::new(transport));
    Ok((segment, group.map_err(io::Error::other)?))
}

fn die_with_launcher(mut lifeline: File, segment: &Segment, launcher: u32) {
    // Nothing is ever written, so this returns when the launcher's end closes.
    let _ = io::copy(&mut lifeline, &mut io::sink());
    let failure =
        Failure::new(format!("the launcher (process {launcher}) was killed, so the ranks stop"));
    if segment.first_cause().offer(&failure) {
        // Not through `stderr()`, whose lock the working thread may hold.
        let _ = rustix::io::write(io::stderr(), format!("error: {failure}\n").as_bytes());
    }
    // `exit` would run C++ destructors under the thread that is still computing.
    let _ = kill_process(getpid(), Signal::KILL);
}

thread_local! {
    static CATCHING: Cell<bool> = const { Cell::new(false) };
    static LAST_PANIC: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Turns a panic of this thread into a failure, unprinted, so that a job gives one message.
pub fn catch_panic<R>(work: impl FnOnce() -> R) -> Result<R, Failure> {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let print = panic::take_hook();
        panic::set_hook(Box::new(move |info| match CATCHING.get() && cfg!(panic = "unwind") {
            true => LAST_PANIC.set(Some(describe(info))),
            false => print(info),
        }));
    });
    let was_catching = CATCHING.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    CATCHING.set(was_catching);
    outcome.map_err(|_| Failure::new(LAST_PANIC.take().unwrap_or("panicked".into())))
}

fn describe(info: &panic::PanicHookInfo) -> String {
    let place = info.location().map(|place| format!(" at {place}")).unwrap_or_default();
    let message = format!("panicked{place}: {}", info.payload_as_str().unwrap_or("(no message)"));
    match Backtrace::capture() {
        trace if trace.status() == BacktraceStatus::Captured => format!("{message}\n{trace}"),
        _ => message,
    }
}
