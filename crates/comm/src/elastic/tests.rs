//! Runs the membership against simulated processes, under seeded schedules of faults.

use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;

use super::{Event, Host, Id, MASTER, Membership, Minimum, Order, RunPosition, Waiting};

const HOSTS: usize = 3;

fn after(step: u64, val_batches: u64) -> RunPosition {
    RunPosition { step, val_batches }
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Process {
    Starting,
    Training,
    /// A newcomer that has been let in, and is being given the state.
    Receiving,
    /// A loss has reached it, and it has asked what counts. It has the run's state, or not.
    Asking(bool),
    Waits(Waiting),
}

#[derive(Debug, Clone, Copy)]
enum Move {
    /// One of the processes does what it would do next.
    Advance(usize),
    Kill(usize),
    Resize(Host, usize),
    Stop(Host),
    Cut(Host),
}

struct Job {
    membership: Membership,
    minimum: Minimum,
    processes: BTreeMap<Id, Process>,
    ranks: Vec<Id>,
    is_broken: bool,
    /// The results that each asking process has said it has, and the answer.
    asked: BTreeMap<Id, u64>,
    confirmed: Option<u64>,
    step: u64,
    /// The processes that each host should end up with.
    expected: [usize; HOSTS],
    restarts: usize,
    has_given_up: bool,
    has_stopped: bool,
}

fn is_enough(minimum: Minimum, processes: impl IntoIterator<Item = Id>) -> bool {
    let hosts = Vec::from_iter(processes.into_iter().map(|id| id.host));
    hosts.len() >= minimum.ranks
        && hosts.contains(&MASTER)
        && BTreeSet::from_iter(&hosts).len() >= minimum.hosts
}

impl Job {
    fn new(hosts: usize, nproc: usize, minimum: Minimum, restarts: usize) -> Self {
        let mut membership = Membership::new(nproc, minimum, restarts);
        (1..hosts).for_each(|host| membership.expect(host, nproc));
        let ids = membership.start_again().unwrap();
        Self {
            membership,
            minimum,
            processes: ids.iter().map(|&id| (id, Process::Training)).collect(),
            ranks: ids,
            is_broken: false,
            asked: BTreeMap::new(),
            confirmed: None,
            step: 0,
            expected: std::array::from_fn(|host| if host < hosts { nproc } else { 0 }),
            restarts,
            has_given_up: false,
            has_stopped: false,
        }
    }

    fn on_host(&self, host: Host) -> usize {
        self.processes.keys().filter(|id| id.host == host).count()
    }

    fn is_anyone_busy(&self) -> bool {
        self.processes.values().any(|own| matches!(own, Process::Training | Process::Receiving))
    }

    fn tell(&mut self, event: Event) {
        for order in self.membership.on(event) {
            match order {
                Order::Start(id) => assert!(self.processes.insert(id, Process::Starting).is_none()),
                Order::Stop(id) => {
                    use Waiting::{BetweenSteps, Newcomer};
                    let stopped = self.processes.remove(&id).unwrap();
                    assert!(matches!(
                        stopped,
                        Process::Starting | Process::Waits(BetweenSteps | Newcomer)
                    ));
                    assert_ne!(id, self.ranks[0], "rank 0 has the folder");
                }
                Order::MarkLost(rank) => {
                    assert!(!self.processes.contains_key(&self.ranks[rank]));
                    self.is_broken = true;
                }
                Order::Confirm(collectives) => {
                    self.asked.retain(|id, _| self.processes.contains_key(id));
                    assert!(!self.is_anyone_busy(), "it may yet turn out to lack a result");
                    assert_eq!(Some(&collectives), self.asked.values().min());
                    assert_eq!(self.confirmed.replace(collectives), None);
                }
                Order::AssignRanks { ranks, newcomers, has_new_master } => {
                    self.assign_ranks(ranks, newcomers, has_new_master)
                }
                Order::Dismiss => panic!("no rank has finished"),
                Order::SaveAndStop => self.has_stopped = true,
                Order::GiveUp => self.has_given_up = true,
            }
        }
    }

    fn assign_ranks(&mut self, ranks: Vec<Id>, newcomers: usize, has_new_master: bool) {
        // The segment is about to be used anew, so no process may still be in a collective.
        assert!(!self.is_anyone_busy());
        assert!(is_enough(self.minimum, ranks[..ranks.len() - newcomers].iter().copied()));
        assert_eq!(ranks[0].host, MASTER, "only that host has the folder");
        assert_eq!(has_new_master, ranks[0] != self.ranks[0]);
        assert!(newcomers == 0 || !(has_new_master || self.is_broken), "rank 0 has no snapshot");
        for (rank, id) in ranks.iter().enumerate() {
            let is_new = rank >= ranks.len() - newcomers;
            let next = if is_new { Process::Receiving } else { Process::Training };
            let Some(Process::Waits(why)) = self.processes.insert(*id, next) else {
                panic!("{id:?} did not wait")
            };
            assert_eq!(is_new, why == Waiting::Newcomer);
        }
        (self.ranks, self.is_broken, self.asked, self.confirmed) =
            (ranks, false, BTreeMap::new(), None);
    }

    fn advance(&mut self, id: Id, draw: u64) {
        let has = |wanted| self.processes.values().any(|own| *own == wanted);
        let why = match self.processes[&id] {
            own @ (Process::Training | Process::Receiving) if self.is_broken => {
                self.processes.insert(id, Process::Asking(own == Process::Training));
                self.asked.insert(id, self.step + draw % 2);
                return self.tell(Event::Interrupted(id, self.asked[&id]));
            }
            Process::Asking(_) if self.confirmed.is_none() => return,
            Process::Asking(true) => Waiting::AfterLoss,
            Process::Starting | Process::Asking(false) => Waiting::Newcomer,
            Process::Receiving => {
                self.processes.insert(id, Process::Training);
                return;
            }
            Process::Training if has(Process::Receiving) => return,
            Process::Training => {
                // The ranks agree on a pause, so once one waits, all will.
                let has_begun = has(Process::Waits(Waiting::BetweenSteps));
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
            Move::Advance(which) => {
                self.advance(ids[which % ids.len()], (which / ids.len()) as u64)
            }
            Move::Kill(which) => {
                let id = ids[which % ids.len()];
                self.processes.remove(&id);
                match self.restarts {
                    _ if self.on_host(id.host) >= self.expected[id.host] => {}
                    0 => self.expected[id.host] -= 1,
                    _ => self.restarts -= 1,
                }
                self.tell(Event::Died(id, after(self.step, 0)));
                // A late word of the dead changes nothing.
                self.tell(Event::Waits(id, Waiting::Newcomer));
            }
            Move::Resize(host, more) => {
                self.expected[host] = self.minimum.ranks + more;
                self.tell(Event::Resize(host, self.expected[host]));
            }
            Move::Stop(host) => {
                self.expected[host] = 0;
                self.tell(Event::Leaves(host));
            }
            Move::Cut(host) => {
                self.expected[host] = 0;
                self.processes.retain(|id, _| id.host != host);
                self.tell(Event::HostLost(host));
            }
        }
    }

    /// The processes that have the run's state, on the hosts that are to stay.
    fn staying(&self) -> impl Iterator<Item = Id> {
        use Waiting::{AfterLoss, BetweenSteps};
        let has_state = |own| {
            matches!(
                own,
                Process::Training
                    | Process::Asking(true)
                    | Process::Waits(AfterLoss | BetweenSteps)
            )
        };
        let all = self
            .processes
            .iter()
            .filter(move |(id, own)| has_state(**own) && self.expected[id.host] > 0);
        all.map(|(&id, _)| id)
    }
}

fn moves() -> impl Strategy<Value = Vec<Move>> {
    let one = prop_oneof![
        60 => (0..640_usize).prop_map(Move::Advance),
        4 => (0..64_usize).prop_map(Move::Kill),
        2 => (0..HOSTS, 0..4_usize).prop_map(|(host, more)| Move::Resize(host, more)),
        1 => (1..HOSTS).prop_map(Move::Stop),
        1 => (1..HOSTS).prop_map(Move::Cut),
    ];
    prop::collection::vec(one, 0..200)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 5000,
        rng_seed: proptest::test_runner::RngSeed::Fixed(0),
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_schedule_keeps_the_rules_and_settles_on_the_wanted_ranks(
        (ranks, more, restarts) in (1..3_usize, 0..4_usize, 0..12_usize),
        (hosts, more_hosts) in (1..3_usize, 0..2_usize),
        moves in moves(),
    ) {
        let minimum = Minimum { ranks, hosts };
        let mut job = Job::new(hosts + more_hosts, ranks + more, minimum, restarts);
        let calm = (0..400).map(Move::Advance);
        for next in moves.into_iter().chain(calm) {
            job.play(next);
            if job.has_given_up || job.has_stopped {
                prop_assert!(!is_enough(minimum, job.staying()) || job.membership.losses().1 == 3);
                return Ok(());
            }
        }
        prop_assert!(job.processes.values().all(|own| *own == Process::Training));
        prop_assert!(job.membership.is_settled() && job.ranks.len() == job.processes.len());
        prop_assert_eq!(std::array::from_fn(|host| job.on_host(host)), job.expected);
    }
}

fn on_one_host(ranks: usize, least: usize, restarts: usize) -> Membership {
    Membership::new(ranks, Minimum { ranks: least, hosts: 1 }, restarts)
}

#[test]
fn losses_at_one_step_end_the_job_and_those_of_one_generation_count_once() {
    let mut membership = on_one_host(4, 1, 99);
    for generation in 1..=3 {
        let ranks = membership.start_again().unwrap();
        membership.on(Event::Died(ranks[0], after(7, 0)));
        let orders = membership.on(Event::Died(ranks[1], after(7, 0)));
        assert_eq!(orders == [Order::GiveUp], generation == 3);
    }
    assert_eq!((membership.start_again(), membership.losses()), (None, (after(7, 0), 3)));
}

#[test]
fn losses_in_the_course_of_one_validation_do_not_end_the_job() {
    let mut membership = on_one_host(4, 1, 99);
    for batch in 1..=5 {
        let ranks = membership.start_again().unwrap();
        assert_ne!(membership.on(Event::Died(ranks[0], after(7, batch))), [Order::GiveUp]);
    }
}

#[test]
fn a_job_starts_again_on_those_that_are_left_or_replaced() {
    let mut membership = on_one_host(3, 2, 1);
    for (step, left) in [(1, Some(3)), (2, Some(2)), (3, None)] {
        let ranks = membership.start_again().unwrap();
        membership.on(Event::Died(ranks[0], after(step, 0)));
        assert_eq!(membership.clone().start_again().map(|ranks| ranks.len()), left);
    }
}

#[test]
fn no_rank_exits_before_all_have_done_their_work() {
    let mut membership = on_one_host(2, 1, 0);
    let ranks = membership.start_again().unwrap();
    assert_eq!(membership.on(Event::Waits(ranks[1], Waiting::AtEnd)), []);
    assert_eq!(membership.on(Event::Waits(ranks[0], Waiting::AtEnd)), [Order::Dismiss]);
}
