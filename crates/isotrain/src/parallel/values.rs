//! A shard's loss and logged values, on their way from its device to a report.

use isotrain_core::step::ShardReport;
use isotrain_torch::PendingCopy;
use tch::Tensor;

use crate::nested::{check_scalar, scalar};
use crate::{Device, Error, Result, StepOutput, Value};

enum Number {
    Known(f64),
    OnDevice(PendingCopy),
}

impl Number {
    fn of(tensor: &Tensor) -> Result<Self> {
        check_scalar(tensor)?;
        Ok(if Device::of(tensor).is_cpu() {
            Self::Known(scalar(tensor)?)
        } else {
            Self::OnDevice(PendingCopy::start(tensor)?)
        })
    }
}

/// A value, which times `scale` is a sum over `count` things.
struct Entry {
    name: String,
    value: Number,
    scale: f64,
    count: f64,
}

/// The default is that of a shard without samples.
#[derive(Default)]
pub(super) struct ShardValues {
    counts: ShardReport,
    entries: Vec<Entry>,
}

impl ShardValues {
    /// Does not wait for a device.
    pub fn new(output: &StepOutput, samples: usize) -> Result<Self> {
        let counts = ShardReport::new(samples, output.denominator)?;
        let mut entries = Vec::new();
        let mut add = |name: &str, value: Result<Number>, scale, count| -> Result<()> {
            let value = value.map_err(|error| Error::invalid(format!("`{name}`: {error}")))?;
            entries.push(Entry { name: name.into(), value, scale, count });
            Ok(())
        };
        if let Some(loss) = &output.loss {
            add("loss", Number::of(loss), output.loss_scale, output.denominator)?;
        }
        for logged in &output.logs {
            let value = match &logged.value {
                Value::Tensor(tensor) => Number::of(tensor),
                other => other.number().map(Number::Known),
            };
            add(&logged.name, value, logged.scale, logged.count)?;
        }
        Ok(Self { counts, entries })
    }

    /// The report so far, in which values that are still on a device count as zero.
    pub fn peek(&self) -> Result<ShardReport> {
        let mut report = self.counts.clone();
        for Entry { name, value, scale, count } in &self.entries {
            let value = if let Number::Known(value) = value { *value } else { 0.0 };
            report.record(name, value, *scale, *count)?;
        }
        Ok(report)
    }

    /// Waits for the values.
    pub fn read(&self) -> Result<ShardReport> {
        let mut report = self.counts.clone();
        for Entry { name, value, scale, count } in &self.entries {
            let value = match value {
                Number::Known(value) => *value,
                Number::OnDevice(copy) => scalar(&copy.finish()?)?,
            };
            report.record(name, value, *scale, *count)?;
        }
        Ok(report)
    }
}
