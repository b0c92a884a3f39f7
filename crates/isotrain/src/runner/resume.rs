//! Turns a runner's state into a checkpoint, and back.

use isotrain_torch::TensorExt;
use tch::Tensor;

use super::{Identity, Runner};
use crate::checkpoint::{Checkpoint, Manifest, OptimizerSettings};
use crate::variables::{Description, copy_of};
use crate::{Error, Hook, Model, NamedTensors, Result, Update, files};

fn optimizer_file(index: usize) -> String {
    format!("optimizer-{index}")
}

impl<M: Model<Batch: Send + 'static>> Runner<M> {
    /// Stored runs are compared with this word for word, so the wording is part of the format.
    pub(super) fn identity(&self) -> Identity {
        let replica = &self.state.replica;
        let mut engine: Description = replica.describe();
        let mut data = Description::from([("training data".into(), self.train.describe())]);
        data.extend(self.val.as_ref().map(|val| ("validation data".into(), val.describe())));
        engine.extend(self.options.goal.as_ref().map(|goal| ("best by".into(), goal.to_string())));
        engine.extend(
            self.state
                .updates
                .iter()
                .map(|update| (format!("optimizer of {}", update.phase.name), update.describe())),
        );
        let hooks = self.hooks.iter().filter_map(|hook| hook.describe());
        engine.extend(
            hooks.zip(1..).map(|(description, number)| (format!("hook {number}"), description)),
        );
        Identity {
            shards: replica.shards.count(),
            device: (!replica.device.is_cpu()).then(|| replica.device.model()),
            settings: self.options.settings.clone(),
            engine,
            data,
            steps: self.state.max_steps(),
        }
    }

    /// Copies the state on rank 0. The hooks of every rank are called.
    pub(super) fn snapshot(&mut self, identity: &Identity) -> Result<Checkpoint> {
        let state = &self.state;
        let settings = |Update { phase, optimizer, .. }: &Update| OptimizerSettings {
            phase: phase.name.clone(),
            lr: optimizer.lr(),
            momentum: optimizer.momentum(),
        };
        let manifest = Manifest {
            step: state.step(),
            epoch: state.epoch(),
            step_in_epoch: state.train.step,
            validated: state.validated,
            stopped: state.stop,
            started: state.started,
            identity: identity.clone(),
            metadata: state.metadata.clone(),
            optimizers: state.updates.iter().map(settings).collect(),
            scaler: state.replica.scaler,
            best: state.best,
            validation: state.validation.clone(),
            epoch_summary: state.train.summary.clone(),
            hooks: Default::default(),
            log_buffer: state.log_buffer.clone(),
        };
        let is_master = state.group().is_master();
        let weights = if is_master {
            copy_of(state.weights(), Tensor::host_snapshot)?
        } else {
            NamedTensors::new()
        };
        let mut checkpoint = Checkpoint::new(manifest, weights);
        for (index, update) in state.updates.iter().enumerate().filter(|_| is_master) {
            checkpoint.put_tensors(&optimizer_file(index), update.optimizer.state()?)?;
        }
        self.call(|hook, run| hook.on_save(run, &mut checkpoint))?;
        Ok(checkpoint)
    }

    pub(super) fn restore(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let (state, manifest) = (&mut self.state, checkpoint.manifest.clone());
        if manifest.step > state.max_steps() {
            let (step, length) = (manifest.step, state.max_steps());
            return Err(Error::Setting(format!(
                "the run is already at step {step}, and cannot be shortened to {length} steps"
            )));
        }
        files::copy_tensors(state.weights(), checkpoint.weights()).map_err(|error| {
            Error::invalid(format!("the run cannot be resumed: {error}\nhint: undo the change to the model, or choose another folder"))
        })?;
        for (index, update) in state.updates.iter_mut().enumerate() {
            let saved =
                manifest.optimizers.get(index).filter(|saved| saved.phase == update.phase.name);
            let Some((settings, tensors)) = saved.zip(checkpoint.tensors(&optimizer_file(index)))
            else {
                return Err(Error::Setting(format!(
                    "phase `{}` is not number {} in the checkpoint",
                    update.phase.name,
                    index + 1
                )));
            };
            update.optimizer.load_state(&state.replica.parameters, tensors)?;
            update.optimizer.set_lr(settings.lr);
            update.optimizer.set_momentum(settings.momentum);
        }
        // From the step, since new data may have changed the length of an epoch.
        state.go_to(manifest.step);
        state.replica.scaler = manifest.scaler;
        state.train.summary = manifest.epoch_summary;
        (state.validated, state.stop) = (manifest.validated, manifest.stopped);
        (state.best, state.validation) = (manifest.best, manifest.validation);
        (state.step_summary, state.log_buffer) = (manifest.log_buffer.mean(1), manifest.log_buffer);
        self.call(|hook, run| Hook::on_load(hook, run, checkpoint))
    }
}
