use isotrain_core::identity::number;
use isotrain_torch::TensorExt;
use serde_json::json;
use tch::Tensor;

use crate::checkpoint::Checkpoint;
use crate::variables::copy_of;
use crate::{EMA_WEIGHTS_FILE, Error, Hook, Result, RunState, files};

/// Keeps an exponential moving average of the parameters and buffers, on rank 0.
///
/// Hooks find it in [`RunState::ema_weights`]. It is in every checkpoint, and at the end of the run in `model-ema.safetensors`.
#[derive(Debug)]
pub struct Ema {
    decay: f64,
}

impl Ema {
    /// The name of the average among a [`Checkpoint`]'s tensors.
    pub const TENSORS: &str = "ema";

    /// The average starts as the initial weights, and keeps the share `decay` at each step.
    pub fn new(decay: f64) -> Self {
        Self { decay }
    }
}

impl Hook for Ema {
    super::identified_by!(|hook| json!({"type": "ema", "decay": number(hook.decay)}));

    fn before_run(&mut self, run: &mut RunState) -> Result<()> {
        if !(0.0..=1.0).contains(&self.decay) {
            return Err(Error::Setting(format!(
                "the moving average's decay must be from 0 to 1, not {}",
                self.decay
            )));
        }
        if run.group().host().keeps_masters_state() && run.average.is_none() {
            run.average = Some(copy_of(run.weights(), Tensor::snapshot)?);
        }
        Ok(())
    }

    fn after_train_step(&mut self, run: &mut RunState) -> Result<()> {
        let buffers = run.buffers_of_shard_0()?;
        for (name, average) in run.average.iter().flatten() {
            let mut average = average.shallow_clone();
            let weight = buffers.get(name).unwrap_or(&run.weights()[name]).f_detach()?;
            if weight.f_is_floating_point()? {
                let _ = average.f_lerp_(&weight, 1.0 - self.decay)?;
            } else {
                average.f_copy_(&weight)?;
            }
        }
        Ok(())
    }

    fn on_save(&mut self, run: &mut RunState, checkpoint: &mut Checkpoint) -> Result<()> {
        let Some(average) = run.average.as_ref().filter(|_| run.group().is_master()) else {
            return Ok(());
        };
        checkpoint.put_tensors(Self::TENSORS, copy_of(average, Tensor::host_snapshot)?)
    }

    fn on_load(&mut self, run: &mut RunState, checkpoint: &Checkpoint) -> Result<()> {
        if !run.group().host().keeps_masters_state() {
            return Ok(());
        }
        let saved = checkpoint
            .tensors(Self::TENSORS)
            .ok_or_else(|| Error::invalid("the checkpoint lacks the moving average"))?;
        // In the model's own memory order, which may decide how a kernel rounds.
        let average = copy_of(run.weights(), Tensor::snapshot)?;
        files::copy_tensors(run.average.insert(average), saved)
    }

    fn after_run(&mut self, run: &mut RunState) -> Result<()> {
        match run.work_dir().filter(|_| run.group().is_master()).zip(run.ema_weights()) {
            Some((folder, average)) => files::save_tensors(&folder.join(EMA_WEIGHTS_FILE), average),
            None => Ok(()),
        }
    }
}
