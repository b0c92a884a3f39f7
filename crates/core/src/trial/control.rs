//! Steers the run of a trial: when it saves and ends, and what it compares.

use std::collections::VecDeque;
use std::path::PathBuf;

use isotrain_comm::Group;

use super::{OUTCOME_FILE, Outcome, SOURCE_LINK, Trial};
use crate::agreement::exchange;
use crate::checkpoint::{Checkpoint, CheckpointFiles, CheckpointStore, first_unlike_export};
use crate::file_names::CHECKPOINTS_FOLDER;
use crate::fingerprint::{Difference, Fingerprint, FinishedStep, Part, Record, spelled};
use crate::identity::{AllowedChanges, Identity};
use crate::machine::Machine;
use crate::run::{RunOptions, RunProgress, Starts, stored_identity};
use crate::step::StepControl;
use crate::tensor::{HostTensor, TensorBytes};
use crate::{Error, Result, files, notice};

/// Every rank has one, in the same state.
pub(crate) struct TrialControl {
    trial: Trial,
    last: u64,
    /// The steps at which to save, each with the folder of any checkpoint to compare with.
    saves: Vec<(u64, Option<PathBuf>)>,
    recorded: VecDeque<Fingerprint>,
    machine: Option<Machine>,
    outcome: Outcome,
}

impl TrialControl {
    /// That of this process's trial, if any. It changes the options to suit.
    pub fn of(
        options: &mut RunOptions,
        identity: &Identity,
        run: &RunProgress,
        steps: &StepControl,
    ) -> Result<Option<Self>> {
        let Some(trial) = Trial::current()? else { return Ok(None) };
        let work_dir = trial.work_dir();
        if run.work_dir() != Some(&work_dir) {
            return Err(Error::Setting(
                "the program has changed its run's folder, which a replay or a check cannot follow"
                    .into(),
            ));
        }
        (options.time_limit, options.takes_fingerprints, options.keep_last) =
            (None, true, usize::MAX);
        let (last, saves) = if let Some(count) = trial.request.new_steps {
            let count = count.min(run.max_steps().saturating_sub(run.step()));
            let ends = [count / 2, count].into_iter().filter(|&end| end > 0);
            (run.step() + count, ends.map(|end| (run.step() + end, None)).collect())
        } else {
            let source = trial.folder.join(SOURCE_LINK).read_link()?;
            if run.is_master() {
                if let Some((step, _)) =
                    CheckpointStore::new(&work_dir).all()?.pop().filter(|(_, link)| !link.exists())
                {
                    return Err(Error::Setting(format!(
                        "the run has meanwhile removed its checkpoint of step {step}\nhint: verify later steps, or a copy of its folder"
                    )));
                }
                // Other data is better named by the step and the shard in which it shows.
                let allowed = AllowedChanges { new_data: true, reshard: false };
                identity.check_same_run(&stored_identity(&work_dir)?, &source, allowed)?;
            }
            options.allowed = AllowedChanges { new_data: true, reshard: true };
            let (plan, folder) = (trial.plan()?, source.join(CHECKPOINTS_FOLDER));
            let saves =
                plan.checkpoints.into_iter().map(|(step, name)| (step, Some(folder.join(name))));
            (plan.last, saves.collect())
        };
        let (shards, ranks) = (steps.shards.count(), steps.group.world_size());
        Ok(Some(Self {
            trial,
            last,
            saves,
            recorded: VecDeque::new(),
            machine: steps.machines.first().cloned(),
            outcome: Outcome { shards, ranks, ..Outcome::default() },
        }))
    }

    pub fn is_replay(&self) -> bool {
        self.trial.request.new_steps.is_none()
    }

    /// Call it once `run` is at its checkpoint.
    pub fn start(&mut self, run: &RunProgress) -> Result<()> {
        self.outcome.after = run.step();
        if self.is_replay() {
            let record = Record::read(&self.trial.work_dir())?;
            let all = record.entries().map(|entry| entry.fingerprint);
            let later = all.skip_while(|own| own.step <= run.step());
            self.recorded = later.take_while(|own| own.step <= self.last).collect();
        }
        Ok(())
    }

