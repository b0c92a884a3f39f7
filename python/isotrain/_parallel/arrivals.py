"""Adds a shard's gradients to the tree during its backward pass, so as not to hold them all."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from .._base.errors import Error
from .._state.cells import EnginesHook
from .flat import Layout
from .gradients import GradientTree

# The gradients that wait to be added together. A model with few such pieces has nothing to gain.
PIECE_BYTES = 1 << 22
FEWEST_PIECES = 8


def _may_call_backward(node: Any) -> bool:
    """As reentrant checkpointing does, after which a gradient would come in parts."""
    function = getattr(node, "_forward_cls", None)
    return bool(function and not function.__module__.startswith(("isotrain.", "torch._functorch.")))


def _comes_at_once(loss: Tensor) -> bool:
    """True if the backward pass gives each parameter its whole gradient at one time."""
    seen: set[Any] = set()
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            if _may_call_backward(node):
                return False
            seen.add(node)
            waiting += [own for own, _ in node.next_functions]
    return True


def is_worth_adding_early(parameters: Layout) -> bool:
    trained = (own for own in parameters.tensors if own.requires_grad)
    return sum(own.numel() * own.element_size() for own in trained) >= FEWEST_PIECES * PIECE_BYTES


class Arrivals:
    """For one shard. It changes no bit, since each parameter's sum is its own."""

    def __init__(self, tree: GradientTree, parameters: Layout) -> None:
        self._tree, self._parameters = tree, parameters
        self._waiting: list[int] = []
        self._waiting_bytes = 0
        self._arrived: set[int] = set()

    @contextmanager
    def during_backward(self, loss: Tensor) -> Iterator[None]:
        tensors = self._parameters.tensors if _comes_at_once(loss) else []
        with ExitStack() as hooks:
            for slot, parameter in enumerate(tensors):
                if parameter.requires_grad:
                    on_gradient = EnginesHook(self._on_gradient, slot)
                    hooks.callback(parameter.register_post_accumulate_grad_hook(on_gradient).remove)
            yield

    def _on_gradient(self, slot: int, parameter: Tensor) -> None:
        if slot in self._arrived:
            raise Error(
                f"`{self._parameters.names[slot]}` has got a second gradient in one backward pass\n"
                "hint: call no backward() in a tensor's hook"
            )
        self._arrived.add(slot)
        self._waiting.append(slot)
        self._waiting_bytes += parameter.numel() * parameter.element_size()
        if self._waiting_bytes >= PIECE_BYTES:
            self._add_waiting()

    def _add_waiting(self) -> None:
        self._tree.add(self._waiting)
        for slot in self._waiting:
            self._parameters.tensors[slot].grad = None
        self._waiting, self._waiting_bytes = [], 0

    def add_the_rest(self) -> None:
        """After the shard's turn."""
        slots = range(len(self._parameters.tensors))
        self._tree.add(self._waiting + [slot for slot in slots if slot not in self._arrived])
