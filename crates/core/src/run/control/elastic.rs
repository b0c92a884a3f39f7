//! A run whose ranks come and go. See `docs/elastic.md`.
//!
//! All survivors of a loss fail in the same collective. A loop does the work around each of its
//! collectives in a way that can be repeated, calls [`RunControl::regroup`], and repeats it. Hooks
//! are never called twice. To let a newcomer in, rank 0 hands it a checkpoint from memory.

use std::time::{Duration, Instant};

use isotrain_comm::{Group, LiveChanges, Regrouped, Waiting};
use serde::{Deserialize, Serialize};

use super::RunControl;
use crate::agreement::exchange;
use crate::checkpoint::{Checkpoint, CheckpointFiles, CheckpointStore, CheckpointWriter, Manifest};
use crate::fingerprint::ShardDigest;
use crate::identity::Identity;
use crate::logs::Logs;
use crate::run::{RunProgress, SkippedSteps, work_dir};
use crate::step::StepControl;
use crate::tensor::TensorBytes;
use crate::{Error, Result, notice};

const KEY: &str = "hand-over";

#[derive(Default)]
pub(super) struct Elastic {
    pub is_on: bool,
    /// A newcomer is in its first run, which may look just like a later one.
    is_first_run: bool,
    /// True if another rank may take the folder over.
    pub survives_rank_0: bool,
    /// True once all ranks have agreed to let others in or out.
    pub pauses: bool,
    folder_id: Option<(u64, u64)>,
    /// On rank 0, from before a pause until the newcomers have it.
    snapshot: Option<CheckpointFiles>,
    /// A step, and the digests of all its batches.
    batches: Option<(u64, Vec<ShardDigest>)>,
}

impl Elastic {
    pub fn new(group: &Group) -> Self {
        Self { is_first_run: group.begin_run(), ..Self::default() }
    }
}

/// What a newcomer needs beside a checkpoint.
#[derive(Serialize, Deserialize)]
struct HandOver {
    is_first_run: bool,
    unsaved: bool,
    has_trained: bool,
    skips_in_a_row: u32,
    skipped: SkippedSteps,
    folder_id: Option<(u64, u64)>,
    /// What counts towards the time limit.
    elapsed: Duration,
}

/// An error could be caught by the program, which would then go on to its next run.
fn give_up_for_other_job(group: &Group) -> ! {
    group.give_up_joining("its first run has other settings or data than the one that is training")
}

/// Ends a newcomer whose run is not rank 0's. Every rank must call it.
pub(super) fn check_is_same_job(identity: &Identity, group: &Group) -> Result<()> {
    let own = identity.hash()?;
    if group.settle("job", own.clone())? != own && group.is_joining() {
        give_up_for_other_job(group);
    }
    Ok(())
}

/// A newcomer waits to be let in, and for the run's state. It then loads that alone.
pub(super) fn receive_run(
    identity: &Identity,
    run: &mut RunProgress,
    steps: &mut StepControl,
) -> Result<CheckpointFiles> {
    let group = steps.group.clone();
    loop {
        group.regroup(Waiting::Newcomer)?;
        match CheckpointFiles::share(None, &group) {
            Err(_) if group.has_lost_a_rank() => {}
            files => {
                let files =
                    files?.ok_or_else(|| Error::invalid("rank 0 has handed over nothing"))?;
                group.step_aside();
                steps.shards = group.shards(steps.shards.count())?;
                let manifest = files.manifest()?;
                run.started = manifest.started;
                // The program may have come to its next run meanwhile.
                if manifest.identity.hash()? != identity.hash()? {
                    give_up_for_other_job(&group);
                }
                return Ok(files);
            }
        }
    }
}

impl RunControl {
    pub(super) fn take_hand_over(
        &mut self,
        manifest: &Manifest,
        steps: &mut StepControl,
    ) -> Result<()> {
        let given: HandOver = manifest
            .get(KEY)?
            .ok_or_else(|| Error::invalid("rank 0 has handed over too little"))?;
        if !given.is_first_run {
            self.group.give_up_joining("the program is past its first run");
        }
        steps.note_joining();
        (self.unsaved, self.has_trained) = (given.unsaved, given.has_trained);
        (steps.skips_in_a_row, steps.checks.skipped) = (given.skips_in_a_row, given.skipped);
        self.elastic.folder_id = given.folder_id;
        self.began = Instant::now().checked_sub(given.elapsed).unwrap_or(self.began);
        self.recorder.join();
        Ok(())
    }

