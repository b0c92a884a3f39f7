//! The transport of a newcomer that sets itself up while the job's ranks train.

use crate::call::Call;
use crate::reduction::Reduction;
use crate::transport::Transport;
use crate::{Error, Result};

/// It answers as if every rank had given the same as this one. That is right for the engine's own
/// comparisons, and for whatever the run's state replaces. Other data is refused.
pub(crate) struct StubTransport {
    pub ranks: usize,
    pub is_engines: bool,
}

impl StubTransport {
    fn allow(&self, call: Call) -> Result<()> {
        if self.is_engines { Ok(()) } else { Err(refusal(call)) }
    }
}

fn refusal(call: Call) -> Error {
    Error::Argument(format!(
        "the program calls {call} before its first step, which a process that joins a running job cannot repeat"
    ))
}

impl Transport for StubTransport {
    fn barrier(&mut self, _: Call) -> Result<()> {
        Ok(())
    }

    fn broadcast(&mut self, call: Call, _: &mut [u8], _: usize) -> Result<()> {
        self.allow(call)
    }

    fn all_gather(&mut self, call: Call, input: &[u8], output: &mut [u8]) -> Result<()> {
        output.chunks_mut(input.len().max(1)).for_each(|part| part.copy_from_slice(input));
        self.allow(call)
    }

    fn gather_bytes(&mut self, call: Call, input: &[u8], _: bool) -> Result<Vec<Vec<u8>>> {
        self.allow(call).map(|()| vec![input.to_vec(); self.ranks])
    }

    fn all_reduce(&mut self, call: Call, _: Reduction, _: &mut [&mut [u8]]) -> Result<()> {
        if matches!(call, Call::AllReduce { .. }) { self.allow(call) } else { Err(refusal(call)) }
    }

    fn reduce_scatter(&mut self, call: Call, _: Reduction, _: &[u8], _: &mut [u8]) -> Result<()> {
        Err(refusal(call))
    }
}
