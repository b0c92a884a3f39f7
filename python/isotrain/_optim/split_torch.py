"""One of torch's optimizers under `split_optimizer`.

During its step, the other ranks' parameters have no gradient, and so it passes over them.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from numbers import Number
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._base.compiler import never_compiled
from .split import Split, state_is_split

ATTRIBUTE = "_isotrain_split"


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class _HiddenState:
    """An optimizer's `state` between its steps. What used one rank's part would depend on ranks."""

    __slots__ = ()

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise state_is_split()

    __getitem__ = __setitem__ = __delitem__ = __iter__ = __len__ = __contains__ = _refuse
    __reduce_ex__ = get = items = keys = values = pop = setdefault = update = clear = _refuse


_HIDDEN: Any = _HiddenState()


def split_of(optimizer: torch.optim.Optimizer) -> "SplitOptimizer | None":
    return vars(optimizer).get(ATTRIBUTE)


class SplitOptimizer:
    def __init__(self, optimizer: Any, split: Split) -> None:
        """It stays split, since the whole state may not fit any rank."""
        is_of_torch = type(optimizer).__module__.split(".")[:2] == ["torch", "optim"]
        if not is_of_torch or isinstance(optimizer, torch.optim.LBFGS):
            raise ValueError(
                f"split_optimizer is not for {type(optimizer).__name__}, whose update of a"
                " parameter may depend on the others\nhint: use one of torch.optim or of isotrain"
            )
        self._optimizer, self.split = optimizer, split
        self._state: dict[Tensor, Any] = {}
        # When each parameter's state was made, which is its place in an unsplit run's checkpoint.
        self._made: dict[Tensor, tuple[int, int]] = {}
        self._steps = 0
        # The parameters that have had an update, on any rank.
        self._updated: set[Tensor] = set()
        self.has_state = False
        """On any rank."""
        self.take_state()
        whole_step = optimizer.step

        @functools.wraps(whole_step)
        def step(_: object, closure: object = None) -> Any:
            if closure is not None:
                raise ValueError("split_optimizer cannot give the optimizer a closure")
            return never_compiled(type(self)._step)(self, whole_step)

        vars(optimizer).update({"step": MethodType(step, optimizer), ATTRIBUTE: self})

    def _is_own(self, parameter: Tensor) -> bool:
        """Every rank keeps a tensor that is none of the model's parameters."""
        slot = self.split.slots.get(id(parameter))
        return slot is None or self.split.is_own[slot]

    def take_state(self, order: list[Tensor] | None = None) -> None:
        """Keeps this rank's part of a state that the optimizer has been given."""
        if (given := self._optimizer.state) is not _HIDDEN:
            # A checkpoint has been cut already, and is the same for all ranks.
            self.split.note_loaded(list(given.values()) if order is None else [])
            order = list(given) if order is None else order
            self._updated = {own for own in order if own not in given or given[own]}
            self._made = {own: (-1, at) for at, own in enumerate(order) if self._is_own(own)}
            self._state = defaultdict(dict, {own: given[own] for own in self._made})
            self._optimizer.state, self.has_state = _HIDDEN, bool(order)

    def cut(self, saved: dict[str, Any]) -> list[Tensor]:
        """Takes other ranks' entries out of a state dict, before torch moves them to the device.

        Returns the parameters of all entries, for `take_state`.
        """
        numbers = (number for group in saved["param_groups"] for number in group["params"])
        parameters = dict(zip(numbers, parameters_of(self._optimizer), strict=False))
        state = saved["state"]
        saved["state"] = {at: own for at, own in state.items() if self._is_own(parameters[at])}
        return [parameters[number] for number in state]

    @contextmanager
    def showing_state(self, gathers: bool) -> Iterator[None]:
        """The optimizer has this rank's part, or if all ranks gather, on rank 0 the whole."""
        self.take_state()
        state, parameters = self._state, parameters_of(self._optimizer) if gathers else []
        if gathers:
            numbered = ((number, own) for number, own in enumerate(parameters) if own in state)
            whole = self.split.gather({(self._made[own], at): state[own] for at, own in numbered})
            state = {parameters[number]: whole[made, number] for made, number in sorted(whole)}
        self._optimizer.state = state
        try:
            yield
        finally:
            self._optimizer.state = _HIDDEN

    def _step(self, step: Callable[[], object]) -> object:
        """The script's own step hooks run further out, and see all gradients and weights."""
        optimizer = self._optimizer
        with ExitStack() as hooks, ExitStack() as update:

            def before(*_: object) -> None:
                update.enter_context(self._updating_own_parameters())

            hooks.enter_context(optimizer.register_step_pre_hook(before))
            after = hooks.enter_context(
                optimizer.register_step_post_hook(lambda *_: update.close())
            )
            optimizer._optimizer_step_post_hooks.move_to_end(after.id, last=False)
            return step()

    @contextmanager
    def _updating_own_parameters(self) -> Iterator[None]:
        updated = [own for own in parameters_of(self._optimizer) if own.grad is not None]
        slots = self.split.slots_of(updated)
        self.take_state()
        self.split.compare_ranks(slots, self._settings())
        guests = self._late_parameters()
        skipped = (own for own in updated if not self._is_own(own) and own not in guests)
        others = [(other, other.grad) for other in skipped]
        try:
            for parameter, _ in others:
                parameter.grad = None
            with self.showing_state(gathers=False):
                yield
        finally:
            for parameter, gradient in others:
                parameter.grad = gradient
        for guest in guests:
            self._state.pop(guest, None)
        self._updated.update(updated)
        for place, parameter in enumerate(updated if len(self._made) < len(self._state) else []):
            if parameter in self._state:
                self._made.setdefault(parameter, (self._steps, place))
        self._steps, self.has_state = self._steps + 1, self.has_state or bool(updated)
        self.split.share(slots)
        self.split.share(self.split.slots_of(self._overwritten_gradients()), gradients=True)

    def _groups_of_sgd(self) -> list[dict[str, Any]]:
        is_sgd = isinstance(self._optimizer, torch.optim.SGD)
        return self._optimizer.param_groups if is_sgd else []

    def _late_parameters(self) -> set[Tensor]:
        """Other ranks' parameters that this rank updates too, only to take their owner's way.

        SGD rounds a whole group differently if one of its parameters has no momentum yet.
        """
        late = {
            (number, own.dtype): own
            for number, group in enumerate(self._groups_of_sgd())
            for own in group["params"]
            if own.grad is not None and own not in self._updated
        }
        return {own for own in late.values() if not self._is_own(own)}

    def _overwritten_gradients(self) -> Iterator[Tensor]:
        """The parameters to whose `grad` the `foreach` form of SGD adds Nesterov's momentum."""
        for group in self._groups_of_sgd():
            if group["nesterov"] and not (group["weight_decay"] or group.get("fused")):
                for own in group["params"]:
                    is_foreach = not own.is_cpu if group["foreach"] is None else group["foreach"]
                    if is_foreach and own.grad is not None and not own.grad.is_sparse:
                        yield own

    def _settings(self) -> dict[str, object]:
        return {
            f"param_groups[{number}][{key!r}]": own.tolist() if isinstance(own, Tensor) else own
            for number, group in enumerate(self._optimizer.param_groups)
            for key, own in group.items()
            if isinstance(own, Number | tuple) or (isinstance(own, Tensor) and own.is_cpu)
        }
