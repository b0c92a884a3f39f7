"""Adds a shard's gradients to the tree during its backward pass, so as not to hold them all."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from .._base.patching import patched
from .._state.cells import EnginesHook
from .flat import Layout, copy_all
from .gradients import GRAD, GradientTree

# The gradients that wait to be added together. A model with few such pieces has nothing to gain.
PIECE_BYTES = 1 << 22
FEWEST_PIECES = 8


class LetGoTooSoon(BaseException):
    """A hook uses a gradient that has been added, or more of it has come. Its text is the name.

    It passes a hook's `except Exception`.
    """


def is_worth_adding_early(parameters: Layout) -> bool:
    trained = [own for own in parameters.tensors if own.requires_grad]
    size = sum(own.numel() * own.element_size() for own in trained)
    return size >= FEWEST_PIECES * PIECE_BYTES and {nn.Parameter} == set(map(type, trained))


class Arrivals:
    """For the shard that a tree has begun. The order of the parameters changes no bit."""

    def __init__(
        self, tree: GradientTree, parameters: Layout, observers: list[Callable[[int], None]]
    ) -> None:
        """The `observers` get each slot before its gradient is added."""
        self._tree, self._parameters, self._observers = tree, parameters, observers
        self._slots = {id(parameter): slot for slot, parameter in enumerate(parameters.tensors)}
        self._waiting: dict[int, int] = {}
        """The bytes of each slot's gradient."""
        self._released: set[int] = set()
        self._kept: set[int] = set()
        """A hook has used their `grad`, and may still hold it."""

    @contextmanager
    def during_backward(self) -> Iterator[None]:
        def read(parameter: Tensor) -> Any:
            return GRAD.__get__(self._keep(parameter))

        def write(parameter: Tensor, gradient: Tensor | None) -> None:
            GRAD.__set__(self._keep(parameter), gradient)

        watched = dict.fromkeys(["grad", "_grad"], property(read, write))
        with ExitStack() as stack:
            for slot, parameter in enumerate(self._parameters.tensors):
                if parameter.requires_grad:
                    on_gradient = EnginesHook(self._on_gradient, slot)
                    stack.callback(parameter.register_post_accumulate_grad_hook(on_gradient).remove)
            stack.enter_context(patched(nn.Parameter, watched))
            yield

    def _keep(self, parameter: Tensor) -> Tensor:
        if (slot := self._slots.get(id(parameter))) is not None:
            if slot in self._released:
                self._take_back(slot)
            self._kept.add(slot)
            self._waiting.pop(slot, None)
        return parameter

    def _on_gradient(self, slot: int, parameter: Tensor) -> None:
        if slot in self._released:
            self._keep(parameter)
        if slot in self._kept:
            return
        self._waiting[slot] = parameter.numel() * parameter.element_size()
        if sum(self._waiting.values()) >= PIECE_BYTES:
            slots, self._waiting = list(self._waiting), {}
            for observer, waiting in product(self._observers, slots):
                observer(waiting)
            for released in self._put_away(slots):
                GRAD.__set__(self._parameters.tensors[released], None)
                self._released.add(released)

    def _put_away(self, slots: list[int]) -> list[int]:
        """Returns those whose `grad` can go."""
        self._tree.add(slots)
        return slots

    def _take_back(self, slot: int) -> None:
        raise LetGoTooSoon(self._parameters.names[slot])

    def add_the_rest(self) -> None:
        """After the shard's turn."""
        self._tree.add(slot for slot in self._slots.values() if slot not in self._released)


class ArrivalsOfOneShard(Arrivals):
    """A rank with one shard keeps too little to repeat a pass.

    But its sum is only a copy of that shard's gradient, from which a `grad` can be made again.
    """

    def _put_away(self, slots: list[int]) -> list[int]:
        gradients = {slot: GRAD.__get__(self._parameters.tensors[slot]) for slot in slots}
        dense = {
            slot: own for slot, own in gradients.items() if own is not None and not own.is_sparse
        }
        with torch.no_grad():
            copy_all(self._tree.places(list(dense)), list(dense.values()))
        return list(dense)

    def _take_back(self, slot: int) -> None:
        parameter, (place,) = self._parameters.tensors[slot], self._tree.places([slot])
        further = GRAD.__get__(parameter)
        GRAD.__set__(parameter, place.clone() if further is None else place + further)
        self._released.remove(slot)

    def add_the_rest(self) -> None:
        super().add_the_rest()
        self._tree.add_in_place(sorted(self._released))
