use isotrain_core::identity::described;
use isotrain_core::run::Point;

use crate::checkpoint::Checkpoint;
use crate::{Result, RunState};

/// Code that a [`Runner`](crate::Runner) calls at fixed points, on every rank that added it.
///
/// Implement the points that you need. A run calls `before_run`; then for each epoch
/// `before_train_epoch`, the two step points around each step, and `after_train_epoch`; then the
/// same four for validation, if there is any; and last `after_run`, once the weights are saved.
///
/// A resumed run calls `on_load`, then `before_run`, and goes on from where the checkpoint was
/// taken: in the middle of an epoch, `before_train_epoch` is not called again. An interrupted run
/// does not reach `after_run`. Keep whatever decides the result in the checkpoint.
///
/// An error ends the job at once, and no further point is called.
///
/// ```
/// use isotrain::{Hook, Result, RunState};
///
/// struct HalveTheRate;
///
/// impl Hook for HalveTheRate {
///     fn after_train_epoch(&mut self, run: &mut RunState) -> Result<()> {
///         let lr = run.optimizer().lr();
///         run.optimizer_mut().set_lr(lr / 2.0);
///         Ok(())
///     }
/// }
/// ```
#[allow(missing_docs, unused_variables)]
pub trait Hook {
    /// Lower numbers run first, and equal ones in the order in which they were added.
    ///
    /// The default is 50. Schedulers have 10, and the log and the progress display 90.
    fn priority(&self) -> u8 {
        50
    }

    /// The settings in words, if they decide the result. Ranks and resumes must then agree on them,
    /// word for word, so a run does not resume after they are reworded.
    fn describe(&self) -> Option<String> {
        None
    }

    /// The settings as the keys of a run's identity.
    #[doc(hidden)]
    fn identity_settings(&self) -> Option<serde_json::Value> {
        self.describe().as_deref().map(described)
    }

    /// Whether, at a training step, the hook needs that step's own values or may stop the run.
    ///
    /// If no hook does, the host runs a step ahead of a GPU, and a step's values come in with the
    /// next one's. They are on time at each logged step, checkpoint and end of an epoch.
    fn waits_for_steps(&self) -> bool {
        true
    }

    /// Adds the hook's state to a checkpoint. What rank 0 adds is written.
    fn on_save(&mut self, run: &mut RunState, checkpoint: &mut Checkpoint) -> Result<()> {
        Ok(())
    }

    /// Takes the hook's state back. The weights and the optimizers are restored by then.
    fn on_load(&mut self, run: &mut RunState, checkpoint: &Checkpoint) -> Result<()> {
        Ok(())
    }

    /// Follows a change of the ranks, under [`min_nproc`](crate::Launcher::min_nproc).
    ///
    /// This process may have become rank 0. The call can come between any two others, and more than
    /// once for one change. A process that joins gets `on_load` and `before_run` first.
    fn after_ranks_changed(&mut self, run: &mut RunState) -> Result<()> {
        Ok(())
    }

    fn before_run(&mut self, run: &mut RunState) -> Result<()> {
        Ok(())
    }

    fn after_run(&mut self, run: &mut RunState) -> Result<()> {
        Ok(())
    }

    fn before_train_epoch(&mut self, run: &mut RunState) -> Result<()> {
        Ok(())
    }

    fn after_train_epoch(&mut self, run: &mut RunState) -> Result<()> {
        Ok(())
    }

    fn before_train_step(&mut self, run: &mut RunState) -> Result<()> {
        Ok(())
    }

    fn after_train_step(&mut self, run: &mut RunState) -> Result<()> {
        Ok(())
    }

    fn before_val_epoch(&mut self, run: &mut RunState) -> Result<()> {
        Ok(())
    }

    fn after_val_epoch(&mut self, run: &mut RunState) -> Result<()> {
        Ok(())
    }

    fn before_val_step(&mut self, run: &mut RunState) -> Result<()> {
        Ok(())
    }

    fn after_val_step(&mut self, run: &mut RunState) -> Result<()> {
        Ok(())
    }
}

pub(super) fn call(hook: &mut dyn Hook, point: Point, run: &mut RunState) -> Result<()> {
    match point {
        Point::BeforeRun => hook.before_run(run),
        Point::AfterRun => hook.after_run(run),
        Point::BeforeTrainEpoch => hook.before_train_epoch(run),
        Point::AfterTrainEpoch => hook.after_train_epoch(run),
        Point::BeforeTrainStep => hook.before_train_step(run),
        Point::AfterTrainStep => hook.after_train_step(run),
        Point::BeforeValEpoch => hook.before_val_epoch(run),
        Point::AfterValEpoch => hook.after_val_epoch(run),
        Point::BeforeValStep => hook.before_val_step(run),
        Point::AfterValStep => hook.after_val_step(run),
    }
}
