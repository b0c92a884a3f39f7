//! Digests of batches and gradients, for a step's fingerprint. None waits for a device.

use isotrain_core::fingerprint::{ROW_WORDS, ShardDigest, hash, pieces, seed_of};
use isotrain_torch::{PendingCopy, hash_bytes};
use tch::{Kind, Tensor};

use crate::data::ShardBatch;
use crate::nested::{Nested, map_tensors};
use crate::{Device, Parameters, ProcessGroup, Result};

/// The sum of some tensors' hashes, of which a device's are still on their way.
#[derive(Default)]
pub(crate) struct PendingDigest {
    on_host: u64,
    /// Each with its seed.
    on_device: Vec<(PendingCopy, u64)>,
    tensors: usize,
}

fn hash_whole(tensor: &Tensor, seed: u64) -> Result<u64> {
    let dense = tensor.f_resolve_conj()?.f_resolve_neg()?.f_contiguous()?;
    let length = dense.numel() * dense.f_kind()?.elt_size_in_bytes();
    Ok(hash_bytes(&dense, 0..length, seed, hash)?)
}

/// The sums of the rows of a tensor's bits, as integers that wrap around. Any order gives the same.
fn condensed(tensor: &Tensor) -> Result<Tensor> {
    let kind = match tensor.f_kind()?.elt_size_in_bytes() {
        1 => Kind::Uint8,
        2 => Kind::Int16,
        _ => Kind::Int,
    };
    let words = tensor.f_contiguous()?.f_view([-1])?.f_view_dtype(kind)?;
    let (length, row) = (words.numel() as i64, ROW_WORDS as i64);
    let rest = words.f_narrow(0, length - length % row, length % row)?;
    let rows = words.f_narrow(0, 0, length - length % row)?.f_view([length / row, row])?;
    Ok(Tensor::f_cat(&[rows.f_sum_dim_intlist(1, false, kind)?, rest], 0)?)
}

impl PendingDigest {
    pub fn add(&mut self, tensor: &Tensor) -> Result<()> {
        if !tensor.defined() {
            return Ok(());
        }
        let seed = seed_of(self.tensors, &tensor.size());
        self.tensors += 1;
        if tensor.is_sparse() || tensor.numel() == 0 {
            return Ok(());
        }
        if Device::of(tensor).is_cpu() {
            self.on_host = self.on_host.wrapping_add(hash_whole(tensor, seed)?);
        } else {
            self.on_device.push((PendingCopy::start(&condensed(&tensor.f_detach()?)?)?, seed));
        }
        Ok(())
    }

    /// This rank's share of the summed gradient, which all ranks have.
    pub fn of_gradient(parameters: &Parameters, group: &ProcessGroup) -> Result<Self> {
        let (mut digest, layout) = (Self::default(), parameters.layout());
        let Some(gradient) = parameters.gradient() else { return Ok(digest) };
        if !layout.device.is_cpu() {
            for span in layout.spans(|slot| gradient.used[slot] && group.is_master()) {
                // The sign of the padding's zeros depends on the ranks.
                digest.add(&gradient.values.span(&span)?.f_add_scalar(0)?)?;
            }
            return Ok(digest);
        }
        let size = |slot: usize| layout.buckets[layout.slots[slot].bucket].element_bytes;
        let elements = |slot: usize| layout.slots[slot].shape.iter().product::<i64>() as usize;
        let length = |slot: usize| usize::from(gradient.used[slot]) * elements(slot) * size(slot);
        for piece in pieces((0..layout.slots.len()).map(length), group.host()) {
            let slot = &layout.slots[piece.tensor];
            let start = slot.elements.start as usize * size(piece.tensor);
            let bytes = start + piece.bytes.start..start + piece.bytes.end;
            let own = hash_bytes(&gradient.values.bucket(slot.bucket)?, bytes, piece.seed, hash)?;
            digest.on_host = digest.on_host.wrapping_add(own);
        }
        Ok(digest)
    }

    /// Waits for the work that came before it, and for none that came later.
    pub fn read(&self) -> Result<u64> {
        let add = |sum: u64, (copy, seed): &(PendingCopy, u64)| {
            Ok(sum.wrapping_add(hash_whole(&copy.finish()?, *seed)?))
        };
        self.on_device.iter().try_fold(self.on_host, add)
    }
}

/// The digests of a step's batches, taken before a model can change those.
pub(crate) enum BatchDigests {
    Pending(Vec<(usize, Vec<usize>, PendingDigest)>),
    Known(Vec<ShardDigest>),
}

impl Default for BatchDigests {
    fn default() -> Self {
        Self::Known(Vec::new())
    }
}

impl BatchDigests {
    pub fn of<B: Nested>(batches: &[ShardBatch<B>]) -> Result<Self> {
        let of_shard = |batch: &ShardBatch<B>| {
            let mut digest = PendingDigest::default();
            map_tensors(&batch.data, |tensor| digest.add(tensor).map(|()| tensor.shallow_clone()))?;
            Ok((batch.shard, batch.indices.clone(), digest))
        };
        let with_samples = batches.iter().filter(|batch| !batch.indices.is_empty());
        with_samples.map(of_shard).collect::<Result<_>>().map(Self::Pending)
    }

    pub fn read(self) -> Result<Vec<ShardDigest>> {
        let read = |(shard, samples, digest): (_, _, PendingDigest)| {
            Ok(ShardDigest { shard, digest: digest.read()?, samples })
        };
        match self {
            Self::Pending(own) => own.into_iter().map(read).collect(),
            Self::Known(all) => Ok(all),
        }
    }
}
