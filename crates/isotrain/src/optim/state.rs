//! An optimizer's memory of each parameter.

use crate::variables::Flat;
use crate::{Error, NamedTensors, Parameters, Result};

/// One value for each element of the parameters, zero at first, saved as `<parameter>.<name>`.
#[derive(Debug)]
pub(super) struct PerElement {
    name: &'static str,
    values: Option<Flat>,
}

impl PerElement {
    pub fn new(name: &'static str) -> Self {
        Self { name, values: None }
    }

    pub fn of(&mut self, parameters: &Parameters) -> Result<&Flat> {
        let values = self.values.get_or_insert_with(|| Flat::new(parameters.layout()));
        match values.layout() == parameters.layout() {
            true => Ok(values),
            false => Err(Error::invalid("this optimizer already belongs to another model")),
        }
    }

    pub fn save(&self) -> Result<NamedTensors> {
        let mut state = NamedTensors::new();
        let Some(values) = &self.values else { return Ok(state) };
        for (index, slot) in values
            .layout()
            .slots
            .iter()
            .enumerate()
            .filter(|(index, _)| values.is_allocated(*index))
        {
            let live = values.slot(index)?;
            let mut copy = live.f_empty_like()?;
            copy.f_copy_(&live)?;
            state.insert(format!("{}.{}", slot.name(), self.name), copy);
        }
        Ok(state)
    }

    pub fn load(&mut self, parameters: &Parameters, state: &NamedTensors) -> Result<()> {
        let values = Flat::new(parameters.layout());
        let slots = &parameters.layout().slots;
        for (key, saved) in state {
            let parameter = key.strip_suffix(self.name).and_then(|rest| rest.strip_suffix('.'));
            let Some(index) = slots.iter().position(|slot| Some(slot.name()) == parameter) else {
                return Err(Error::invalid(format!(
                    "`{key}` in the optimizer's state is not the {} of a parameter",
                    self.name
                )));
            };
            let (found, expected) = (saved.size(), &slots[index].shape);
            if found != *expected {
                return Err(Error::invalid(format!(
                    "`{key}` in the optimizer's state has shape {found:?}, not {expected:?}"
                )));
            }
            values.slot(index)?.f_copy_(&saved.f_detach()?)?;
        }
        self.values = Some(values);
        Ok(())
    }
}
