"""Reads an epoch again up to a checkpoint's position, for data that cannot go there at once."""

import sys
import time
from collections.abc import Iterable

from .. import _native
from .._base.errors import Interrupted, logger
from .._distributed.group import all_gather_json
from .._distributed.job import patiently

BAR_WIDTH = 20
BAR_SECONDS, LINE_SECONDS = 0.25, 10


def replay(job: _native.Job, steps: Iterable[object], total: int) -> None:
    """Goes through this rank's `steps`, of which there may be none. Every rank must call it."""
    is_terminal, shown, is_shown = sys.stderr.isatty(), time.monotonic(), False
    is_stopped = False
    with patiently(job, "reading its data again"):
        for done, _ in enumerate(steps, 1):
            if is_stopped := _native.is_asked_to_stop():
                break
            is_due = time.monotonic() - shown > (BAR_SECONDS if is_terminal else LINE_SECONDS)
            if is_due and job.rank == 0:
                shown, is_shown = time.monotonic(), True
                _show(done, total, is_terminal)
        if is_shown and is_terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
    if any(all_gather_json(job, is_stopped)):
        _native.ask_to_stop(False)
        raise Interrupted("stopped by a signal before the first step: the checkpoint is unchanged")


def _show(done: int, total: int, is_terminal: bool) -> None:
    if is_terminal:
        bar = ("━" * (BAR_WIDTH * done // total)).ljust(BAR_WIDTH, "─")
        print(f"\rreading the data again {bar} {done}/{total}", end="", file=sys.stderr, flush=True)
    else:
        logger.info("reading the data again: batch %d of %d", done, total)
