"""Finds, reads and sets the places at which a shard's state differs from the script's."""

from collections.abc import Hashable
from typing import Any

from torch import nn

from .cells import (
    ABSENT,
    ArrayCell,
    AttributesCell,
    Cell,
    DictCell,
    HooksCell,
    TensorCell,
    changed_keys,
    data_of,
    fingerprint,
)
from .shards import Place, ShardStates
from .walk import ATOMS, MembersCell, cells_of


def changed_in(states: ShardStates, cell: Cell) -> list[Hashable]:
    """The live shard's changed attributes, or `[None]` if another kind of cell has changed."""
    initial = states.initial[cell]
    if isinstance(cell, AttributesCell):
        now = cell.read()
        keys = changed_keys(initial, now)
        keys += [key for key in now if (cell, key) in states.by_step and key not in keys]
        return [
            key
            for key in keys
            if not (isinstance(cell, MembersCell) and states.is_engines(now.get(key, ABSENT)))
            if key != "training" or (cell, key) in states.by_step
        ]
    if (cell, None) in states.by_step:
        return [None]
    is_leaf = isinstance(cell, TensorCell | ArrayCell)
    return [] if (fingerprint(cell) == initial if is_leaf else cell.holds(initial)) else [None]


def changed_places(states: ShardStates) -> list[Place]:
    """All of the live shard's, apart from modules' hooks."""
    cells = (cell for cell in states.initial if not isinstance(cell, HooksCell))
    return [(cell, key) for cell in cells for key in changed_in(states, cell)]


def value_at(cell: Cell, key: Hashable) -> Any:
    if isinstance(cell, AttributesCell):
        return cell.read().get(key, ABSENT)
    return data_of(cell.target).clone() if isinstance(cell, TensorCell) else cell.read()


class Setter:
    def __init__(self, states: ShardStates, refills: bool) -> None:
        """If it `refills`, an attribute keeps its object, which a step's hook may be holding."""
        self._states, self._refills = states, refills
        # By its id, each loaded object that an existing one stands for, with that one.
        self._kept: dict[int, tuple[Any, Any]] = {}

    def _refilled(self, old: Any, new: Any) -> Any:
        """`old` with the contents of `new`, if it is alike."""
        states = self._states
        if id(new) in self._kept:
            return self._kept[id(new)][1]
        is_shared = any(id(each) in states.paths or states.is_engines(each) for each in (old, new))
        if not self._refills or type(old) is not type(new) or type(new) in ATOMS or is_shared:
            return new
        pairs = list(zip(cells_of(old, ""), cells_of(new, ""), strict=False))
        forms = [
            (getattr(each, "shape", None), getattr(each, "dtype", None)) for each in (old, new)
        ]
        is_taken = any(old is kept for _, kept in self._kept.values())
        is_leaf = pairs and isinstance(pairs[0][0], TensorCell | ArrayCell)
        if (
            not pairs
            or is_taken
            or isinstance(new, nn.Module)
            or (is_leaf and forms[0] != forms[1])
        ):
            return new
        self._kept[id(new)] = new, old
        for own, saved in pairs:
            contents = saved.read()
            if isinstance(own, DictCell):
                before = own.read()
                contents = {key: self._refilled(before.get(key), contents[key]) for key in contents}
            elif isinstance(own, TensorCell):
                contents = own.read()._replace(values=contents.values)
            own.write(contents)
        return old

    def set(self, cell: Cell, key: Any, value: Any) -> None:
        if isinstance(cell, AttributesCell):
            contents = cell.read()
            if value is ABSENT:
                contents.pop(key, None)
            else:
                contents[key] = self._refilled(contents.get(key), value)
            cell.write(contents)
        elif isinstance(cell, TensorCell):
            own = data_of(cell.target)
            if (own.shape, own.dtype) == (value.shape, value.dtype):
                own.copy_(value)
            else:
                cell.target.data = value
        else:
            cell.write(value)
