//! The collectives between nodes: groups of ranks that share memory.
//!
//! Only a node's first rank, its leader, uses the network. Every collective starts with a round in
//! which all ranks compare their calls, and small ones travel in that round.

use std::sync::Arc;

use super::link::{Buffer, Link, break_job, cut};
use super::{Traffic, Wire};
use crate::call::{Call, Signature, describe_mismatch};
use crate::reduction::{Partial, Plan, Reduction, SpareBlocks};
use crate::shm::Segment;
use crate::transport::Transport;
use crate::{Error, Result};

/// The most bytes of a rank that travel in the first round.
const INLINE: usize = 2048;
const WORD: usize = size_of::<u64>();
/// A signature and a length.
const HEADER: usize = size_of::<Signature>() + WORD;
const LONGEST_CALL: usize = 256;
/// Within a node. The real calls have been compared by then, or are being.
const INNER: Call = Call::Barrier;

pub(super) struct Hosts {
    rank: usize,
    nodes: Vec<Vec<usize>>,
    /// For each rank, its node and its place there.
    locations: Vec<(usize, usize)>,
    local: Box<dyn Transport>,
    link: Option<Link>,
    segment: Arc<Segment>,
    calls_made: u64,
    inbox: Buffer,
    /// For the sums of subtrees to which this rank adds nothing.
    foreign_sums: Vec<Buffer>,
    spare: SpareBlocks,
}

/// Each part after its length.
fn pack<'a>(parts: impl IntoIterator<Item = &'a Vec<u8>>) -> Vec<u8> {
    let mut packed = Vec::new();
    for part in parts {
        packed.extend((part.len() as u64).to_le_bytes());
        packed.extend(part);
    }
    packed
}

fn unpack(mut packed: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    std::iter::from_fn(move || {
        let (length, rest) = packed.split_first_chunk()?;
        let part;
        (part, packed) = rest.split_at_checked(u64::from_le_bytes(*length) as usize)?;
        Some(part.to_vec())
    })
}

impl Hosts {
    /// A leader has a `wire`, on which the peers are the nodes.
    pub fn new(
        rank: usize,
        nodes: Vec<Vec<usize>>,
        local: Box<dyn Transport>,
        wire: Option<Box<dyn Wire>>,
        segment: Arc<Segment>,
    ) -> Self {
        let mut locations = vec![(0, 0); nodes.iter().map(Vec::len).sum()];
        for (node, ranks) in nodes.iter().enumerate() {
            ranks.iter().enumerate().for_each(|(place, &rank)| locations[rank] = (node, place));
        }
        let link =
            wire.map(|wire| Link::new(wire, locations[rank].0, nodes.len(), Arc::clone(&segment)));
        let (inbox, foreign_sums, spare) = Default::default();
        Self {
            rank,
            nodes,
            locations,
            local,
            link,
            segment,
            calls_made: 0,
            inbox,
            foreign_sums,
            spare,
        }
    }

    fn node(&self) -> usize {
        self.locations[self.rank].0
    }

    /// Gives every rank's bytes, of at most `room(rank)`, to the ranks of node `to` or of all.
    fn share(
        &mut self,
        own: &[u8],
        room: impl Fn(usize) -> usize,
        to: Option<usize>,
    ) -> Result<Vec<Vec<u8>>> {
        let (node, wants) = (self.node(), |node| to.is_none_or(|to| to == node));
        let ours = pack(&self.local.gather_bytes(INNER, own, self.link.is_some())?);
        let mut packed = Vec::new();
        if let Some(link) = &mut self.link {
            let others = || (0..self.nodes.len()).filter(|&other| other != node);
            let room_of = |other: usize| match wants(node) {
                true => self.nodes[other].iter().map(|&rank| WORD + room(rank)).sum(),
                false => 0,
            };
            let mut theirs =
                cut(self.inbox.bytes(others().map(room_of).sum()), others().map(room_of));
            let sends = others().filter(|&other| wants(other)).map(|other| (other, &ours[..]));
            link.exchange(
                sends.collect(),
                others().zip(theirs.iter_mut().map(|room| &mut **room)).collect(),
            )?;

            let mut all = vec![Vec::new(); self.locations.len()];
            for (other, message) in
                others().zip(theirs.iter().map(|room| &**room)).chain([(node, &ours[..])])
            {
                self.nodes[other]
                    .iter()
                    .zip(unpack(message))
                    .for_each(|(&rank, part)| all[rank] = part);
            }
            if self.nodes[node].len() == 1 {
                return Ok(all);
            }
            packed = pack(&all);
        }
        Ok(unpack(&self.local.gather_bytes(INNER, &packed, true)?[0]).collect())
    }