    pub fn compare_step(&mut self, step: &FinishedStep) {
        let recorded = self.recorded.pop_front_if(|own| own.step == step.fingerprint.step);
        if let Some(recorded) = recorded.filter(|_| self.outcome.difference.is_none()) {
            self.outcome.difference = step.differs_from(&recorded);
            self.outcome.steps_compared += u64::from(self.outcome.difference.is_none());
            self.outcome.last_compared = recorded.step;
        }
    }

    pub fn wants_checkpoint(&self, run: &RunProgress) -> bool {
        self.outcome.difference.is_none() && self.saves.iter().any(|(step, _)| *step == run.step())
    }

    /// A replay only compares its checkpoints. Only rank 0's has the tensors.
    pub fn note_checkpoint(
        &mut self,
        own: &Checkpoint<impl TensorBytes>,
        group: &Group,
    ) -> Result<()> {
        let step = own.manifest.step;
        let Some(at) = self.saves.iter().position(|(own, _)| *own == step) else { return Ok(()) };
        let Some(path) = &self.saves[at].1 else {
            self.saves.remove(at);
            return Ok(());
        };
        // It says which tensor differs, and whether both were saved at the same point of the step.
        let compare = || -> Result<_> {
            let theirs = CheckpointFiles::open(path)?.decode_own(HostTensor::new)?;
            Ok((own.first_unlike(&theirs)?, own.manifest.moment() == theirs.manifest.moment()))
        };
        let found = match group.rank() {
            0 if path.exists() => Some(compare()?),
            0 => {
                notice::info(format!("the checkpoint of step {step} has been removed meanwhile"));
                None
            }
            _ => None,
        };
        match exchange(group, &found)?.swap_remove(0) {
            Some((Some(_), false)) => return Ok(()),
            Some((None, _)) => {
                self.outcome.checkpoints_compared.push(step);
                self.outcome.last_compared = step;
            }
            Some((tensor, true)) => {
                self.outcome.difference = Some(Difference::in_saved_state(step, tensor));
            }
            None => {}
        }
        self.saves.remove(at);
        Ok(())
    }

    /// A checkpoint of the last step may still need its validation, or its epoch's end.
    pub fn is_over(&self, run: &RunProgress) -> bool {
        self.outcome.difference.is_some()
            || run.step() > self.last
            || (run.step() == self.last && !self.wants_checkpoint(run))
    }

    /// Leaves the outcome for the command.
    pub fn finish(&mut self, run: &RunProgress) -> Result<()> {
        let ends_early = self.is_replay() && run.step() < self.last;
        let outcome = &mut self.outcome;
        outcome.reached = run.step().min(self.last);
        outcome.fingerprint = run.fingerprint.filter(|_| run.step() == self.last).map(spelled);
        if ends_early && outcome.difference.is_none() {
            outcome.difference = Some(Difference::of(run.step() + 1, Part::Length));
        }
        if !run.is_master() {
            return Ok(());
        }
        let is_whole = self.trial.request.new_steps.or(self.trial.request.to).is_none();
        if is_whole && outcome.difference.is_none() {
            let unlike = |(step, tensor)| Difference::in_saved_state(step, Some(tensor));
            outcome.difference =
                first_unlike_export(&self.trial.folder.join(SOURCE_LINK))?.map(unlike);
        }
        outcome.incomparable_checkpoints = self.saves.iter().map(|(step, _)| *step).collect();
        let starts = Starts::read(&self.trial.work_dir());
        let start = outcome.difference.as_ref().and_then(|found| starts.of_step(found.step));
        if let Some((before, now)) =
            start.and_then(|own| own.machines.first()).zip(self.machine.as_ref())
        {
            outcome.machine = before.list_changes(now);
        } else {
            outcome.machine = vec!["the run has no record of its machine and versions, which may have rounded differently".into()];
        }
        files::write_atomically(&self.trial.folder.join(OUTCOME_FILE), &files::to_json(outcome)?)
    }
}
