"""Names what a script's own loop keeps outside the run's `state`, and so loses on a resume."""

import io
import operator
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType, GeneratorType
from typing import Any

import numpy as np
from torch import Tensor, nn

from .._distributed.job import warn
from .._state.reach import is_scripts_file

NAMED = 4
# Readings of a clock, which no resume could or should keep.
_CLOCKS = re.compile(r"time|elapsed|^(t\d?|tic|toc|start|started|end|now|dt)$")
_READINGS = time.time, time.perf_counter, time.monotonic
_HINT = "hint: use run.iter or run.inner_iter, or keep it in a dict in the run's `state`"

# A variable's function, and its name.
Variable = tuple[str, str]


class LoopVariables:
    """Those of the script's functions, from the one with the `with` block down to the loop."""

    def __init__(self, outermost: FrameType | None) -> None:
        self.outermost = outermost
        self._began = {read: read() for read in _READINGS}
        found = self._read()
        self._first = self._numbers(found)
        self._iterators = [at for at, own in found.items() if _is_iterator(own)]
        self._versions = {
            at: _version(own) for at, own in found.items() if isinstance(own, nn.Module)
        }
        self._has_begun = False
        self._indices: dict[Variable, int] = {}

    def _read(self) -> dict[Variable, Any]:
        found: dict[Variable, Any] = {}
        for frame, _ in traceback.walk_stack(sys._getframe()) if self.outermost else []:
            if is_scripts_file(frame.f_code.co_filename):
                found |= {("<module>", name): own for name, own in frame.f_globals.items()}
                found |= {(frame.f_code.co_name, name): own for name, own in frame.f_locals.items()}
            if frame is self.outermost:
                break
        return found

    def _numbers(self, found: dict[Variable, Any]) -> dict[Variable, Any]:
        return {
            at: own.item() if isinstance(own, Tensor | np.generic) else own
            for at, own in found.items()
            if isinstance(own, int | float | np.integer | np.float32) or _is_scalar_tensor(own)
            if not _CLOCKS.search(at[1]) and not self._is_reading(own)
        }

    def _is_reading(self, value: object) -> bool:
        clocks = self._began.items()
        return type(value) is float and any(began <= value <= read() for read, began in clocks)

    def before_step(self) -> None:
        if not self._has_begun:
            self._has_begun, self._first = True, self._numbers(self._read()) | self._first

    def state(self) -> dict[Variable, Any]:
        """The numbers that have changed during the run."""
        now = self._numbers(self._read())
        return {at: own for at, own in now.items() if repr(own) != repr(self._first.get(at))}

    def compare(self, saved: dict[Variable, Any], inner_iter: int) -> None:
        """On a resume, where the loop was when it gave that `state`."""
        found = self._read()
        now = self._numbers(found)
        lost = [
            f"`{at[1]}` was {saved[at]:g} at the checkpoint, and is {now[at]:g}"
            for at in saved
            if at in now and saved[at] != now[at]
        ]
        lost += [f"the iterator `{at[1]}` starts anew" for at in self._iterators if at in found]
        if lost:
            self._warn("; ".join(lost[:NAMED]))
        # These may be from `enumerate`, which has yet to give its first.
        counts = (inner_iter - 1, inner_iter) if inner_iter else ()
        self._indices = {
            at: own
            for at, own in saved.items()
            if at not in found and type(own) is int and own in counts
        }

    def after_step(self) -> None:
        indices, self._indices = self._indices, {}
        now = self._read() if indices else {}
        for at in (at for at in indices if now.get(at) in (0, 1) and now[at] <= indices[at]):
            self._warn(f"`{at[1]}` was {indices[at]} at the checkpoint, and is {now[at]} after it")

    @staticmethod
    def _warn(problem: str) -> None:
        warn(
            f"in the loop, {problem}. If training depends on that, the weights will differ from an"
            f" unbroken run's\n{_HINT}"
        )

    def name_unsaved_modules(self, is_saved: Callable[[Tensor], bool]) -> None:
        """Such as a moving average."""
        found = self._read()
        for at, version in list(self._versions.items()):
            module = found.get(at)
            if isinstance(module, nn.Module) and _version(module) != version:
                del self._versions[at]
                if not any(map(is_saved, module.parameters())):
                    warn(f"`{at[1]}` is not in the run's `state`, so a resume would start it anew")


def _is_scalar_tensor(value: object) -> bool:
    is_plain = type(value) is Tensor and not (value.is_meta or value.is_complex())
    return is_plain and getattr(value, "ndim", 1) == 0


def _is_iterator(value: object) -> bool:
    # By its type, since a lazy module or a proxy may answer for any attribute.
    kind = type(value)
    return issubclass(kind, Iterator) and not issubclass(kind, io.IOBase) and not _is_used_up(value)


def _is_used_up(iterator: Any) -> bool:
    """As the parameters are that an optimizer was built from."""
    if type(iterator) in (map, filter):
        return any(map(_is_used_up, iterator.__reduce__()[1][1:]))
    if isinstance(iterator, GeneratorType):
        return iterator.gi_frame is None
    return type(iterator).__module__ == "builtins" and not operator.length_hint(iterator, 1)


def _version(module: nn.Module) -> int:
    return sum(own._version for own in module.parameters() if not own.is_inference())
