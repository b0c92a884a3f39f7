"""Finds the objects that can be reached from a model's attributes."""

import argparse
import functools
import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .cells import (
    CONTAINERS,
    GENERATORS,
    AttributesCell,
    Cell,
    DictCell,
    HooksCell,
    ListCell,
    SlotsCell,
    leaf_cell,
    slots_of,
)

ATOMS = {type(None), bool, int, float, str}
MEMBERS = {"_parameters", "_buffers", "_modules"}
# The packages whose objects are machinery, and no model's state.
MACHINERY = (
    "isotrain.",
    "numpy.",
    "torch._",
    "torch.distributed.",
    "torch.fx.",
    "torch.jit.",
    "torch.utils.",
)
NOT_STATE = Enum, type, np.ndarray, Tensor, torch.utils.data.Dataset
# An object that holds one of these is shared with another thread or process, as a logger is.
RESOURCES = {"_io", "_queue", "_thread", "multiprocessing", "queue", "socket", "threading"}
MOST_CELLS = 100_000


def is_ordinary(kind: type) -> bool:
    """True for a class whose instances are no more than their attributes."""
    if issubclass(kind, nn.Module | SimpleNamespace | argparse.Namespace):
        return True
    package = kind.__module__ or ""
    return not (
        package.partition(".")[0] in sys.stdlib_module_names
        or f"{package}.".startswith(MACHINERY)
        or issubclass(kind, NOT_STATE)
    )


def holds_a_resource(instance: object) -> bool:
    return not isinstance(instance, nn.Module) and any(
        (type(value).__module__ or "").partition(".")[0] in RESOURCES
        and type(value).__name__ not in ("lock", "RLock")
        for value in getattr(instance, "__dict__", {}).values()
    )


@dataclass
class Graph:
    cells: list[Cell] = field(default_factory=list)
    objects: dict[str, Any] = field(default_factory=dict)
    """Everything that was reached but numbers and strings, by a path that leads to it."""
    opaque: list[Any] = field(default_factory=list)
    """Those of them that were not looked into, such as functions."""
    cut_short_at: str | None = None


def walk(
    roots: Iterable[tuple[str, Any]],
    stops_at: Callable[[Any], bool],
    longest: int = sys.maxsize,
) -> Graph:
    """It does not look into what it `stops_at`, or at the items of a container above `longest`."""
    graph, seen = Graph(), set()
    queue = deque(root for root in roots if type(root[1]) not in ATOMS)
    while queue:
        path, value = queue.popleft()
        if id(value) in seen:
            continue
        if len(graph.cells) >= MOST_CELLS and not isinstance(value, nn.Module):
            graph.cut_short_at = graph.cut_short_at or path
            continue
        seen.add(id(value))
        graph.objects[path] = value
        cells = [] if stops_at(value) else cells_of(value, path)
        for cell in cells:
            if isinstance(cell, MembersCell | HooksCell):
                seen.add(id(cell.target))
                graph.objects[cell.path] = cell.target
        if not cells and not isinstance(value, tuple | frozenset):
            graph.opaque.append(value)
        graph.cells += cells
        items = [_items(cell, longest) for cell in cells]
        # `self.draw = generator.random` keeps a generator, and so does a partial that is given one.
        items.append((f"{path}.bound[{at}]", own) for at, own in enumerate(_generators_in(value)))
        if isinstance(value, tuple):
            items.append((f"{path}[{index}]", item) for index, item in enumerate(value))
        queue.extend(item for some in items for item in some if type(item[1]) not in ATOMS)
    return graph


def _generators_in(function: object) -> list[Any]:
    if isinstance(function, functools.partial):
        given = [*function.args, *function.keywords.values(), *_generators_in(function.func)]
    else:
        given = [getattr(function, "__self__", None)] if inspect.isroutine(function) else []
    return [value for value in given if isinstance(value, GENERATORS)]


def cells_of(value: Any, path: str) -> list[Cell]:
    if leaf := leaf_cell(value, path):
        return [leaf]
    cells: list[Cell] = []
    if isinstance(value, CONTAINERS):
        cells.append((DictCell if isinstance(value, dict) else ListCell)(value, f"{path}[]"))
    if not is_ordinary(type(value)) or holds_a_resource(value):
        return cells
    attributes = getattr(value, "__dict__", None)
    if isinstance(attributes, dict) and attributes is not value:
        cells.append(AttributesCell(attributes, path))
    elif slots_of(value):
        cells.append(SlotsCell(value, path))
    for key, member in vars(value).items() if isinstance(value, nn.Module) else []:
        if isinstance(member, dict) and key in MEMBERS:
            cells.append(MembersCell(member, path, key))
        elif isinstance(member, dict) and key in _HOOKS:
            cells.append(HooksCell(member, f"{path}.{key}".lstrip(".")))
    return cells


_HOOKS = {key for key in vars(nn.Module()) if "hooks" in key}


class MembersCell(AttributesCell):
    """A module's parameters, buffers or children, which messages name as attributes."""

    def __init__(self, target: Any, owner: str, kind: str) -> None:
        super().__init__(target, f"{owner}.{kind}".lstrip("."))
        self.owner, self.kind = owner, kind

    def name(self, key: object = None) -> str:
        return f"{self.owner}.{key}".lstrip(".")


def _items(cell: Cell, longest: int) -> Iterator[tuple[str, Any]]:
    if isinstance(cell, AttributesCell):
        yield from ((cell.name(key), value) for key, value in cell.read().items())
    elif isinstance(cell, DictCell | ListCell) and len(cell.target) <= longest:
        owner = cell.path.removesuffix("[]")
        is_keyed = type(cell) is DictCell
        for index, item in enumerate(cell.target):
            value = cell.target[item] if isinstance(cell, DictCell) else item
            if type(value) not in ATOMS:
                key = repr(item) if is_keyed and type(item) in ATOMS else index
                yield f"{owner}[{key}]", value
