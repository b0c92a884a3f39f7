use isotrain_torch::TensorExt;

use super::state::PerElement;
use super::{Optimizer, pieces_to_update};
use crate::{Error, NamedTensors, Parameters, Result};

/// Stochastic gradient descent, with the formula and the rounding of `torch.optim.SGD`.
#[derive(Debug)]
pub struct Sgd {
    lr: f64,
    momentum: f64,
    nesterov: bool,
    weight_decay: f64,
    velocity: PerElement,
}

impl Sgd {
    /// Without momentum or weight decay.
    pub fn new(lr: f64) -> Self {
        Self {
            lr,
            momentum: 0.0,
            nesterov: false,
            weight_decay: 0.0,
            velocity: PerElement::new("momentum_buffer"),
        }
    }

    /// Sets the share of the last update's direction that is kept.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Sets whether the momentum is Nesterov's.
    pub fn nesterov(self, nesterov: bool) -> Self {
        Self { nesterov, ..self }
    }

    /// Sets the multiple of each parameter that is added to its gradient.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    fn check(&self) -> Result<()> {
        for (name, value) in
            [("lr", self.lr), ("momentum", self.momentum), ("weight_decay", self.weight_decay)]
        {
            if !(value >= 0.0 && value.is_finite()) {
                return Err(Error::Setting(format!("SGD's {name} must be 0 or more, not {value}")));
            }
        }
        Ok(())
    }
}

impl Optimizer for Sgd {
    fn step(&mut self, parameters: &Parameters) -> Result<()> {
        self.check()?;
        let Some(gradient) = parameters.gradient() else { return Ok(()) };
        let velocities = self.velocity.of(parameters)?;
        for piece in pieces_to_update(parameters) {
            let mut weights = parameters.housed.values.run(&piece)?;
            let mut direction = gradient.values.run(&piece)?;
            if self.weight_decay != 0.0 {
                direction = direction.plus_scaled(&weights, self.weight_decay)?;
            }
            if self.momentum != 0.0 {
                let velocity =
                    velocities.run(&piece)?.f_mul_scalar_(self.momentum)?.f_add_(&direction)?;
                direction = if self.nesterov {
                    direction.plus_scaled(&velocity, self.momentum)?
                } else {
                    velocity
                };
            }
            weights.add_scaled(&direction, -self.lr)?;
        }
        Ok(())
    }

    fn lr(&self) -> f64 {
        self.lr
    }

    fn set_lr(&mut self, lr: f64) {
        self.lr = lr;
    }

    fn state(&self) -> Result<NamedTensors> {
        self.velocity.save()
    }

    fn load_state(&mut self, parameters: &Parameters, state: &NamedTensors) -> Result<()> {
        self.velocity.load(parameters, state)
    }
}
