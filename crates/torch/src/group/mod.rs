//! Collectives on tensors: `on_host` as bytes, or `on_device` over the device's own `link`.

mod connection;
mod link;
mod on_device;
mod on_host;

use std::sync::{Arc, Mutex};

use connection::Connection;
use isotrain_comm::{DType, Group, ReduceOp};
use link::Link;
use on_host::{edit, produce};
use tch::{Kind, Tensor};

use crate::{Device, Error, Event, Result, TensorExt};

/// The ranks of a job, with collectives on tensors. Clones are handles to the same group.
///
/// The rules are those of [`Group`], which [`host`](Self::host) gives for slices and bytes. The
/// collectives are outside autograd.
#[derive(Debug, Clone)]
pub struct ProcessGroup(Group, Arc<Mutex<Option<Arc<Connection>>>>);

impl From<Group> for ProcessGroup {
    fn from(group: Group) -> Self {
        Self(group, Arc::default())
    }
}

impl ProcessGroup {
    /// A world of one, in which every collective works and nothing is sent.
    pub fn single() -> Self {
        Group::single().into()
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

    /// Runs `collective` on flat forms of `tensors`, if their device has a link, and says whether.
    ///
    /// The hosts compare the `call` first, since a back end would hang on a mismatch.
    fn over_link(
        &self,
        call: impl FnOnce(String) -> String,
        tensors: &[Tensor],
        collective: impl FnOnce(&Link, &[Tensor]) -> Result<()>,
    ) -> Result<bool> {
        let Some(connection) = self.link(Device::of(&tensors[0])) else { return Ok(false) };
        let flatten = |tensor| Ok(dense(tensor)?.f_contiguous()?.f_view(-1)?);
        let flat = tensors.iter().map(flatten).collect::<Result<Vec<_>>>()?;
        let values =
            format!("{} × {} on {}", flat[0].numel(), dtype(&flat[0])?, connection.device.kind());
        self.0.meet(&call(values))?;
        if flat[0].numel() > 0 {
            let watchdog = self.0.start_watchdog(|| connection.aborter())?;
            let mut outcome = collective(&connection.link, &flat);
            if let Some(watchdog) = watchdog {
                outcome = outcome.and_then(|()| Event::now(connection.device)?.wait(true));
                watchdog.finish(outcome.is_ok())?;
            }
            outcome?;
        }
        if !tensors[0].is_contiguous() {
            tensors[0].f_detach()?.f_copy_(&flat[0].f_view_as(&tensors[0])?)?;
        }
        Ok(true)
    }

    /// Replaces the values with those of rank `root`.
    pub fn broadcast(&self, tensor: &mut Tensor, root: usize) -> Result<()> {
        let (dtype, tensors) = (dtype(tensor), std::slice::from_mut(tensor));
        let call = |values| format!("broadcast({values}, from rank {root})");
        let is_done = root < self.world_size()
            && dtype.is_ok()
            && (self.is_alone_with(&tensors[0])?
                || self.over_link(call, tensors, |link, flat| link.broadcast(&flat[0], root))?);
        // A copy needs no arithmetic, so any other type can travel as bytes.
        let dtype = dtype.unwrap_or(DType::U8);
        if is_done {
            Ok(())
        } else {
            edit(tensors, |bytes| self.0.broadcast_raw(dtype, bytes[0], root))
        }
    }

    /// Replaces each value with its reduction over the ranks.
    pub fn all_reduce(&self, tensor: &mut Tensor, op: ReduceOp) -> Result<()> {
        let (dtype, ranks) = (dtype(tensor)?, self.world_size());
        let tensors = std::slice::from_mut(tensor);
        if self.travels_as_it_lies(&tensors[0]) {
            return edit(tensors, |bytes| self.0.all_reduce_raw(dtype, bytes[0], op));
        }
        if op == ReduceOp::Mean && !dtype.is_float() {
            return Err(isotrain_comm::Error::MeanOf(dtype).into());
        }
        let (shards, call) =
            (self.0.shards(ranks)?, |values| format!("all_reduce({values}, {op})"));
        let reduce = |link: &Link, flat: &[Tensor]| {
            on_device::reduce(link, (self.rank(), ranks), shards, flat, op)
        };
        if !self.is_alone_with(&tensors[0])? && !self.over_link(call, tensors, reduce)? {
            let undivided = if op == ReduceOp::Mean { ReduceOp::Sum } else { op };
            edit(tensors, |bytes| self.0.all_reduce_raw(dtype, bytes[0], undivided))?;
        }
        divide(&tensors[0], if op == ReduceOp::Mean { ranks as f64 } else { 1.0 })
    }

    /// Stacks the ranks' tensors along a new first dimension.
    pub fn all_gather(&self, tensor: &Tensor) -> Result<Tensor> {
        let (dtype, device) = (dtype(tensor)?, Device::of(tensor));
        let shape = [&[self.world_size() as i64], &tensor.size()[..]].concat();
        if !self.is_connected(device) {
            return produce(tensor, &shape, |input, output| {
                self.0.all_gather_raw(dtype, input, output)
            });
        }
        let all = device.empty(&shape, tensor.f_kind()?, false)?;
        let gather = |link: &Link, flat: &[Tensor]| link.all_gather(&all.f_view(-1)?, &flat[0]);
        self.over_link(
            |values| format!("all_gather({values})"),
            &[dense(tensor)?.f_contiguous()?],
            gather,
        )?;
        Ok(all)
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
        if self.travels_as_it_lies(tensor) {
            return produce(tensor, &shape, |input, output| {
                self.0.reduce_scatter_raw(dtype, input, output, op)
            });
        }
        let mut whole = tensor.snapshot()?;
        self.all_reduce(&mut whole, op)?;
        whole.f_narrow(0, self.rank() as i64 * shape[0], shape[0])?.snapshot()
    }

    /// See [`Group::sum_shards`].
    #[doc(hidden)]
    pub fn sum_shards(&self, shards: usize, partials: &mut [Tensor], divisor: f64) -> Result<()> {
        let kinds = partials.iter().map(dtype).collect::<Result<Vec<_>>>()?;
        let dtype = match kinds[..] {
            [dtype, ..] if kinds.iter().all(|&other| other == dtype) => dtype,
            _ => {
                return Err(Error::Tensor(format!(
                    "partial sums must be of one type, not {kinds:?}"
                )));
            }
        };
        if self.travels_as_it_lies(&partials[0]) {
            return edit(partials, |bytes| self.0.sum_shards(shards, dtype, bytes, divisor));
        }
        let dealt = self.0.check_partials(shards, dtype, partials.iter().map(Tensor::numel))?;
        let (place, call) = ((self.rank(), self.world_size()), |values| {
            format!("sum of {shards} shards({values})")
        });
        let reduce = |link: &Link, flat: &[Tensor]| {
            on_device::reduce(link, place, dealt, flat, ReduceOp::Sum)
        };
        if !self.is_alone_with(&partials[0])? && !self.over_link(call, partials, reduce)? {
            edit(partials, |bytes| self.0.sum_shards(shards, dtype, bytes, 1.0))?;
        }
        divide(&partials[0], divisor)
    }

    /// See [`Group::sum_natively`].
    #[doc(hidden)]
    pub fn sum_natively(&self, tensor: &mut Tensor, divisor: f64) -> Result<()> {
        let (dtype, tensors) = (dtype(tensor)?, std::slice::from_mut(tensor));
        let call = |values| format!("native sum({values})");
        match self.is_alone_with(&tensors[0])?
            || self.over_link(call, tensors, |link, flat| link.sum(&flat[0]))?
        {
            true => divide(&tensors[0], divisor),
            false => edit(tensors, |bytes| self.0.sum_natively(dtype, bytes[0], divisor)),
        }
    }

    fn travels_as_it_lies(&self, tensor: &Tensor) -> bool {
        Device::of(tensor).is_cpu()
    }

    /// Whether a device's tensor can stay where it is, since there is nobody to send it to.
    fn is_alone_with(&self, tensor: &Tensor) -> Result<bool> {
        let device = Device::of(&dense(tensor)?);
        Ok(self.world_size() == 1 && !device.is_cpu() && !self.is_connected(device))
    }
}

/// On the device whichever way the sum went, since it may round a division otherwise than the host.
fn divide(tensor: &Tensor, divisor: f64) -> Result<()> {
    if divisor != 1.0 {
        let _ = tensor.f_detach()?.f_div_scalar_(divisor)?;
    }
    Ok(())
}

/// The same memory, outside autograd.
fn dense(tensor: &Tensor) -> Result<Tensor> {
    match crate::tensor::is_dense(tensor) {
        true => Ok(tensor.f_detach()?),
        false => Err(Error::Tensor("collectives carry only dense tensors".into())),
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
