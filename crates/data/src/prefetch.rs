//! Threads that load batches ahead of their use.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::fetch::{Fetch, Fetched};
use crate::{Error, Result, SampleKey};

type Job<B> = (Vec<SampleKey>, SyncSender<Result<Fetched<B>>>);

/// A batch that has been asked for.
pub(crate) enum Pending<B> {
    Queued(Receiver<Result<Fetched<B>>>),
    /// There are no threads, so whoever waits for it loads it.
    Deferred(Vec<SampleKey>),
}

pub(crate) struct Workers<B> {
    shared: Arc<Shared<B>>,
    jobs: Option<Sender<Job<B>>>,
    threads: Vec<JoinHandle<()>>,
}

struct Shared<B> {
    fetcher: Arc<dyn Fetch<B>>,
    jobs: Mutex<Receiver<Job<B>>>,
    cancelled: AtomicBool,
}

impl<B: Send + 'static> Workers<B> {
    /// Starts as many of `count` threads as the system allows. Their number changes no result.
    pub fn start(fetcher: Arc<dyn Fetch<B>>, count: usize) -> Self {
        let (sender, jobs) = channel();
        let shared = Arc::new(Shared { fetcher, jobs: jobs.into(), cancelled: false.into() });
        let spawn = |_| {
            let shared = Arc::clone(&shared);
            thread::Builder::new().name("loader".into()).spawn(move || shared.work()).ok()
        };
        let threads: Vec<_> = (0..count).map_while(spawn).collect();
        Self { jobs: (!threads.is_empty()).then_some(sender), shared, threads }
    }

    pub fn request(&self, samples: Vec<SampleKey>) -> Pending<B> {
        self.shared.fetcher.expect(&samples);
        let Some(jobs) = &self.jobs else { return Pending::Deferred(samples) };
        let (reply, result) = sync_channel(1);
        // Cannot fail, since `shared` holds the other end.
        let _ = jobs.send((samples, reply));
        Pending::Queued(result)
    }

    pub fn wait(&self, pending: Pending<B>) -> Result<Fetched<B>> {
        match pending {
            Pending::Queued(result) => {
                result.recv().map_err(|_| Error::other("a loader thread ended"))?
            }
            Pending::Deferred(samples) => self.shared.fetcher.fetch(&samples),
        }
    }
}

impl<B: Send + 'static> Shared<B> {
    fn work(&self) {
        while let Some((samples, reply)) = self.jobs.lock().ok().and_then(|jobs| jobs.recv().ok()) {
            if self.cancelled.load(Ordering::Relaxed) {
                return;
            }
            // Fails only if nobody wants the batch any more.
            let _ = reply.send(self.fetcher.fetch(&samples));
        }
    }
}

impl<B> Drop for Workers<B> {
    fn drop(&mut self) {
        self.shared.cancelled.store(true, Ordering::Relaxed);
        self.jobs = None;
        // An error must reach the launcher at once, however slow the batch in hand.
        let deadline = Instant::now() + Duration::from_millis(300);
        while !self.threads.iter().all(JoinHandle::is_finished) && Instant::now() < deadline {
            thread::sleep(Duration::from_micros(200));
        }
    }
}
