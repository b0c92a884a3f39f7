//! How a layer's collective gets from its shard to all the others.
//!
//! With one shard a rank, it goes straight to the ranks. Otherwise the shard's step pauses, and the
//! rank does the collective once all its shards have asked for it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use isotrain_core::agreement::exchange;
use isotrain_core::step::SumPlan;
use isotrain_torch::{Autocast, Pause, TensorExt};
use tch::Tensor;

use super::transcript::Transcript;
use crate::{Error, ProcessGroup, Reduce, ReduceOp, Result, Shards};

/// One shard's side of a collective.
pub(crate) struct Call {
    /// What all shards must agree on.
    pub name: String,
    pub part: Part,
}

pub(crate) enum Part {
    /// Numbers that every shard gets.
    Numbers(Vec<f64>),
    /// A contiguous tensor of the shard's own, which is added to the others'.
    Term(Tensor),
}

pub(crate) enum Reply {
    Numbers(Vec<Vec<f64>>),
    Sum(Tensor),
}

impl Reply {
    pub fn copy(&self) -> Result<Self> {
        Ok(match self {
            Self::Numbers(numbers) => Self::Numbers(numbers.clone()),
            Self::Sum(sum) => Self::Sum(sum.snapshot()?),
        })
    }
}

/// The shard whose step runs on this thread.
pub(crate) struct RunningShard {
    pub shard: usize,
    /// Given if some rank runs several shards.
    pause: Option<Pause<Call, Reply>>,
    pub has_crossed_shards: Cell<bool>,
    pub has_taken_group: Cell<bool>,
    /// Given while the step is audited.
    pub transcript: RefCell<Option<Transcript>>,
}

thread_local! {
    static RUNNING: RefCell<Option<Rc<RunningShard>>> = const { RefCell::new(None) };
}

impl RunningShard {
    pub fn current() -> Option<Rc<Self>> {
        RUNNING.with_borrow(Clone::clone)
    }

    /// True if the shards are not the ranks.
    pub fn shares_ranks(&self) -> bool {
        self.pause.is_some()
    }

    /// Runs a shard's step.
    pub fn run<T>(
        shard: usize,
        pause: Option<Pause<Call, Reply>>,
        step: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        struct Leave(Option<Rc<RunningShard>>);
        impl Drop for Leave {
            fn drop(&mut self) {
                RUNNING.set(self.0.take());
            }
        }
        let (has_crossed_shards, has_taken_group, transcript) = Default::default();
        let running =
            Rc::new(Self { shard, pause, has_crossed_shards, has_taken_group, transcript });
        let _leave = Leave(RUNNING.replace(Some(Rc::clone(&running))));
        let result = step();
        if running.has_taken_group.get() && running.shares_ranks() {
            return Err(ranks_are_not_shards());
        }
        result
    }
}

pub(crate) fn ranks_are_not_shards() -> Error {
    Error::Setting(
        "the step uses the ProcessGroup, but its ranks are not the shards\n\
         hint: use CrossShard's shard, shards, sum and all_gather"
            .into(),
    )
}

/// Returns once every shard has made the same call, or outside a step every rank.
pub(crate) fn call(group: &ProcessGroup, call: Call) -> Result<Reply> {
    let running = RunningShard::current();
    running.iter().for_each(|running| running.has_crossed_shards.set(true));
    // Any shard that leaves autocast clears the cache, which must act alike on any ranks.
    Autocast::clear_cache();
    let meet = |call| match running.as_ref().and_then(|running| running.pause.as_ref()) {
        Some(pause) => pause.ask(call).ok_or_else(|| Error::invalid("another shard has failed")),
        None => complete(group, group.host().shards(group.world_size())?, vec![call]),
    };
    match running.as_ref().map(|running| running.transcript.borrow_mut()).as_deref_mut() {
        Some(Some(transcript)) => transcript.pass_on(group, call, meet),
        _ => meet(call),
    }
}

/// Every shard's `numbers`.
pub(crate) fn exchange_numbers(
    group: &ProcessGroup,
    name: String,
    numbers: Vec<f64>,
) -> Result<Vec<Vec<f64>>> {
    match call(group, Call { name, part: Part::Numbers(numbers) })? {
        Reply::Numbers(all) => Ok(all),
        Reply::Sum(_) => Err(Error::invalid("the shards disagree on a collective")),
    }
}

/// Does a collective with the other ranks, given the call of each of this rank's shards.
pub(crate) fn complete(group: &ProcessGroup, shards: Shards, calls: Vec<Call>) -> Result<Reply> {
    let describe = |call: &Call| match &call.part {
        Part::Numbers(_) => call.name.clone(),
        Part::Term(term) => format!("{} on {:?} × {:?}", call.name, term.size(), term.kind()),
    };
    let (first, start) = (describe(&calls[0]), shards.local().start);
    if let Some(other) = calls.iter().position(|call| describe(call) != first) {
        return Err(disagreement((start, &first), (start + other, &describe(&calls[other]))));
    }
    group.host().meet(&calls[0].name)?;
    let (mut numbers, mut partials) = (Vec::new(), Vec::<Tensor>::new());
    for (call, placement) in calls.into_iter().zip(SumPlan::new(shards, Reduce::Tree).0) {
        match call.part {
            Part::Numbers(own) => numbers.push(own),
            Part::Term(mut sum) => {
                for mut earlier in partials.drain(partials.len() - placement.merges()..).rev() {
                    sum = earlier.f_add_(&sum)?;
                }
                partials.push(sum);
            }
        }
    }
    let Some((sum, others)) = partials.split_first_mut() else {
        return Ok(Reply::Numbers(exchange(group.host(), &numbers)?.concat()));
    };
    if sum.f_is_floating_point()? {
        group.sum_shards(shards.count(), &mut partials, 1.0)?;
    } else {
        others.iter().try_for_each(|other| sum.f_add_(other).map(drop))?;
        group.all_reduce(sum, ReduceOp::Sum)?;
    }
    Ok(Reply::Sum(partials.swap_remove(0)))
}

/// Each side is a shard, and what it has called.
pub(crate) fn disagreement(first: (usize, &str), second: (usize, &str)) -> Error {
    Error::invalid(format!(
        "the shards disagree: shard {} called {}; shard {} called {}",
        first.0, first.1, second.0, second.1
    ))
}