    /// Compares the calls. Returns the length of each rank's `payload`, and those that are small.
    fn begin(&mut self, call: Call, payload: &[u8]) -> Result<(Vec<usize>, Vec<Vec<u8>>)> {
        if let Some(cause) = self.segment.first_cause().get() {
            return Err(Error::Broken(cause.to_string()));
        }
        self.calls_made += 1;
        let signature = call.signature().map(u64::to_le_bytes);
        let inline = if payload.len() <= INLINE { payload } else { &[] };
        let own =
            [signature.as_flattened(), &(payload.len() as u64).to_le_bytes(), inline].concat();
        let mut all = self.share(&own, |_| HEADER + INLINE, None)?;
        if !all
            .iter()
            .all(|theirs| theirs.len() >= HEADER && theirs.starts_with(signature.as_flattened()))
        {
            let words = call.to_string();
            let calls = self.share(
                &words.as_bytes()[..words.len().min(LONGEST_CALL)],
                |_| LONGEST_CALL,
                None,
            )?;
            let calls =
                Vec::from_iter(calls.iter().map(|call| String::from_utf8_lossy(call).into()));
            return Err(break_job(&self.segment, describe_mismatch(self.calls_made, &calls)));
        }
        let length = |theirs: &mut Vec<u8>| {
            theirs
                .drain(..HEADER)
                .rev()
                .take(WORD)
                .fold(0, |length, byte| length << 8 | usize::from(byte))
        };
        Ok((all.iter_mut().map(length).collect(), all))
    }
}

impl Transport for Hosts {
    fn barrier(&mut self, call: Call) -> Result<()> {
        self.begin(call, &[]).map(drop)
    }

    fn broadcast(&mut self, call: Call, data: &mut [u8], root: usize) -> Result<()> {
        let (_, small) = self.begin(call, if self.rank == root { data } else { &[] })?;
        if data.len() <= INLINE {
            data.copy_from_slice(&small[root]);
            return Ok(());
        }
        let ((source, place), node) = (self.locations[root], self.node());
        if node == source {
            self.local.broadcast(INNER, data, place)?;
        }
        self.link.iter_mut().try_for_each(|link| link.broadcast(data, source))?;
        if node == source { Ok(()) } else { self.local.broadcast(INNER, data, 0) }
    }

    fn all_gather(&mut self, call: Call, input: &[u8], output: &mut [u8]) -> Result<()> {
        let parts = self.gather_bytes(call, input, true)?;
        output
            .chunks_mut(input.len().max(1))
            .zip(parts)
            .for_each(|(room, part)| room.copy_from_slice(&part));
        Ok(())
    }

    fn gather_bytes(&mut self, call: Call, input: &[u8], _: bool) -> Result<Vec<Vec<u8>>> {
        let (lengths, small) = self.begin(call, input)?;
        let root = if let Call::GatherBytes { root } = call { root } else { None };
        match lengths.iter().all(|&length| length <= INLINE) {
            true => Ok(small),
            false => {
                self.share(input, |rank| lengths[rank], root.map(|root| self.locations[root].0))
            }
        }
    }

    fn all_reduce(&mut self, call: Call, how: Reduction, partials: &mut [&mut [u8]]) -> Result<()> {
        let length = partials[0].len();
        if how.plan.most_partials * length <= INLINE {
            let (_, small) = self.begin(call, &partials.concat())?;
            let aligned = Vec::from_iter(
                small.iter().map(|bytes| bytemuck::pod_collect_to_vec::<u8, u64>(bytes)),
            );
            let input =
                |Partial { rank, index }| &bytemuck::cast_slice(&aligned[rank])[index * length..];
            how.evaluate(partials[0], input, &mut self.spare);
            return Ok(());
        }
        self.begin(call, &[])?;
        let ((node, place), split) =
            (self.locations[self.rank], how.plan.split(&self.locations, self.nodes.len()));

        // The subtrees that this node holds whole. Each sum replaces the first of a rank's parts.
        let subtrees = &split.inner[node];
        self.foreign_sums.resize_with(self.foreign_sums.len().max(subtrees.len()), Buffer::default);
        let (mut rest, mut sums) = (&mut *partials, Vec::new());
        for (plan, foreign) in subtrees.iter().zip(&mut self.foreign_sums) {
            let mut parts = match rest.split_off_mut(..plan.partials_of(place)) {
                Some(parts @ [_, ..]) => Vec::from_iter(parts.iter_mut().map(|part| &mut **part)),
                _ => vec![foreign.bytes(length)],
            };
            self.local.all_reduce(INNER, Reduction { plan, divisor: None, ..how }, &mut parts)?;
            sums.push(parts.swap_remove(0));
        }
        // The leader's first part is in the first subtree, so the result lands there.
        if let Some(link) = &mut self.link {
            link.reduce(&split, how, &mut sums, &mut self.inbox, &mut self.spare)?;
        }
        self.local.broadcast(INNER, partials[0], 0)
    }

    fn sum_natively(&mut self, call: Call, how: Reduction, values: &mut [u8]) -> Result<()> {
        self.begin(call, &[])?;
        let plan = &Plan::over_ranks(self.nodes[self.node()].len());
        self.local.all_reduce(INNER, Reduction { plan, divisor: None, ..how }, &mut [values])?;
        if let Some(link) = self.link.as_mut().filter(|_| !values.is_empty()) {
            link.sum_natively(how.dtype, values)?;
            how.divide(values);
        }
        self.local.broadcast(INNER, values, 0)
    }

    fn reduce_scatter(
        &mut self,
        call: Call,
        how: Reduction,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<()> {
        let mut whole = Buffer::default();
        let whole = whole.bytes(input.len());
        whole.copy_from_slice(input);
        self.all_reduce(call, how, &mut [whole])?;
        output.copy_from_slice(&whole[self.rank * output.len()..][..output.len()]);
        Ok(())
    }

    fn traffic(&self) -> Traffic {
        self.link.as_ref().map(|link| link.traffic).unwrap_or_default()
    }
}
