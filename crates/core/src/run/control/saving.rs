//! A run's checkpoints.

use super::RunControl;
use crate::Result;
use crate::checkpoint::{Checkpoint, CheckpointStore, Manifest, NonFiniteWeights};
use crate::run::RunProgress;
use crate::run::timing::Stopwatch;
use crate::step::StepControl;
use crate::tensor::TensorBytes;
use crate::trial::TrialControl;

impl RunControl {
    /// Begins a checkpoint. It first waits for the last one, so that only one copy is in memory.
    pub fn begin_save(&mut self, run: &mut RunProgress, steps: &StepControl) -> Result<Manifest> {
        if self.has_new_best {
            run.best_saved_at = run.best.filter(|best| best.step < run.step()).map(|_| run.step());
        }
        run.wants_checkpoint = false;
        self.pause = Stopwatch::start(&self.group);
        self.wait_for_writer()?;
        self.manifest(run, steps)
    }

    pub(super) fn manifest(&self, run: &RunProgress, steps: &StepControl) -> Result<Manifest> {
        let mut manifest = Manifest {
            step: run.step(),
            epoch: run.epoch(),
            step_in_epoch: run.train.step,
            epoch_ended: run.epoch_ended,
            validated: run.validated,
            stopped: run.stop,
            started: run.started,
            identity: self.identity.clone(),
            metadata: run.metadata.clone(),
            optimizers: Vec::new(),
            scaler: steps.scaler,
            best: run.best,
            best_saved_at: run.best_saved_at,
            validation: run.validation.clone(),
            epoch_summary: run.train.summary.clone(),
            hooks: Default::default(),
            log_buffer: run.log_buffer().clone(),
            frozen: Default::default(),
            tied: Default::default(),
        };
        self.recorder.save(&mut manifest).map(|()| manifest)
    }

    /// Has a thread of rank 0 write the checkpoint. Only the `allowed` may be infinite.
    pub fn end_save(
        &mut self,
        checkpoint: Checkpoint<impl TensorBytes + Send + 'static>,
        allowed: impl Into<NonFiniteWeights>,
    ) -> Result<()> {
        self.trial
            .iter_mut()
            .try_for_each(|trial| trial.note_checkpoint(&checkpoint, &self.group))?;
        let is_replay = self.trial.as_ref().is_some_and(TrialControl::is_replay);
        if let Some((writer, _)) = self.folder.as_mut().filter(|_| !is_replay) {
            writer.start(checkpoint, allowed.into())?;
        }
        // If rank 0 were lost while the others train on, none could write this one in its place.
        if self.elastic.survives_rank_0 {
            self.wait_for_writer()?;
            self.group.barrier()?;
        }
        self.stopwatch.save += self.pause.elapsed();
        (self.unsaved, self.has_trained, self.has_new_best) = (false, false, false);
        Ok(())
    }

    /// Returns once any checkpoint that is being written is whole.
    ///
    /// A loop calls it before it writes the weights, and after an error.
    pub fn wait_for_writer(&mut self) -> Result<()> {
        self.folder.as_mut().map_or(Ok(()), |(writer, _)| writer.wait())
    }

    /// Writes the run's file of weights from the newest checkpoint, in place of the model's own.
    pub fn export_newest(&mut self, run: &RunProgress) -> Result<()> {
        self.wait_for_writer()?;
        let folder = run.work_dir().filter(|_| run.is_master());
        folder.map_or(Ok(()), |folder| CheckpointStore::new(folder).export_newest())
    }
}
