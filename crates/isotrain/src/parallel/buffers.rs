//! Keeps what one shard writes to the buffers, such as batch-norm statistics, from the others.

use tch::Tensor;

use crate::variables::{Flat, FlatParams};
use crate::{ProcessGroup, Result};

#[derive(Debug)]
pub(super) struct Buffers {
    live: FlatParams,
    /// As the phase began.
    start: Flat,
    /// As the rank's first shard left them.
    kept: Flat,
    /// Whether `kept` has been written in this phase.
    has_kept: bool,
}

impl Buffers {
    pub fn new(live: FlatParams) -> Self {
        let layout = live.values.layout();
        Self { start: Flat::new(layout), kept: Flat::new(layout), live, has_kept: false }
    }

    /// For training only: validation leaves alone buffers that the caller has swapped for a while.
    pub fn rebind(&mut self) -> Result<()> {
        self.live.rebind()
    }

    pub fn names(&self) -> Vec<String> {
        self.start.layout().slots.iter().flat_map(|slot| slot.names.clone()).collect()
    }

    pub fn begin_phase(&mut self) -> Result<()> {
        self.has_kept = false;
        self.start.copy_from(&self.live.values)
    }

    /// Undoes a shard's changes, after noting them if they are to `keep`.
    pub fn end_shard(&mut self, keep: bool) -> Result<()> {
        if keep {
            self.kept.copy_from(&self.live.values)?;
            self.has_kept = true;
        }
        self.live.values.copy_from(&self.start)
    }

    pub fn end_phase(&mut self) -> Result<()> {
        if self.has_kept { self.live.values.copy_from(&self.kept) } else { Ok(()) }
    }

    /// [`end_phase`](Self::end_phase), unless the device finds `hold` to be true.
    pub fn end_phase_unless(&mut self, hold: &Tensor) -> Result<()> {
        if self.has_kept { self.live.values.copy_unless(hold, &self.kept) } else { Ok(()) }
    }

    /// Gives every rank the buffers of rank 0, which runs shard 0.
    pub fn broadcast(&mut self, group: &ProcessGroup) -> Result<()> {
        self.live.values.broadcast(group)
    }

    /// The name of a running variance that this shard alone made NaN.
    ///
    /// libtorch's C++ side does not refuse batch norm on one value a channel, and this is its trace.
    pub fn spoiled_variance(&self) -> Result<Option<&str>> {
        let has_nan = |flat: &Flat, slot: usize| -> Result<bool> {
            Ok(flat.slot(slot)?.f_isnan()?.f_any()?.f_int64_value(&[])? != 0)
        };
        let slots = &self.start.layout().slots;
        let running_mean_is_sound = |name: &str| -> Result<bool> {
            let mean = name.replace("running_var", "running_mean");
            let slot = slots.iter().position(|slot| slot.name() == mean);
            slot.map_or(Ok(true), |slot| Ok(!has_nan(&self.live.values, slot)?))
        };
        for (index, slot) in
            slots.iter().enumerate().filter(|(_, slot)| slot.name().contains("running_var"))
        {
            if has_nan(&self.live.values, index)?
                && !has_nan(&self.start, index)?
                && running_mean_is_sound(slot.name())?
            {
                return Ok(Some(slot.name()));
            }
        }
        Ok(None)
    }
}
