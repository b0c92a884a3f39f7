"""Moves one shard's state to another rank: for an audit, or since the ranks have changed."""

import json
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .._base.state import bytes_of, json_as_tensor
from .cells import ABSENT, is_plain_tensor
from .codec import Reader, Unsavable, Writer
from .places import Setter, changed_places, value_at
from .shards import Place, ShardStates
from .walk import ATOMS, MembersCell

# A cell's path, with the key if it holds attributes.
NamedPlace = tuple[str, Hashable]
CHANGES = "changes"


def may_differ(states: ShardStates, place: Place) -> bool:
    """Of a changed place. What a hook has set is the same for all, unless steps can fill it."""
    (cell, key), is_by_step = place, states.by_step.get(place, True)
    return is_by_step or key is None or type(value_at(cell, key)) not in ATOMS


def own_places(states: ShardStates) -> list[NamedPlace]:
    """Those at which any of this rank's shards may have a value of its own."""
    found: dict[NamedPlace, None] = {}
    for index in range(states.count):
        states.switch_to(index)
        places = (place for place in changed_places(states) if may_differ(states, place))
        found |= {(cell.path, key): None for cell, key in places}
    states.switch_to(0)
    return list(found)


def encode_shard(states: ShardStates, index: int, places: list[NamedPlace]) -> dict[str, Tensor]:
    """One shard's values at the `places`. `Unsavable` names one that cannot travel."""
    cells, tensors, changes = {cell.path: cell for cell in states.initial}, dict[str, Tensor](), []
    writer = Writer(states.paths, tensors, filter(is_plain_tensor, states.objects.values()))
    states.switch_to(index)
    try:
        for path, key in (place for place in places if place[0] in cells):
            value = value_at(cells[path], key)
            if isinstance(cells[path], MembersCell) and states.is_engines(value):
                continue
            try:
                changes.append([path, key] if value is ABSENT else [path, key, writer.write(value)])
            except Unsavable as error:
                # What a hook has set, all ranks have.
                if states.by_step.get((cells[path], key), True):
                    raise Unsavable(f"`{cells[path].name(key)}` holds a {error}") from None
    finally:
        states.switch_to(0)
    return tensors | {CHANGES: json_as_tensor([changes, writer.nodes])}


def decode_shard(
    states: ShardStates, shard: dict[str, Tensor], device: torch.device, refills: bool
) -> None:
    """Gives the live shard what `encode_shard` has made. See `Setter` for `refills`."""
    changes, nodes = json.loads(bytes_of(shard[CHANGES]))
    reader, setter = Reader(nodes, states.objects, shard, device), Setter(states, refills)
    cells = {cell.path: cell for cell in states.initial}
    for path, key, *value in changes:
        if path in cells:
            setter.set(cells[path], key, reader.read(value[0]) if value else ABSENT)
    states.end_turn()


@contextmanager
def standing_in(
    states: ShardStates, shard: dict[str, Tensor], device: torch.device
) -> Iterator[None]:
    """Gives this rank's first shard another's state, and afterwards its own again."""
    before, by_step = states.snapshot(), dict(states.by_step)
    try:
        decode_shard(states, shard, device, refills=True)
        states.end_pass()
        yield
    finally:
        states.restore(before)
        states.by_step = by_step
        states.end_pass()
