"""What the shards have given to a pass's collectives, and got from them.

With that, any rank can compute one of the shards again alone.
`crates/isotrain/src/cross_shard/transcript.rs` is the same in Rust.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from .. import _native
from .._base.errors import Error
from .world import Call

# The results of a pass's collectives, each with its name. All shards get the same.
Replies = list[tuple[str, Any]]


class Transcript:
    def __init__(self, replies: Iterable[tuple[str, Any]] = ()) -> None:
        self.replies: Replies = list(replies)
        self.sent: defaultdict[int, list[int | None]] = defaultdict(list)
        """For each shard, a digest of what it gave to each collective. None is not finite."""

    def note(self, shard: int, call: Call) -> None:
        tensor, digest = call.tensor, 0
        # Pickled objects travel as bytes, with padding that nothing has written.
        if tensor is not None and tensor.is_floating_point():
            if not tensor.isfinite().all():
                self.sent[shard].append(None)
                return
            digest = _native.checksum(tensor.detach())
        self.sent[shard].append(digest)

    def reply_to(self, shard: int, call: Call) -> Any:
        """For the call that was noted last."""
        index = len(self.sent[shard]) - 1
        if index >= len(self.replies) or self.replies[index][0] != call.name:
            raise Error(f"it calls {call.name}, unlike on its own rank")
        return self.replies[index][1]
