"""Reads a Python data set's batches, in this process or ahead of time in forked ones."""

import atexit
import multiprocessing
import os
import pickle
import queue
import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.containers import map_leaves
from .._base.context import (
    FOR_DATA_SET,
    Now,
    SampleInfo,
    keeping_generators,
    seed_python,
    unrelated_seed,
)
from .._base.errors import Error, add_note, notes_left_out

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
# How long a worker may go on after its pipe has closed.
GRACE_SECONDS = 0.3


class Request(NamedTuple):
    """One shard's batch, as the engine asks for it."""

    # Each one's index and seed.
    samples: list[tuple[int, int]]
    seed: int
    epoch: int
    shard: int
    training: bool


def _seed(seed: int) -> None:
    seed_python(seed)
    torch.default_generator.manual_seed(seed)


def _aligned(leaf: Any, _: str) -> Any:
    """Kernels may round by alignment, and a tensor from a worker is always aligned."""
    is_dense = isinstance(leaf, Tensor) and leaf.layout == torch.strided
    return leaf.clone() if is_dense and leaf.untyped_storage().data_ptr() % 64 else leaf


class Reader:
    """Reads the batches that the native loader asks for. Workers exist only within `reading`."""

    def __init__(
        self,
        dataset: Any,
        collate: Callable[[list[Any]], Any],
        workers: int,
        start_worker: Callable[[int], object] | None,
    ) -> None:
        self.dataset, self.collate = dataset, collate
        self.count, self.start_worker = workers, start_worker
        self.workers: deque[Worker] = deque()
        self.expected: dict[int, Worker] = {}
        self.users = 0

    @contextmanager
    def reading(self) -> Iterator[None]:
        self.users += 1
        try:
            while len(self.workers) < self.count:
                self.workers.append(Worker(self, len(self.workers)))
            yield
        finally:
            self.users -= 1
            if not self.users:
                self.expected.clear()
                for worker in self.workers:
                    worker.pipe.close()
                while self.workers:
                    self.workers.pop().stop()

    def expect(self, request: Request) -> None:
        """Has a worker begin on a batch."""
        if self.workers and _key(request) not in self.expected:
            self.workers.rotate()
            self.workers[0].ask(request)
            self.expected[_key(request)] = self.workers[0]

    def read(self, request: Request) -> Any:
        if self.workers:
            self.expect(request)
            return self.expected.pop(_key(request)).take(request)
        # As a worker would, it leaves this process's generators and threads out of it.
        threads = torch.get_num_threads()
        try:
            torch.set_num_threads(1)
            with keeping_generators():
                return map_leaves(self.load(request), _aligned)
        finally:
            torch.set_num_threads(threads)

    def load(self, request: Request) -> Any:
        samples = []
        try:
            for index, seed in request.samples:
                Now.sample = SampleInfo(
                    index=index,
                    epoch=request.epoch,
                    shard=request.shard,
                    training=request.training,
                    seed=unrelated_seed(seed, FOR_DATA_SET),
                )
                _seed(seed)
                samples.append(self.dataset[index])
            _seed(request.seed)
            return self.collate(samples)
        except Exception as error:
            rest = [index for index, _ in request.samples[len(samples) :]]
            add_note(error, f"in sample {rest[0]}" if rest else f"in collating {_named(request)}")
            if isinstance(error, StopIteration):
                # A loop over the loader would take it for the epoch's end.
                raise Error(f"the data set raised StopIteration on {_named(request)}") from error
            raise
        finally:
            Now.sample = None


def _key(request: Request) -> int:
    return hash((request.seed, request.shard, len(request.samples)))


def _named(request: Request) -> str:
    indices = [str(index) for index, _ in request.samples]
    return f"samples {', '.join(indices[:16])}{', ...' if indices[16:] else ''}"


class Worker:
    """A process with a pipe of its own, so that its death at any moment shows as the pipe's end."""

    # A later fork must close these, or it would keep earlier workers from seeing their rank die.
    alive: set["Worker"] = set()  # noqa: RUF012

    def __init__(self, reader: Reader, number: int) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        self.asked: deque[Request] = deque()
        self.ready: dict[int, tuple[Any, BaseException | None]] = {}
        self.process = multiprocessing.get_context("fork").Process(
            target=_serve, args=(reader, number, theirs), daemon=True
        )
        self.alive.add(self)
        self.process.start()
        theirs.close()
        atexit.register(self.stop)

    def ask(self, request: Request) -> None:
        self.asked.append(request)
        # `take` reports a death.
        with suppress(OSError):
            self.pipe.send(request)

    def take(self, request: Request) -> Any:
        while _key(request) not in self.ready:
            try:
                self.ready[_key(self.asked[0])] = self.pipe.recv()
            except (EOFError, OSError) as error:
                raise self._death() from error
            self.asked.popleft()
        batch, failure = self.ready.pop(_key(request))
        if failure:
            raise failure
        return batch

    def _death(self) -> Error:
        self.process.join(1)
        match self.process.exitcode:
            case None:
                how = "could not hand over its batch"
            case int(status) if status < 0:
                how = f"was killed by {signal.Signals(-status).name}"
            case status:
                how = f"exited with status {status}"
        return Error(
            f"a worker of the loader {how}, on {_named(self.asked[0])}\n"
            "hint: memory or /dev/shm may have run out; num_workers=0 reads in this process"
        )

    def stop(self) -> None:
        atexit.unregister(self.stop)
        self.alive.discard(self)
        self.pipe.close()
        self.process.join(2 * GRACE_SECONDS)
        self.process.kill()
        self.process.join()


def _serve(reader: Reader, number: int, pipe: Connection) -> None:
    # The rank decides when to stop, and needs batches until it has saved.
    for stop in STOP_SIGNALS:
        signal.signal(stop, signal.SIG_IGN)
    for worker in Worker.alive:
        worker.pipe.close()
    torch.set_num_threads(1)
    requests: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(pipe, requests), daemon=True).start()
    start = reader.start_worker
    while request := requests.get():
        try:
            if start:
                start(number)
                start = None
            message = ForkingPickler.dumps((reader.load(request), None))
        except Exception as error:  # noqa: BLE001
            message = ForkingPickler.dumps((None, _portable(error)))
        try:
            pipe.send_bytes(message)
        except OSError:
            return


def _listen(pipe: Connection, requests: "queue.SimpleQueue[Request | None]") -> None:
    """On a thread, so that the rank never waits to ask, and a stuck worker ends with its rank."""
    with suppress(EOFError, OSError):
        while True:
            requests.put(pipe.recv())
    requests.put(None)
    time.sleep(GRACE_SECONDS)
    os._exit(0)


def _portable(error: Exception) -> Exception:
    """Pickling drops a traceback, and fails on some exceptions."""
    frames = "".join(traceback.format_tb(error.__traceback__)[2:]).rstrip()
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:  # noqa: BLE001
        copy = Error(
            ("".join(traceback.format_exception_only(error)) + notes_left_out(error)).rstrip()
        )
    add_note(copy, f"Traceback in the loader's worker (most recent call last):\n{frames}")
    return copy
