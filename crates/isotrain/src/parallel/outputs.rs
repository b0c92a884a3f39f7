use tch::Tensor;

use crate::{Error, NamedTensors, ProcessGroup, Result, tensor_bytes};

/// What validation steps gave to [`StepOutput::output`](crate::StepOutput::output), in the data
/// set's order, with each sample once.
#[derive(Debug, Default)]
pub struct Outputs {
    batches: Vec<NamedTensors>,
    indices: Vec<usize>,
}

impl Outputs {
    /// One output of all steps, joined along the first dimension.
    pub fn concat(&self, name: &str) -> Result<Tensor> {
        match self.batches.iter().map(|batch| batch.get(name)).collect::<Option<Vec<_>>>() {
            Some(parts) if !parts.is_empty() => Ok(Tensor::f_cat(&parts, 0)?),
            _ => Err(Error::invalid(format!(
                "a metric needs `{name}`, which val_step does not output"
            ))),
        }
    }

    /// The outputs of each shard's batch, for shapes that cannot be joined.
    pub fn batches(&self) -> &[NamedTensors] {
        &self.batches
    }

    /// The samples' numbers in the data set. Those that were left out as unreadable are missing.
    pub fn indices(&self) -> &[usize] {
        &self.indices
    }

    /// Appends, on rank 0, the outputs that every rank's shards gave for one batch.
    pub(super) fn gather(
        &mut self,
        group: &ProcessGroup,
        local: &[(&[usize], NamedTensors)],
    ) -> Result<()> {
        let encoded = local
            .iter()
            .map(|(indices, tensors)| Ok((indices, tensor_bytes::encode_tensors(tensors)?)))
            .collect::<Result<Vec<_>>>()?;
        let message = postcard::to_stdvec(&encoded).map_err(Error::other)?;
        for message in group.host().gather_bytes(&message, 0)?.unwrap_or_default() {
            let shards: Vec<(Vec<usize>, &[u8])> =
                postcard::from_bytes(&message).map_err(Error::other)?;
            for (indices, bytes) in shards {
                self.indices.extend(indices);
                self.batches.push(tensor_bytes::decode_tensors(bytes)?);
            }
        }
        Ok(())
    }
}
