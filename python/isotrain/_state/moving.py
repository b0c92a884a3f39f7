"""Lends one shard's state to another rank, which then computes that shard in an audit."""

import json
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .._base.state import bytes_of, json_as_tensor
from .cells import ABSENT, is_plain_tensor
from .codec import Reader, Unsavable, Writer
from .places import Setter, changed_places, is_set_up, value_at
from .shards import Place, ShardStates
from .walk import ATOMS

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
            try:
                changes.append([path, key] if value is ABSENT else [path, key, writer.write(value)])
            except Unsavable as error:
                # The other rank has made its own in the same way.
                if not is_set_up(value) and states.by_step.get((cells[path], key), True):
                    raise Unsavable(f"`{cells[path].name(key)}` holds a {error}") from None
    finally:
        states.switch_to(0)
    return tensors | {CHANGES: json_as_tensor([changes, writer.nodes])}


@contextmanager
def standing_in(
    states: ShardStates, shard: dict[str, Tensor], device: torch.device
) -> Iterator[None]:
    """Gives this rank's first shard what `encode_shard` has made, and afterwards its own again."""
    changes, nodes = json.loads(bytes_of(shard[CHANGES]))
    reader, setter = Reader(nodes, states.objects, shard, device), Setter(states, refills=True)
    cells, before, by_step = (
        {cell.path: cell for cell in states.initial},
        states.snapshot(),
        dict(states.by_step),
    )
    try:
        for path, key, *value in changes:
            if path in cells:
                setter.set(cells[path], key, reader.read(value[0]) if value else ABSENT)
        states.end_turn()
        states.end_pass()
        yield
    finally:
        states.restore(before)
        states.by_step = by_step
        states.end_pass()
