//! Runs the membership against simulated processes, under seeded schedules of faults.

use std::collections::BTreeMap;

use proptest::prelude::*;

use super::{Event, Id, Membership, Order, Waiting};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Process {
    Starting,
    Training,
    /// A newcomer that has been let in, and is being given the state.
    Receiving,
    Waits(Waiting),
}

#[derive(Debug, Clone, Copy)]
enum Move {
    /// One of the processes does what it would do next.
    Advance(usize),
    Kill(usize),
    Resize(usize),
}

struct Job {
    membership: Membership,
    least: usize,
    processes: BTreeMap<Id, Process>,
    ranks: Vec<Id>,
    is_broken: bool,
    step: u64,
    /// The processes that the job should end up with, and the restarts that are left.
    expected: (usize, usize),
    has_given_up: bool,
}

impl Job {
    fn new(ranks: usize, least: usize, restarts: usize) -> Self {
        let mut membership = Membership::new(ranks, least, restarts);
        let ids = membership.start_again().unwrap();
        Self {
            membership,
            least,
            processes: ids.iter().map(|&id| (id, Process::Training)).collect(),
            ranks: ids,
            is_broken: false,
            step: 0,
            expected: (ranks, restarts),
            has_given_up: false,
        }
    }

    fn tell(&mut self, event: Event) {
        for order in self.membership.on(event) {
            match order {
                Order::Start(id) => assert!(self.processes.insert(id, Process::Starting).is_none()),
                Order::Stop(id) => {
                    let stopped = self.processes.remove(&id).unwrap();
                    assert!(!matches!(
                        stopped,
                        Process::Training | Process::Waits(Waiting::AfterLoss)
                    ));
                    assert_ne!(id, self.ranks[0], "rank 0 has the folder");
                }
                Order::MarkLost(rank) => {
                    assert!(!self.processes.contains_key(&self.ranks[rank]));
                    self.is_broken = true;
                }
                Order::Seat { ranks, newcomers, has_new_master } => {
                    self.seat(ranks, newcomers, has_new_master)
                }
                Order::GiveUp => self.has_given_up = true,
            }
        }
    }

    fn seat(&mut self, ranks: Vec<Id>, newcomers: usize, has_new_master: bool) {
        // The segment is about to be used anew, so no process may still be in a collective.
        let is_busy = |own: &Process| matches!(own, Process::Training | Process::Receiving);
        assert!(!self.processes.values().any(is_busy));
        assert!(ranks.len() - newcomers >= self.least);
        assert_eq!(has_new_master, ranks[0] != self.ranks[0]);
        assert!(newcomers == 0 || !(has_new_master || self.is_broken), "rank 0 has no snapshot");
        for (rank, id) in ranks.iter().enumerate() {
            let is_new = rank >= ranks.len() - newcomers;
            let next = if is_new { Process::Receiving } else { Process::Training };
            let Some(Process::Waits(why)) = self.processes.insert(*id, next) else {
                panic!("{id} did not wait")
            };
            assert_eq!(is_new, why == Waiting::Newcomer);
        }
        (self.ranks, self.is_broken) = (ranks, false);
    }

    fn advance(&mut self, id: Id) {
        let why = match self.processes[&id] {
            Process::Starting => Waiting::Newcomer,
            Process::Receiving if self.is_broken => Waiting::Newcomer,
            Process::Receiving => {
                self.processes.insert(id, Process::Training);
                return;
            }
            Process::Training if self.is_broken => Waiting::AfterLoss,
            Process::Training if self.processes.values().any(|own| *own == Process::Receiving) => {
                return;
            }
            Process::Training => {
                // The ranks agree on a pause, so once one waits, all will.
                let has_begun = self
                    .processes
                    .values()
                    .any(|own| *own == Process::Waits(Waiting::BetweenSteps));
                self.step += 1;
                if !has_begun && !self.membership.wants_a_pause() {
                    return;
                }
                Waiting::BetweenSteps
            }
            Process::Waits(_) => return,
        };
        self.processes.insert(id, Process::Waits(why));
        self.tell(Event::Waits(id, why));
    }

    fn play(&mut self, next: Move) {
        let ids = Vec::from_iter(self.processes.keys().copied());
        match next {
            Move::Advance(which) => self.advance(ids[which % ids.len()]),
            Move::Kill(which) => {
                let id = ids[which % ids.len()];
                self.processes.remove(&id);
                match &mut self.expected {
                    (wanted, _) if self.processes.len() >= *wanted => {}
                    (wanted, 0) => *wanted -= 1,
                    (_, restarts) => *restarts -= 1,
                }
                self.tell(Event::Died(id, self.step));
            }
            Move::Resize(more) => {
                self.expected.0 = self.least + more;
                self.tell(Event::Resize(self.least + more));
            }
        }
    }
}

fn moves() -> impl Strategy<Value = Vec<Move>> {
    let one = prop_oneof![
        24 => (0..64_usize).prop_map(Move::Advance),
        3 => (0..64_usize).prop_map(Move::Kill),
        1 => (0..6_usize).prop_map(Move::Resize),
    ];
    prop::collection::vec(one, 0..120)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 5000,
        rng_seed: proptest::test_runner::RngSeed::Fixed(0),
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_schedule_keeps_the_rules_and_settles_on_the_wanted_ranks(
        (least, more, restarts) in (1..3_usize, 0..6_usize, 0..12_usize),
        moves in moves(),
    ) {
        let mut job = Job::new(least + more, least, restarts);
        let calm = (0..400).map(Move::Advance);
        for next in moves.into_iter().chain(calm) {
            job.play(next);
            if job.has_given_up {
                let has_state = |own: &&Process| {
                    matches!(own, Process::Training | Process::Waits(Waiting::AfterLoss | Waiting::BetweenSteps))
                };
                let are_too_few = job.processes.values().filter(has_state).count() < least;
                prop_assert!(are_too_few || job.membership.repeated_losses().is_some_and(|(_, times)| times == 3));
                return Ok(());
            }
        }
        prop_assert!(job.processes.values().all(|own| *own == Process::Training));
        prop_assert_eq!((job.ranks.len(), job.processes.len()), (job.expected.0, job.expected.0));
    }
}

#[test]
fn losses_at_one_step_end_the_job_and_those_of_one_generation_count_once() {
    let mut membership = Membership::new(4, 1, 99);
    for generation in 1..=3 {
        let ranks = membership.start_again().unwrap();
        membership.on(Event::Died(ranks[0], 7));
        let orders = membership.on(Event::Died(ranks[1], 7));
        assert_eq!(orders == [Order::GiveUp], generation == 3);
    }
    assert_eq!((membership.start_again(), membership.repeated_losses()), (None, Some((7, 3))));
}

#[test]
fn a_job_starts_again_on_those_that_are_left_or_replaced() {
    let mut membership = Membership::new(3, 2, 1);
    for (step, left) in [(1, Some(3)), (2, Some(2)), (3, None)] {
        let ranks = membership.clone().start_again().unwrap();
        membership.start_again();
        membership.on(Event::Died(ranks[0], step));
        assert_eq!(membership.clone().start_again().map(|ranks| ranks.len()), left);
    }
}
