//! The launcher's side of a job that goes on without a rank: it carries out the membership's orders.

use std::collections::BTreeMap;
use std::io::{self, PipeReader};
use std::os::fd::AsRawFd;
use std::process::{Child, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::supervisor::{describe_death, start, take_relaunch};
use super::ticket::{ElasticPlace, Ticket};
use super::{Failure, Launcher, Reprieve, signals};
use crate::elastic::{
    CANNOT_JOIN, Event, Id, MOST_GROWN, Membership, Order, POSTS, ResizeRequests, Seating,
};
use crate::net::Place;
use crate::notice;
use crate::shm::Segment;
use crate::wording::count;

const LOOK_EVERY: Duration = Duration::from_millis(10);
/// Another library's collective may report a rank's death before the kernel does.
const DEATH_SHOWS_WITHIN: Duration = Duration::from_millis(100);

pub(super) fn supervise(launcher: &Launcher, least: usize) -> Result<(), Failure> {
    let mut membership = Membership::new(launcher.nproc, least, launcher.max_restarts);
    let (mut launcher, mut ranks) = (launcher.clone(), membership.start_again());
    let cannot_start = |error| Failure::new(format!("cannot start the ranks: {error}"));
    while let Some(ids) = ranks {
        launcher.nproc = ids.len();
        let segment = Arc::new(Segment::create(ids.len().max(MOST_GROWN)).map_err(cannot_start)?);
        signals::share_with(Some(&segment));
        let first = launcher.first_place()?;
        let outcome =
            Job::start(&launcher, &segment, &mut membership, first, &ids).and_then(Job::watch);
        signals::share_with(None);
        ranks = membership.start_again();
        if take_relaunch(&segment, &mut launcher) && ranks.is_some() {
            continue;
        }
        let loss = match outcome.map_err(cannot_start)? {
            Err(loss) if loss.is_death() && !segment.stop_state().is_requested() => loss,
            outcome => return outcome,
        };
        let Some(ids) = &ranks else { return Err(last_words(&loss, &membership, least)) };
        let processes = processes(ids.len());
        notice::warn(format!("{loss}\nstarting {processes} again, from the last checkpoint"));
    }
    Ok(())
}

fn processes(number: usize) -> String {
    format!("{number} process{}", if number == 1 { "" } else { "es" })
}

fn last_words(loss: &Failure, membership: &Membership, least: usize) -> Failure {
    let loss = loss.to_string();
    Failure::new(match membership.repeated_losses() {
        Some((step, times)) => format!(
            "ranks have died {times} times at step {}, so the cause is in the job, such as a batch that needs too much memory: {loss}",
            step + 1
        ),
        None => format!("too few are left for --min-nproc {least}: {loss}"),
    })
}

/// It does not outlive this value.
struct Process {
    child: Child,
    post: usize,
}

impl Drop for Process {
    fn drop(&mut self) {
        // Errors mean that the process is gone already.
        let _ = (self.child.kill(), self.child.wait());
    }
}

/// The processes from one start of all ranks until the next.
struct Job<'a> {
    launcher: &'a Launcher,
    segment: &'a Segment,
    membership: &'a mut Membership,
    processes: BTreeMap<Id, Process>,
    lifeline: (PipeReader, io::PipeWriter),
    own_port: Option<u16>,
    is_networked: bool,
    generation: u64,
    /// The last death of a rank, in words.
    loss: String,
    requests: ResizeRequests,
}

/// What ends the watch over a [`Job`], if anything has.
type End = Option<Result<(), Failure>>;

impl<'a> Job<'a> {
    /// With a `first` place, the ranks meet through a network library, and form one generation only.
    fn start(
        launcher: &'a Launcher,
        segment: &'a Segment,
        membership: &'a mut Membership,
        first: Option<Place>,
        ids: &[Id],
    ) -> io::Result<Self> {
        signals::listen()?;
        let mut job = Self {
            launcher,
            segment,
            membership,
            processes: BTreeMap::new(),
            lifeline: io::pipe()?,
            own_port: launcher.program.as_ref().map(|_| super::free_port()).transpose()?,
            is_networked: first.is_some(),
            generation: 0,
            loss: String::new(),
            requests: ResizeRequests::default(),
        };
        for (rank, &id) in ids.iter().enumerate() {
            job.spawn(id, Some(rank), first.clone().map(|first| Place { rank, ..first }))?;
        }
        Ok(job)
    }

