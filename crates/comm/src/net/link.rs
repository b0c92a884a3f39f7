//! What the nodes' leaders do among themselves, over the wire.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Traffic, Wire};
use crate::reduction::{Partial, Reduction, SpareBlocks, Split};
use crate::shm::Segment;
use crate::{DType, Error, Failure, Result};

/// How long a network error waits for the control server or the master to name the dead rank.
pub(super) const DEATH_IS_NAMED_WITHIN: Duration = Duration::from_secs(5);

/// Bytes that are aligned for every element type, and kept for the next collective.
#[derive(Default)]
pub(super) struct Buffer(Vec<u64>);

impl Buffer {
    pub fn bytes(&mut self, length: usize) -> &mut [u8] {
        self.0.resize(self.0.len().max(length.div_ceil(size_of::<u64>())), 0);
        &mut bytemuck::cast_slice_mut(&mut self.0)[..length]
    }
}

pub(super) fn cut(mut bytes: &mut [u8], lengths: impl Iterator<Item = usize>) -> Vec<&mut [u8]> {
    lengths.filter_map(|length| bytes.split_off_mut(..length)).collect()
}

pub(super) fn break_job(segment: &Segment, problem: String) -> Error {
    segment.first_cause().offer(&Failure::new(&problem));
    Error::Broken(problem)
}

/// Why this host's ranks should wait no longer, if there is a reason.
pub(super) fn interruption(segment: &Segment) -> Option<Error> {
    let lost = segment.table().lost.get().map(|rank| Error::Lost(rank as usize));
    lost.or_else(|| segment.first_cause().get().map(|cause| Error::Broken(cause.to_string())))
}

/// A network's `error` ends the job, unless it turns out to have a cause within `patience`.
pub(super) fn await_loss(segment: &Segment, patience: Duration, error: io::Error) -> Error {
    let began = Instant::now();
    while began.elapsed() < patience {
        if let Some(cause) = interruption(segment) {
            return cause;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    break_job(segment, format!("the network failed on {}: {error}", super::host_name()))
}

/// A leader's end of the wire, on which the peers are the nodes.
pub(super) struct Link {
    wire: Box<dyn Wire>,
    node: usize,
    nodes: usize,
    segment: Arc<Segment>,
    pub traffic: Traffic,
}

impl Link {
    pub fn new(wire: Box<dyn Wire>, node: usize, nodes: usize, segment: Arc<Segment>) -> Self {
        Self { wire, node, nodes, segment, traffic: Traffic::default() }
    }

    pub fn exchange(
        &mut self,
        mut sends: Vec<(usize, &[u8])>,
        mut receives: Vec<(usize, &mut [u8])>,
    ) -> Result<()> {
        sends.retain(|(_, bytes)| !bytes.is_empty());
        receives.retain(|(_, bytes)| !bytes.is_empty());
        self.traffic.messages += sends.len() as u64;
        self.traffic.bytes += sends.iter().map(|(_, bytes)| bytes.len() as u64).sum::<u64>();
        let outcome = self.wire.exchange(&sends, &mut receives);
        self.checked(outcome)
    }

    pub fn sum_natively(&mut self, dtype: DType, values: &mut [u8]) -> Result<()> {
        let outcome = self.wire.sum(dtype, values);
        self.checked(outcome)
    }

    fn checked(&self, outcome: io::Result<()>) -> Result<()> {
        outcome.map_err(|error| await_loss(&self.segment, DEATH_IS_NAMED_WITHIN, error))
    }

    /// In each round, all leaders that have the data of node `source` pass it on.
    pub fn broadcast(&mut self, data: &mut [u8], source: usize) -> Result<()> {
        let Self { node, nodes, .. } = *self;
        let (turn, at) = ((node + nodes - source) % nodes, |turn| (turn + source) % nodes);
        for reached in (0..).map(|round| 1 << round).take_while(|&reached| reached < nodes) {
            if turn < reached && turn + reached < nodes {
                self.exchange(vec![(at(turn + reached), data)], Vec::new())?;
            } else if (reached..2 * reached).contains(&turn) {
                self.exchange(Vec::new(), vec![(at(turn - reached), data)])?;
            }
        }
        Ok(())
    }

    /// Each leader finishes the tree for its slice of the nodes' `sums`. All slices go to the first.
    pub fn reduce(
        &mut self,
        split: &Split,
        how: Reduction,
        sums: &mut [&mut [u8]],
        inbox: &mut Buffer,
        spare: &mut SpareBlocks,
    ) -> Result<()> {
        let (node, nodes, length) = (self.node, self.nodes, sums[0].len());
        let slice = |owner: usize| how.slice(length, nodes, owner);
        let (own, others) = (slice(node), || (0..nodes).filter(|&other| other != node));
        let senders = Vec::from_iter(
            others().flat_map(|other| std::iter::repeat_n(other, split.inner[other].len())),
        );
        let rooms = senders.len() + 1;
        let mut theirs = cut(inbox.bytes(rooms * own.len()), std::iter::repeat_n(own.len(), rooms));
        let result = theirs.pop().unwrap_or_default();
        let sends =
            others().flat_map(|other| sums.iter().map(move |sum| (other, &sum[slice(other)])));
        self.exchange(
            sends.collect(),
            senders.iter().copied().zip(theirs.iter_mut().map(|room| &mut **room)).collect(),
        )?;

        let input = |Partial { rank: sender, index }| match sender == node {
            true => &sums[index][own.clone()],
            false => &*theirs[senders.partition_point(|&other| other < sender) + index],
        };
        Reduction { plan: &split.outer, ..how }.evaluate(result, input, spare);

        let mut slices = cut(sums[0], (0..nodes).map(|owner| slice(owner).len()));
        slices.remove(node).copy_from_slice(result);
        self.exchange(
            others().map(|other| (other, &*result)).collect(),
            others().zip(slices).collect(),
        )
    }
}
