"""Sums the gradient over the network, or between devices, during a rank's last backward pass."""

import queue
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from .._device.device import Device
from .._native import Job
from .._state.cells import EnginesHook
from .flat import Span
from .gradients import GradientTree, SumOverRanks
from .steps import Steps


class BucketQueue:
    """Hands each bucket of gradients to a thread that sums it, once autograd has filled it.

    The buckets go in a fixed order, which is the same on all ranks.
    """

    def __init__(
        self,
        tree: GradientTree,
        buckets: list[tuple[Span, list[int]]],
        device: Device,
        finish: SumOverRanks,
    ) -> None:
        self._tree, self._buckets, self._device, self._finish = tree, buckets, device, finish
        self._sent = 0
        self._arrived: set[int] = set()
        self._queue: queue.SimpleQueue[tuple[list[Tensor], Any] | None] = queue.SimpleQueue()
        self._failure: BaseException | None = None
        self._summed: Any = None
        self.has_late_gradient = False
        """A gradient came twice, as with reentrant checkpointing, or from the step's own backward
        pass. What was sent may then lack a part of the shard's gradient."""

    @contextmanager
    def during_backward(self, steps: Steps, parameters: list[Tensor], job: Job) -> Iterator[None]:
        """Around the shard that the tree has begun. It leaves the undivided sum over all ranks."""
        before = job.seconds_in_collectives
        thread = threading.Thread(target=self._sum_buckets, name="isotrain-sum", daemon=True)
        thread.start()
        try:
            with ExitStack() as hooks:
                for _, slots in self._buckets:
                    for slot in slots:
                        on_gradient = EnginesHook(self._on_gradient, steps, slot)
                        hook = parameters[slot].register_post_accumulate_grad_hook(on_gradient)
                        hooks.callback(hook.remove)
                yield
            # These hold parameters that the shard has not used.
            while self._sent < len(self._buckets):
                self._send_next()
        finally:
            self._queue.put(None)
            idle_since = time.perf_counter()
            thread.join()
        # Only the time by which the sums outlast the backward pass holds the run back.
        waited = time.perf_counter() - idle_since
        job.add_seconds_in_collectives(before + waited - job.seconds_in_collectives)
        if self._failure:
            raise self._failure
        self._device.wait_event(self._summed)

    def _on_gradient(self, steps: Steps, slot: int, _: Tensor) -> None:
        self.has_late_gradient |= slot in self._arrived or not steps.is_in_backward
        self._arrived.add(slot)
        buckets = self._buckets
        while self._sent < len(buckets) and self._arrived.issuperset(buckets[self._sent][1]):
            self._send_next()

    def _send_next(self) -> None:
        span, slots = self._buckets[self._sent]
        self._sent += 1
        self._tree.add(slots)
        self._queue.put((self._tree.partials(span, slots), self._device.record_event()))

    def _sum_buckets(self) -> None:
        try:
            self._device.make_current()
            with self._device.side_stream():
                for partials, written in iter(self._queue.get, None):
                    self._device.wait_event(written)
                    self._finish(partials, 1.0)
                self._summed = self._device.record_event()
        except BaseException as error:  # noqa: BLE001
            self._failure = error
