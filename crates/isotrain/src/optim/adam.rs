use std::collections::hash_map::{Entry, HashMap};

use isotrain_core::identity::number;
use isotrain_core::schedule::{ParamGroups, check_not_negative};
use isotrain_torch::{Fused, TensorExt};
use serde_json::{Value, json};
use tch::{Kind, Tensor};

use super::Optimizer;
use super::state::State;
use crate::{Error, NamedTensors, Parameters, Result};

/// Adam and AdamW, with the formulas of `torch.optim`.
#[derive(Debug)]
pub struct Adam {
    lr: f64,
    beta1: f64,
    beta2: f64,
    eps: f64,
    weight_decay: f64,
    decoupled: bool,
    groups: ParamGroups,
    state: State<2>,
}

impl Adam {
    /// Adam with betas of 0.9 and 0.999, an epsilon of 1e-8, and no weight decay.
    pub fn new(lr: f64) -> Self {
        let (groups, state) = (ParamGroups::new(), State::new(["exp_avg", "exp_avg_sq"]));
        Self {
            lr,
            beta1: 0.9,
            beta2: 0.999,
            eps: 1e-8,
            weight_decay: 0.0,
            decoupled: false,
            groups,
            state,
        }
    }

    /// AdamW, whose decay shrinks the parameters directly.
    pub fn adamw(lr: f64, weight_decay: f64) -> Self {
        Self { weight_decay, decoupled: true, ..Self::new(lr) }
    }

    /// Sets how much is kept of the averages of the gradient and of its square.
    pub fn with_betas(self, beta1: f64, beta2: f64) -> Self {
        Self { beta1, beta2, ..self }
    }

    /// Sets what is added to the denominator.
    pub fn with_eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// Sets the weight decay, which plain Adam adds to the gradient.
    pub fn with_weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// Sets multipliers by parameter name.
    pub fn with_groups(self, groups: ParamGroups) -> Self {
        Self { groups, ..self }
    }
}

impl Optimizer for Adam {
    fn step(&mut self, parameters: &Parameters) -> Result<()> {
        let Self { lr, beta1, beta2, eps, weight_decay, decoupled, .. } = *self;
        check_not_negative("Adam", &[("lr", self.lr), ("weight_decay", self.weight_decay)])?;
        // Padding and unused rows would divide zero by zero.
        if self.eps.is_nan() || self.eps as f32 <= 0.0 {
            return Err(Error::Setting(format!("Adam's eps must be above 0, not {}", self.eps)));
        }
        if ![beta1, beta2].iter().all(|beta| (0.0..1.0).contains(beta)) {
            return Err(Error::Setting(format!(
                "Adam's betas must be from 0 to below 1, not {beta1} and {beta2}"
            )));
        }
        let multipliers = self.groups.resolve(&parameters.layout().slots)?;
        let memory = self.state.begin_update(parameters)?;
        if parameters.fuses {
            let settings = |slot: usize| {
                let (lr, decay) =
                    (lr * multipliers[slot].lr, weight_decay * multipliers[slot].decay);
                (
                    Fused::Adam { lr, betas: [beta1, beta2], eps, decay, decoupled },
                    memory.updates[slot],
                )
            };
            let mut counts = HashMap::new();
            return parameters.update_fused(settings, |piece, updates| {
                let count = match counts.entry(updates) {
                    Entry::Occupied(known) => Tensor::shallow_clone(known.get()),
                    Entry::Vacant(new) => new
                        .insert(
                            parameters.layout().device.zeros(&[], Kind::Float)?.f_fill_(updates)?,
                        )
                        .shallow_clone(),
                };
                Ok(vec![memory.values[0].span(piece)?, memory.values[1].span(piece)?, count])
            });
        }
        let settings = |slot: usize| (multipliers[slot], memory.updates[slot] as f64);
        parameters.for_each_own_piece(settings, |piece, (scale, updates), mut gradient| {
            let (lr, decay) = (self.lr * scale.lr, self.weight_decay * scale.decay);
            let mut weights = parameters.flat.values.span(piece)?;
            if decay != 0.0 && self.decoupled {
                let _ = weights.f_mul_scalar_(1.0 - lr * decay)?;
            } else if decay != 0.0 {
                gradient = gradient.plus_scaled(&weights, decay)?;
            }
            let mean = memory.values[0].span(piece)?.f_lerp_(&gradient, 1.0 - beta1)?;
            let mut mean_square = memory.values[1].span(piece)?.f_mul_scalar_(beta2)?;
            mean_square.add_scaled(&gradient.f_square()?, 1.0 - beta2)?;
            let spread = mean_square
                .f_sqrt()?
                .f_div_scalar_((1.0 - beta2.powf(updates)).sqrt())?
                .f_add_scalar_(self.eps)?;
            Ok(weights.add_scaled(&mean.f_div(&spread)?, -lr / (1.0 - beta1.powf(updates)))?)
        })
    }

    super::common_methods!(beta1);

    fn identity_settings(&self) -> Value {
        self.groups.add_to(json!({
            "type": if self.decoupled { "AdamW" } else { "Adam" },
            "lr": number(self.lr),
            "betas": [number(self.beta1), number(self.beta2)],
            "eps": number(self.eps),
            "weight_decay": number(self.weight_decay),
        }))
    }
}
