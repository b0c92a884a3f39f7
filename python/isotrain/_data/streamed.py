"""Steps that are put together from the shards' streams, and their resume."""

import itertools
import json
import re
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from .. import _native
from .._base import packing
from .._base.errors import Error, count, logger
from .._distributed.group import all_gather_json, gather_parts
from .._distributed.job import warn
from .._state import state_dict
from .batches import ShardBatch, ShardedBatch, Steps
from .contents import contents_of, unlike
from .digest import Digest, are_close, digest
from .indexed import fingerprint_of
from .reader import Reader
from .replay import replay
from .source import Consumer, Order, Source
from .streams import Piece, Stream, StreamPlan, is_hugging_faces
from .workers import Pool, Ticket

# A checkpoint has the digests of so many coming batches of each shard.
CHECKED = 2
# The names of arrays that `empty` may have made.
_SCRATCH = re.compile("buf|scratch|tmp")
_BUILD_IT_ALIKE = (
    "hint: build it alike on every rank, and leave dividing it to the loader; or build each shard's"
    " in the function of an isotrain.Stream"
)


class StreamedSource(Source):
    is_sequential = True
    pool: Pool

    def __init__(self, order: Order, consumer: Consumer, pool: Pool, is_batched: bool) -> None:
        """If it `is_batched`, each item of a stream is one shard's batch."""
        super().__init__(order, consumer, pool)
        self._batch_size = None if is_batched else order.batch_size
        if order.batch_size < consumer.shards and not is_batched:
            raise ValueError(
                f"batch_size must be at least the {consumer.shards} shards, since each has a stream"
            )
        self._local = consumer.place.local
        self._position = 0, 0
        """The epoch, and the steps of it that have been consumed."""
        self._kept: tuple[tuple[int, int], dict[int, Any]] | None = None
        """In an elastic job, all streams' last saved states with their position."""
        # The last step that was consumed, and those that have been read since.
        self._last: ShardedBatch | None = None
        self._coming: deque[ShardedBatch | Exception] = deque()
        self._steps: Steps | None = None
        self._resumes: dict[str, Any] | None = None
        self._can_encode = True
        # By shard, the start of a stream that all shards read, until that has been compared.
        self._starts: dict[int, Digest] = {}
        self._warned: set[str] = set()

    def settings(self) -> str:
        dataset, order = self.pool.reader.parts.dataset, self.order
        own = {"order": "stream", "batch_size": self._batch_size, "drop_last": order.drop_last}
        return json.dumps(own | {"fingerprint": f"{fingerprint_of(dataset):x}", "seed": order.seed})

    def compare_ranks(self, name: str) -> None:
        """A rank reads only its own streams, so the ranks compare what those are made from."""
        dataset, job = self.pool.reader.parts.dataset, self.consumer.job
        if isinstance(dataset, Stream):
            return
        if is_hugging_faces(dataset):
            division = repr(getattr(dataset, "_distributed", None))
            own = {"the division among the nodes": digest(division)}
        else:
            own = contents_of({"dataset": dataset}, callable, is_new=True)
        first, *others = all_gather_json(job, own)
        for rank, theirs in enumerate(others, 1):
            for path in unlike(first, theirs):
                problem = (
                    f"the ranks' {name} differs: `{path}` is another on rank {rank} than on rank 0"
                )
                if not _SCRATCH.search(path):
                    raise Error(f"{problem}\n{_BUILD_IT_ALIKE}")
                self._warn_once(f"{problem}\nhint: that is harmless if it is only written to")

    def batches(self, epoch: int, start: int = 0, last_step: int | None = None) -> Steps:
        saved, self._resumes = self._resumes, None
        self._last, self._coming = None, deque()
        self._position = epoch, start
        if saved:
            self._kept = self._position, saved.get("shards", {})
        if start:
            (kept_epoch, kept_step), shards = self._kept or ((-1, 0), {})
            is_usable = kept_epoch == epoch and kept_step <= start
            self._resume(epoch, start, shards if is_usable else {}, start - kept_step)
        else:
            self._kept = None
            for shard in self._local:
                self._open(shard, epoch, None)
        self._steps = self._pinned(self._read())
        with closing(self._steps):
            while True:
                step = self._coming.popleft() if self._coming else next(self._steps)
                if isinstance(step, Exception):
                    raise step
                if self._ends_epoch(step):
                    return
                self._last, self._position = step, (epoch, self._position[1] + 1)
                yield ShardedBatch([part for part in step._shards if part.data is not None])

    def deal(self, epoch: int, step: int, repeats: bool) -> None:
        self._local, self._last, self._starts = self.consumer.place.local, None, {}

    def _ends_epoch(self, step: ShardedBatch) -> bool:
        own = [(bool(part.indices), not part.is_short) for part in step._shards]
        starts, self._starts = list(self._starts.values()), {}
        by_rank = all_gather_json(self.consumer.job, [own, starts])
        self._compare_starts([starts for _, starts in by_rank if starts])
        shards = [shard for own, _ in by_rank for shard in own]
        if self.order.drop_last:
            return not all(is_whole for _, is_whole in shards)
        return not any(has_samples for has_samples, _ in shards)

    def _compare_starts(self, by_rank: list[list[Digest]]) -> None:
        if _are_alike(list(itertools.chain(*by_rank))):
            return
        if all(len(starts) == 1 for starts in by_rank):
            shard = self._local[0]
            again = self.pool.take(self._ask(Reader.start_again, shard, shard))
            seconds = filter(None, all_gather_json(self.consumer.job, again))
            by_rank = [[*own, second] for own, second in zip(by_rank, seconds, strict=False)]
        if not all(map(_are_alike, by_rank)):
            self._warn_once(
                "the stream gives other samples each time that it is read, so no two runs need give"
                " the same weights\nhint: it may draw from a generator that it makes without a seed"
            )
        else:
            raise Error(f"the ranks' streams begin with different samples\n{_BUILD_IT_ALIKE}")

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def _open(self, shard: int, epoch: int, state: bytes | None) -> None:
        order, consumer = self.order, self.consumer
        plan = StreamPlan(
            shard,
            consumer.shards,
            epoch,
            order.seed,
            order.training,
            self._batch_size,
            in_order=consumer.in_order,
            keeps_state=consumer.saves and order.training,
        )
        self.pool.take(self._ask(Reader.open_stream, shard, plan, state))

    def _ask(self, method: Any, shard: int, *args: Any) -> Ticket:
        return self.pool.ask(method, *args, what=f"the stream of shard {shard}", lane=shard)

    def _ask_for_piece(self, shard: int) -> Ticket:
        fills = self.consumer.fills and not self.order.drop_last
        return self._ask(Reader.next_piece, shard, shard, fills)

    def _take(self, shard: int, ticket: Ticket) -> ShardBatch:
        piece: Piece = self.pool.take(ticket)
        if piece.start:
            self._starts[shard] = piece.start
        for message in piece.warnings:
            self._warn_once(message)
        indices, is_short = list(piece.indices), not piece.is_whole
        return ShardBatch(shard, indices, piece.data, is_short=is_short, stream_state=piece.state)

    def _read(self) -> Steps:
        """It never ends. Once a stream has, its shard has no samples."""
        asked: deque[list[Ticket]] = deque()
        while True:
            while len(asked) <= (self.order.prefetch if self.pool.count else 0):
                asked.append(list(map(self._ask_for_piece, self._local)))
            yield ShardedBatch(list(map(self._take, self._local, asked.popleft())))

    def state(self) -> dict[str, Any]:
        if self._resumes:
            return self._resumes
        parts = [_native.encode_tensors(own) for own in self._own_states()]
        gathered = map(_native.decode_tensors, gather_parts(self.consumer.job, parts))
        shards = {own["shard"]: own for own in map(state_dict.decode, gathered)}
        self._kept = (self._position, shards) if self.consumer.job.is_elastic else None
        return {"shards": shards}

    def _own_states(self) -> Iterator[dict[str, Any]]:
        if not self._last or not self._steps:
            return
        # After an epoch's end, the reading has ended too.
        with suppress(StopIteration):
            while len(self._coming) < CHECKED:
                try:
                    self._coming.append(next(self._steps))
                except StopIteration:
                    raise
                except Exception as error:  # noqa: BLE001
                    # It comes out at its own step, after this checkpoint has been written.
                    self._coming.append(error)
        coming = [step for step in self._coming if isinstance(step, ShardedBatch)][:CHECKED]
        for at, last in enumerate(self._last._shards):
            own = {"shard": last.shard, "coming": [_digest(step._shards[at]) for step in coming]}
            if last.stream_state and self._can_encode:
                own["draws"] = [_draws(step._shards[at]) for step in coming]
                try:
                    yield state_dict.encode(
                        own | {"state": packing.loads(last.stream_state)}, "a stream"
                    )
                    continue
                except TypeError as error:
                    self._can_encode = False
                    warn(
                        f"a resume will read the streams again, since {str(error).splitlines()[0]}"
                    )
            yield state_dict.encode(own, "a stream")

    def load_state(self, state: dict[str, Any], is_within_epoch: bool) -> None:
        self._resumes = state if is_within_epoch else None

    def _resume(self, epoch: int, start: int, saved: dict[int, Any], since: int) -> None:
        """The streams were `saved` so many steps ago. That is 0 unless the ranks have changed."""
        job, expected = self.consumer.job, {at: saved.get(at, {}) for at in self._local}
        depth = max(len(own.get("coming", [])) for own in expected.values())
        pieces = {at: self._restored(at, epoch, own, depth) for at, own in expected.items()}
        behind = [shard for shard in self._local if pieces[shard] is None]
        is_inexact = any("state" in expected[shard] for shard in behind)
        by_rank = all_gather_json(job, [len(behind), is_inexact])
        if job.rank == 0 and (replayed := sum(streams for streams, _ in by_rank)):
            why = ", since their state_dict is not exact" * any(own for _, own in by_rank)
            logger.info("reading %s again up to batch %d%s", count(replayed, "stream"), start, why)
        for shard in behind:
            self._open(shard, epoch, None)
        restored = [shard for shard in self._local if shard not in behind]
        passing = self._pass_over(behind, start), self._pass_over(restored, since - depth)
        replay(job, itertools.chain(*passing), start)
        changed = []
        for shard in self._local:
            left = (pieces[shard] or [])[since:]
            own = pieces[shard] = left + self._first_pieces(shard, depth - len(left))
            pairs = zip(map(_digest, own), expected[shard].get("coming", []), strict=False)
            if shard in behind and not since and not all(itertools.starmap(are_close, pairs)):
                changed.append(shard)
        for shard in itertools.islice(itertools.chain(*all_gather_json(job, changed)), 1):
            problem = f"batch {start + 1} of the stream of shard {shard} is another than it was"
            self.differs(problem, "make the stream repeatable")
        columns = [pieces[shard] or [] for shard in self._local]
        self._coming.extend(ShardedBatch(list(row)) for row in zip(*columns, strict=True))

    def _first_pieces(self, shard: int, depth: int) -> list[ShardBatch]:
        return [self._take(shard, self._ask_for_piece(shard)) for _ in range(depth)]

    def _restored(
        self, shard: int, epoch: int, saved: dict[str, Any], depth: int
    ) -> list[ShardBatch] | None:
        """A shard's next batches, if its stream's own state leads to the right ones."""
        if "state" not in saved or not saved["coming"]:
            return None
        # Another library's state may not even load.
        with suppress(Exception):
            self._open(shard, epoch, packing.dumps(saved["state"]))
            pieces = self._first_pieces(shard, depth)
            expected = zip(pieces, saved["coming"], saved["draws"], strict=False)
            if all((_digest(at)[0], _draws(at)) == (own[0], draws) for at, own, draws in expected):
                return pieces
        return None

    def _pass_over(self, shards: list[int], steps: int) -> Iterator[None]:
        asked: deque[list[Ticket]] = deque()
        for step in range(steps if shards else 0):
            while len(asked) <= self._steps_ahead and step + len(asked) < steps:
                asked.append([self._ask(Reader.pass_over_piece, at, at) for at in shards])
            for ticket in asked.popleft():
                self.pool.take(ticket)
            yield

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        resumes, self._resumes = self._resumes, None
        yield
        self._resumes, self._last = resumes, None


def _are_alike(starts: list[Digest]) -> bool:
    return all(are_close(starts[0], start) for start in starts)


def _digest(part: ShardBatch) -> list[Any]:
    return list(digest(part.data if part.indices else None))


def _draws(part: ShardBatch) -> str | None:
    """These differ after a resume if the stream has drawn again what it draws as it starts."""
    state = part.stream_state
    return digest(packing.loads(state)["generators"]).exact if state else None
