//! Checks that the ranks are doing the same job. All ranks reach the same verdict.

use std::collections::BTreeMap;

use isotrain_comm::Group;
use isotrain_data::{Batches, OnError, Unreadable};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// Named facts in words, such as each variable's shape, for ranks to compare.
pub type Description = BTreeMap<String, String>;

/// Every rank's `value`, in rank order.
pub fn exchange<T: Serialize + DeserializeOwned>(group: &Group, value: &T) -> Result<Vec<T>> {
    let gathered = group.all_gather_bytes(&postcard::to_stdvec(value).map_err(Error::other)?)?;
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

/// Gives rank 0 every rank's `parts`, one rank after another. The other ranks get none.
pub fn gather_parts(group: &Group, parts: &[&[u8]]) -> Result<Vec<Vec<u8>>> {
    let message = postcard::to_stdvec(parts).map_err(Error::other)?;
    let mut all = Vec::new();
    for message in group.gather_bytes(&message, 0)?.unwrap_or_default() {
        let parts: Vec<&[u8]> = postcard::from_bytes(&message).map_err(Error::other)?;
        all.extend(parts.into_iter().map(Vec::from));
    }
    Ok(all)
}

/// Fails on the first entry in which a rank's description of its `subject` differs from rank 0's.
pub fn agree(group: &Group, subject: &str, ours: &Description) -> Result<()> {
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

/// Fails unless all ranks have the same `checksums` of their parameters.
pub fn same_weights(group: &Group, checksums: &Description) -> Result<()> {
    agree(group, "weights", checksums).map_err(|error| match error {
        Error::Invalid(difference) => Error::invalid(format!(
            "{difference} (as checksums)\nhint: every rank must make the same updates, \
             a step must change no parameter, all variables must be wrapped, and all hosts must round alike"
        )),
        other => other,
    })
}

/// What all ranks replaced or left out in the step that `batches` last yielded.
pub fn gather_unreadable<B: Send + 'static>(
    group: &Group,
    batches: &Batches<B>,
) -> Result<Vec<Unreadable>> {
    match batches.options().on_error {
        OnError::Stop => Ok(Vec::new()),
        _ => Ok(exchange(group, &batches.unreadable().to_vec())?.concat()),
    }
}

/// Fails unless all ranks have a global batch of this size and checksum.
pub fn same_batch(group: &Group, samples: usize, checksum: u64) -> Result<()> {
    let all = group.all_gather(&[samples as i64, checksum as i64])?;
    let Some((rank, theirs)) = all.chunks(2).enumerate().find(|(_, theirs)| **theirs != all[..2])
    else {
        return Ok(());
    };
    let difference = if theirs[0] == all[0] {
        "other values than rank 0".into()
    } else {
        format!("{} samples, and rank 0 has {}", theirs[0], all[0])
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
