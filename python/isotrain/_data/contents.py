"""What a stream or a sampler is made of, where no samples can be read to compare it."""

from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from .._state.cells import ArrayCell, AttributesCell, GeneratorCell, TensorCell
from .._state.reach import reach
from .digest import Digest, are_close, digest

FIRST_ITEMS = 4096
# What an object keeps of its process, and may differ between ranks and starts.
_OF_THE_PROCESS = "device", "pid", "cache", "time"

Contents = dict[str, Digest]


def contents_of(roots: dict[str, Any], stops_at: Callable[[Any], bool], is_new: bool) -> Contents:
    """By path, the start of each list and array. If it `is_new`, also integers and generators."""
    found: dict[str, Any] = {}
    for cell in reach(roots, stops_at, enters_functions=False).cells:
        own = cell.target
        if isinstance(cell, AttributesCell):
            kinds = (int, range) if is_new else (range,)
            values = cell.read().items()
            found |= {cell.name(key): repr(at) for key, at in values if type(at) in kinds}
        elif isinstance(own, list):
            found[cell.path.removesuffix("[]")] = len(own), list(map(_named, own[:FIRST_ITEMS]))
        elif isinstance(cell, TensorCell | ArrayCell) and own.ndim:
            found[cell.path] = len(own), own[: FIRST_ITEMS if own.ndim == 1 else 8]
        elif isinstance(cell, GeneratorCell) and is_new:
            found[cell.path] = cell.read()
    return {
        path: digest(own)
        for path, own in found.items()
        if not any(word in path for word in _OF_THE_PROCESS)
    }


def _named(item: Any) -> Any:
    """A file may lie in another folder on another host."""
    return PurePath(item).name if isinstance(item, str | PurePath) else item


def unlike(first: Contents, second: Contents) -> list[str]:
    return [path for path, own in first.items() if not are_close(own, second.get(path, own))]
