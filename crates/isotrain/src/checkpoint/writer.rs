//! Writes checkpoints off the training thread, one at a time.

use std::thread::{self, JoinHandle};

use isotrain_comm::Reprieve;
use tch::Tensor;

use super::{Checkpoint, Store, WEIGHTS};
use crate::{Error, Result};

pub(crate) struct Writer {
    store: Store,
    keep_last: usize,
    writing: Option<JoinHandle<Result<()>>>,
}

impl Writer {
    pub fn new(store: Store, keep_last: usize) -> Self {
        Self { store, keep_last, writing: None }
    }

    /// Call [`wait`](Self::wait) before making `checkpoint`, so that only one copy is in memory.
    ///
    /// Of the weights, those that `may_be_infinite` only must not be NaN.
    pub fn start(&mut self, checkpoint: Checkpoint, may_be_infinite: Vec<String>) -> Result<()> {
        self.wait()?;
        let (store, keep_last) = (self.store.clone(), self.keep_last);
        let reprieve = Reprieve::begin();
        let write = move || {
            let _until_written = reprieve;
            check_numbers(&checkpoint, &may_be_infinite)?;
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
fn check_numbers(checkpoint: &Checkpoint, may_be_infinite: &[String]) -> Result<()> {
    let own = checkpoint
        .tensors
        .iter()
        .filter(|(file, _)| *file == WEIGHTS || file.starts_with("optimizer-"));
    for (name, tensor) in own.flat_map(|(_, tensors)| tensors) {
        if tensor.f_is_floating_point()? && tensor.numel() > 0 {
            let (least, most) = tensor.f_aminmax(None, false)?;
            let is_sound = |extreme: &Tensor| {
                extreme.f_double_value(&[]).map(|value| {
                    value.is_finite() || !value.is_nan() && may_be_infinite.contains(name)
                })
            };
            if !is_sound(&least)? || !is_sound(&most)? {
                return Err(Error::invalid(format!(
                    "`{name}` is not finite after step {}, which is not saved",
                    checkpoint.step()
                )));
            }
        }
    }
    Ok(())
}
