"""Runs a `Reader`'s calls, in this process or ahead of time in forked ones."""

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
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch

from .._base.context import keeping_generators, seed_for, seed_globals
from .._base.errors import Error, add_note, notes_left_out
from . import open_files, transport
from .reader import Reader
from .waiting import POLL_SECONDS, Wait
from .worker_info import as_worker

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
# How long a worker may go on after its pipe has closed.
GRACE_SECONDS = 0.3

# The name of one of the reader's methods, and its arguments.
Call = tuple[str, tuple[Any, ...]]


@dataclass
class Ticket:
    """A call that has been asked for. One that nobody takes is forgotten with its result."""

    call: Call
    what: object
    """For messages."""
    worker: "Worker | None"
    outcome: tuple[Any, BaseException | None] | None = None


class Pool:
    """Workers exist only within `reading`."""

    def __init__(
        self,
        reader: Reader,
        count: int,
        start_worker: Callable[[int], object] | None,
        timeout: float | None,
    ) -> None:
        self.reader, self.count, self.start_worker = reader, count, start_worker
        self._workers: list[Worker] = []
        self._wait, self._users, self._turn = Wait(timeout), 0, 0

    @contextmanager
    def reading(self, is_watched: bool = False) -> Iterator[None]:
        """If it `is_watched`, a read in this process that is stuck ends the job."""
        self._users += 1
        try:
            with ExitStack() as stack:
                self._start()
                if is_watched and not self.count:
                    stack.enter_context(self._wait.watched())
                yield
        finally:
            self._users -= 1
            if not self._users:
                self._stop()

    def _stop(self) -> None:
        """Each gets a moment to end its read, in which it may hold a lock of the data set's."""
        for worker in self._workers:
            worker.pipe.close()
        while self._workers:
            self._workers.pop().stop()

    def _start(self) -> None:
        while len(self._workers) < self.count:
            self._workers.append(Worker(self, len(self._workers)))

    def restart(self) -> None:
        """Gives the workers this process's objects as they are now. Their tickets are void."""
        self._stop()
        self._start()

    def ask(
        self, method: Callable[..., Any], *args: Any, what: object, lane: int | None = None
    ) -> Ticket:
        """Calls in one `lane` go to one worker. Without workers, `take` makes the call."""
        self._turn += 1
        number = self._turn if lane is None else lane
        worker = self._workers[number % self.count] if self.count else None
        ticket = Ticket((method.__name__, args), what, worker)
        if worker:
            worker.ask(ticket)
        return ticket

    def take(self, ticket: Ticket) -> Any:
        self._wait.begin(ticket.what)
        try:
            return ticket.worker.take(ticket, self._wait) if ticket.worker else self._run(ticket)
        finally:
            self._wait.end()

    def _run(self, ticket: Ticket) -> Any:
        # As a worker would, it leaves this process's generators and threads out of it.
        threads, (name, args) = torch.get_num_threads(), ticket.call
        try:
            torch.set_num_threads(1)
            with keeping_generators(), self.reader.shared.keeping_private_generators():
                return getattr(self.reader, name)(*args)
        finally:
            torch.set_num_threads(threads)

    def once(self, method: Callable[..., Any], *args: Any, what: object, is_watched: bool) -> Any:
        """Outside `reading`, makes a call in a worker of its own, if the loader has workers."""
        worker = Worker(self, 0) if self.count else None
        ticket = Ticket((method.__name__, args), what, worker)
        with ExitStack() as stack:
            if worker:
                stack.callback(worker.stop)
                worker.ask(ticket)
            elif is_watched:
                stack.enter_context(self._wait.watched())
            return self.take(ticket)


class Worker:
    """A process with a pipe of its own, so that its death at any moment shows as the pipe's end."""

    # A later fork must close these, or it would keep earlier workers from seeing their rank die.
    alive: set["Worker"] = set()  # noqa: RUF012

    def __init__(self, pool: Pool, number: int) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        self._number, self._asked = number, deque[Ticket]()
        offsets = open_files.offsets_of_open_files()
        self.process = multiprocessing.get_context("fork").Process(
            target=_serve, args=(pool, number, theirs, offsets), daemon=True
        )
        self.alive.add(self)
        self.process.start()
        theirs.close()
        atexit.register(self.stop)

    def ask(self, ticket: Ticket) -> None:
        self._asked.append(ticket)
        # `take` reports a death.
        with suppress(OSError):
            self.pipe.send(ticket.call)

    def take(self, ticket: Ticket, wait: Wait) -> Any:
        while ticket.outcome is None:
            try:
                while not self.pipe.poll(POLL_SECONDS):
                    who = f"worker {self._number} of the loader (process {self.process.pid})"
                    if problem := wait.overdue(who):
                        raise Error(problem)
                self._asked[0].outcome = transport.receive(self.pipe)
            except (EOFError, OSError) as error:
                raise self._death() from error
            self._asked.popleft()
        result, failure = ticket.outcome
        if failure:
            raise failure
        return result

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
            f"a worker of the loader {how}, on {self._asked[0].what}\n"
            "hint: memory may have run out; num_workers=0 reads in this process"
        )

    def stop(self) -> None:
        atexit.unregister(self.stop)
        self.alive.discard(self)
        self.pipe.close()
        self.process.join(2 * GRACE_SECONDS)
        self.process.kill()
        self.process.join()


def _serve(pool: Pool, number: int, pipe: Connection, offsets: dict[int, int]) -> None:
    # The rank decides when to stop, and needs batches until it has saved.
    for stop in STOP_SIGNALS:
        signal.signal(stop, signal.SIG_IGN)
    for worker in Worker.alive:
        worker.pipe.close()
    open_files.reopen(offsets)
    torch.set_num_threads(1)
    calls: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(pipe, calls), daemon=True).start()
    reader, start, seed = pool.reader, pool.start_worker, seed_for("worker", number) % 2**63
    seed_globals(seed)
    with as_worker((number, pool.count, seed), reader.parts.dataset):
        while call := calls.get():
            try:
                if start:
                    tracker = reader.shared.tracker
                    start(number)
                    start = None
                    # It may have given the data set a generator.
                    tracker.look(by_script=True)
                message = transport.encode((getattr(reader, call[0])(*call[1]), None))
            except Exception as error:  # noqa: BLE001
                message = transport.encode((None, _portable(error)))
            try:
                transport.send(pipe, message)
            except OSError:
                return


def _listen(pipe: Connection, calls: "queue.SimpleQueue[Call | None]") -> None:
    """On a thread, so that the rank never waits to ask, and a stuck worker ends with its rank."""
    with suppress(EOFError, OSError):
        while True:
            calls.put(pipe.recv())
    calls.put(None)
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
