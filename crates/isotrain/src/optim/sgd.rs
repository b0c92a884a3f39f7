use isotrain_core::identity::number;
use isotrain_core::schedule::{ParamGroups, check_not_negative};
use isotrain_torch::{Fused, TensorExt};
use serde_json::{Value, json};

use super::Optimizer;
use super::state::State;
use crate::{NamedTensors, Parameters, Result};

/// Stochastic gradient descent, with the formula and the rounding of `torch.optim.SGD`.
#[derive(Debug)]
pub struct Sgd {
    lr: f64,
    momentum: f64,
    nesterov: bool,
    weight_decay: f64,
    groups: ParamGroups,
    state: State<1>,
}

impl Sgd {
    /// Without momentum or weight decay.
    pub fn new(lr: f64) -> Self {
        let state = State::new(["momentum_buffer"]);
        Self {
            lr,
            momentum: 0.0,
            nesterov: false,
            weight_decay: 0.0,
            groups: ParamGroups::new(),
            state,
        }
    }

    /// Sets the share of the last update's direction that is kept.
    pub fn with_momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Sets whether the momentum is Nesterov's.
    pub fn with_nesterov(self, nesterov: bool) -> Self {
        Self { nesterov, ..self }
    }

    /// Sets the multiple of each parameter that is added to its gradient.
    pub fn with_weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// Sets multipliers by parameter name.
    pub fn with_groups(self, groups: ParamGroups) -> Self {
        Self { groups, ..self }
    }
}

impl Optimizer for Sgd {
    fn step(&mut self, parameters: &Parameters) -> Result<()> {
        check_not_negative(
            "SGD",
            &[("lr", self.lr), ("momentum", self.momentum), ("weight_decay", self.weight_decay)],
        )?;
        let multipliers = self.groups.resolve(&parameters.layout().slots)?;
        let Self { lr, momentum, nesterov, weight_decay, .. } = *self;
        let [velocities] = &self.state.begin_update(parameters)?.values;
        if parameters.fuses {
            let settings = |slot: usize| {
                let (lr, decay) =
                    (lr * multipliers[slot].lr, weight_decay * multipliers[slot].decay);
                (Fused::Sgd { lr, momentum, decay, nesterov }, ())
            };
            return parameters.update_fused(settings, |piece, ()| {
                (momentum != 0.0).then(|| velocities.span(piece)).into_iter().collect()
            });
        }
        parameters.for_each_own_piece(
            |slot| multipliers[slot],
            |piece, scale, mut direction| {
                let (mut weights, decay) =
                    (parameters.flat.values.span(piece)?, self.weight_decay * scale.decay);
                if decay != 0.0 {
                    direction = direction.plus_scaled(&weights, decay)?;
                }
                if self.momentum != 0.0 {
                    let velocity =
                        velocities.span(piece)?.f_mul_scalar_(self.momentum)?.f_add_(&direction)?;
                    direction = if self.nesterov {
                        direction.plus_scaled(&velocity, self.momentum)?
                    } else {
                        velocity
                    };
                }
                Ok(weights.add_scaled(&direction, -self.lr * scale.lr)?)
            },
        )
    }

    super::common_methods!(momentum);

    fn identity_settings(&self) -> Value {
        self.groups.add_to(json!({
            "type": "SGD",
            "lr": number(self.lr),
            "momentum": number(self.momentum),
            "nesterov": self.nesterov,
            "weight_decay": number(self.weight_decay),
        }))
    }
}
