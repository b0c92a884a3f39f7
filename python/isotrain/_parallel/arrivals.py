"""Adds a shard's gradients to the tree during its backward pass, so as not to hold them all."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from .._base.patching import patched
from .._state.cells import EnginesHook
from .flat import Layout
from .gradients import GradientTree

# The gradients that wait to be added together. A model with few such pieces has nothing to gain.
PIECE_BYTES = 1 << 22
FEWEST_PIECES = 8
_GRAD: Any = Tensor.grad


class LetGoTooSoon(BaseException):
    """A hook uses a gradient that has been added, or more of it has come. Its text is the name.

    It passes a hook's `except Exception`.
    """


def is_worth_adding_early(parameters: Layout) -> bool:
    trained = [own for own in parameters.tensors if own.requires_grad]
    size = sum(own.numel() * own.element_size() for own in trained)
    return size >= FEWEST_PIECES * PIECE_BYTES and {nn.Parameter} == set(map(type, trained))


class Arrivals:
    """For one shard. It changes no bit, since each parameter's sum is its own."""

    def __init__(self, tree: GradientTree, parameters: Layout) -> None:
        self._tree, self._parameters = tree, parameters
        self._waiting: dict[int, int] = {}
        """The bytes of each slot's gradient."""
        self._added: dict[int, int] = {}
        """The slots, by their parameters' ids."""

    @contextmanager
    def during_backward(self) -> Iterator[None]:
        def read(parameter: Tensor) -> Any:
            return _GRAD.__get__(self._still_held(parameter))

        def write(parameter: Tensor, gradient: Tensor | None) -> None:
            _GRAD.__set__(self._still_held(parameter), gradient)

        with ExitStack() as stack:
            for slot, parameter in enumerate(self._parameters.tensors):
                if parameter.requires_grad:
                    on_gradient = EnginesHook(self._on_gradient, slot)
                    stack.callback(parameter.register_post_accumulate_grad_hook(on_gradient).remove)
            stack.enter_context(patched(nn.Parameter, {"grad": property(read, write)}))
            yield

    def _still_held(self, parameter: Tensor) -> Tensor:
        if id(parameter) in self._added:
            raise LetGoTooSoon(self._parameters.names[self._added[id(parameter)]])
        return parameter

    def _on_gradient(self, slot: int, parameter: Tensor) -> None:
        self._waiting[slot] = self._still_held(parameter).numel() * parameter.element_size()
        if sum(self._waiting.values()) < PIECE_BYTES:
            return
        slots, self._waiting = list(self._waiting), {}
        self._tree.add(slots)
        for added in slots:
            self._parameters.tensors[added].grad = None
            self._added[id(self._parameters.tensors[added])] = added

    def add_the_rest(self) -> None:
        """After the shard's turn."""
        tensors = enumerate(self._parameters.tensors)
        self._tree.add(slot for slot, own in tensors if id(own) not in self._added)
