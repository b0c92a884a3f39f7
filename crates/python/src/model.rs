//! A Python model's steps, as the engine calls them.

use isotrain::tch::Tensor;
use isotrain::{Model, Result, StepInfo, StepOutput, Summary, Value};
use pyo3::intern;
use pyo3::prelude::*;

use crate::batch::Batch;
use crate::errors::python;
use crate::tensors::{Named, PyTensor};

/// Holds an `isotrain._steps.Steps`.
pub struct Steps(pub Py<PyAny>);

#[derive(FromPyObject)]
enum Logged {
    Tensor(PyTensor),
    Number(f64),
}

/// A mean loss, what it is the mean over, the values to log, and the outputs for metrics.
type Returned = (Option<PyTensor>, f64, Vec<(String, Logged)>, Named);

impl Steps {
    fn call(&self, batch: &Batch, info: &StepInfo, trains: bool) -> Result<StepOutput> {
        let (loss, count, logs, outputs): Returned = python(|py| {
            let args =
                (batch.to_python(py)?, trains, info.phase, info.step, info.shard, info.samples);
            self.0.bind(py).call_method1(intern!(py, "run"), args)?.extract()
        })?;
        let mut output =
            loss.map_or(StepOutput::without_loss(count), |loss| StepOutput::mean(loss.0, count));
        for (name, logged) in logs {
            let value: Value = match logged {
                Logged::Tensor(tensor) => tensor.0.into(),
                Logged::Number(number) => number.into(),
            };
            output = output.log(&name, value);
        }
        Ok(outputs
            .into_iter()
            .fold(output, |output, (name, tensor)| output.output(&name, tensor.0)))
    }
}

impl Model for Steps {
    type Batch = Batch;

    fn train_step(&self, batch: &Batch, info: &StepInfo) -> Result<StepOutput> {
        self.call(batch, info, true)
    }

    fn val_step(&self, batch: &Batch, info: &StepInfo) -> Result<StepOutput> {
        self.call(batch, info, false)
    }

    /// From Python, since an exception in the pass would lose its traceback on the way through tch.
    fn backward(&self, loss: &Tensor) -> Result<()> {
        python(|py| {
            self.0.call_method1(py, intern!(py, "backward"), (PyTensor::of(loss),)).map(drop)
        })
    }
}

/// The values by name, and what the loss is the mean over, or without one the number of samples.
pub type Values = (Vec<(String, f64)>, f64);

pub fn values(summary: &Summary) -> Values {
    let loss = summary.iter().find(|(name, _)| *name == "loss");
    let count = loss.map_or(summary.samples() as f64, |(_, mean)| mean.count);
    (summary.iter().map(|(name, mean)| (name.into(), mean.value())).collect(), count)
}
