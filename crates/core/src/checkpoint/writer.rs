//! Writes checkpoints off the training thread, one at a time.

use std::thread::{self, JoinHandle};

use isotrain_comm::KillDelayGuard;

use super::{Checkpoint, CheckpointStore, WEIGHTS};
use crate::tensor::TensorBytes;
use crate::{Error, Result};

/// The tensors that need not be finite to be saved.
#[derive(Debug, Default)]
pub struct NonFiniteWeights {
    /// Such as buffers, which may hold masks.
    pub may_be_infinite: Vec<String>,
    /// Those that were so before training.
    pub may_be_nan: Vec<String>,
}

impl From<Vec<String>> for NonFiniteWeights {
    fn from(may_be_infinite: Vec<String>) -> Self {
        Self { may_be_infinite, ..Self::default() }
    }
}

pub struct CheckpointWriter {
    store: CheckpointStore,
    keep_last: usize,
    writing: Option<JoinHandle<Result<()>>>,
}

impl CheckpointWriter {
    pub fn new(store: CheckpointStore, keep_last: usize) -> Self {
        Self { store, keep_last, writing: None }
    }

    /// Call [`wait`](Self::wait) before making `checkpoint`, so that only one copy is in memory.
    pub fn start(
        &mut self,
        checkpoint: Checkpoint<impl TensorBytes + Send + 'static>,
        allowed: NonFiniteWeights,
    ) -> Result<()> {
        self.wait()?;
        let (store, keep_last) = (self.store.clone(), self.keep_last);
        let kill_delay = KillDelayGuard::begin();
        let write = move || {
            let _until_written = kill_delay;
            check_numbers(&checkpoint, &allowed)?;
            store.commit(&checkpoint, keep_last)
        };
        self.writing = Some(thread::Builder::new().name("checkpoint".into()).spawn(write)?);
        Ok(())
    }

    /// Fails if the write in hand has failed.
    pub fn check(&mut self) -> Result<()> {
        if self.writing.as_ref().is_some_and(JoinHandle::is_finished) {
            self.wait()
        } else {
            Ok(())
        }
    }

    pub fn wait(&mut self) -> Result<()> {
        let panicked = |_| Error::invalid("the thread that writes checkpoints panicked");
        self.writing.take().map_or(Ok(()), |thread| thread.join().map_err(panicked)?)
    }
}

/// A finite gradient can still overflow an update.
fn check_numbers(
    checkpoint: &Checkpoint<impl TensorBytes>,
    allowed: &NonFiniteWeights,
) -> Result<()> {
    let own = checkpoint
        .tensors
        .iter()
        .filter(|(file, _)| *file == WEIGHTS || file.starts_with("optimizer-"));
    for (name, tensor) in own.flat_map(|(_, tensors)| tensors) {
        // Writing the tensor reports a type that files cannot hold.
        let Ok(element_type) = tensor.element_type() else { continue };
        let bytes = tensor.bytes()?;
        if element_type.any_float(&bytes, |value| !value.is_finite())
            && !allowed.may_be_nan.contains(name)
            && (!allowed.may_be_infinite.contains(name)
                || element_type.any_float(&bytes, f64::is_nan))
        {
            return Err(Error::invalid(format!(
                "`{name}` is not finite after step {}, which is not saved",
                checkpoint.manifest.step
            )));
        }
    }
    Ok(())
}
