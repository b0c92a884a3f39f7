"""`manual_optimization`: a step that runs its own backward passes and optimizers, as under DDP.

Each backward pass ends with the mean gradient in every shard. An optimizer's step is a collective,
which the rank's first shard carries out for all.
"""

import functools
import gc
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._base.compiler import never_compiled
from .._base.context import Now
from .._base.errors import add_note
from .._base.patching import patched
from .._distributed.averaging import average_gradients
from .._distributed.group import Group
from .._state.cells import checksum
from .._state.walk import is_ordinary
from .flat import Layout
from .turns import Turns


class ManualOptimization:
    def __init__(
        self,
        optimizers: Mapping[str, torch.optim.Optimizer],
        turns: Turns,
        parameters: Layout,
        group: Group,
    ) -> None:
        self._optimizers, self._turns, self._group = optimizers, turns, group
        self._world, self._parameters = turns.world, parameters.tensors
        self._slots = {id(tensor): slot for slot, tensor in enumerate(self._parameters)}
        self._is_rehearsal = False
        self._thread = threading.local()
        # For each shard, its gradients as the last averaging left them.
        self._averaged: dict[int, list[Tensor | None]] = {}
        # The gradients that the pass began with, and those that the first shard has left.
        self._carried: list[Tensor | None] = []
        self._kept: list[Tensor | None] = []
        self._state: list[object] = []
        self.audited: dict[int, int] | None = None
        """In an audit, a digest of each shard's gradients before they are averaged."""
        turns.states.add_roots(_helpers_of(optimizers))

    @contextmanager
    def serving(self) -> Iterator[None]:
        backward = functools.partial(
            never_compiled(type(self)._backward), self, torch.autograd.backward
        )
        with ExitStack() as stack:
            stack.enter_context(patched(torch.autograd, {"backward": backward}))
            stack.enter_context(register_optimizer_step_pre_hook(self._refuse_strangers))
            for name, optimizer in self._optimizers.items():
                step = functools.partial(
                    never_compiled(type(self)._step), self, name, optimizer, optimizer.step
                )
                # A scheduler looks for the marks that it has put on the method.
                functools.update_wrapper(step, optimizer.step)
                stack.enter_context(patched(optimizer, {"step": step}))
            yield

    @contextmanager
    def auditing(self) -> Iterator[None]:
        """Around a rehearsal whose gradients are compared."""
        try:
            with patched(self, {"audited": {}}), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                yield
        except Exception as error:
            add_note(error, "this was an audit's trial of the step, in which optimizers do nothing")
            raise

    def optimized(self) -> list[Tensor]:
        """The parameters that any of the optimizers has, in the model's order."""
        groups = (group for own in self._optimizers.values() for group in own.param_groups)
        known = {id(parameter) for group in groups for parameter in group["params"]}
        return [parameter for parameter in self._parameters if id(parameter) in known]

    def _gradients(self) -> list[Tensor | None]:
        return [parameter.grad for parameter in self._parameters]

    def _set_gradients(self, gradients: list[Tensor | None]) -> None:
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient

    def begin_pass(self, is_rehearsal: bool) -> None:
        """In a rehearsal the optimizers do nothing."""
        self._carried, self._is_rehearsal = self._gradients(), is_rehearsal
        self._state = self._marks_of_state()

    def _marks_of_state(self) -> list[object]:
        """What changes when a step edits an optimizer's state, which a rank's shards share."""
        if len(self._turns.local) == 1 and self.audited is None:
            return []
        return [
            (id(value), value._version) if isinstance(value, Tensor) else id(value)
            for optimizer in self._optimizers.values()
            for state in optimizer.state.values()
            for value in (state.values() if isinstance(state, dict) else [state])
        ]

    def _refuse_edited_state(self) -> None:
        if self._state != self._marks_of_state():
            raise ValueError(
                "the step changes an optimizer's `state`, which would be done once for each of a"
                " rank's shards, and again by an audit\n"
                "hint: change it in a hook, or in a hook of the optimizer's step"
            )

    def _update(self, step: Callable[[], object]) -> object:
        try:
            return self._turns.update_for_all(step)
        finally:
            self._state = self._marks_of_state()

    def begin_shard(self, shard: int) -> None:
        """Gives it what earlier steps have accumulated."""
        if len(self._turns.local) > 1 or self._is_rehearsal:
            self._set_gradients([None if own is None else own.clone() for own in self._carried])
        self._averaged[shard] = self._gradients()

    def end_shard(self, shard: int) -> None:
        self._refuse_edited_state()
        del self._averaged[shard]
        if shard == self._turns.local[0] and not self._is_rehearsal:
            self._kept = self._gradients()

    def end_pass(self) -> None:
        self._set_gradients(self._carried if self._is_rehearsal else self._kept)
        self._carried, self._kept = [], []

    def _backward(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        # Reentrant checkpointing runs a backward pass inside another.
        if not self._is_training() or getattr(self._thread, "is_in_backward", False):
            return backward(*args, **kwargs)
        before = [(own, own is not None and own._version) for own in self._gradients()]
        self._thread.is_in_backward = True
        try:
            backward(*args, **kwargs)
        finally:
            self._thread.is_in_backward = False
        pairs = enumerate(zip(self._gradients(), before, strict=True))
        changed = [
            slot
            for slot, (new, (old, version)) in pairs
            if new is not None and (new is not old or new._version != version)
        ]
        return self._average(changed)

    @staticmethod
    def _is_training() -> bool:
        return bool(Now.step and Now.step.phase != "val")

    def _average(self, slots: list[int]) -> None:
        assert Now.step
        if self.audited is not None:
            own = [
                checksum(grad)
                for slot in slots
                if (grad := self._parameters[slot].grad) is not None
            ]
            earlier = self.audited.get(Now.step.shard, 0)
            self.audited[Now.step.shard] = hash((earlier, *own)) % 2**64
        for slot in average_gradients(self._world, self._parameters, slots, Now.step.samples > 0):
            self._averaged[self._world.rank][slot] = self._parameters[slot].grad

    def _step(
        self,
        name: str,
        optimizer: torch.optim.Optimizer,
        step: Callable[..., Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not Now.step:
            return step(*args, **kwargs)
        if not self._is_training():
            raise ValueError("a validation step must not call an optimizer")
        closure = kwargs.pop("closure", args[0] if args else None)
        self._prepare_update(name, optimizer)
        is_leader = self._world.rank == self._turns.local[0] and not self._is_rehearsal
        if closure is None:
            update = functools.partial(step, *args, **kwargs)
            return self._update(update) if is_leader else None

        # The other shards run their closures as often as the optimizer runs the first one's.
        def evaluate() -> Any:
            with torch.enable_grad():
                loss = closure()
            if not isinstance(loss, Tensor):
                return loss
            return self._world.sum("the closure of an optimizer", loss.detach()) / self._world.size

        def evaluate_on_all() -> Any:
            with self._turns.outside_update():
                self._world.exchange("the closure of an optimizer", True)
                return evaluate()

        losses = []
        if is_leader:
            update = functools.partial(step, evaluate_on_all, *args[1:], **kwargs)
            losses.append(self._update(update))
        while self._world.exchange("the closure of an optimizer", False)[0]:
            losses.append(evaluate())
        return losses[0] if losses else evaluate()

    def _prepare_update(self, name: str, optimizer: torch.optim.Optimizer) -> None:
        """Makes the shards' gradients and parameters equal, if the step has let them differ."""
        self._refuse_edited_state()
        own = chain.from_iterable(group["params"] for group in optimizer.param_groups)
        gradients = {self._slots[id(each)]: each.grad for each in own if each.grad is not None}
        averaged = self._averaged[self._world.rank]
        is_raw = any(gradient is not averaged[slot] for slot, gradient in gradients.items())
        # Clipping changes the mean alike in all shards, and needs no second average.
        norms = [] if is_raw or self._world.size == 1 else _norms(list(gradients.values()))
        shards = self._world.exchange(
            f"the step of the optimizer `{name}`", [is_raw, norms, self._turns.changes.pending()]
        )
        if any(is_raw or norms != shards[0][1] for is_raw, norms, _ in shards):
            self._average(list(gradients))
        changed = sorted({slot for _, _, slots in shards for slot in slots})
        # In an audit each shard keeps its own changes, since one may be computed alone.
        if self._world.rank == self._turns.local[0] and self.audited is None:
            self._turns.changes.share(changed, self._group)

    def _refuse_strangers(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """Its state would be updated once for each of a rank's shards."""
        is_shared = self._world.size != self._group.job.world_size
        if Now.step and is_shared and not self._turns.is_updating:
            own = chain.from_iterable(group["params"] for group in optimizer.param_groups)
            if any(id(parameter) in self._slots for parameter in own):
                raise ValueError(
                    f"the step calls a {type(optimizer).__name__} that the runner was not given\n"
                    "hint: pass all optimizers to the runner, as a dict"
                )


def _norms(gradients: list[Tensor]) -> list[str]:
    """As text, in which NaN equals itself."""
    norms = torch._foreach_norm([own.detach().to_dense() for own in gradients]) if gradients else []
    return list(map(str, torch.stack([norm.float() for norm in norms]).tolist())) if norms else []


def _helpers_of(optimizers: Mapping[str, torch.optim.Optimizer]) -> dict[str, Any]:
    """Their settings, schedulers and wrappers, of which each process of DDP would have its own."""
    helpers: dict[str, Any] = {}
    for name, optimizer in optimizers.items():
        # A step may reach a scheduler in any way, but a scheduler always refers to its optimizer.
        referrers = gc.get_referrers(optimizer)
        referrers += gc.get_referrers(*(each for each in referrers if type(each) is dict))
        owners = {
            id(owner): owner
            for owner in referrers
            if hasattr(type(owner), "state_dict") and is_ordinary(type(owner))
            if any(value is optimizer for value in getattr(owner, "__dict__", {}).values())
        }
        for number, owner in enumerate(sorted(owners.values(), key=_settings_of)):
            helpers[f"optimizer[{name!r}].{type(owner).__name__}[{number}]"] = owner
        helpers[f"optimizer[{name!r}].param_groups"] = optimizer.param_groups
    return helpers


def _settings_of(owner: object) -> str:
    """Puts the helpers in an order that every process finds."""
    plain = {
        key: value for key, value in vars(owner).items() if isinstance(value, int | float | str)
    }
    return f"{type(owner).__name__} {plain}"
