"""A back end of `torch.distributed` for one device's tensors: NCCL, or the script's group."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._device.device import Device
from .._native import Job

# Tells isotrain's own collectives from those of a model's step.
own_call = threading.local()


def has_torch_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def has_nccl() -> bool:
    return dist.is_available() and dist.is_nccl_available()


@contextmanager
def _calling() -> Iterator[None]:
    own_call.is_running = True
    try:
        yield
    finally:
        own_call.is_running = False


@contextmanager
def _with_watchdog(job: Job, abort: Callable[[], None]) -> Iterator[bool]:
    """Gives true if the run survives a lost rank. The device's work must then end within it."""
    watchdog = job.start_watchdog(abort)
    try:
        yield bool(watchdog)
    except Exception:
        if watchdog:
            watchdog.finish(False)
        raise
    if watchdog:
        watchdog.finish(True)


class Link:
    """Collectives on flat tensors. A device queues them on its current stream."""

    def __init__(self, job: Job, backend: Any, store: object = None) -> None:
        """`backend` is a process group or a bare back end, whose ranks are the job's."""
        self._job, self._backend = job, backend
        # Only a back end of our own has one. Rank 0's serves the others.
        self._store = store
        self._is_aborted = False

    @classmethod
    def open(cls, job: Job, make_backend: Callable[[Any, int, int], object]) -> "Link":
        """Makes a back end from a store, the rank and the world size. Every rank must call it."""
        with _with_watchdog(job, lambda: None):
            store = job.open_store()
            return cls(job, make_backend(store.tcp, job.rank, job.world_size), store)

    @contextmanager
    def surviving_a_loss(self, device: torch.device) -> Iterator[None]:
        """Around collectives. If the run can go on without a rank, it waits for the device."""
        with _with_watchdog(self._job, self.abort) as must_end:
            yield
            if must_end and (ended := Device(device).record_event()) is not None:
                ended.synchronize()

    def abort(self) -> None:
        """Ends this rank's collectives, from any thread, and leaves any values in their tensors."""
        was_aborted, self._is_aborted = self._is_aborted, True
        if not was_aborted:
            (getattr(self._backend, "abort", None) or self._backend._abort)()

    def close(self) -> None:
        """Every rank calls this at its end."""
        if self._store is not None:
            self._job.meet("the end of its work")
            shut_down = getattr(
                self._backend, "shutdown", getattr(self._backend, "_shutdown", None)
            )
            if shut_down:
                shut_down()

    def broadcast(self, values: Tensor, root: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = root
        with _calling():
            self._backend.broadcast([values], options).wait()

    def sum_natively(self, values: Tensor) -> None:
        with _calling():
            dist.all_reduce(values, group=self._backend)

    def all_gather(self, values: Tensor, lengths: list[int]) -> list[Tensor]:
        """A back end needs equal lengths, so the shorter ones are padded."""
        width = max(lengths)
        own, parts = values.new_empty(width), values.new_empty(width * len(lengths)).split(width)
        own[: len(values)].copy_(values)
        with _calling():
            dist.all_gather(list(parts), own, group=self._backend)
        return [part[:length] for part, length in zip(parts, lengths, strict=True)]

    def sum_shards(self, shards: int, partials: list[Tensor]) -> None:
        """Each rank finishes the tree for one slice, and the slices are gathered.

        `partials` are this rank's subtrees. The result replaces the first.
        """
        rank, ranks, first = self._job.rank, self._job.world_size, partials[0]
        width = -(-len(first) // ranks)
        lengths = [min(width, max(0, len(first) - owner * width)) for owner in range(ranks)]
        merges = self._job.subtree_merges(shards)

        # One exchange for the ranks' first partial sums, one for their second, and so on.
        inboxes = []
        for turn in range(max(map(len, merges))):
            received = [lengths[rank] if turn < len(own) else 0 for own in merges]
            has_one = turn < len(partials)
            sent = lengths if has_one else [0] * ranks
            inbox = first.new_empty(sum(received))
            with _calling():
                outbox = partials[turn] if has_one else first[:0]
                dist.all_to_all_single(inbox, outbox, received, sent, group=self._backend)
            inboxes.append(inbox.split(received))
        stack: list[Tensor] = []
        for sender, subtrees in enumerate(merges):
            for turn, count in enumerate(subtrees):
                total = inboxes[turn][sender]
                for _ in range(count):
                    total = stack.pop() + total
                stack.append(total)

        torch._foreach_copy_(first.split(lengths), self.all_gather(stack[0], lengths))
