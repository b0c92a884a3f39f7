"""Warns of what in a model's attributes the shards cannot each have, or only at a cost."""

import io
from collections import Counter
from collections.abc import Iterator

from .._distributed.job import warn
from .cells import ArrayCell, Cell, TensorCell
from .walk import MOST_CELLS, Graph

# Comparing so many bytes takes some milliseconds. A container's item takes as long as 300 bytes do.
SLOW_BYTES, BYTES_OF_AN_ITEM = 32 << 20, 300


def warn_of_limits(graph: Graph, is_swapped: bool) -> None:
    """The objects are swapped if the rank runs several shards."""
    for path, value in graph.objects.items():
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            warn(
                f"the model's `{path}` is an iterator. The shards of a rank share it, and no"
                " checkpoint has it\nhint: if a step draws from it, keep a number or a list instead"
            )
    if not is_swapped:
        return
    if graph.cut_short_at:
        warn(
            f"the model refers to more than {MOST_CELLS} objects. Those from"
            f" `{graph.cut_short_at}` on are shared by the shards, so no step may change them"
        )
    costs: Counter[str] = Counter()
    for cell in graph.cells:
        costs[cell.path.partition("[")[0]] += _cost(cell)
    for name, cost in costs.items():
        if cost > SLOW_BYTES:
            warn(
                f"the model's `{name}` is large, and is searched for changes after each shard's"
                " turn, which slows training\nhint: if it is constant, keep it outside the model,"
                " or make it a frozen parameter"
            )


def _cost(cell: Cell) -> int:
    if isinstance(cell, TensorCell | ArrayCell):
        return int(cell.target.nbytes)
    return BYTES_OF_AN_ITEM * (len(cell.target) + 1) if cell.is_bulk else 0
