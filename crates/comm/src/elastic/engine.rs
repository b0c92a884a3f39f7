//! What the engine asks of a group whose ranks come and go.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::context::GenerationSetup;
use super::{ElasticContext, LiveChanges, MembershipTable, Waiting};
use crate::{Error, Failure, Group, Result};

/// What a new generation has brought.
#[derive(Debug, Clone, Copy, Default)]
pub struct Regrouped {
    /// How many of the last ranks need the run's state.
    pub newcomers: usize,
    /// True if rank 0 is another process than before.
    pub has_new_master: bool,
}

fn settled_on(table: &MembershipTable) -> Map<String, Value> {
    serde_json::from_str(&table.settled.get()).unwrap_or_default()
}

/// The engine's side of `--min-nproc` and `--min-nnodes`.
#[doc(hidden)]
impl Group {
    fn table(&self) -> Option<&MembershipTable> {
        self.elastic().map(ElasticContext::table)
    }

    /// True if its launcher lets it go on without a rank.
    pub fn is_elastic(&self) -> bool {
        self.elastic().is_some()
    }

    /// Which of its host's devices is this process's. It stays when the ranks change.
    pub fn device_number(&self) -> usize {
        self.elastic().map_or_else(|| self.local_rank(), |elastic| elastic.slot)
    }

    /// The shards of a job that names no number: one for each rank that its command asks for.
    pub fn default_shards(&self) -> usize {
        self.elastic().map_or_else(|| self.world_size(), |elastic| elastic.planned_ranks)
    }

    /// Returns whether it is this process's first, which alone a newcomer can get to.
    pub fn begin_run(&self) -> bool {
        self.elastic().is_none_or(|elastic| !elastic.state.has_begun_a_run.swap(true, Relaxed))
    }

    /// True on rank 0, and on all ranks of an elastic job, which keep what it would take with it.
    pub fn keeps_masters_state(&self) -> bool {
        self.rank() == 0 || self.is_elastic()
    }

    /// True if a collective has failed for that. All do, until [`regroup`](Self::regroup).
    pub fn has_lost_a_rank(&self) -> bool {
        self.elastic().is_some_and(|elastic| elastic.state.has_lost_a_rank.load(Relaxed))
    }

    /// True in a process that was started to join a running job, until it has.
    pub fn is_joining(&self) -> bool {
        self.elastic().is_some_and(|elastic| elastic.state.is_joining.load(Relaxed))
    }

    /// Says whether a joining process's collectives are the engine's, which are then answered as if
    /// all ranks agreed with it. Returns what was said before.
    pub fn set_engines_turn(&self, is_engines: bool) -> bool {
        self.elastic()
            .is_some_and(|elastic| elastic.state.is_engines_turn.swap(is_engines, Relaxed))
    }

    /// Runs a part of the engine's set-up. See [`set_engines_turn`](Self::set_engines_turn).
    pub fn setting_up<R>(&self, work: impl FnOnce() -> R) -> R {
        let before = self.set_engines_turn(true);
        let result = work();
        self.set_engines_turn(before);
        result
    }

    /// Gives every rank rank 0's value. So does a process that joins later, and asks for that `key`.
    pub fn settle<T: Serialize + DeserializeOwned>(&self, key: &str, own: T) -> Result<T> {
        let not_json = |error: serde_json::Error| Error::Argument(format!("{key}: {error}"));
        if self.is_joining() {
            let value = self.table().and_then(|table| settled_on(table).remove(key));
            return value.map_or(Ok(own), serde_json::from_value).map_err(not_json);
        }
        if let Some(table) = self.table().filter(|_| self.rank() == 0) {
            let mut settled = settled_on(table);
            settled.insert(key.into(), serde_json::to_value(&own).map_err(not_json)?);
            let text = Value::from(settled).to_string();
            if table.settled.has_room_for(&text) {
                table.settled.set(&text);
            }
        }
        let mut bytes = serde_json::to_vec(&own).map_err(not_json)?;
        self.broadcast_bytes(&mut bytes, 0)?;
        serde_json::from_slice(&bytes).map_err(not_json)
    }

