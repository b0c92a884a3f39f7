"""Threads on which a shard's step can pause, in its forward or its backward pass.

A generator cannot pause inside torch's C++, and greenlets would share torch's thread-local state.
"""

import contextvars
import queue
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Literal

import torch
from torch import overrides
from torch.utils import _python_dispatch

from .._device.device import Device

Outcome = tuple[Literal["paused", "returned", "raised"], Any]
_Queue = queue.SimpleQueue[Any]


class Cancelled(BaseException):
    """Unwinds a shard that waits in a collective, after another shard has failed."""


class ShardThread:
    """Runs one function at a time, and only while the caller of `start` or `resume` waits.

    It lasts from step to step, since kernels keep their caches for each thread.
    """

    def __init__(self, name: str) -> None:
        self._inbox, self._outbox = _Queue(), _Queue()
        self.is_paused = self.is_running = False
        queues = self._inbox, self._outbox
        threading.Thread(target=_serve, args=queues, name=name, daemon=True).start()
        weakref.finalize(self, self._inbox.put, None)

    def start(self, work: Callable[[], object]) -> Outcome:
        """Returns once `work` has paused or ended."""
        return self.resume(work)

    def resume(self, reply: object) -> Outcome:
        """Has `pause` return `reply`, or raise it if it is a `Cancelled`."""
        self.is_paused, self.is_running = False, True
        self._inbox.put(reply)
        outcome: Outcome = self._outbox.get()
        self.is_paused, self.is_running = outcome[0] == "paused", False
        return outcome

    def pause(self, request: object) -> Any:
        """Is called by the function that runs on this thread."""
        self._outbox.put(("paused", request))
        reply = self._inbox.get()
        if isinstance(reply, Cancelled):
            raise reply
        return reply


def _serve(inbox: _Queue, outbox: _Queue) -> None:
    while work := inbox.get():
        try:
            outbox.put(("returned", work()))
        except BaseException as error:  # noqa: BLE001
            outbox.put(("raised", error))
        # It would keep the model alive.
        del work


class ThreadSettings:
    """What the script has set for its own thread, and a new thread would not inherit."""

    def __init__(self, device: Device) -> None:
        self._device, self._threads = device, torch.get_num_threads()
        self._context = contextvars.copy_context()
        self._autocasts = {kind: _autocast_dtype(kind) for kind in {"cpu", device.type}}
        self._stream = device.current_stream()
        # `torch.set_default_device` is one of these modes.
        self._modes: list[tuple[Any, list[Any]]] = [
            (overrides, _function_modes()),
            (_python_dispatch, _python_dispatch._get_current_dispatch_mode_stack()),
        ]

    def run(self, work: Callable[[], object]) -> object:
        self._device.make_current()
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
        with ExitStack() as stack:
            stack.enter_context(self._stream())
            for kind, dtype in self._autocasts.items():
                if dtype:
                    stack.enter_context(torch.autocast(kind, dtype))
            for owner, modes in self._modes:
                for mode in modes:
                    owner._push_mode(mode)
                    stack.callback(owner._pop_mode)
            return self._context.copy().run(work)


_function_modes: Callable[[], list[Any]] = overrides._get_current_function_mode_stack


def _autocast_dtype(kind: str) -> torch.dtype | None:
    if hasattr(torch, "get_autocast_dtype"):
        is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        return torch.get_autocast_dtype(kind) if is_on else None
    # Before torch 2.4.
    if kind == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