    /// A newcomer has no `rank`. It sets itself up as the last of the first generation did.
    fn spawn(&mut self, id: Id, rank: Option<usize>, place: Option<Place>) -> io::Result<()> {
        let is_free = |post: &usize| self.processes.values().all(|own| own.post != *post);
        let post =
            (0..POSTS).find(is_free).ok_or_else(|| io::Error::other("there are too many"))?;
        self.segment.board().posts[post].clear();
        let world_size = self.launcher.nproc.max(if rank.is_some() { 1 } else { 2 });
        let ticket = Ticket {
            launcher: std::process::id(),
            rank: rank.unwrap_or(world_size - 1),
            world_size,
            segment: self.segment.file().as_raw_fd(),
            lifeline: self.lifeline.0.as_raw_fd(),
            backend: self.launcher.backend,
            timeout: self.launcher.timeout,
            elastic: Some(ElasticPlace {
                seats: self.segment.seats().len(),
                post,
                is_newcomer: rank.is_none(),
            }),
        };
        let child = start(self.launcher, ticket, place, self.own_port)?;
        self.processes.insert(id, Process { child, post });
        Ok(())
    }

    fn watch(mut self) -> io::Result<Result<(), Failure>> {
        let outcome = loop {
            match self.look()? {
                Some(outcome) => break outcome,
                None => std::thread::sleep(LOOK_EVERY),
            }
        };
        let writer = self.membership.survivors().first().and_then(|id| self.processes.get_mut(id));
        if let Some(Process { child, .. }) = writer {
            Reprieve::wait(|| matches!(child.try_wait(), Ok(None)));
        }
        // All at once, so that none sees another's end.
        self.processes.values_mut().for_each(|own| drop(own.child.kill()));
        Ok(outcome)
    }

    fn look(&mut self) -> io::Result<End> {
        if self.segment.first_cause().get().is_some() {
            std::thread::sleep(DEATH_SHOWS_WITHIN);
        }
        let mut exits = Vec::new();
        for (&id, process) in &mut self.processes {
            exits.extend(process.child.try_wait()?.map(|status| (id, status)));
        }
        // Read after the statuses, since a rank writes its cause before it exits.
        let cause = self.segment.first_cause().get();
        let has_ended = cause.is_some() || self.segment.relaunch().get().is_some();
        let mut end = None;
        for (id, status) in
            exits.into_iter().filter(|(_, status)| !has_ended || status.code().is_none())
        {
            end = self.on_exit(id, status)?.or(end);
        }
        match cause {
            Some(why) if why.is_death() && !self.loss.is_empty() => {
                return Ok(Some(Err(Failure::death(format!("{why}, and {}", self.loss)))));
            }
            // The survivors' errors are its consequences.
            Some(_) if self.membership.has_loss() => return Ok(self.give_up()),
            // No death has been counted, so starting again might never end.
            Some(cause) if cause.is_death() && self.is_networked => {
                return Ok(Some(Err(Failure::new(cause.to_string()))));
            }
            Some(cause) => return Ok(Some(Err(cause))),
            None if has_ended => {
                return Ok(Some(Err(Failure::new("stopped before the first step"))));
            }
            None if end.is_some() => return Ok(end),
            None => {}
        }
        if !self.membership.survivors().iter().any(|id| self.processes.contains_key(id)) {
            return Ok(if self.membership.has_loss() { self.give_up() } else { Some(Ok(())) });
        }
        let posts = &self.segment.board().posts;
        let waits =
            |(&id, own): (&Id, &Process)| Some(Event::Waits(id, posts[own.post].take_waiting()?));
        let events = Vec::from_iter(self.processes.iter().filter_map(waits));
        for event in events.into_iter().chain(self.next_resize()) {
            if let Some(end) = self.tell(event)? {
                return Ok(Some(end));
            }
        }
        self.answer_resize();
        Ok(None)
    }

    fn give_up(&self) -> End {
        Some(Err(Failure::death(self.loss.clone())))
    }

