"""isotrain's own optimizers. They make the same calls of torch as the Rust loop's do."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, compress
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .._base import checks as check
from .._base.errors import Error
from .._base.storable import restored
from .._parallel.flat import Flat, Layout, as_real
from .._parallel.gradients import Gradient
from .._parallel.replica import Replica
from .._parallel.wrapper import DataParallel
from .split import Split, state_is_split

if TYPE_CHECKING:
    from typing_extensions import Self

Groups = Mapping[str, Mapping[str, float]]


# On the CPU, an update takes about so many elements at a time, so that temporaries stay small.
CPU_CHUNK = 1 << 17
FUSED_KERNELS = ["_fused_sgd_", "_fused_adam_", "_fused_adamw_"]
UPDATES = "step"


class Chunk(NamedTuple):
    """Parameters that one call updates, with the settings that they share."""

    slots: list[int]
    weights: list[Tensor]
    grads: list[Tensor]
    lr: float
    weight_decay: float
    updates: int
    """How many they have had, this one included."""


def _has_fused_kernels(device: torch.device) -> bool:
    """The CPU's are left alone, since they round differently from torch's default."""
    if device.type == "cpu" or not all(hasattr(torch, name) for name in FUSED_KERNELS):
        return False
    key = device.type.upper() if device.type in ("cuda", "mps", "xpu") else "PrivateUse1"
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return all(has_kernel(f"aten::{name}", key) for name in FUSED_KERNELS)


class Optimizer:
    """The base class of `SGD`, `Adam` and `AdamW`, which follow PyTorch's formulas.

    They take no list of parameters, and update every parameter of a wrapped model that has a
    gradient. Give one to a `Runner`, or call its `step` with a `DataParallel`.

    In place of parameter groups, their `groups` gives multipliers by the start of a name, as
    `{"backbone.": {"lr_mult": 0.1}}`, or `decay_mult`. Without `decay_biases_and_norms`,
    parameters of one dimension have no weight decay.
    """

    # What it keeps for each element of the parameters.
    _state_names: tuple[str, ...] = ()
    _module: object = None
    _layout: Layout | None = None
    _split: Split | None = None
    # Which parameters the last update had, and the slots and weights of each of its chunks.
    _grouped: tuple[list[bool] | None, list[tuple[list[int], list[Tensor]]]] = None, []

    def __new__(cls, lr: object = 0, /, *_: object, **__: object) -> "Self":
        if isinstance(lr, Iterable):
            raise TypeError(f"isotrain.{cls.__name__} takes no parameters: it updates the model's")
        return super().__new__(cls)

    def _configure(
        self, lr: float, momentum: float, decay: float, groups: Groups | None, decays_vectors: bool
    ) -> None:
        self.lr, self.momentum = lr, momentum
        self._weight_decay = check.number("weight_decay", decay)
        self._decays_vectors = bool(decays_vectors)
        self._rules = []
        for prefix, given in check.mapping("groups", groups).items():
            for key in (rule := check.mapping(f"groups[{prefix!r}]", given)):
                check.one_of(f"a key of groups[{prefix!r}]", key, ["lr_mult", "decay_mult"])
            lr, decay = (check.number(key, rule.get(key, 1)) for key in ["lr_mult", "decay_mult"])
            self._rules.append((str(prefix), lr, decay))

    @property
    def lr(self) -> float:
        """The learning rate, before the multipliers of `groups`. It can be set."""
        return self._lr

    @lr.setter
    def lr(self, lr: float) -> None:
        self._lr = check.number("lr", lr)

    @property
    def momentum(self) -> float:
        """The momentum, or for Adam the first beta. It can be set."""
        return self._momentum

    @momentum.setter
    def momentum(self, momentum: float) -> None:
        self._momentum = check.number("momentum", momentum)

    @property
    def weight_decay(self) -> float:
        """It is fixed when the optimizer is made, since no checkpoint would hold a change."""
        return self._weight_decay

    def step(self, model: DataParallel) -> None:
        """In a loop of your own, makes the update after `model.train_step`.

        Args:
            model: The wrapped model. The optimizer keeps to the first one that it is given.

        Raises:
            Error: The gradient does not come from `DataParallel.train_step`.
        """
        replica = self._bind(model)
        if not model._has_gradient:
            raise Error("isotrain's optimizers need the gradient of DataParallel.train_step")
        if replica.gradient:
            self._update(replica.gradient, None)
        model._accumulation.note_update()

    def state_dict(self) -> dict[str, Tensor]:
        """Returns a copy of its state on the CPU, under keys such as `fc.weight.exp_avg`.

        It does not include settings such as the learning rate.
        """
        if self._split:
            raise state_is_split()
        return {key: value.to("cpu", copy=True) for key, value in sorted(self._state().items())}

    def load_state_dict(self, state_dict: Mapping[str, Tensor], model: DataParallel) -> None:
        """Takes back the state that `state_dict` returned.

        Args:
            state_dict: The saved state.
            model: The wrapped model that the state is for.

        Raises:
            Error: The state is of another model, or of another kind of optimizer.
        """
        self._bind(model)
        self._load(state_dict)

    def _bind(self, model: object) -> Replica:
        net = check.instance("model", model, DataParallel, "an isotrain.DataParallel")
        layout = net._replica.parameters
        if layout is not self._layout:
            old = self._layout
            if old and (
                self._module is not net.module
                or (old.specs, old.device) != (layout.specs, layout.device)
            ):
                raise ValueError("optimizer has the state of another model: make a new one")
            self._multipliers = layout.native.multipliers(self._rules, self._decays_vectors)
            self._is_fused = _has_fused_kernels(layout.device) and not (
                layout.has_gaps or any(dtype.is_complex for dtype in layout.dtypes)
            )
            if not old:
                self._values = [Flat(layout) for _ in self._state_names]
                self._updates = [0] * len(layout.tensors)
            self._module, self._layout, self._grouped = net.module, layout, (None, [])
        return net._replica

    def _take_share(self, split: Split) -> None:
        state, self._split = self._state(), split
        self._load(state)

    def _is_own(self, slot: int) -> bool:
        return not self._split or self._split.is_own[slot]

    def _state(self) -> dict[str, Tensor]:
        """This rank's part, without a copy. A parameter that has had no update has no state."""
        state = {}
        for slot, name in enumerate(self._layout.names if self._layout else []):
            if self._updates[slot] and self._is_own(slot):
                state[f"{name}.{UPDATES}"] = torch.tensor(self._updates[slot], device="cpu")
                for kind, values in zip(self._state_names, self._values, strict=True):
                    if values.has_slot(slot):
                        state[f"{name}.{kind}"] = values.slot(slot)
        return state

    def _load(self, state: Mapping[str, Tensor]) -> None:
        """If the state does not fit, nothing is changed."""
        assert self._layout
        slots = {name: slot for slot, name in enumerate(self._layout.names)}
        only, updates = self._split.is_own if self._split else None, [0] * len(slots)
        values = {kind: Flat(self._layout, only) for kind in self._state_names}
        for key, given in restored(state).items():
            saved = check.instance(f"state_dict[{key!r}]", given, Tensor)
            name, _, kind = key.rpartition(".")
            if name not in slots:
                raise Error(f"`{key}` in the optimizer's state belongs to no parameter")
            if kind == UPDATES and saved.numel() == 1:
                updates[slots[name]] = int(saved)
            elif kind not in values:
                raise Error(f"`{key}` in the optimizer's state is of another kind of optimizer")
            elif saved.shape != (shape := self._layout.specs[slots[name]][1]):
                shapes = f"{list(saved.shape)}, not {list(shape)}"
                raise Error(f"`{key}` in the optimizer's state has shape {shapes}")
            elif self._is_own(slots[name]):
                values[kind].slot(slots[name]).copy_(saved.detach())
        if self._split:
            self._split.note_loaded([state[key] for key in sorted(state)])
        self._values, self._updates, self._grouped = list(values.values()), updates, (None, [])

    def _settings(self) -> dict[str, Any]:
        """For a run's identity."""
        keys = "prefix", "lr_mult", "decay_mult"
        return {
            "weight_decay": self._weight_decay,
            "groups": [dict(zip(keys, rule, strict=True)) for rule in self._rules],
            "decay_biases_and_norms": self._decays_vectors,
        }

    @torch.no_grad()
    def _update(self, gradient: Gradient, hold: Tensor | None) -> None:
        """If the device finds `hold` true, the gradient has no effect."""
        if not self._split:
            self._update_own(gradient, hold)
            return
        slots = list(compress(range(len(gradient.used)), gradient.used))
        settings = {"lr": self.lr, "momentum": self.momentum, "weight_decay": self.weight_decay}
        self._split.compare_ranks(slots, settings)
        self._update_own(gradient, hold)
        self._split.share(slots)

    def _update_own(self, gradient: Gradient, hold: Tensor | None) -> None:
        if hold is not None and not self._is_fused:
            gradient.zero_where(hold)
        found_inf = hold.float() if hold is not None and self._is_fused else None
        for chunk in self._chunks(gradient):
            state = (
                [] if self._is_stateless() else [flat.slots(chunk.slots) for flat in self._values]
            )
            if chunk.weights[0].is_complex():
                # As in torch's optimizers, each part is a weight of its own.
                weights, grads, *state = (
                    list(map(as_real, tensors)) for tensors in [chunk.weights, chunk.grads, *state]
                )
                self._update_chunk(chunk._replace(weights=weights, grads=grads), state)
            elif self._is_fused:
                self._update_fused(chunk, state, found_inf)
            else:
                self._update_chunk(chunk, state)

    def _chunks(self, gradient: Gradient) -> Iterator[Chunk]:
        for slot in compress(range(len(gradient.used)), gradient.used):
            self._updates[slot] += 1
        # While the same parameters are updated, those with equal counts of updates stay the same.
        if self._grouped[0] != gradient.used:
            self._grouped = gradient.used, self._group_slots(gradient.used)
        for slots, weights in self._grouped[1]:
            lr_mult, decay_mult = self._multipliers[slots[0]]
            lr, decay = self._lr * lr_mult, self._weight_decay * decay_mult
            grads = gradient.values.slots(slots)
            yield Chunk(slots, weights, grads, lr, decay, self._updates[slots[0]])

    def _group_slots(self, used: list[bool]) -> list[tuple[list[int], list[Tensor]]]:
        assert self._layout
        tensors = self._layout.tensors
        most = CPU_CHUNK if self._layout.device.type == "cpu" else math.inf
        alike: dict[tuple[tuple[float, float], int, torch.dtype], list[list[int]]] = {}
        filled: dict[object, int] = {}
        for slot in filter(self._is_own, compress(range(len(used)), used)):
            key = self._multipliers[slot], self._updates[slot], tensors[slot].dtype
            if filled.get(key, most) >= most:
                alike.setdefault(key, []).append([])
                filled[key] = 0
            alike[key][-1].append(slot)
            filled[key] += tensors[slot].numel()
        chunks = chain.from_iterable(alike.values())
        return [(slots, [tensors[slot] for slot in slots]) for slots in chunks]

    def _is_stateless(self) -> bool:
        return False

    def _update_chunk(self, chunk: Chunk, state: list[list[Tensor]]) -> None:
        raise NotImplementedError

    def _update_fused(
        self, chunk: Chunk, state: list[list[Tensor]], found_inf: Tensor | None
    ) -> None:
        raise NotImplementedError


