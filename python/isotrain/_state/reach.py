"""Finds the objects that a data set, a collator or a sampler can reach, and copies them."""

import copy
import dis
import functools
import inspect
import io
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
import torch.utils.data
from torch import Tensor, nn

from .cells import CONTAINERS, AttributesCell, Cell, DictCell, changed_keys
from .walk import ATOMS, Graph, cells_of, is_ordinary

T = TypeVar("T")

# A longer container holds samples, and its items are not looked into.
LONG = 256
MOST_CELLS = 4096
LARGEST_COPY = 16 << 20
# A path has this after a function, before one of its globals or closed-over variables.
IN_FUNCTION = "()"
_READERS = "__getitem__", "__iter__", "__call__"
_TORCHS = torch.utils.data.Dataset, torch.utils.data.Sampler
_INSTALLED = sysconfig.get_path("stdlib"), str(Path(__file__).parents[1])
# Copies whose `__del__` might close what they share with the original.
_UNDYING: list[object] = []


@functools.lru_cache(256)
def _globals_in(code: CodeType) -> frozenset[str]:
    inner = (_globals_in(const) for const in code.co_consts if isinstance(const, CodeType))
    own = (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    return frozenset(own).union(*inner)


def is_scripts_file(file: str) -> bool:
    return not file.startswith((*_INSTALLED, "<frozen")) and "-packages" not in file


def _is_scripts(function: object) -> bool:
    return isinstance(function, FunctionType) and is_scripts_file(function.__code__.co_filename)


class VariablesCell(AttributesCell):
    """The globals that a function reads, and the variables of the functions around it."""

    is_bulk = False

    def __init__(self, target: FunctionType, path: str) -> None:
        super().__init__(target, path + IN_FUNCTION)
        code = target.__code__
        self._globals = sorted(_globals_in(code))
        self._closure = dict(zip(code.co_freevars, target.__closure__ or (), strict=True))

    def read(self) -> dict[Any, Any]:
        known = self.target.__globals__
        variables = {name: known[name] for name in self._globals if name in known}
        for name, cell in self._closure.items():
            with suppress(ValueError):
                variables[name] = cell.cell_contents
        return variables

    def write(self, contents: dict[Any, Any]) -> None:
        for name, value in contents.items():
            if name in self._closure:
                self._closure[name].cell_contents = value
            else:
                self.target.__globals__[name] = value

    def holds(self, contents: dict[Any, Any]) -> bool:
        return not changed_keys(contents, self.read())


class SharedValueCell(AttributesCell):
    """A `multiprocessing.Value`, by which a script tells workers of the epoch."""

    is_bulk = False

    def read(self) -> dict[Any, Any]:
        # Not through its lock, which a worker may have held as it was killed.
        return {"value": self.target.get_obj().value}

    def write(self, contents: dict[Any, Any]) -> None:
        self.target.get_obj().value = contents["value"]

    def holds(self, contents: dict[Any, Any]) -> bool:
        return self.read() == contents


def helpers_of(function: object, path: str) -> dict[str, Any]:
    """By path, the callable objects that a function names, also through the script's others."""
    found: dict[str, Any] = {}
    seen, queue = set(), deque([(path, getattr(function, "__func__", function))])
    while queue:
        own_path, value = queue.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, functools.partial):
            named = [("func", value.func), *enumerate(value.args), *value.keywords.items()]
            queue.extend((f"{own_path}.{key}", own) for key, own in named)
        elif isinstance(value, FunctionType) and (own_path == path or _is_scripts(value)):
            cell = VariablesCell(value, own_path)
            queue.extend((cell.name(key), own) for key, own in cell.read().items())
        elif callable(value):
            found[own_path] = value
    return found


def _reading_methods(kind: type) -> dict[str, FunctionType]:
    """Those of the script's that give samples, and those that they name."""
    found: dict[str, FunctionType] = {}
    names = list(_READERS)
    for name in names:
        member = inspect.getattr_static(kind, name, None)
        method: Any = getattr(member, "fget", getattr(member, "__func__", member))
        if name not in found and _is_scripts(method):
            found[name] = method
            names += method.__code__.co_names
    return found


def is_global_generator(value: object) -> bool:
    numpys: Any = np.random.mtrand
    return any(
        value is own for own in (vars(random)["_inst"], numpys._rand, torch.default_generator)
    )


def _is_out_of_reach(value: object) -> bool:
    if isinstance(value, nn.Module):
        return any(parameter.requires_grad for parameter in value.parameters())
    kinds = nn.Parameter, torch.optim.Optimizer, ModuleType, type
    return isinstance(value, kinds) or is_global_generator(value)


