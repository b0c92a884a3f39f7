//! The memory behind a [`Layout`].

use std::cell::OnceCell;
use std::ops::Range;
use std::sync::Arc;

use isotrain_torch::TensorExt;
use tch::Tensor;

use super::{Layout, Span};
use crate::{Device, Error, ProcessGroup, Result};

/// One value for each element of a layout, zero at first.
///
/// A bucket is allocated on first use, so frozen parameters need no gradient or optimizer memory.
#[derive(Debug)]
pub(crate) struct Flat {
    layout: Arc<Layout>,
    /// The elements of each bucket that it has, which are usually all.
    windows: Vec<Range<i64>>,
    buckets: Vec<OnceCell<Tensor>>,
    slots: Vec<OnceCell<Tensor>>,
}

fn get_or_make(cell: &OnceCell<Tensor>, make: impl FnOnce() -> Result<Tensor>) -> Result<&Tensor> {
    match cell.get() {
        Some(tensor) => Ok(tensor),
        None => make().map(|tensor| cell.get_or_init(|| tensor)),
    }
}

impl Flat {
    pub fn new(layout: &Arc<Layout>) -> Self {
        Self::within(layout, layout.buckets.iter().map(|bucket| 0..bucket.length).collect())
    }

    pub fn within(layout: &Arc<Layout>, windows: Vec<Range<i64>>) -> Self {
        let cells = |count: usize| (0..count).map(|_| OnceCell::new()).collect();
        Self {
            layout: Arc::clone(layout),
            windows,
            buckets: cells(layout.buckets.len()),
            slots: cells(layout.slots.len()),
        }
    }

    pub fn layout(&self) -> &Arc<Layout> {
        &self.layout
    }

    pub fn is_allocated(&self, slot: usize) -> bool {
        self.buckets[self.layout.slots[slot].bucket].get().is_some()
    }

    pub fn bucket(&self, index: usize) -> Result<Tensor> {
        let (window, kind) = (&self.windows[index], self.layout.buckets[index].kind);
        let zeros = || Ok(self.layout.device.zeros(&[window.end - window.start], kind)?);
        Ok(get_or_make(&self.buckets[index], zeros)?.shallow_clone())
    }

    /// A slot in its tensor's shape.
    pub fn slot(&self, index: usize) -> Result<Tensor> {
        let slot = &self.layout.slots[index];
        let view = || {
            let view = self.bucket(slot.bucket)?.f_as_strided(
                &slot.shape,
                &slot.strides,
                slot.elements.start - self.windows[slot.bucket].start,
            )?;
            // tch's optimizers call `detach_` on gradients, which autograd refuses for a view.
            Ok(view.f_detach()?)
        };
        Ok(get_or_make(&self.slots[index], view)?.shallow_clone())
    }

    pub fn span(&self, span: &Span) -> Result<Tensor> {
        let first = self.windows[span.bucket].start;
        let (start, end) = (span.elements.start - first, span.elements.end - first);
        Ok(self.bucket(span.bucket)?.f_slice(0, start, end, 1)?)
    }

    pub fn copy_from(&mut self, source: &Self) -> Result<()> {
        (0..self.buckets.len())
            .try_for_each(|index| Ok(self.bucket(index)?.f_copy_(&source.bucket(index)?)?))
    }

    /// [`copy_from`](Self::copy_from), unless the device finds `hold` to be true.
    pub fn copy_unless(&mut self, hold: &Tensor, source: &Self) -> Result<()> {
        (0..self.buckets.len()).try_for_each(|index| {
            let mut own = self.bucket(index)?;
            Ok(own.f_copy_(&own.f_where_self(hold, &source.bucket(index)?)?)?)
        })
    }

    /// Takes the values of rank `root`, one bucket at a time.
    pub fn broadcast(&mut self, group: &ProcessGroup, root: usize) -> Result<()> {
        (0..self.buckets.len())
            .try_for_each(|index| Ok(group.broadcast(&mut self.bucket(index)?, root)?))
    }
}

/// A model's own tensors, moved into flat memory.
#[derive(Debug)]
pub(crate) struct FlatParams {
    pub tensors: Vec<Tensor>,
    pub values: Flat,
    addresses: Vec<usize>,
}

impl FlatParams {
    pub fn new(named: Vec<(Vec<String>, Tensor)>, cap: usize, device: Device) -> Result<Self> {
        let values = Flat::new(&Arc::new(Layout::new(&named, cap, device)));
        let address = |slot| Ok(values.slot(slot)?.data_ptr().addr());
        let addresses = (0..named.len()).map(address).collect::<Result<_>>()?;
        let mut flat = Self {
            tensors: named.into_iter().map(|(_, tensor)| tensor).collect(),
            values,
            addresses,
        };
        flat.rebind()?;
        Ok(flat)
    }

    /// Moves in every tensor that lives elsewhere, as one does after `set_data`.
    pub fn rebind(&mut self) -> Result<()> {
        for (slot, tensor) in self.tensors.iter_mut().enumerate() {
            if tensor.data_ptr().addr() != self.addresses[slot] {
                tensor.move_into(&self.values.slot(slot)?).map_err(|error| {
                    let name = self.values.layout.slots[slot].name();
                    Error::invalid(format!(
                        "variable `{name}` was replaced after the model was wrapped: {error}\nhint: if it takes its shape from the first batch, run one before wrapping"
                    ))
                })?;
            }
        }
        Ok(())
    }
}
