//! The fixed tree, on a device: each rank finishes it for one slice, and the slices are gathered.

use isotrain_comm::{ReduceOp, Shards, TreeStack};
use tch::Tensor;

use super::Link;
use crate::{Device, Error, Result};

fn combine(op: ReduceOp, left: &Tensor, right: &Tensor) -> Result<Tensor> {
    Ok(match op {
        ReduceOp::Sum | ReduceOp::Mean => left.f_add(right),
        ReduceOp::Min => left.f_minimum(right),
        ReduceOp::Max => left.f_maximum(right),
        other => return Err(crate::Error::Tensor(format!("a device cannot take the {other}"))),
    }?)
}

/// `partials` are this rank's flat subtrees of `shards`. The result replaces the first.
pub(super) fn reduce(
    link: &Link,
    (rank, ranks): (usize, usize),
    shards: Shards,
    partials: &[Tensor],
    op: ReduceOp,
) -> Result<()> {
    let (length, kind) = (partials[0].numel(), partials[0].f_kind()?);
    let device = Device::of(&partials[0]);
    let width = length.div_ceil(ranks);
    let slice = |owner: usize| length.saturating_sub(owner * width).min(width) as i64;
    let subtrees = Vec::from_iter((0..ranks).map(|rank| shards.subtrees(rank)));

    // One exchange for the ranks' first partial sums, one for their second, and so on.
    let mut leaves = Vec::new();
    for turn in 0..subtrees.iter().map(Vec::len).max().unwrap_or(0) {
        let if_it_has_one =
            |sender: usize, length| if turn < subtrees[sender].len() { length } else { 0 };
        let received = Vec::from_iter((0..ranks).map(|sender| if_it_has_one(sender, slice(rank))));
        let sent = Vec::from_iter((0..ranks).map(|owner| if_it_has_one(rank, slice(owner))));
        let input = partials.get(turn).unwrap_or(&partials[0]).f_narrow(0, 0, sent.iter().sum())?;
        let inbox = device.empty(&[received.iter().sum()], kind, false)?;
        link.all_to_all((&inbox, &received), (&input, &sent))?;
        let parts = subtrees.iter().zip(inbox.f_split_with_sizes(&received, 0)?);
        leaves.extend(parts.filter_map(|(own, part)| Some((own.get(turn)?.clone(), part))));
    }
    leaves.sort_by_key(|(subtree, _)| subtree.start);
    let mut tree = TreeStack::<Result<Tensor>>::new(shards.count());
    for (subtree, part) in leaves {
        tree.push(subtree, Ok(part), |left, right| combine(op, &left?, &right?));
    }
    let (_, own) = tree.into_subtrees().next().ok_or(Error::Tensor("there is no shard".into()))?;

    // The last slices are short, and a gather needs equal ones.
    let all = device.empty(&[(width * ranks) as i64], kind, false)?;
    let room = all.f_narrow(0, (rank * width) as i64, width as i64)?;
    room.f_narrow(0, 0, slice(rank))?.f_copy_(&own?)?;
    link.all_gather(&all, &room)?;
    Ok(partials[0].shallow_clone().f_copy_(&all.f_narrow(0, 0, length as i64)?)?)
}
