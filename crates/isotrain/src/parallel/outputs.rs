use tch::Tensor;

use crate::{Error, NamedTensors, ProcessGroup, Result, files};

/// What validation steps gave to [`StepOutput::output`](crate::StepOutput::output), in the data
/// set's order, with each sample once.
#[derive(Debug, Default)]
pub struct Outputs(pub(crate) Vec<NamedTensors>);

impl Outputs {
    /// One output of all steps, joined along the first dimension.
    pub fn concat(&self, name: &str) -> Result<Tensor> {
        match self.0.iter().map(|batch| batch.get(name)).collect::<Option<Vec<_>>>() {
            Some(parts) if !parts.is_empty() => Ok(Tensor::f_cat(&parts, 0)?),
            _ => Err(Error::invalid(format!(
                "a metric needs `{name}`, which val_step does not output"
            ))),
        }
    }

    /// The outputs of each shard's batch, for shapes that cannot be joined.
    pub fn batches(&self) -> &[NamedTensors] {
        &self.0
    }

    /// Appends, on rank 0, the outputs that every rank's shards gave for one batch.
    pub(super) fn gather(&mut self, group: &ProcessGroup, local: &[NamedTensors]) -> Result<()> {
        let encoded = local.iter().map(files::encode_tensors).collect::<Result<Vec<_>>>()?;
        let message = postcard::to_stdvec(&encoded).map_err(Error::other)?;
        for message in group.host().gather_bytes(&message, 0)?.unwrap_or_default() {
            for bytes in postcard::from_bytes::<Vec<&[u8]>>(&message).map_err(Error::other)? {
                self.0.push(files::decode_tensors(bytes)?);
            }
        }
        Ok(())
    }
}
