//! What a [`Group`](crate::Group) needs from the thing that moves its bytes.

use crate::call::Call;
use crate::reduction::Reduction;
use crate::{Result, Traffic};

/// Collectives on bytes whose sizes and alignment the group has checked.
///
/// Each method must fail on every rank, before it changes its output, unless all ranks pass an
/// equal `call`. None may wait for ever.
pub(crate) trait Transport: Send {
    fn barrier(&mut self, call: Call) -> Result<()>;

    fn broadcast(&mut self, call: Call, data: &mut [u8], root: usize) -> Result<()>;

    /// Fills `output` with the ranks' inputs, in rank order.
    fn all_gather(&mut self, call: Call, input: &[u8], output: &mut [u8]) -> Result<()>;

    /// Returns the ranks' inputs, of any lengths, if this rank `receives`.
    fn gather_bytes(&mut self, call: Call, input: &[u8], receives: bool) -> Result<Vec<Vec<u8>>>;

    /// Reduces all ranks' partial sums into the first partial sum of each rank.
    fn all_reduce(&mut self, call: Call, how: Reduction, partials: &mut [&mut [u8]]) -> Result<()>;

    /// Adds `values` over the ranks, in whatever order is the network library's.
    fn sum_natively(&mut self, call: Call, how: Reduction, values: &mut [u8]) -> Result<()> {
        self.all_reduce(call, how, &mut [values])
    }

    fn traffic(&self) -> Traffic {
        Traffic::default()
    }

    /// Reduces the ranks' inputs, and keeps this rank's equal share of the result.
    fn reduce_scatter(
        &mut self,
        call: Call,
        how: Reduction,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<()>;
}

/// The transport of a world of one.
pub(crate) struct Alone;

impl Transport for Alone {
    fn barrier(&mut self, _: Call) -> Result<()> {
        Ok(())
    }

    fn broadcast(&mut self, _: Call, _: &mut [u8], _: usize) -> Result<()> {
        Ok(())
    }

    fn all_gather(&mut self, _: Call, input: &[u8], output: &mut [u8]) -> Result<()> {
        output.copy_from_slice(input);
        Ok(())
    }

    fn gather_bytes(&mut self, _: Call, input: &[u8], _: bool) -> Result<Vec<Vec<u8>>> {
        Ok(vec![input.to_vec()])
    }

    fn all_reduce(&mut self, _: Call, how: Reduction, partials: &mut [&mut [u8]]) -> Result<()> {
        if !partials[0].is_empty() {
            how.divide(partials[0]);
        }
        Ok(())
    }

    fn reduce_scatter(
        &mut self,
        call: Call,
        _: Reduction,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<()> {
        self.all_gather(call, input, output)
    }
}
