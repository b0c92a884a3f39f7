//! Optimizers over the flat buckets of [`Parameters`], and schedules for their settings.

mod adam;
mod schedule;
mod sgd;
mod state;

pub use adam::Adam;
pub use schedule::Schedule;
pub use sgd::Sgd;

use crate::{NamedTensors, Parameters, Result};

/// Updates parameters from their gradient. Every rank makes the same update.
pub trait Optimizer {
    /// Updates the parameters that the last phase used, and leaves the others and their state alone.
    fn step(&mut self, parameters: &Parameters) -> Result<()>;

    /// The learning rate, before any group's multiplier.
    fn lr(&self) -> f64;

    /// Sets the learning rate for the steps to come.
    fn set_lr(&mut self, lr: f64);

    /// The momentum, which for Adam is the first beta.
    fn momentum(&self) -> f64;

    /// Sets the momentum for the steps to come.
    fn set_momentum(&mut self, momentum: f64);

    /// A copy of what the optimizer has accumulated, for [`save_tensors`](crate::files::save_tensors).
    ///
    /// It is keyed by parameter name, and does not depend on the number of ranks.
    fn state(&self) -> Result<NamedTensors>;

    /// Continues from `state`. If that does not fit `parameters`, nothing is changed.
    fn load_state(&mut self, parameters: &Parameters, state: &NamedTensors) -> Result<()>;

    /// The settings in words. A run refuses to resume if they have changed.
    fn describe(&self) -> String;

    /// The settings as the keys of a run's identity.
    #[doc(hidden)]
    fn identity_settings(&self) -> serde_json::Value {
        isotrain_core::identity::described(&self.describe())
    }

    /// Whether the device itself leaves out a step whose gradient is not finite.
    #[doc(hidden)]
    fn is_fused(&self, _: &Parameters) -> bool {
        false
    }

    /// The part of [`state`](Self::state) that this rank keeps, unless it cannot be split.
    #[doc(hidden)]
    fn own_state(&self) -> Option<Result<NamedTensors>> {
        None
    }
}

/// The methods that only pass through, to the fields `lr`, `state` and the named momentum.
macro_rules! common_methods {
    ($momentum:ident) => {
        fn lr(&self) -> f64 {
            self.lr
        }

        fn set_lr(&mut self, lr: f64) {
            self.lr = lr;
        }

        fn momentum(&self) -> f64 {
            self.$momentum
        }

        fn set_momentum(&mut self, momentum: f64) {
            self.$momentum = momentum;
        }

        fn describe(&self) -> String {
            isotrain_core::identity::optimizer_sentence(&self.identity_settings())
        }

        fn is_fused(&self, parameters: &Parameters) -> bool {
            parameters.fuses
        }

        fn state(&self) -> Result<NamedTensors> {
            self.state.save_whole()
        }

        fn own_state(&self) -> Option<Result<NamedTensors>> {
            Some(self.state.save())
        }

        fn load_state(&mut self, parameters: &Parameters, state: &NamedTensors) -> Result<()> {
            self.state.load(parameters, state)
        }
    };
}
use common_methods;