    /// A newcomer has received the run's state, and loads it while the others wait.
    pub fn step_aside(&self) {
        self.elastic().iter().for_each(|elastic| elastic.state.is_alone.store(true, Relaxed));
    }

    /// It has loaded that, and is a rank like any other.
    pub fn finish_joining(&self) {
        if let Some(elastic) = self.elastic() {
            elastic.state.is_alone.store(false, Relaxed);
            elastic.state.is_joining.store(false, Relaxed);
            elastic.state.survives_a_loss.store(true, Relaxed);
        }
    }

    /// Tells the launcher that a run of so many `shards` has begun.
    pub fn announce_run(&self, shards: usize, changes: LiveChanges, folder: Option<(u64, u64)>) {
        if let Some(elastic) = self.elastic() {
            let (table, (device, inode)) = (elastic.table(), folder.unwrap_or_default());
            elastic.state.survives_a_loss.store(changes > LiveChanges::None, Relaxed);
            table.folder[0].store(device, SeqCst);
            table.folder[1].store(inode, SeqCst);
            table.announce_run(shards, changes);
        }
    }

    /// From here on, a loss makes the launcher start the other ranks again.
    pub fn withdraw_run(&self) {
        if let Some(elastic) = self.elastic() {
            elastic.state.survives_a_loss.store(false, Relaxed);
            elastic.table().shards.store(0, SeqCst);
        }
    }

    /// Lets the launcher see whether the job gets anywhere between two losses.
    pub fn announce_progress(&self, step: u64, val_batches: u64) {
        if let Some(table) = self.table().filter(|_| !self.is_joining()) {
            table.step.store(step, Relaxed);
            table.val_batches.store(val_batches, Relaxed);
        }
    }

    /// True if the launcher wants to let ranks in or out. The ranks must agree before they act.
    pub fn is_asked_to_pause(&self) -> bool {
        self.table().is_some_and(|table| table.wants_a_pause.load(Relaxed))
    }

    /// Waits for the next generation, and takes this process's place in it.
    ///
    /// If that has no place for it, the launcher ends the process meanwhile.
    pub fn regroup(&self, why: Waiting) -> Result<Regrouped> {
        let elastic =
            self.elastic().ok_or(Error::Argument("the group's ranks are fixed".into()))?;
        let GenerationSetup { assignment, rank, placement, transport } =
            elastic.join_next_generation(why, self.backend())?;
        self.enter_generation(assignment.generation, rank, placement, transport)?;
        elastic.state.has_lost_a_rank.store(false, Relaxed);
        elastic.state.is_alone.store(false, Relaxed);
        Ok(Regrouped { newcomers: assignment.newcomers, has_new_master: assignment.has_new_master })
    }

    fn networked_context(&self) -> Option<&ElasticContext> {
        self.elastic().filter(|elastic| elastic.networking.is_some())
    }

    /// Over a network, returns once the first generation is connected.
    pub(crate) fn start_together(&self) -> Result<()> {
        if self.networked_context().is_none() || self.is_joining() {
            return Ok(());
        }
        self.regroup(Waiting::AtStart)?;
        self.meet("the start of the job")
    }

    /// Over a network, returns once all ranks have done their work.
    pub(crate) fn finish_together(&self) -> Result<()> {
        let Some(elastic) = self.networked_context() else { return Ok(()) };
        // A collective, so that a rank that leaves early is a mismatch like any other.
        self.meet("the end of its work")?;
        elastic.wait(Waiting::AtEnd, 0)
    }

    /// Ends a process that has just joined. The others lose it, and no further one is started.
    pub fn give_up_joining(&self, why: &str) -> ! {
        super::give_up_joining(why)
    }

    /// Has the launcher start the ranks again, since they cannot go on from memory.
    pub fn start_again(&self, why: &str) -> ! {
        if let Some(elastic) = self.elastic() {
            elastic.segment.first_cause().offer(&Failure::death(why.into()));
        }
        signal_hook::low_level::exit(1)
    }
}
