//! Lends tensors to the collectives on bytes. A device's tensors are copied there and back.

use tch::Tensor;

use super::dense;
use crate::{Device, Error, Result};

/// The tensor itself if its values lie in row-major order in host memory, or else such a copy.
fn on_host(tensor: &Tensor) -> Result<Tensor> {
    Ok(Device::CPU.place(&dense(tensor)?)?.f_contiguous()?)
}

/// Runs `collective` on the tensors' bytes, which must not overlap.
pub(super) fn edit(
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
pub(super) fn produce(
    input: &Tensor,
    shape: &[i64],
    collective: impl FnOnce(&[u8], &mut [u8]) -> isotrain_comm::Result<()>,
) -> Result<Tensor> {
    let mut pair = [on_host(input)?, Device::CPU.zeros(shape, input.f_kind()?)?];
    edit(&mut pair, |bytes| {
        let (input, output) = bytes.split_at_mut(1);
        collective(input[0], output[0])
    })?;
    Device::of(input).place(&pair[1])
}
