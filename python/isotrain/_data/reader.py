"""The calls that a worker serves. Without workers, this process makes them itself."""

import functools
from collections.abc import Callable
from typing import Any

from .._state.reach import copied
from .digest import Digest
from .probe import Findings, probe
from .reading import Parts, Request, SampleReader
from .streams import Piece, ShardStream, StreamPlan


class Reader:
    def __init__(self, parts: Parts, start_stream: Callable[[int], object] | None = None) -> None:
        """`start_stream` is the `worker_init_fn` of a stream, whose workers are the shards."""
        self.parts, self._start_stream = parts, start_stream
        # What each shard has to itself, for one epoch.
        self._copies: dict[int, SampleReader] = {}
        self._streams: dict[int, ShardStream] = {}

    @functools.cached_property
    def shared(self) -> SampleReader:
        return SampleReader(self.parts)

    def probe(self, training: bool, indices: list[Any] | None) -> Findings:
        return probe(self.shared, training, indices)

    def read(self, request: Request) -> Any:
        return self._copies.get(request.shard, self.shared).read(request)

    def make_copy(self, shard: int) -> None:
        """From now on, the shard's samples come from a data set and a collator of its own."""
        self._copies[shard] = SampleReader(copied(self.parts))

    def pass_over(self, request: Request) -> None:
        """Reads a batch only for the state that it leaves."""
        self.read(request)

    def open_stream(self, plan: StreamPlan, state: bytes | None) -> None:
        self._streams[plan.shard] = ShardStream(self.parts, plan, state, self._start_stream)

    def next_piece(self, shard: int, fills: bool) -> Piece:
        return self._streams[shard].next(fills)

    def start_again(self, shard: int) -> Digest | None:
        return self._streams[shard].start_again()

    def pass_over_piece(self, shard: int) -> None:
        self._streams[shard].next(fills=False)