    /// From here on the run survives a lost rank, if its launcher allows that. Returns whether.
    ///
    /// Every rank calls it once it is ready for a step. It can follow the `changes`, unless it has an `obstacle`.
    /// A newcomer then calls [`meet_after_pause`](Self::meet_after_pause).
    pub fn become_elastic(
        &mut self,
        run: &RunProgress,
        steps: &mut StepControl,
        changes: LiveChanges,
        obstacle: Option<&str>,
    ) -> Result<bool> {
        if self.group.is_joining() {
            self.group.finish_joining();
        } else if !self.group.is_elastic() || self.trial.is_some() {
            return Ok(false);
        } else {
            // Only a rank of rank 0's host can take the folder over.
            let is_near = self.group.local_ranks().contains(&0);
            let folder = is_near.then(|| run.work_dir().and_then(work_dir::id_of));
            let all = exchange(&self.group, &(obstacle.map(String::from), folder))?;
            let is_shared = all.iter().all(|(_, folder)| folder.is_none() || *folder == all[0].1);
            let apart = (!is_shared).then_some("the ranks name different folders");
            let split = self.options.splits_optimizer.then_some("the optimizer's state is split");
            let obstacle = all.iter().find_map(|(own, _)| own.as_deref()).or(apart).or(split);
            self.elastic.folder_id = all[0].1.flatten();
            self.group.announce_run(
                steps.shards.count(),
                obstacle.map_or(changes, |_| LiveChanges::None),
                self.elastic.folder_id,
            );
            if let Some(obstacle) = obstacle {
                if run.is_master() {
                    notice::warn(format!(
                        "if a rank is lost, the others will start again from the last checkpoint, since {obstacle}"
                    ));
                }
                return Ok(false);
            }
        }
        self.elastic.survives_rank_0 = changes == LiveChanges::All;
        (self.elastic.is_on, steps.checks.is_elastic) = (true, true);
        Ok(true)
    }

    /// What follows a run cannot be repeated by another rank.
    pub fn stop_being_elastic(&self) {
        self.group.withdraw_run();
    }

    /// True if an error has come from a lost rank, and the run can go on.
    pub fn can_recover(&self) -> bool {
        self.elastic.is_on && self.group.has_lost_a_rank()
    }

    /// Takes the digests of this rank's batches of the next step, and returns those for
    /// [`take_fingerprint`](Self::take_fingerprint). Every rank must call it.
    ///
    /// Batches that are loaded again after a loss must be as they were.
    pub fn share_batches(
        &mut self,
        run: &RunProgress,
        own: Vec<ShardDigest>,
    ) -> Result<Vec<ShardDigest>> {
        if !self.elastic.is_on {
            return Ok(own);
        }
        let all = exchange(&self.group, &own)?.concat();
        let earlier = self.elastic.batches.replace((run.step(), all.clone()));
        if earlier.is_some_and(|(step, earlier)| step == run.step() && earlier != all) {
            self.group.start_again("a batch is another when it is loaded again");
        }
        Ok(all)
    }

    /// Begins the checkpoint that newcomers get. It changes nothing in the run.
    pub fn begin_hand_over(&self, run: &RunProgress, steps: &StepControl) -> Result<Manifest> {
        let mut manifest = self.manifest(run, steps)?;
        let further = HandOver {
            is_first_run: self.elastic.is_first_run,
            unsaved: self.unsaved,
            has_trained: self.has_trained,
            skips_in_a_row: steps.skips_in_a_row,
            skipped: steps.checks.skipped.clone(),
            folder_id: self.elastic.folder_id,
            elapsed: self.began.elapsed(),
        };
        manifest.put(KEY, &further).map(|()| manifest)
    }

    /// Has rank 0 keep it until the [`regroup`](Self::regroup) that follows.
    pub fn end_hand_over(&mut self, checkpoint: &Checkpoint<impl TensorBytes>) -> Result<()> {
        let files = (self.group.rank() == 0).then(|| CheckpointFiles::in_memory(checkpoint));
        self.elastic.snapshot = files.transpose()?;
        Ok(())
    }

    /// Waits for the next ranks, and deals the shards to them. A new rank 0 takes the run's folder.
    ///
    /// It calls no collective. After a pause, [`meet_after_pause`](Self::meet_after_pause) follows.
    pub fn regroup(
        &mut self,
        run: &mut RunProgress,
        steps: &mut StepControl,
        logs: Option<&mut Logs>,
    ) -> Result<Regrouped> {
        let is_loss = self.group.has_lost_a_rank();
        self.elastic.pauses = false;
        let change =
            self.group.regroup(if is_loss { Waiting::AfterLoss } else { Waiting::BetweenSteps })?;
        self.elastic.snapshot = self.elastic.snapshot.take().filter(|_| change.newcomers > 0);
        steps.shards = self.group.shards(steps.shards.count())?;
        let becomes_master = self.group.rank() == 0 && !run.is_master;
        run.is_master |= becomes_master;
        if let Some(path) = run.work_dir().filter(|_| becomes_master) {
            let acquired = work_dir::take_over(path, self.elastic.folder_id, run.started)?;
            let writer = CheckpointWriter::new(CheckpointStore::new(path), self.options.keep_last);
            self.folder = Some((writer, acquired));
            self.recorder.take_over(run, steps)?;
        }
        logs.map_or(Ok(()), |logs| logs.regroup(run, steps.shards))?;
        Ok(change)
    }

    /// Follows every change of the ranks, since a process that has come may compute differently.
    pub fn compare_machines(&mut self, run: &RunProgress, steps: &mut StepControl) -> Result<()> {
        let has_new_kind = steps.compare_machines_again()?;
        steps.find_newcomers()?;
        self.first_step = run.step();
        if has_new_kind { self.recorder.note_machines(run, steps) } else { Ok(()) }
    }

    /// Gives the newcomers, if `any` have come, the run's state. The other ranks call it.
    pub fn send_run(&mut self, any: bool) -> Result<()> {
        let snapshot = self.elastic.snapshot.take();
        if any { CheckpointFiles::share(snapshot, &self.group).map(drop) } else { Ok(()) }
    }

    /// Returns once every newcomer has loaded that. Every rank must call it.
    pub fn meet_after_pause(&mut self) -> Result<()> {
        Ok(self.group.meet("the end of a change of ranks")?)
    }
}
