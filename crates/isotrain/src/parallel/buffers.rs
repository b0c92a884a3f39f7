//! Keeps what one shard writes to the buffers, such as batch-norm statistics, from the others.

use std::iter::repeat;
use std::ops::Range;

use isotrain_core::agreement::gather_parts;
use isotrain_core::step::Slot;
use isotrain_torch::TensorExt;
use tch::{Kind, Tensor};

use crate::variables::{Flat, FlatParams, Span};
use crate::{Error, NamedTensors, ProcessGroup, Result, Shards};

/// Shards are counted on this rank. Between phases, the model has the first one's buffers.
#[derive(Debug)]
pub(super) struct Buffers {
    live: FlatParams,
    /// As the phase began: one for all shards, or one for each if they keep their own.
    starts: Vec<Flat>,
    /// As each shard left them, when it paused or ended.
    results: Vec<Flat>,
    has_result: Vec<bool>,
    /// True while the live values are still those that the phase began with.
    is_untouched: bool,
    are_shared: bool,
    /// In an elastic run, what `starts` would be if this rank had all shards. It is changed only
    /// once a phase can no longer fail.
    mirror: Vec<Flat>,
}

impl Buffers {
    pub fn new(live: FlatParams, shards: usize, are_shared: bool) -> Self {
        let flats = |count| (0..count).map(|_| Flat::new(live.values.layout())).collect();
        Self {
            starts: flats(if are_shared { 1 } else { shards }),
            results: flats(shards),
            has_result: vec![false; shards],
            is_untouched: true,
            are_shared,
            mirror: Vec::new(),
            live,
        }
    }

    /// For training only: validation leaves alone buffers that the caller has swapped for a while.
    pub fn rebind(&mut self) -> Result<()> {
        self.live.rebind()
    }

    pub fn names(&self) -> Vec<String> {
        self.slots().iter().flat_map(|slot| slot.names.clone()).collect()
    }

    fn slots(&self) -> &[Slot] {
        &self.live.values.layout().slots
    }

    /// A buffer that the caller has changed since the last phase is changed for all shards.
    pub fn begin_phase(&mut self) -> Result<()> {
        self.has_result.fill(false);
        self.is_untouched = true;
        let (first, others) = self.starts.split_at_mut(1);
        let mirrored = if self.are_shared { &[][..] } else { &self.mirror };
        let others = Vec::from_iter(others.iter().chain(mirrored));
        for slot in first[0].layout().slots.iter().filter(|_| !others.is_empty()) {
            // As bytes, in which NaN equals itself.
            let span = Span { bucket: slot.bucket, elements: slot.elements.clone() };
            let bytes = |flat: &Flat| Ok::<_, Error>(flat.span(&span)?.f_view_dtype(Kind::Uint8)?);
            let now = bytes(&self.live.values)?;
            if !now.f_equal(&bytes(&first[0])?)? {
                others.iter().try_for_each(|own| Ok::<_, Error>(bytes(own)?.f_copy_(&now)?))?;
            }
        }
        if let Some(shared) = self.mirror.first_mut().filter(|_| self.are_shared) {
            shared.copy_from(&self.live.values)?;
        }
        first[0].copy_from(&self.live.values)
    }

    /// Between phases, gives this rank a copy of every shard's. Every rank must call it.
    pub fn mirror(&mut self, group: &ProcessGroup, shards: Shards) -> Result<()> {
        let layout = self.live.values.layout();
        if self.are_shared {
            self.mirror.resize_with(1, || Flat::new(layout));
            return self.mirror[0].copy_from(&self.live.values);
        }
        let copy = |(rank, index)| self.copy_of_start(group, rank, index);
        let places = (0..group.world_size())
            .flat_map(|rank| repeat(rank).zip(0..shards.of_rank(rank).len()));
        self.mirror = places.map(copy).collect::<Result<_>>()?;
        Ok(())
    }

    /// Between phases, by name. It is empty unless the run is elastic, and each shard keeps its own.
    pub fn of_shard_0(&mut self) -> Result<NamedTensors> {
        let mut named = NamedTensors::new();
        if self.are_shared || self.mirror.is_empty() {
            return Ok(named);
        }
        self.begin_phase()?;
        for (index, slot) in self.slots().iter().enumerate() {
            for name in &slot.names {
                named.insert(name.clone(), self.mirror[0].slot(index)?);
            }
        }
        Ok(named)
    }

    /// Takes these `shards` in place of the last ones, with the values that were mirrored.
    pub fn deal(&mut self, shards: Range<usize>) -> Result<()> {
        let flats =
            |count| Vec::from_iter((0..count).map(|_| Flat::new(self.live.values.layout())));
        self.starts = flats(if self.are_shared { 1 } else { shards.len() });
        (self.results, self.has_result) = (flats(shards.len()), vec![false; shards.len()]);
        let mirrored = self.mirror.iter().skip(if self.are_shared { 0 } else { shards.start });
        self.starts.iter_mut().zip(mirrored).try_for_each(|(own, values)| own.copy_from(values))?;
        if self.mirror.is_empty() {
            self.starts.iter_mut().try_for_each(|own| own.copy_from(&self.live.values))?;
        }
        self.discard_phase()
    }

    /// Gives the model a shard's buffers, whether that starts or goes on.
    pub fn enter(&mut self, shard: usize) -> Result<()> {
        if std::mem::take(&mut self.is_untouched) && (shard == 0 || self.starts.len() == 1) {
            return Ok(());
        }
        let start = self.starts.get(shard).unwrap_or(&self.starts[0]);
        self.live.values.copy_from(if self.has_result[shard] {
            &self.results[shard]
        } else {
            start
        })
    }

