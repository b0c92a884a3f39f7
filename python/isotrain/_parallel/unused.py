"""Names the parameters that never get a gradient, which DDP would refuse."""

from itertools import compress

from .._base.errors import count
from .._distributed.job import warn
from .flat import Layout

# A branch or an expert may well rest for fewer steps.
PATIENCE = 100
NAMED = 3


class UnusedParameters:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._waiting = set(range(len(layout.tensors)))
        self._steps: set[int] = set()
        self._last: list[bool] = []

    def note(self, step: int, used: list[bool]) -> None:
        if self._waiting:
            self._steps.add(step)
            if used != self._last:
                self._waiting.difference_update(compress(range(len(used)), used))
                self._last = used

    def report(self, at_once: bool) -> None:
        """Between steps, when the parameters of all phases need a gradient again. Only once."""
        if not self._steps or not (at_once or len(self._steps) >= PATIENCE):
            return
        layout, waiting = self._layout, sorted(self._waiting)
        names = [
            f"`{layout.names[slot]}`" for slot in waiting if layout.tensors[slot].requires_grad
        ]
        if names:
            more = f" and {len(names) - NAMED} more" if names[NAMED:] else ""
            warn(
                f"{', '.join(names[:NAMED])}{more} got no gradient in"
                f" {count(len(self._steps), 'step')}, and so {'were' if names[1:] else 'was'} not"
                " trained\nhint: if that is meant, call requires_grad_(False)"
            )
        self._waiting, self._steps = set(), set()
