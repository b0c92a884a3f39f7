use isotrain_comm::{DType, Group, ReduceOp};
use tch::{Device, Kind, Tensor};

use crate::{Error, Result};

/// The ranks of a job, with collectives on tensors. Clones are handles to the same group.
///
/// The rules are those of [`Group`], which [`host`](Self::host) gives for slices and bytes. The
/// collectives are outside autograd.
#[derive(Debug, Clone)]
pub struct ProcessGroup(Group);

impl From<Group> for ProcessGroup {
    fn from(group: Group) -> Self {
        Self(group)
    }
}

impl ProcessGroup {
    /// A world of one, in which every collective works and nothing is sent.
    pub fn single() -> Self {
        Self(Group::single())
    }

    /// The same group, with collectives on slices and bytes.
    pub fn host(&self) -> &Group {
        &self.0
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.0.rank()
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.0.world_size()
    }

    /// This process's number among the ranks of its host.
    pub fn local_rank(&self) -> usize {
        self.0.local_rank()
    }

    /// Whether this is rank 0, which does the work that only one rank should.
    pub fn is_master(&self) -> bool {
        self.rank() == 0
    }

    /// Runs `work` on rank 0 alone. The other ranks go on at once.
    pub fn master_only<R>(&self, work: impl FnOnce() -> R) -> Option<R> {
        self.is_master().then(work)
    }

    /// Runs `work` on rank 0, and only then on the others: for a download that all will read.
    pub fn master_first<R>(&self, work: impl FnOnce() -> R) -> Result<R> {
        if self.is_master() {
            let result = work();
            self.barrier().map(|()| result)
        } else {
            self.barrier().map(|()| work())
        }
    }

    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        Ok(self.0.barrier()?)
    }

    /// Replaces the values with those of rank `root`.
    pub fn broadcast(&self, tensor: &mut Tensor, root: usize) -> Result<()> {
        // A copy needs no arithmetic, so any other type can travel as bytes.
        let dtype = dtype(tensor).unwrap_or(DType::U8);
        edit(std::slice::from_mut(tensor), |bytes| self.0.broadcast_raw(dtype, bytes[0], root))
    }

    /// Replaces each value with its reduction over the ranks.
    pub fn all_reduce(&self, tensor: &mut Tensor, op: ReduceOp) -> Result<()> {
        let dtype = dtype(tensor)?;
        edit(std::slice::from_mut(tensor), |bytes| self.0.all_reduce_raw(dtype, bytes[0], op))
    }

    /// Stacks the ranks' tensors along a new first dimension.
    pub fn all_gather(&self, tensor: &Tensor) -> Result<Tensor> {
        let dtype = dtype(tensor)?;
        let shape = [&[self.world_size() as i64], &tensor.size()[..]].concat();
        produce(tensor, &shape, |input, output| self.0.all_gather_raw(dtype, input, output))
    }

    /// Reduces over the ranks, cuts the first dimension into equal shares and returns this rank's.
    pub fn reduce_scatter(&self, tensor: &Tensor, op: ReduceOp) -> Result<Tensor> {
        let (dtype, ranks) = (dtype(tensor)?, self.world_size() as i64);
        let mut shape = tensor.size();
        match shape.first_mut() {
            Some(rows) if *rows % ranks == 0 => *rows /= ranks,
            _ => {
                return Err(Error::Tensor(format!(
                    "a tensor of shape {shape:?} has no {ranks} equal shares of rows"
                )));
            }
        }
        produce(tensor, &shape, |input, output| self.0.reduce_scatter_raw(dtype, input, output, op))
    }

    /// See [`Group::sum_shards`].
    pub fn sum_shards(&self, shards: usize, partials: &mut [Tensor], divisor: f64) -> Result<()> {
        let kinds = partials.iter().map(dtype).collect::<Result<Vec<_>>>()?;
        match kinds[..] {
            [dtype, ..] if kinds.iter().all(|&other| other == dtype) => {
                edit(partials, |bytes| self.0.sum_shards(shards, dtype, bytes, divisor))
            }
            _ => Err(Error::Tensor(format!("partial sums must be of one type, not {kinds:?}"))),
        }
    }

    /// See [`Group::sum_natively`].
    pub fn sum_natively(&self, tensor: &mut Tensor, divisor: f64) -> Result<()> {
        let dtype = dtype(tensor)?;
        edit(std::slice::from_mut(tensor), |bytes| self.0.sum_natively(dtype, bytes[0], divisor))
    }
}

fn dtype(tensor: &Tensor) -> Result<DType> {
    Ok(match tensor.f_kind()? {
        Kind::Float => DType::F32,
        Kind::Double => DType::F64,
        Kind::Half => DType::F16,
        Kind::BFloat16 => DType::BF16,
        Kind::Int64 => DType::I64,
        Kind::Int => DType::I32,
        Kind::Uint8 => DType::U8,
        Kind::Bool => DType::Bool,
        other => return Err(Error::Tensor(format!("collectives do not carry {other:?} tensors"))),
    })
}

/// The tensor itself if its values lie in row-major order in host memory, or else such a copy.
fn on_host(tensor: &Tensor) -> Result<Tensor> {
    if !tensor.defined() || tensor.is_sparse() || tensor.is_mkldnn() {
        return Err(Error::Tensor("collectives carry only dense tensors".into()));
    }
    Ok(tensor.f_detach()?.f_to_device(Device::Cpu)?.f_contiguous()?)
}

/// Runs `collective` on the tensors' bytes, which must not overlap.
fn edit(
    tensors: &mut [Tensor],
    collective: impl FnOnce(&mut [&mut [u8]]) -> isotrain_comm::Result<()>,
) -> Result<()> {
    let hosts = tensors.iter().map(on_host).collect::<Result<Vec<_>>>()?;
    let mut bytes: Vec<&mut [u8]> = Vec::new();
    let mut taken: Vec<std::ops::Range<usize>> = Vec::new();
    for host in &hosts {
        let (start, length) =
            (host.data_ptr().cast::<u8>(), host.numel() * host.f_kind()?.elt_size_in_bytes());
        let range = start.addr()..start.addr() + length;
        if taken.iter().any(|other| other.start < range.end && range.start < other.end) {
            return Err(Error::Tensor("the tensors of one collective must not overlap".into()));
        }
        if length > 0 && start.is_null() {
            return Err(Error::Tensor("collectives carry only tensors that have memory".into()));
        }
        taken.push(range);
        bytes.push(match length {
            0 => &mut [],
            // SAFETY: `host` is dense, on the CPU and alive, and overlaps no other slice. The
            // slices go only to a collective, which runs no code that could reach the tensors.
            _ => unsafe { std::slice::from_raw_parts_mut(start, length) },
        });
    }
    collective(&mut bytes)?;
    for (tensor, host) in tensors.iter().zip(&hosts) {
        if tensor.data_ptr() != host.data_ptr() {
            tensor.f_detach()?.f_copy_(host)?;
        }
    }
    Ok(())
}

/// Runs `collective` from `input` to a new tensor of its type and device.
fn produce(
    input: &Tensor,
    shape: &[i64],
    collective: impl FnOnce(&[u8], &mut [u8]) -> isotrain_comm::Result<()>,
) -> Result<Tensor> {
    let mut pair = [on_host(input)?, Tensor::f_zeros(shape, (input.f_kind()?, Device::Cpu))?];
    edit(&mut pair, |bytes| {
        let (input, output) = bytes.split_at_mut(1);
        collective(input[0], output[0])
    })?;
    Ok(pair[1].f_to_device(input.device())?)
}
