//! What one shard's step has given to its collectives and got from them. With that, any rank can
//! compute the shard again alone.

use std::time::Duration;

use super::calls::{Call, Part, Reply, RunningShard};
use crate::parallel::PendingDigest;
use crate::{Error, ProcessGroup, Result};

/// The results of a pass's collectives, each with its name. All shards get the same.
pub(crate) type Replies = Vec<(String, Reply)>;

#[derive(Default)]
pub(crate) struct Transcript {
    /// See the core's `ShardResult::sent`.
    pub sent: Vec<Option<u64>>,
    pub replies: Replies,
    /// True if the step has also used the ranks' group directly, which cannot be replayed.
    pub is_incomplete: bool,
    is_replay: bool,
    time_in_collectives: Duration,
}

impl Transcript {
    /// One whose collectives get these `replies`, and involve no other shard.
    pub fn replaying(replies: &Replies) -> Result<Self> {
        let copy = |(name, reply): &(String, Reply)| Ok((name.clone(), reply.copy()?));
        let replies = replies.iter().map(copy).collect::<Result<_>>()?;
        Ok(Self { replies, is_replay: true, ..Self::default() })
    }

    /// Runs the `step` of the shard that is running on this thread.
    pub fn follow<T>(
        self,
        group: &ProcessGroup,
        step: impl FnOnce() -> Result<T>,
    ) -> Result<(T, Self)> {
        let Some(running) = RunningShard::current() else { return Ok((step()?, self)) };
        let before = group.host().time_in_collectives();
        running.transcript.replace(Some(self));
        let result = step()?;
        let mut own = running.transcript.take().unwrap_or_default();
        own.is_incomplete = group.host().time_in_collectives() != before + own.time_in_collectives;
        Ok((result, own))
    }

    /// Notes a call, and has it `meet` the other shards' unless this is a replay.
    pub(super) fn pass_on(
        &mut self,
        group: &ProcessGroup,
        call: Call,
        meet: impl FnOnce(Call) -> Result<Reply>,
    ) -> Result<Reply> {
        self.sent.push(digest_of(&call.part)?);
        if self.is_replay {
            return match self.replies.get(self.sent.len() - 1) {
                Some((name, reply)) if *name == call.name => reply.copy(),
                _ => Err(Error::invalid(format!("it calls {}, unlike on its own rank", call.name))),
            };
        }
        let (name, before) = (call.name.clone(), group.host().time_in_collectives());
        let reply = meet(call)?;
        self.time_in_collectives += group.host().time_in_collectives() - before;
        self.replies.push((name, reply.copy()?));
        Ok(reply)
    }
}

fn digest_of(part: &Part) -> Result<Option<u64>> {
    let Part::Term(term) = part else { return Ok(Some(0)) };
    if term.f_isfinite()?.f_all()?.f_int64_value(&[])? == 0 {
        return Ok(None);
    }
    let mut digest = PendingDigest::default();
    digest.add(term)?;
    digest.read().map(Some)
}
