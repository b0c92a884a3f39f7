"""Looks for what a step takes from its process, or leaves in it, where no shard has its own."""

import functools
import inspect
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

import numpy as np
from torch import Tensor

from .._base.errors import Error, count
from .._distributed.group import all_gather_json
from .._distributed.job import warn
from .._native import Job
from .cells import ArrayCell, Cell, GeneratorCell, TensorCell, leaf_cell
from .shards import ShardStates
from .walk import is_ordinary

RANK = re.compile(r"_*((global|process|dist|ddp|world)_)?rank", re.IGNORECASE)
WORLD_SIZE = re.compile(r"_*(world_?size|num_(replicas|processes|ranks))", re.IGNORECASE)
QUESTIONS = {"get_rank", "get_world_size"}
_CACHED: Any = type(functools.cache(print))
# These rightly differ between processes.
OF_THE_PROCESS = re.compile("device|gpu|local|pid|port", re.IGNORECASE)


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(const) for const in code.co_consts if isinstance(const, CodeType))
    return {*code.co_names}.union(*inner)


@functools.lru_cache(1024)
def _names_used_by(kind: type) -> frozenset[str]:
    """The attributes and globals that a class's own methods name, apart from its constructor."""
    methods = [
        inspect.unwrap(getattr(member, "fget", None) or member)
        for base in kind.__mro__
        if not (base.__module__ or "").startswith(("torch.", "builtins"))
        for name, member in vars(base).items()
        if type(member) in (FunctionType, property) and name != "__init__"
    ]
    codes = (method.__code__ for method in methods if isinstance(method, FunctionType))
    return frozenset().union(*map(_names_in, codes))


def outer_variables(step: Callable[..., Any]) -> dict[str, Any]:
    """The globals and the variables of enclosing functions that a step names."""
    function = inspect.unwrap(getattr(step, "__func__", None) or getattr(step, "func", step))
    if not isinstance(function, FunctionType):
        return {}
    names = sorted(_names_in(function.__code__) & function.__globals__.keys())
    variables = {name: function.__globals__[name] for name in names}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            variables[name] = cell.cell_contents
    return variables


def _integers(objects: dict[str, Any], step: Callable[..., Any]) -> Iterator[tuple[str, str, int]]:
    """The integers that a step may read, each with its full name and its last part."""
    code = getattr(getattr(step, "__func__", step), "__code__", None)
    outer, named_by_step = outer_variables(step), _names_in(code) if code else set()
    yield from ((name, name, value) for name, value in outer.items() if type(value) is int)
    for path, owner in (objects | outer).items():
        if is_ordinary(type(owner)):
            for key, value in getattr(owner, "__dict__", {}).items():
                kind: type = type(owner)
                if type(value) is int and (key in named_by_step or key in _names_used_by(kind)):
                    yield f"{path}.{key}".lstrip("."), str(key), value


def _integers_by_rank(
    objects: dict[str, Any], step: Callable[..., Any], job: Job
) -> list[tuple[str, str, list[int]]]:
    """The name and the key of each integer that a step can reach, with its value on each rank."""
    integers = {
        name: (key, value)
        for name, key, value in _integers(objects, step)
        if not OF_THE_PROCESS.search(key)
    }
    by_rank = all_gather_json(job, {name: value for name, (_, value) in integers.items()})
    return [
        (name, key, [theirs.get(name, value) for theirs in by_rank])
        for name, (key, value) in integers.items()
    ]


def name_kept_rank(states: ShardStates, step: Callable[..., Any], job: Job) -> str | None:
    """Before any step, a value in which the ranks differ. One shard a rank allows that."""
    integers = _integers_by_rank(states.objects, step, job)
    names = [name for name, _, values in integers if len(set(values)) > 1]
    own = {
        cell.path: repr(initial) if isinstance(cell, TensorCell) else _digest_of(cell)
        for cell, initial in states.initial.items()
        if isinstance(cell, TensorCell | ArrayCell | GeneratorCell)
    }
    first, *others = all_gather_json(job, own)
    names += [
        path for path in first if any(own.get(path, first[path]) != first[path] for own in others)
    ]
    return next(iter(names), None)


def _digest_of(cell: Cell) -> int:
    is_array = isinstance(cell, ArrayCell)
    return zlib.crc32(cell.target.tobytes() if is_array else repr(_trace(cell.target)).encode())


