//! An optimizer's memory of each parameter, saved as `<parameter>.<name>`.

use std::sync::Arc;

use isotrain_core::step::Split;
use isotrain_torch::TensorExt;
use tch::Tensor;

use crate::variables::{Flat, Layout};
use crate::{Error, NamedTensors, Parameters, Result};

/// `N` values for each element of the parameters, zero at first, and a count of each one's updates.
#[derive(Debug)]
pub(super) struct State<const N: usize> {
    names: [&'static str; N],
    memory: Option<Memory<N>>,
}

#[derive(Debug)]
pub(super) struct Memory<const N: usize> {
    layout: Arc<Layout>,
    split: Option<Split>,
    pub values: [Flat; N],
    /// A parameter with none has no state to save.
    pub updates: Vec<i64>,
}

const UPDATES: &str = "step";

impl<const N: usize> Memory<N> {
    fn new(parameters: &Parameters) -> Self {
        let (layout, split) = (parameters.layout(), parameters.split.clone());
        let values = std::array::from_fn(|_| match &split {
            Some(split) => Flat::within(layout, split.windows(layout)),
            None => Flat::new(layout),
        });
        Self { layout: Arc::clone(layout), split, values, updates: vec![0; layout.slots.len()] }
    }

    fn is_own(&self, slot: usize) -> bool {
        self.split.as_ref().is_none_or(|split| split.is_own(slot))
    }
}

impl<const N: usize> State<N> {
    pub fn new(names: [&'static str; N]) -> Self {
        Self { names, memory: None }
    }

    /// Counts an update for each parameter that has a gradient.
    pub fn begin_update(&mut self, parameters: &Parameters) -> Result<&Memory<N>> {
        let memory = self.memory.get_or_insert_with(|| Memory::new(parameters));
        if memory.layout != *parameters.layout() {
            return Err(Error::invalid("this optimizer already belongs to another model"));
        }
        memory
            .updates
            .iter_mut()
            .enumerate()
            .for_each(|(slot, count)| *count += i64::from(parameters.has_gradient(slot)));
        Ok(memory)
    }

    pub fn save_whole(&self) -> Result<NamedTensors> {
        if self.memory.as_ref().is_some_and(|memory| memory.split.is_some()) {
            return Err(Error::invalid(
                "the optimizer's state is split over the ranks, and only the run's checkpoints have all of it",
            ));
        }
        self.save()
    }

    /// That of this rank's parameters.
    pub fn save(&self) -> Result<NamedTensors> {
        let mut state = NamedTensors::new();
        let Some(memory) = &self.memory else { return Ok(state) };
        let has_state = |index: usize| memory.updates[index] > 0 && memory.is_own(index);
        for (index, slot) in memory.layout.slots.iter().enumerate().filter(|(at, _)| has_state(*at))
        {
            state.insert(format!("{}.{UPDATES}", slot.name()), Tensor::from(memory.updates[index]));
            for (name, values) in self
                .names
                .iter()
                .zip(&memory.values)
                .filter(|(_, values)| values.is_allocated(index))
            {
                state.insert(
                    format!("{}.{name}", slot.name()),
                    values.slot(index)?.host_snapshot()?,
                );
            }
        }
        Ok(state)
    }

    pub fn load(&mut self, parameters: &Parameters, state: &NamedTensors) -> Result<()> {
        let mut memory = Memory::new(parameters);
        let slots = &parameters.layout().slots;
        for (key, saved) in state {
            let misfit = |problem: String| {
                Error::invalid(format!("`{key}` in the optimizer's state {problem}"))
            };
            let (parameter, name) = key.rsplit_once('.').unwrap_or_default();
            let index = slots
                .iter()
                .position(|slot| slot.name() == parameter)
                .ok_or_else(|| misfit("belongs to no parameter".into()))?;
            if name == UPDATES {
                memory.updates[index] = crate::nested::scalar(saved)
                    .map_err(|error| misfit(format!("is wrong: {error}")))?
                    as i64;
                continue;
            }
            let which = self
                .names
                .iter()
                .position(|known| *known == name)
                .ok_or_else(|| misfit("is of another kind of optimizer".into()))?;
            let (found, expected) = (saved.size(), &slots[index].shape);
            if found != *expected {
                return Err(misfit(format!("has shape {found:?}, not {expected:?}")));
            }
            if memory.is_own(index) {
                memory.values[which].slot(index)?.f_copy_(&saved.f_detach()?)?;
            }
        }
        self.memory = Some(memory);
        Ok(())
    }
}
