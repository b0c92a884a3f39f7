"""Finds quickly which of many cells have changed."""

from collections.abc import Iterable
from itertools import chain
from operator import is_
from typing import Any

from .cells import AttributesCell, Cell, DictCell, changed_keys


class Watch:
    """Most containers never change. Those are compared all at once, without a loop in Python."""

    def __init__(self, cells: Iterable[Cell]) -> None:
        self._quiet: list[Cell] = []
        self._busy: list[Cell] = []
        for cell in cells:
            cell.known = cell.read()
            (self._quiet if cell.is_bulk else self._busy).append(cell)
        self._index()

    def _index(self) -> None:
        filled = [cell for cell in self._quiet if cell.target]
        self._empty = [cell.target for cell in self._quiet if not cell.target]
        self._views: list[Iterable[Any]] = [
            cell.target.values() if isinstance(cell, DictCell) else cell.target for cell in filled
        ]
        self._views += [
            cell.target
            for cell in filled
            if isinstance(cell, DictCell) and not isinstance(cell, AttributesCell)
        ]
        self._filled = [cell.target for cell in filled]
        self._lengths = list(map(len, self._filled))
        self._items = list(chain.from_iterable(self._views))

    def changed(self) -> list[Cell]:
        """Those that no longer hold what is `known`, which the caller must then update."""
        changed = [cell for cell in self._busy if not cell.holds(cell.known)]
        if (
            any(self._empty)
            or self._lengths != list(map(len, self._filled))
            or not all(map(is_, chain.from_iterable(self._views), self._items))
        ):
            woken = [cell for cell in self._quiet if not cell.holds(cell.known)]
            changed += woken
            # A switch between training and evaluation touches every module, but is rare.
            for cell in woken:
                if not _has_only_switched_modes(cell):
                    self._busy.append(cell)
            busy = set(self._busy)
            self._quiet = [cell for cell in self._quiet if cell not in busy]
            self._index()
        return changed

    def expect_changes(self, cell: Cell) -> None:
        """For a cell that the caller is going to write to."""
        if cell not in self._busy:
            self._quiet.remove(cell)
            self._busy.append(cell)
            self._index()

    def forget(self, cell: Cell) -> None:
        if cell in self._busy:
            self._busy.remove(cell)


def _has_only_switched_modes(cell: Cell) -> bool:
    return isinstance(cell, AttributesCell) and changed_keys(cell.known, cell.read()) == [
        "training"
    ]