def find_cached_rank(
    objects: dict[str, Any], step: Callable[..., Any], job: Job, shards: int
) -> Error | None:
    """Fails on a kept number of processes. Returns the error for a kept rank, if there is one.

    That is an error only once a step calls `torch.distributed`, since it may just be for printing.
    """
    layout = f"there are {count(shards, 'shard')} on {count(job.world_size, 'rank')}"
    found = None
    for name, key, values in _integers_by_rank(objects, step, job):
        if WORLD_SIZE.fullmatch(key) and set(values) == {job.world_size}:
            raise Error(
                f"`{name}` has kept the number of processes, and {layout}\n"
                "hint: call torch.distributed.get_world_size() inside the step, where it gives"
                " the shards; or build what needs it in the first step"
            )
        if len(set(values)) > 1 or (RANK.fullmatch(key) and values == [0]):
            found = found or Error(
                f"`{name}` has kept the process's rank, or a number made from it, and {layout}\n"
                "hint: call torch.distributed.get_rank() inside the step, where it gives the shard"
            )
    return found


def _asks_torch(function: Any, depth: int = 1) -> bool:
    """True if a function, or one of its module's that it names, asks for the world."""
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType):
        return False
    names = _names_in(function.__code__)
    called = _functions_among(function, names) if depth else []
    return bool(names & QUESTIONS) or any(_asks_torch(other, depth - 1) for other in called)


def _functions_among(function: FunctionType, names: Iterable[str]) -> list[Any]:
    values = (function.__globals__.get(name) for name in names)
    return [value for value in values if isinstance(value, FunctionType | _CACHED)]


def warn_of_early_answers(objects: Iterable[Any], shards: int) -> None:
    """For a model that was built, or called, while `torch.distributed` was not the shards."""
    kinds = {base: None for own in objects if is_ordinary(type(own)) for base in type(own).__mro__}
    named = set()
    for kind in kinds:
        constructor = vars(kind).get("__init__")
        if not isinstance(constructor, FunctionType) or kind.__module__.startswith("torch."):
            continue
        cached = [own for own in constructor.__globals__.values() if type(own) is _CACHED]
        called = [own for own in cached if own.cache_info().currsize]
        asker = next(filter(_asks_torch, [*called, constructor]), None)
        if asker and asker not in named:
            named.add(asker)
            warn(
                f"`{asker.__qualname__}` may have asked torch.distributed for its rank or size"
                f" before the first step, and kept an answer that is not that of {shards} shards\n"
                "hint: pass as an argument what it decides by that, such as whether to synchronise"
            )


class OuterState:
    """Warns if a step changes a number, a tensor or a generator that lies outside its model."""

    def __init__(self, step: Callable[..., Any], is_models: Callable[[Any], bool]) -> None:
        self._step, self._is_models = step, is_models
        self._warned: set[str] = set()

    def _variables(self) -> dict[str, Any]:
        variables = outer_variables(self._step)
        owner = getattr(self._step, "__self__", self._step)
        if is_ordinary(type(owner)) and not self._is_models(owner):
            attributes = getattr(owner, "__dict__", {}).items()
            variables |= {f"{type(owner).__name__}.{key}": value for key, value in attributes}
        return {name: value for name, value in variables.items() if not self._is_models(value)}

    def begin(self) -> None:
        self._before = {name: (value, _trace(value)) for name, value in self._variables().items()}

    def check(self) -> None:
        for name, value in self._variables().items():
            old, trace = self._before.get(name, (None, None))
            is_state = isinstance(value, int | float | tuple | Tensor | np.ndarray)
            has_changed = is_state if value is not old else trace != _trace(value)
            if has_changed and name not in self._warned:
                self._warned.add(name)
                warn(
                    f"the step changes `{name}`, which is no attribute of the model. The shards of"
                    " a rank share it, and no checkpoint has it\n"
                    "hint: if it affects the result, keep it in the model"
                )


def _trace(value: Any) -> object:
    """What changes when a tensor or a generator does."""
    cell = leaf_cell(value, "")
    if isinstance(cell, GeneratorCell):
        state = cell.read()
        return state.tolist() if isinstance(state, Tensor) else repr(state)
    return value._version if cell and isinstance(value, Tensor) else None
