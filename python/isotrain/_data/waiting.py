"""Decides when a read has taken too long."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from .. import _native
from .._base.errors import logger
from .._distributed.job import end_the_job, stuck_after_seconds

POLL_SECONDS = 0.2
FIRST_REMINDER_SECONDS = 60
# After a signal, a read may take this long, or three times the longest so far.
GRACE_SECONDS = 10
# A rank gives up on its read before the others give up on it, since it knows more.
SHARE_OF_TIMEOUT = 0.8


class Wait:
    """The waits for one loader's batches, one after another."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout, self._longest = timeout, 0.0
        self._what: object = None

    def begin(self, what: object) -> None:
        self._began, self._reminder = time.monotonic(), FIRST_REMINDER_SECONDS
        self._waited = self._since_signal = 0.0
        self._what = what

    def end(self) -> None:
        self._what, self._longest = None, max(self._longest, time.monotonic() - self._began)

    def overdue(self, who: str) -> str | None:
        """To be called after each poll. Counting those spares a job that was suspended."""
        if (what := self._what) is None:
            return None
        self._waited += POLL_SECONDS
        self._since_signal += POLL_SECONDS * _native.is_asked_to_stop()
        problem = f"{who} has been reading {what} for {self._waited:.0f} s"
        if self._since_signal > max(GRACE_SECONDS, 3 * self._longest):
            return f"{problem}, so the run cannot be saved; it will go on from its last checkpoint"
        if self._waited >= (self._timeout or SHARE_OF_TIMEOUT * stuck_after_seconds()):
            return (
                f"{problem}, and seems stuck\n"
                "hint: if it needs longer, raise the loader's timeout and the job's"
            )
        if self._waited >= self._reminder:
            self._reminder *= 2
            logger.warning("%s", problem)
        return None

    @contextmanager
    def watched(self) -> Iterator[None]:
        """For reads in this process, which nothing can interrupt. A thread then ends the job."""
        done = threading.Event()

        def watch() -> None:
            while not done.wait(POLL_SECONDS):
                if problem := self.overdue("the data set"):
                    end_the_job(problem)

        thread = threading.Thread(target=watch, name="isotrain-watchdog", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
