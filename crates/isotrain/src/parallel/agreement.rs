//! Checks that the ranks are doing the same job. All ranks reach the same verdict.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::variables::Description;
use crate::{Error, ProcessGroup, Result};

/// Every rank's `value`, in rank order.
pub(crate) fn exchange<T: Serialize + DeserializeOwned>(
    group: &ProcessGroup,
    value: &T,
) -> Result<Vec<T>> {
    let gathered =
        group.host().all_gather_bytes(&postcard::to_stdvec(value).map_err(Error::other)?)?;
    let decode = |(rank, bytes): (usize, &Vec<u8>)| {
        let out_of_step = |_| {
            Error::invalid(format!(
                "rank {rank} is at another point of the program than rank {}",
                group.rank()
            ))
        };
        postcard::from_bytes(bytes).map_err(out_of_step)
    };
    gathered.iter().enumerate().map(decode).collect()
}

/// Fails on the first entry in which a rank's description of its `subject` differs from rank 0's.
pub(crate) fn agree(group: &ProcessGroup, subject: &str, ours: &Description) -> Result<()> {
    let all = exchange(group, ours)?;
    for (rank, theirs) in all.iter().enumerate() {
        if let Some((name, first, other)) = differences(&all[0], theirs).into_iter().next() {
            return Err(Error::invalid(format!(
                "the ranks' {subject} differ: `{name}` is {first} on rank 0, but {other} on rank {rank}"
            )));
        }
    }
    Ok(())
}

pub(super) fn same_batch(group: &ProcessGroup, samples: usize, checksum: u64) -> Result<()> {
    let all = group.host().all_gather(&[samples as i64, checksum as i64])?;
    let Some((rank, theirs)) = all.chunks(2).enumerate().find(|(_, theirs)| **theirs != all[..2])
    else {
        return Ok(());
    };
    let difference = match theirs[0] == all[0] {
        true => "other values than rank 0".into(),
        false => format!("{} samples, and rank 0 has {}", theirs[0], all[0]),
    };
    Err(Error::invalid(format!(
        "the batch of rank {rank} has {difference}\n\
         hint: give every rank the same global batch; each takes its own shards from it"
    )))
}

/// Stands for the entry that one side lacks.
pub(crate) const MISSING: &str = "missing";

/// Each name whose entries differ, in order, with both entries.
pub(crate) fn differences<'a>(
    left: &'a Description,
    right: &'a Description,
) -> Vec<(&'a str, &'a str, &'a str)> {
    let entry = |side: &'a Description, name: &str| side.get(name).map_or(MISSING, String::as_str);
    let names: std::collections::BTreeSet<_> = left.keys().chain(right.keys()).collect();
    let entries =
        names.into_iter().map(|name| (name.as_str(), entry(left, name), entry(right, name)));
    entries.filter(|(_, left, right)| left != right).collect()
}
