//! Optimizers over the flat buckets of [`Parameters`].

mod sgd;
mod state;

pub use sgd::Sgd;
use tch::Device;

use crate::variables::Run;
use crate::{NamedTensors, Parameters, Result};

/// Updates parameters from their gradient. Every rank makes the same update.
pub trait Optimizer {
    /// Updates the parameters that the last phase used, and leaves the others and their state alone.
    fn step(&mut self, parameters: &Parameters) -> Result<()>;

    /// The learning rate.
    fn lr(&self) -> f64;

    /// Sets the learning rate for the steps to come.
    fn set_lr(&mut self, lr: f64);

    /// A copy of what the optimizer has accumulated, for [`save_tensors`](crate::files::save_tensors).
    ///
    /// It is keyed by parameter name, and does not depend on the number of ranks.
    fn state(&self) -> Result<NamedTensors>;

    /// Continues from `state`. If that does not fit `parameters`, nothing is changed.
    fn load_state(&mut self, parameters: &Parameters, state: &NamedTensors) -> Result<()>;
}

/// On the CPU, the several operations of an update run on pieces that stay in the core's cache.
const PIECE: i64 = 1 << 15;

/// The parts of the buckets that the last phase left a gradient for.
fn pieces_to_update(parameters: &Parameters) -> Vec<Run> {
    let Some(gradient) = parameters.gradient() else { return Vec::new() };
    let runs = parameters.layout().runs(|slot| gradient.used[slot]);
    if parameters.layout().device != Device::Cpu {
        return runs;
    }
    let cut = |Run { bucket, elements }: Run| {
        let end = elements.end;
        elements
            .step_by(PIECE as usize)
            .map(move |start| Run { bucket, elements: start..end.min(start + PIECE) })
    };
    runs.into_iter().flat_map(cut).collect()
}
