//! Each rank's thread that listens to the control server, and ends the process if the job fails.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use super::Place;
use super::channel::{ControlChannel, ControlMessage, describe_loss, is_closed};
use super::topology::Topology;
use crate::activity::Activity;
use crate::notice::{self, WarningBackoff};
use crate::shm::Segment;
use crate::{Failure, KillDelayGuard};

const TICK: Duration = Duration::from_millis(50);
const ASK_EVERY: Duration = Duration::from_secs(1);
/// After this long without an answer, rank 0 is taken to be stopped.
const SERVER_ANSWERS_WITHIN: Duration = Duration::from_secs(3);
/// Launchers kill all ranks when the first exits, so the one that prints must have a head start.
const HEAD_START: Duration = Duration::from_millis(300);

/// The segment of isotrain's own launcher, if that started this process.
#[derive(Clone)]
pub(super) struct Exit(pub Option<Arc<Segment>>);

impl Exit {
    pub fn now(&self, cause: &Failure, speaks: bool) -> ! {
        match &self.0 {
            Some(supervisor) => drop(supervisor.first_cause().offer(cause)),
            None if speaks => notice::last_words(cause),
            None => std::thread::sleep(HEAD_START),
        }
        KillDelayGuard::wait(|| true);
        // `exit` would run C++ destructors under the threads that are still computing.
        signal_hook::low_level::exit(cause.exit_code().into())
    }
}

pub(super) struct Watch {
    activity: Arc<Activity>,
    segment: Arc<Segment>,
    finished: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl Watch {
    /// A cause in `segment` becomes the job's, unless another reaches the control server first.
    pub fn start(
        channel: ControlChannel,
        place: &Place,
        topology: Topology,
        segment: &Arc<Segment>,
        exit: Exit,
    ) -> io::Result<Self> {
        let (activity, finished) = (Arc::<Activity>::default(), Arc::<AtomicBool>::default());
        let watcher = Watcher {
            channel,
            place: place.clone(),
            topology,
            segment: Arc::clone(segment),
            activity: Arc::clone(&activity),
            exit,
            late: Vec::new(),
            unanswered: None,
        };
        let seen = Arc::clone(&finished);
        let thread =
            std::thread::Builder::new().name("watch".into()).spawn(move || watcher.run(&seen))?;
        Ok(Self { activity, segment: Arc::clone(segment), finished, thread })
    }

    pub fn activity(&self) -> Arc<Activity> {
        Arc::clone(&self.activity)
    }

    /// Returns once all ranks have called it.
    pub fn finish(self) {
        self.finished.store(true, Ordering::Release);
        let _ = self.thread.join();
    }

    pub fn fail(self, cause: &Failure) -> ! {
        self.segment.first_cause().offer(cause);
        // The thread ends the process, once the control server has said which cause came first.
        let _ = self.thread.join();
        Exit(None).now(cause, true)
    }
}

struct Watcher {
    channel: ControlChannel,
    place: Place,
    topology: Topology,
    segment: Arc<Segment>,
    activity: Arc<Activity>,
    exit: Exit,
    /// The control server's last answer, and for how long it has owed one.
    late: Vec<usize>,
    unanswered: Option<Duration>,
}

impl Watcher {
    fn run(mut self, finished: &AtomicBool) {
        // Counting ticks, not the clock, keeps a suspended and resumed job from timing out.
        let (mut seen, mut waited, mut backoff) = (None, Duration::ZERO, WarningBackoff::default());
        let mut said_done = false;
        loop {
            match self.receive(TICK) {
                Some(ControlMessage::Done) => return,
                Some(ControlMessage::Late(late)) => (self.late, self.unanswered) = (late, None),
                _ => self.unanswered = self.unanswered.map(|owed| owed + TICK),
            }
            if let Some(cause) = self.segment.first_cause().get() {
                self.report(cause, Vec::new());
            }
            if !said_done && finished.load(Ordering::Acquire) {
                said_done = true;
                self.send(&ControlMessage::Done);
            }
            let current = self.activity.current();
            if (current.is_some() || said_done) && current == seen {
                waited += TICK;
                self.keep_waiting(waited, &mut backoff);
            } else {
                (seen, waited, backoff) = (current, Duration::ZERO, WarningBackoff::default());
            }
        }
    }

    fn keep_waiting(&mut self, waited: Duration, backoff: &mut WarningBackoff) {
        if self.unanswered.is_none() && waited.as_millis().is_multiple_of(ASK_EVERY.as_millis()) {
            self.unanswered = Some(Duration::ZERO);
            self.send(&ControlMessage::Waiting);
        }
        // By then, every rank that waits has said so, and a stopped rank 0 has shown itself.
        let limit = self.place.timeout;
        let is_over = waited >= limit.max(2 * SERVER_ANSWERS_WITHIN);
        if !is_over && !backoff.is_due(waited) {
            return;
        }
        let server_is_stopped = self.unanswered.is_some_and(|owed| owed >= SERVER_ANSWERS_WITHIN);
        let late = if server_is_stopped { vec![0] } else { self.late.clone() };
        let (who, call) = (self.topology.name(&late), self.activity.call());
        match (is_over, late.is_empty()) {
            (true, true) => {
                let cause = format!(
                    "all ranks are in {call}, and it did not finish within {limit:?}: a link between two hosts is too slow"
                );
                self.report(Failure::death(cause), late)
            }
            (true, false) => self.report(Failure::new(notice::stuck(&who, call, limit)), late),
            (false, false) if self.speaks(&late) => {
                notice::warn(notice::waiting(&who, call, waited))
            }
            (false, _) => {}
        }
    }

    /// Whether this is the first rank of its host that can print.
    fn speaks(&self, silent: &[usize]) -> bool {
        let rank = self.place.rank;
        let own = self.topology.hosts().into_iter().find(|ranks| ranks.contains(&rank));
        own.into_iter()
            .flatten()
            .find(|other| !silent.contains(other))
            .is_none_or(|first| first == rank)
    }

    fn end(&self, cause: &Failure, silent: &[usize]) -> ! {
        self.exit.now(cause, self.speaks(silent))
    }

    fn report(&mut self, cause: Failure, mut silent: Vec<usize>) -> ! {
        self.send(&ControlMessage::Failed { cause: cause.clone(), silent: silent.clone() });
        for _ in 0..SERVER_ANSWERS_WITHIN.as_millis() / TICK.as_millis() {
            // A stopped rank 0 that others have just killed is no new cause.
            match self.channel.receive(TICK) {
                Ok(Some(ControlMessage::Failed { cause, silent })) => self.end(&cause, &silent),
                Ok(_) => {}
                // A link monitor has only been the first to see that rank 0's host is out of reach.
                Err(error) if cause.is_death() && !is_closed(&error) => {
                    self.end(&describe_loss(&self.topology.name(&[0]), &error), &[0])
                }
                Err(_) => break,
            }
        }
        silent.push(0);
        self.end(&cause, &silent)
    }

    /// Ignores errors: reading a broken channel reports them, after any last message.
    fn send(&mut self, message: &ControlMessage) {
        let _ = self.channel.send(message);
    }

    fn receive(&mut self, time: Duration) -> Option<ControlMessage> {
        match self.channel.receive(time) {
            Ok(Some(ControlMessage::Failed { cause, silent })) => self.end(&cause, &silent),
            Ok(message) => message,
            Err(error) => self.end(&describe_loss(&self.topology.name(&[0]), &error), &[0]),
        }
    }
}
