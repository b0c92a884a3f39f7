"""Finds out whether a `worker_init_fn` gives each worker other data."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor

from .._base.context import keeping_generators, seed_globals
from .._state.reach import IN_FUNCTION, copied
from .._state.tracker import Tracker, name_of
from .contents import FIRST_ITEMS
from .digest import digest
from .reading import Parts
from .worker_info import as_worker


def set_by_number(parts: Parts, start: Callable[[int], object]) -> str | None:
    """The name of a plain value in the data set that it sets otherwise for worker 1 than for 0."""
    # It may know of only one worker.
    with suppress(Exception):
        first, second = (_set_for(number, copied(parts).dataset, start) for number in range(2))
        return next((name for name in first | second if first.get(name) != second.get(name)), None)
    return None


def _set_for(number: int, dataset: object, start: Callable[[int], object]) -> dict[str, object]:
    tracker = Tracker({"dataset": dataset})
    with keeping_generators(), as_worker((number, 2, 0), dataset):
        seed_globals(0)
        start(number)
    return {
        name: _plain(tracker.value_at(place))
        for place in filter(tracker.is_initial, tracker.look(by_script=True, thoroughly=True))
        if "seed" not in (name := name_of(place)) and IN_FUNCTION not in name
    }


def _plain(value: Any) -> object:
    if isinstance(value, int | str | range | PurePath | np.integer):
        return value
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray | Tensor) and value.ndim):
        return len(value), [_plain(own) or digest(own).exact for own in value[:FIRST_ITEMS]]
    return None
