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
}

/// How many bytes of messages wait to be decoded together.
const WAITING_BYTES: usize = 1 << 24;

/// Collects [`Outputs`] on rank 0.
///
/// Messages wait in one buffer. A small tensor kept from each step would lie between the step's
/// freed activations, whose memory the allocator then cannot use again.
#[derive(Default)]
pub(crate) struct OutputCollector {
    outputs: Outputs,
    waiting: Vec<u8>,
}

impl OutputCollector {
    /// Appends the outputs that every rank's shards gave for one batch: on rank 0, or `to_all`.
    pub(super) fn gather(
        &mut self,
        group: &ProcessGroup,
        local: &[(&[usize], NamedTensors)],
        to_all: bool,
    ) -> Result<()> {
        let encoded = local
            .iter()
            .map(|(indices, tensors)| Ok((indices, tensor_bytes::encode_tensors(tensors)?)))
            .collect::<Result<Vec<_>>>()?;
        let message = postcard::to_stdvec(&encoded).map_err(Error::other)?;
        let host = group.host();
        let all = if to_all {
            Some(host.all_gather_bytes(&message)?)
        } else {
            host.gather_bytes(&message, 0)?
        };
        self.waiting.extend(all.into_iter().flatten().flatten());
        if self.waiting.len() >= WAITING_BYTES {
            self.decode()?;
        }
        Ok(())
    }

    pub(crate) fn finish(mut self) -> Result<Outputs> {
        self.decode()?;
        Ok(self.outputs)
    }

    fn decode(&mut self) -> Result<()> {
        let mut rest = &self.waiting[..];
        while !rest.is_empty() {
            let shards: Vec<(Vec<usize>, &[u8])>;
            (shards, rest) = postcard::take_from_bytes(rest).map_err(Error::other)?;
            for (indices, bytes) in shards {
                self.outputs.indices.extend(indices);
                self.outputs.batches.push(tensor_bytes::decode_tensors(bytes)?);
            }
        }
        self.waiting.clear();
        Ok(())
    }
}
