"""Reads a hook's code, to learn before the first step how it must be called."""

import ast
import dis
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import NamedTuple

from .._base.upstream import is_upstreams

# The collectives to which each GPU gives a value of its own, and upstream's helpers around them.
EXCHANGE = re.compile(
    "all_?reduce|all_gather|reduce_mean|reduce_scatter|gather_object|collect_results"
)
LOOP_POINTS = (
    *("before_train_iter", "after_train_iter", "before_val_iter", "after_val_iter"),
    *("before_train_epoch", "after_train_epoch", "before_val_epoch", "after_val_epoch"),
    *("before_epoch", "after_epoch", "before_val", "after_val"),
)
# How far calls are followed from a hook's method.
DEPTH = 4


class Reach(NamedTuple):
    """What one of a hook's methods names, itself or through those that it calls."""

    is_overridden: bool
    names: frozenset[str]
    users_names: frozenset[str]
    """Those in code that is not upstream's."""
    users_functions: tuple[FunctionType, ...]


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _names(function: FunctionType) -> set[str]:
    """Its attributes and globals, and the arguments that it reads."""
    names: set[str] = set()
    for code in _codes(function.__code__):
        names.update(code.co_names)
        for op in dis.get_instructions(code):
            if "LOAD_FAST" in op.opname or op.opname == "LOAD_DEREF":
                names.update(op.argval if isinstance(op.argval, tuple) else [op.argval])
    return names - (_only_passed_on(function) - set(function.__code__.co_names))


def _only_passed_on(function: FunctionType) -> set[str]:
    """The variables that it gives to a method of `super()`, and uses in no other way."""
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
    except (OSError, SyntaxError):
        return set()
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    passed = [
        argument
        for call in calls
        if ast.unparse(call.func).startswith("super(")
        for argument in [*call.args, *(keyword.value for keyword in call.keywords)]
    ]
    variables = [node for node in nodes if isinstance(node, ast.Name)]
    return {own.id for own in variables} - {own.id for own in variables if own not in passed}


def _function(member: object) -> FunctionType | None:
    own = getattr(member, "__func__", member)
    own = inspect.unwrap(own) if isinstance(own, FunctionType) else None
    return own if isinstance(own, FunctionType) else None


def _is_base(kind: type) -> bool:
    return kind.__name__ == "Hook" and is_upstreams(kind)


def reach_of(hook: object, point: str) -> Reach:
    kind: type = type(hook)
    return _reach(kind, point)


@functools.cache
def _reach(kind: type, point: str) -> Reach:
    """The base class's own methods only pass their arguments on, so they do not count."""
    names: set[str] = set()
    users_names: set[str] = set()
    seen: set[FunctionType] = set()
    is_overridden = False

    def follow(name: str, outer: dict[str, object], depth: int) -> None:
        nonlocal is_overridden
        members = [(vars(base).get(name), _is_base(base)) for base in kind.__mro__]
        for member, is_base in [*members, (outer.get(name), False)]:
            function = _function(member)
            if not function or function in seen or function.__module__.startswith("torch."):
                continue
            seen.add(function)
            own = _names(function)
            # A decorator such as `master_only` asks for the rank.
            own.update(getattr(getattr(member, "__code__", None), "co_names", ()))
            if not is_base:
                is_overridden = True
                names.update(own)
                users_names.update([] if is_upstreams(function) else own)
            for called in sorted(own) if depth else []:
                follow(called, function.__globals__, depth - (not is_base))

    follow(point, {}, DEPTH)
    users = sorted((own for own in seen if not is_upstreams(own)), key=lambda own: own.__qualname__)
    return Reach(is_overridden, frozenset(names), frozenset(users_names), tuple(users))