class SGD(Optimizer):
    """`torch.optim.SGD` without dampening, for all of a model's parameters: see `Optimizer`.

    Args:
        lr: The learning rate.
        momentum: The momentum factor.
        weight_decay: The multiple of each parameter that is added to its gradient.
        nesterov: Whether the momentum is Nesterov's.
        groups: Multipliers by the start of a parameter's name, as in
            `{"backbone.": {"lr_mult": 0.1, "decay_mult": 0}}`. The longest that fits applies.
        decay_biases_and_norms: With `False`, parameters of one dimension have no weight decay.

    Examples:
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> _ = torch.nn.init.ones_(model.weight)
        >>> net = isotrain.DataParallel(model, step=lambda model, x: model(x).mean())
        >>> _ = net.train_step(torch.ones(2, 1))
        >>> isotrain.SGD(0.25, momentum=0.9).step(net)
        >>> model.weight.item()
        0.75
    """

    _state_names = ("momentum_buffer",)

    def __init__(
        self,
        lr: float,
        momentum: float = 0,
        *,
        weight_decay: float = 0,
        nesterov: bool = False,
        groups: Groups | None = None,
        decay_biases_and_norms: bool = True,
    ) -> None:
        self._configure(lr, momentum, weight_decay, groups, decay_biases_and_norms)
        self._nesterov = bool(nesterov)

    def _settings(self) -> dict[str, Any]:
        own = {"type": "SGD", "lr": self.lr, "momentum": self.momentum, "nesterov": self._nesterov}
        return own | super()._settings()

    def _is_stateless(self) -> bool:
        return not self._momentum

    def _update_chunk(self, chunk: Chunk, state: list[list[Tensor]]) -> None:
        direction: Any = chunk.grads
        if chunk.weight_decay:
            direction = torch._foreach_add(direction, chunk.weights, alpha=chunk.weight_decay)
        if state:
            (velocity,) = state
            torch._foreach_mul_(velocity, self._momentum)
            torch._foreach_add_(velocity, direction)
            if self._nesterov:
                direction = torch._foreach_add(direction, velocity, alpha=self._momentum)
            else:
                direction = velocity
        torch._foreach_add_(chunk.weights, direction, alpha=-chunk.lr)

    def _update_fused(
        self, chunk: Chunk, state: list[list[Tensor]], found_inf: Tensor | None
    ) -> None:
        torch._fused_sgd_(
            chunk.weights,
            chunk.grads,
            state[0] if state else [],
            weight_decay=chunk.weight_decay,
            momentum=self._momentum,
            lr=chunk.lr,
            dampening=0.0,
            nesterov=self._nesterov and bool(state),
            maximize=False,
            is_first_step=False,
            found_inf=found_inf,
        )


