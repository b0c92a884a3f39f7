//! What a `VarStore` holds.

use std::collections::{HashMap, HashSet};

use isotrain_core::agreement::Description;

use isotrain_torch::TensorExt;
use tch::nn::VarStore;
use tch::{Kind, Tensor};

use super::NamedTensors;
use crate::{Device, Error, Result};

pub(crate) struct Inventory {
    /// Every name, as it is saved.
    pub all: NamedTensors,
    /// In the order of their creation. A tied tensor is listed once, with all its names.
    pub parameters: Vec<(Vec<String>, Tensor)>,
    pub buffers: Vec<(Vec<String>, Tensor)>,
}

impl Inventory {
    pub fn of(vs: &VarStore) -> Result<Self> {
        let all: NamedTensors = vs.variables().into_iter().collect();
        let mut names: HashMap<usize, Vec<String>> = HashMap::new();
        for (name, tensor) in &all {
            if !tensor.defined() || tensor.is_sparse() {
                return Err(Error::invalid(format!("variable `{name}` is not a dense tensor")));
            }
            // A view of a parameter, such as a tied transpose, follows that parameter.
            if tensor.is_leaf() {
                names.entry(tensor.identity()).or_default().push(name.clone());
            }
        }
        let mut claim =
            |tensor: &Tensor| Some((names.remove(&tensor.identity())?, tensor.shallow_clone()));
        let mut parameters: Vec<_> =
            vs.trainable_variables().iter().filter_map(&mut claim).collect();
        parameters
            .extend(all.values().filter(|tensor| tensor.requires_grad()).filter_map(&mut claim));
        let buffers = all.values().filter_map(&mut claim).collect();
        let inventory = Self { all, parameters, buffers };
        inventory.check()?;
        Ok(inventory)
    }

    fn check(&self) -> Result<()> {
        for (names, tensor) in &self.parameters {
            let kind = tensor.f_kind()?;
            if !matches!(kind, Kind::Float | Kind::Double | Kind::Half | Kind::BFloat16) {
                return Err(Error::invalid(format!(
                    "parameter `{}` is of type {kind:?}, which cannot be trained",
                    names[0]
                )));
            }
        }
        let mut starts = HashMap::new();
        for (names, tensor) in self.parameters.iter().chain(&self.buffers) {
            if tensor.numel() > 0
                && let Some(other) = starts.insert(tensor.data_ptr(), &names[0])
            {
                return Err(Error::invalid(format!(
                    "`{other}` and `{}` are separate variables in the same memory\n\
                     hint: tie them with `shallow_clone`, or part them with `copy`",
                    names[0]
                )));
            }
        }
        match self.all.values().map(Device::of).collect::<HashSet<_>>() {
            devices if devices.len() <= 1 => Ok(()),
            devices => {
                Err(Error::invalid(format!("the variables are on several devices: {devices:?}")))
            }
        }
    }

    pub fn device(&self) -> Option<Device> {
        self.all.values().next().map(Device::of)
    }

    /// Each variable's name, and in words everything about it that ranks must agree on.
    pub fn describe(&self) -> Description {
        let mut description = Description::new();
        for (role, variables) in [("parameter", &self.parameters), ("buffer", &self.buffers)] {
            for (names, tensor) in variables {
                let frozen =
                    if role == "parameter" && !tensor.requires_grad() { "frozen " } else { "" };
                let (shape, kind) = (tensor.size(), tensor.kind());
                let order = if tensor.is_contiguous() {
                    String::new()
                } else {
                    format!(" with strides {:?}", tensor.stride())
                };
                description.insert(
                    names[0].clone(),
                    format!("a {frozen}{role} of {shape:?} × {kind:?}{order}"),
                );
                description.extend(
                    names[1..].iter().map(|name| (name.clone(), format!("tied to `{}`", names[0]))),
                );
            }
        }
        description
    }
}