    fn on_exit(&mut self, id: Id, status: ExitStatus) -> io::Result<End> {
        let Some(process) = self.processes.remove(&id) else { return Ok(None) };
        let (board, rank) = (self.segment.board(), self.membership.rank_of(id));
        let has_left = board.posts[process.post].has_left.load(SeqCst);
        let who = rank.map_or("a process that was to join".into(), |rank| format!("rank {rank}"));
        let death = describe_death(&who, status);
        match (rank, status.code()) {
            (Some(rank), Some(0)) => {
                self.segment.seats()[rank].left.store(true, SeqCst);
                return Ok(None);
            }
            (Some(_), Some(_)) if has_left => return Ok(Some(Err(Failure::new(death)))),
            (Some(_), _) => self.loss = death,
            (None, Some(CANNOT_JOIN)) => {}
            (None, _) => notice::warn(death),
        }
        let has_failed = status.code().is_some_and(|code| rank.is_none() || code == CANNOT_JOIN);
        let is_live = board.shards.load(SeqCst) > 0;
        let event = if has_failed {
            Event::CannotJoin(id)
        } else {
            Event::Died(id, board.step.load(SeqCst))
        };
        if rank.is_some() && !is_live {
            self.membership.on(event);
            return Ok(self.give_up());
        }
        self.tell(event)
    }

    fn tell(&mut self, event: Event) -> io::Result<End> {
        let had_loss = self.membership.has_loss() || matches!(event, Event::Died(..));
        let (orders, board) = (self.membership.on(event), self.segment.board());
        // Before any rank goes on, which would otherwise pause again.
        board.wants_a_pause.store(self.membership.wants_a_pause(), SeqCst);
        for order in orders {
            match order {
                Order::Start(_) if self.segment.stop_state().is_requested() => {}
                Order::Start(id) => self.spawn(id, None, None)?,
                Order::Stop(id) => drop(self.processes.remove(&id)),
                Order::MarkLost(rank) => self.segment.mark_lost(rank),
                Order::Seat { ranks, newcomers, has_new_master } => {
                    self.seat(&ranks, newcomers, has_new_master);
                    let (now, step) = (processes(ranks.len()), board.step.load(SeqCst));
                    if had_loss {
                        let loss = self.loss.lines().next().unwrap_or_default();
                        notice::warn(format!("{loss}: going on after step {step}, on {now}"));
                    } else {
                        notice::info(&format!("going on after step {step}, on {now}"));
                    }
                }
                Order::GiveUp => return Ok(self.give_up()),
            }
        }
        Ok(None)
    }

    fn seat(&mut self, ranks: &[Id], newcomers: usize, has_new_master: bool) {
        self.generation += 1;
        self.segment.clear_seats();
        let (generation, world_size) = (self.generation, ranks.len());
        for (rank, id) in ranks.iter().enumerate() {
            let post = &self.segment.board().posts[self.processes[id].post];
            post.answer(Seating { generation, rank, world_size, newcomers, has_new_master });
        }
    }

    fn next_resize(&mut self) -> Option<Event> {
        let board = self.segment.board();
        let shards = Some(board.shards.load(SeqCst)).filter(|&shards| shards > 0)?;
        let ranks = self.requests.next(board.folder.each_ref().map(|word| word.load(SeqCst)))?;
        let (least, seats) = (self.launcher.min_nproc.unwrap_or(1), self.segment.seats().len());
        let problem = match ranks {
            _ if ranks < least => format!("the job was started with --min-nproc {least}"),
            _ if ranks > shards => {
                format!("the job has {}, and every process needs one", count(shards, "shard"))
            }
            _ if ranks > seats => format!("the job can grow to {seats} processes at most"),
            _ => return Some(Event::Resize(ranks)),
        };
        self.requests.answer(&problem);
        None
    }

    fn answer_resize(&mut self) {
        match self.requests.asked() {
            Some(ranks) if ranks != self.membership.wanted() => {
                self.requests
                    .answer("a process has died or could not join: the job's messages say why");
            }
            Some(ranks) if ranks == self.membership.survivors().len() => self.requests.answer(""),
            _ => {}
        }
    }
}