def _cells(value: Any, path: str, enters_functions: bool) -> list[Cell]:
    if _is_scripts(value):
        return [VariablesCell(value, path)] if enters_functions else []
    if isinstance(value, Synchronized):
        return [SharedValueCell(value, path)] if enters_functions else []
    cells = cells_of(value, path)
    # A model's walk leaves out data sets, and whatever holds an open file.
    is_data = (
        isinstance(value, _TORCHS) or not path or (callable(value) and is_ordinary(type(value)))
    )
    is_data |= hasattr(type(value), "__getitem__") and is_ordinary(type(value))
    if not cells and is_ordinary(type(value)):
        is_data |= Synchronized in map(type, getattr(value, "__dict__", {}).values())
    if is_data and not cells and isinstance(attributes := getattr(value, "__dict__", None), dict):
        cells.append(AttributesCell(attributes, path))
    return cells


def _members(value: Any, path: str, cells: list[Cell]) -> Iterator[tuple[str, Any]]:
    for cell in cells:
        if isinstance(cell, AttributesCell):
            yield from ((cell.name(key), member) for key, member in cell.read().items())
        elif cell.is_bulk and len(cell.target) <= LONG and not isinstance(cell.target, set):
            is_keyed = isinstance(cell, DictCell)
            for index, item in enumerate(cell.target):
                key = repr(item) if is_keyed and type(item) in ATOMS else index
                yield (
                    f"{cell.path.removesuffix('[]')}[{key}]",
                    cell.target[item] if is_keyed else item,
                )
    if isinstance(value, tuple) and len(value) <= LONG:
        yield from ((f"{path}[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, functools.partial):
        yield from ((f"{path}.{key}", getattr(value, key)) for key in ["func", "args", "keywords"])
    elif inspect.isroutine(value):
        yield f"{path}.__self__", getattr(value, "__self__", None)
        if isinstance(value, MethodType):
            yield f"{path}.__func__", value.__func__
    if cells and type(value) not in (*CONTAINERS, Tensor, np.ndarray):
        yield from ((f"{path}.{name}", own) for name, own in _reading_methods(type(value)).items())


def reach(
    roots: dict[str, Any],
    stops_at: Callable[[Any], bool] = lambda _: False,
    enters_functions: bool = True,
) -> Graph:
    """The nearest objects come first, and it ends after `MOST_CELLS`."""
    graph, seen, queue = Graph(), set(), deque(roots.items())
    while queue and len(graph.cells) < MOST_CELLS:
        path, value = queue.popleft()
        if type(value) in ATOMS or id(value) in seen:
            continue
        seen.add(id(value))
        graph.objects[path] = value
        if _is_out_of_reach(value) or stops_at(value):
            graph.opaque.append(value)
            continue
        cells = _cells(value, path, enters_functions)
        graph.cells += cells
        queue.extend(_members(value, path, cells))
        if not cells and not isinstance(value, tuple | functools.partial | MethodType):
            graph.opaque.append(value)
    graph.opaque += [value for _, value in queue if id(value) not in seen]
    return graph


def copied(root: T) -> T:
    """A copy such as a forked worker would have, which shares the bulk of the samples."""
    graph = reach({"": root}, enters_functions=False)
    shared = {id(value): _stand_in(value) for value in graph.opaque}
    for value in graph.objects.values():
        if isinstance(value, CONTAINERS) and len(value) > LONG:
            shared[id(value)] = copy.copy(value)
        elif isinstance(value, Tensor | np.ndarray) and _is_bulk(value):
            shared[id(value)] = value
    made = copy.deepcopy(root, shared)
    if any(
        hasattr(value, "__del__") for value in graph.objects.values() if _is_ordinary_or_data(value)
    ):
        _UNDYING.append(made)
    return made


def _is_ordinary_or_data(value: object) -> bool:
    return isinstance(value, _TORCHS) or is_ordinary(type(value))


def _is_bulk(values: Any) -> bool:
    """An array of indices is not, since it may be shuffled in place."""
    is_indices = values.ndim == 1 and str(values.dtype).endswith(("int32", "int64"))
    is_dense = getattr(values, "layout", torch.strided) == torch.strided
    return not is_dense or values.nbytes > LARGEST_COPY * (16 if is_indices else 1)


def _stand_in(value: Any) -> Any:
    """A file that is being read is opened again, so that the copy has an offset of its own."""
    is_file = type(value) in (io.BufferedReader, io.TextIOWrapper, io.FileIO)
    if not is_file or value.closed or value.writable() or not value.seekable():
        return value
    name = f"/proc/self/fd/{value.fileno()}" if sys.platform == "linux" else value.name
    text = {"encoding": value.encoding, "errors": value.errors} if "b" not in value.mode else {}
    file = open(name, value.mode, **text)  # noqa: PTH123, SIM115
    file.seek(value.tell())
    return file
