"""Which values have others inside them, and how each is rebuilt."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

from torch import Tensor


class Parts(NamedTuple):
    items: list[Any]
    per_sample: bool
    on_host: bool
    make: Callable[[list[Any]], Any]


def is_data_container(value: object) -> bool:
    """isotrain's, or mmcv's own."""
    return any(kind.__name__ == "DataContainer" for kind in type(value).__mro__)


def holding(container: Any, data: object) -> Any:
    flags = container.stack, container.padding_value, container.cpu_only, container.pad_dims
    return type(container)(data, *flags)


def take_apart(value: Any) -> Parts | None:
    if isinstance(value, Mapping):
        return Parts(list(value.values()), False, False, lambda items: _mapping(value, items))
    if isinstance(value, Tensor | str | int | float) or hasattr(value, "to"):
        return None
    if isinstance(value, list | tuple):
        return Parts(list(value), False, False, getattr(value, "_make", type(value)))
    if is_data_container(value):
        return _chunk(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        items = [getattr(value, name) for name in names]
        return Parts(items, False, False, lambda items: _record(value, names, items))
    return None


def _mapping(original: Mapping[Any, Any], items: list[Any]) -> Any:
    made = copy.copy(original) if isinstance(original, MutableMapping) else {}
    for key, item in zip(original, items, strict=True):
        made[key] = item
    return made


def _record(original: object, names: list[str], items: list[Any]) -> Any:
    made = copy.copy(original)
    for name, item in zip(names, items, strict=True):
        object.__setattr__(made, name, item)
    return made


def _chunk(container: Any) -> Parts | None:
    """A collated container has a chunk for each device. Several are cut already."""
    match container.data:
        case [list() as samples]:
            return Parts(samples, True, container.cpu_only, lambda new: holding(container, [new]))
        case [stacked]:
            return Parts([stacked], False, container.cpu_only, lambda new: holding(container, new))
    return None


def map_leaves(value: Any, convert: Callable[[Any, str], Any], place: str = "") -> Any:
    """Rebuilds `value`. `convert` gets each leaf and its place, such as `losses/0`."""
    parts = take_apart(value)
    if parts is None:
        return convert(value, place)
    if parts.on_host:
        return value
    keys = value if isinstance(value, Mapping) else range(len(parts.items))
    # A key is quoted unless it is a word, so that none can pass for another's place.
    names = [key if isinstance(key, str) and key.isidentifier() else repr(key) for key in keys]
    pairs = zip(names, parts.items, strict=True)
    start = f"{place}/" if place else ""
    return parts.make([map_leaves(item, convert, start + name) for name, item in pairs])
