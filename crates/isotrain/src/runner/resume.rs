//! Turns a runner's state into a checkpoint, and back.

use isotrain_core::checkpoint::{self, Manifest};
use isotrain_core::identity::{Identity, data_settings};
use isotrain_torch::TensorExt;
use tch::Tensor;

use super::Runner;
use crate::checkpoint::Checkpoint;
use crate::tensor_bytes::shapes;
use crate::variables::copy_of;
use crate::{Model, NamedTensors, Result, files};

const SHARD_BUFFERS: &str = "shard-buffers";

impl<M: Model<Batch: Send + 'static>> Runner<M> {
    pub(super) fn identity(&self) -> Identity {
        let replica = &self.state.replica;
        let mut identity = Identity::new(
            replica.control.shards.count(),
            self.state.max_steps(),
            self.settings.clone(),
            replica.identity_settings(),
            (!replica.device.is_cpu()).then(|| replica.device.model()),
        );
        identity.set_data(data_settings(&self.train), self.val.as_ref().map(data_settings));
        for update in &self.state.updates {
            identity.add_update(update.identity_settings());
        }
        for settings in self.hooks.iter().filter_map(|hook| hook.identity_settings()) {
            identity.add_hook(settings);
        }
        if let Some(steps) = self.start_after {
            identity.set_start_after(steps);
        }
        identity
    }

    /// Copies the state on rank 0. The hooks of every rank are called.
    pub(super) fn snapshot(&mut self, manifest: Manifest) -> Result<Checkpoint> {
        let state = &mut self.state;
        let is_master = state.group().is_master();
        let weights = if is_master {
            copy_of(state.weights(), Tensor::host_snapshot)?
        } else {
            NamedTensors::new()
        };
        let mut checkpoint = Checkpoint(checkpoint::Checkpoint::new(manifest, weights));
        for update in &state.updates {
            let whole = update.gather_state(&state.replica)?;
            if is_master {
                checkpoint.0.put_optimizer(update.current_settings(), whole)?;
            }
        }
        let own_buffers = state.replica.gather_own_buffers()?;
        if !own_buffers.is_empty() {
            checkpoint.put_tensors(SHARD_BUFFERS, own_buffers)?;
        }
        self.hooks.iter_mut().try_for_each(|hook| hook.on_save(state, &mut checkpoint))?;
        Ok(checkpoint)
    }

    pub(super) fn restore(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let state = &mut self.state;
        checkpoint.0.check_fits(&shapes(state.weights()), Tensor::size)?;
        files::copy_tensors(state.weights(), checkpoint.weights())?;
        if let Some(own_buffers) = checkpoint.tensors(SHARD_BUFFERS) {
            state.replica.restore_own_buffers(own_buffers)?;
        }
        for (index, update) in state.updates.iter_mut().enumerate() {
            let (settings, file) = checkpoint.0.optimizer(index, update.phase.name())?;
            if let Some(tensors) = checkpoint.tensors(&file) {
                update.optimizer.load_state(&state.replica.parameters, tensors)?;
            }
            update.optimizer.set_lr(settings.lr);
            update.optimizer.set_momentum(settings.momentum);
        }
        self.hooks.iter_mut().try_for_each(|hook| hook.on_load(state, checkpoint))
    }
}