    /// Notes what a shard that pauses has made of them.
    pub fn pause(&mut self, shard: usize) -> Result<()> {
        self.has_result[shard] = true;
        self.results[shard].copy_from(&self.live.values)
    }

    /// The same for a shard that has ended, if its changes are to last.
    pub fn end_shard(&mut self, shard: usize) -> Result<()> {
        if shard < self.starts.len() { self.pause(shard) } else { Ok(()) }
    }

    /// Keeps the shards' changes, unless the device finds `hold` to be true.
    pub fn end_phase(&mut self, hold: Option<&Tensor>) -> Result<()> {
        let results = self.results.iter_mut().zip(&self.has_result);
        for (start, (result, _)) in
            self.starts.iter_mut().zip(results).filter(|(_, (_, has))| **has)
        {
            match hold {
                Some(hold) => start.copy_unless(hold, result)?,
                None => std::mem::swap(start, result),
            }
        }
        self.discard_phase()
    }

    /// Goes back to the values that the phase began with.
    pub fn discard_phase(&mut self) -> Result<()> {
        self.has_result.fill(false);
        self.is_untouched = true;
        self.live.values.copy_from(&self.starts[0])
    }

    /// Gives every shard the buffers of shard 0, which rank 0 runs.
    pub fn broadcast(&mut self, group: &ProcessGroup) -> Result<()> {
        self.live.values.broadcast(group, 0)?;
        if !self.are_shared {
            let mut all = self.starts.iter_mut().chain(&mut self.mirror);
            all.try_for_each(|start| start.copy_from(&self.live.values))?;
        }
        Ok(())
    }

    /// Gives every rank a copy of what the shard `index` of rank `owner` began the phase with.
    pub fn copy_of_start(&self, group: &ProcessGroup, owner: usize, index: usize) -> Result<Flat> {
        let mut copy = Flat::new(self.live.values.layout());
        copy.copy_from(self.starts.get(index).unwrap_or(&self.starts[0]))?;
        copy.broadcast(group, owner).map(|()| copy)
    }

    /// Gives the model other values, until the phase is discarded.
    pub fn overwrite(&mut self, values: &Flat) -> Result<()> {
        self.live.values.copy_from(values)
    }

    /// Gives rank 0 a copy of every shard's own buffers, named `SHARD.NAME`.
    pub fn gather(&mut self, group: &ProcessGroup) -> Result<NamedTensors> {
        self.begin_phase()?;
        let (slots, mut own) = (self.slots(), Vec::new());
        for (start, slot) in self.starts.iter().flat_map(|start| repeat(start).zip(0..slots.len()))
        {
            own.push(start.slot(slot)?.host_snapshot()?.to_bytes()?);
        }
        let parts = gather_parts(group.host(), &Vec::from_iter(own.iter().map(Vec::as_slice)))?;
        let named = |(number, bytes): (usize, Vec<u8>)| {
            let (shard, slot) = (number / slots.len(), &slots[number % slots.len()]);
            let kind = self.live.values.layout().buckets[slot.bucket].kind;
            let tensor = Tensor::f_from_data_size(&bytes, &slot.shape, kind)?;
            Ok((format!("{shard}.{}", slot.name()), tensor))
        };
        parts.into_iter().enumerate().map(named).collect()
    }

    /// Takes back what [`gather`](Self::gather) gave. A shard that it lacks keeps the model's.
    ///
    /// A rank that joins a job `mirrors` all of them, since it may lose a rank before its first step.
    pub fn restore(&mut self, saved: &NamedTensors, shards: Shards, mirrors: bool) -> Result<()> {
        let all = 0..if mirrors { shards.count() } else { 0 };
        self.mirror = all.clone().map(|_| Flat::new(self.live.values.layout())).collect();
        self.begin_phase()?;
        for (shard, start) in shards.local().zip(&self.starts).chain(all.zip(&self.mirror)) {
            for (index, slot) in self.slots().iter().enumerate() {
                if let Some(values) = saved.get(&format!("{shard}.{}", slot.name())) {
                    start.slot(index)?.f_copy_(values)?;
                }
            }
        }
        self.discard_phase()
    }

    /// The name of a running variance that this shard alone made NaN.
    ///
    /// libtorch's C++ side does not refuse batch norm on one value a channel, and this is its trace.
    pub fn spoiled_variance(&self) -> Result<Option<&str>> {
        let has_nan = |flat: &Flat, slot: usize| -> Result<bool> {
            Ok(flat.slot(slot)?.f_isnan()?.f_any()?.f_int64_value(&[])? != 0)
        };
        let slots = self.slots();
        let running_mean_is_sound = |name: &str| -> Result<bool> {
            let mean = name.replace("running_var", "running_mean");
            let slot = slots.iter().position(|slot| slot.name() == mean);
            slot.map_or(Ok(true), |slot| Ok(!has_nan(&self.live.values, slot)?))
        };
        for (index, slot) in
            slots.iter().enumerate().filter(|(_, slot)| slot.name().contains("running_var"))
        {
            if has_nan(&self.live.values, index)?
                && !has_nan(&self.starts[0], index)?
                && running_mean_is_sound(slot.name())?
            {
                return Ok(Some(slot.name()));
            }
        }
        Ok(None)
    }
}