class Adam(Optimizer):
    """`torch.optim.Adam`, for all of a model's parameters: see `Optimizer`.

    Args:
        lr: The learning rate.
        betas: The decays of the running means of the gradient and of its square.
        eps: Added to the denominator. It must be above 0.
        weight_decay: The multiple of each parameter that is added to its gradient. By default, 0.
        groups: Multipliers by the start of a parameter's name, as in
            `{"backbone.": {"lr_mult": 0.1, "decay_mult": 0}}`. The longest that fits applies.
        decay_biases_and_norms: With `False`, parameters of one dimension have no weight decay.

    Examples:
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> _ = torch.nn.init.ones_(model.weight)
        >>> net = isotrain.DataParallel(model, step=lambda model, x: model(x).mean())
        >>> _ = net.train_step(torch.ones(2, 1))
        >>> isotrain.Adam(0.1).step(net)
        >>> round(model.weight.item(), 4)
        0.9
    """

    _state_names = ("exp_avg", "exp_avg_sq")
    _usual_decay = 0.0
    _is_decoupled = False

    def __init__(
        self,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = None,
        *,
        groups: Groups | None = None,
        decay_biases_and_norms: bool = True,
    ) -> None:
        kept = [check.number("betas", beta) for beta in check.items("betas", betas)]
        if len(kept) != 2 or max(kept) >= 1:
            raise ValueError(f"betas must be two numbers below 1, not {betas}")
        decay = self._usual_decay if weight_decay is None else weight_decay
        self._configure(lr, kept[0], decay, groups, decay_biases_and_norms)
        self._beta2, self._eps = kept[1], check.number("eps", eps, positive=True)
        # An element without a gradient would divide zero by zero.
        if torch.tensor(self._eps, dtype=torch.float32, device="cpu") == 0:
            raise ValueError(f"eps must be above 0 in single precision, not {eps}")

    def _settings(self) -> dict[str, Any]:
        name = "AdamW" if self._is_decoupled else "Adam"
        own = {"type": name, "lr": self.lr, "betas": [self.momentum, self._beta2], "eps": self._eps}
        return own | super()._settings()

    def _update(self, gradient: Gradient, hold: Tensor | None) -> None:
        if self._momentum >= 1:
            raise ValueError(f"Adam's first beta must be below 1, not {self._momentum}")
        super()._update(gradient, hold)

    def _update_chunk(self, chunk: Chunk, state: list[list[Tensor]]) -> None:
        (mean, mean_square), beta1, beta2 = state, self._momentum, self._beta2
        grads: Any = chunk.grads
        if chunk.weight_decay and self._is_decoupled:
            torch._foreach_mul_(chunk.weights, 1 - chunk.lr * chunk.weight_decay)
        elif chunk.weight_decay:
            grads = torch._foreach_add(grads, chunk.weights, alpha=chunk.weight_decay)
        torch._foreach_lerp_(mean, grads, 1 - beta1)
        torch._foreach_mul_(mean_square, beta2)
        torch._foreach_add_(mean_square, torch._foreach_mul(grads, grads), alpha=1 - beta2)
        spread = torch._foreach_sqrt(mean_square)
        torch._foreach_div_(spread, math.sqrt(1 - beta2**chunk.updates))
        torch._foreach_add_(spread, self._eps)
        step_size = -chunk.lr / (1 - beta1**chunk.updates)
        torch._foreach_add_(chunk.weights, torch._foreach_div(mean, spread), alpha=step_size)

    def _update_fused(
        self, chunk: Chunk, state: list[list[Tensor]], found_inf: Tensor | None
    ) -> None:
        updates = chunk.weights[0].new_full((), chunk.updates, dtype=torch.float32)
        (torch._fused_adamw_ if self._is_decoupled else torch._fused_adam_)(
            chunk.weights,
            chunk.grads,
            state[0],
            state[1],
            [],
            [updates] * len(chunk.slots),
            lr=chunk.lr,
            beta1=self._momentum,
            beta2=self._beta2,
            weight_decay=chunk.weight_decay,
            eps=self._eps,
            amsgrad=False,
            maximize=False,
            found_inf=found_inf,
        )


class AdamW(Adam):
    """`torch.optim.AdamW`, for all of a model's parameters: see `Optimizer`.

    Args:
        lr: The learning rate.
        betas: The decays of the running means of the gradient and of its square.
        eps: Added to the denominator. It must be above 0.
        weight_decay: Each update shrinks the parameters directly, by this share times the
            learning rate. By default, 0.01.
        groups: Multipliers by the start of a parameter's name, as in
            `{"backbone.": {"lr_mult": 0.1, "decay_mult": 0}}`. The longest that fits applies.
        decay_biases_and_norms: With `False`, parameters of one dimension have no weight decay.

    Examples:
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> _ = torch.nn.init.ones_(model.weight)
        >>> net = isotrain.DataParallel(model, step=lambda model, x: model(x).mean())
        >>> _ = net.train_step(torch.ones(2, 1))
        >>> isotrain.AdamW(0.1, weight_decay=0.5).step(net)
        >>> round(model.weight.item(), 4)
        0.85
    """

    _usual_decay = 0.01
    _is_decoupled = True
