"""Lets a notebook resume a run with the very optimizer and schedulers that it has trained.

Their rates and positions have moved on since, and are not settings that the user has changed.
"""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

# For each object: the run's folder, and its settings as the run began and as it ended.
_KNOWN: "weakref.WeakKeyDictionary[object, tuple[str, str, str]]" = weakref.WeakKeyDictionary()


@contextmanager
def first_settings(
    owner: object, work_dir: str | None, given: str, current: Callable[[], str]
) -> Iterator[str]:
    """Around a run. Gives the `given` settings, or those that an earlier one here began with."""
    folder = os.path.realpath(work_dir) if work_dir else ""
    with suppress(KeyError, TypeError):
        earlier, first, last = _KNOWN[owner]
        given = first if folder and (earlier, last) == (folder, current()) else given
    try:
        yield given
    finally:
        with suppress(TypeError):
            _KNOWN[owner] = folder, given, current()
