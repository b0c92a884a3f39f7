//! An optimizer's memory of each parameter, saved as `<parameter>.<name>`.

use std::sync::Arc;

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
    pub values: [Flat; N],
    /// A parameter with none has no state to save.
    pub updates: Vec<i64>,
}

const UPDATES: &str = "step";

impl<const N: usize> Memory<N> {
    fn new(layout: &Arc<Layout>) -> Self {
        Self {
            layout: Arc::clone(layout),
            values: std::array::from_fn(|_| Flat::new(layout)),
            updates: vec![0; layout.slots.len()],
        }
    }
}

impl<const N: usize> State<N> {
    pub fn new(names: [&'static str; N]) -> Self {
        Self { names, memory: None }
    }

    /// Counts an update for each parameter that has a gradient.
    pub fn begin_update(&mut self, parameters: &Parameters) -> Result<&Memory<N>> {
        let memory = self.memory.get_or_insert_with(|| Memory::new(parameters.layout()));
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

    pub fn save(&self) -> Result<NamedTensors> {
        let mut state = NamedTensors::new();
        let Some(memory) = &self.memory else { return Ok(state) };
        for (index, slot) in
            memory.layout.slots.iter().enumerate().filter(|(index, _)| memory.updates[*index] > 0)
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
        let mut memory = Memory::new(parameters.layout());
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
            memory.values[which].slot(index)?.f_copy_(&saved.f_detach()?)?;
        }
        self.memory = Some(memory);
        Ok(())
    }
}
