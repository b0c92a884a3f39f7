"""Checks of arguments, with errors that name them."""

import json
import math
import os
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from typing import Any, TypeVar

T = TypeVar("T")
# A checkpoint's reader takes 128 levels, of which some are its own.
DEEPEST_JSON = 100


def wrong_type(name: str, wanted: str, value: object) -> TypeError:
    return TypeError(f"{name} must be {wanted}, not {type(value).__name__}")


def whole(name: str, value: object, least: int = 1, most: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise wrong_type(name, "an int", value)
    if not least <= int(value) <= most:
        limit = f"at least {least}" if int(value) < least else f"at most {most}"
        raise ValueError(f"{name} must be {limit}, not {value}")
    return int(value)


def number(name: str, value: object, positive: bool = False) -> float:
    """A finite one that is not negative."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise wrong_type(name, "a number", value)
    if not 0 <= float(value) < math.inf or (positive and value == 0):
        raise ValueError(f"{name} must be {'above 0' if positive else '0 or more'}, not {value}")
    return float(value)


def instance(name: str, value: object, kind: type[T], wanted: str = "") -> T:
    if not isinstance(value, kind):
        raise wrong_type(name, wanted or f"a {kind.__name__}", value)
    return value


def mapping(name: str, value: object) -> dict[Any, Any]:
    """A copy. `None` counts as empty."""
    if not isinstance(value, Mapping | None):
        raise wrong_type(name, "a dict", value)
    return dict(value or {})


def function(name: str, value: T) -> T:
    if value is not None and not callable(value):
        raise wrong_type(name, "callable", value)
    return value


def one_of(name: str, value: object, choices: Iterable[str]) -> str:
    if value not in (choices := list(choices)):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return str(value)


def items(name: str, value: object) -> list[Any]:
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise wrong_type(name, "a list", value)
    return list(value)


def strings(name: str, value: object) -> list[str]:
    all_items = [value] if isinstance(value, str) else items(name, value)
    return [instance(f"each of {name}", item, str) for item in all_items]


def path(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise wrong_type(name, "a path", value)
    if not os.fspath(value):
        raise ValueError(f"{name} must not be empty")
    return os.fsdecode(value)


def as_json(name: str, value: object) -> str:
    def plain(other: Any) -> Any:
        if isinstance(other, os.PathLike):
            return os.fsdecode(other)
        if hasattr(other, "tolist"):
            return other.tolist()
        raise TypeError(f"JSON has no {type(other).__name__}")

    level: list[Any] = [value]
    for _ in range(DEEPEST_JSON):
        inner = (own.values() if isinstance(own, Mapping) else own for own in level if _nests(own))
        level = list({id(item): item for items in inner for item in items}.values())
    if level:
        raise ValueError(f"{name} must not be nested more than {DEEPEST_JSON} deep")
    try:
        return json.dumps(value, default=plain, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold only what JSON can: {error}") from None


def _nests(value: Any) -> Any:
    return isinstance(value, Mapping | list | tuple)


def optional(read: Callable[..., T], name: str, value: object, *limits: object) -> T | None:
    return None if value is None else read(name, value, *limits)


def path_as_text(name: str, value: object) -> str:
    """With the bytes that are not UTF-8 as `crates/recipe-core/src/path_text.rs` has them."""
    return path(name, value).translate({0xDC00 + byte: 0x10FF00 + byte for byte in range(128, 256)})
