"""`torch.optim`'s optimizers, as the loop calls them."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from .._base.context import Now, follow_torch
from .._parallel.gradients import Gradient
from .._parallel.replica import Replica
from .._state import state_dict as state_codec
from .split import Split
from .split_torch import SplitOptimizer, parameters_of, split_of


def _setting(group: Mapping[str, Any], name: str) -> float:
    if name == "momentum" and "betas" in group:
        return float(group["betas"][0])
    return float(group.get(name) or 0)


class Adapter:
    """One phase's optimizers. Its rate is one group's, and the others keep their ratio to that."""

    def __init__(
        self,
        optimizers: Mapping[str, torch.optim.Optimizer],
        model: torch.nn.Module,
        steps: bool = True,
    ) -> None:
        self.optimizers, self.model, self.steps = optimizers, model, steps
        for optimizer in optimizers.values():
            closure = inspect.signature(optimizer.step).parameters.get("closure")
            needs_closure = closure is not None and closure.default is closure.empty
            if steps and needs_closure:
                raise ValueError(
                    f"optimizer cannot be {type(optimizer).__name__}, since it is given"
                    " the gradient of all shards, and no closure\n"
                    "hint: with manual_optimization=True, the step can give it one"
                )
        self.settings = self.current_settings()
        """For a run's identity: as they were when the runner was made."""
        self.take_ratios()

    def current_settings(self) -> dict[str, Any]:
        first, *further = map(_settings, self.optimizers.values())
        return {"type": "torch"} | first | ({"further_optimizers": further} if further else {})

    def split(self, replica: Replica) -> None:
        for optimizer in self.optimizers.values():
            if known := split_of(optimizer):
                known.split.serve(replica)
            else:
                SplitOptimizer(optimizer, Split(replica, parameters_of(optimizer)))

    @contextmanager
    def showing_state(self, gathers: bool = False) -> Iterator[None]:
        """Lets the state of split optimizers be read. If it gathers, every rank must call it."""
        with ExitStack() as stack:
            for split in filter(None, map(split_of, self.optimizers.values())):
                stack.enter_context(split.showing_state(gathers))
            yield

    def move_state(self) -> None:
        """Adagrad's, or what was loaded, is from before the model went to its device."""
        for optimizer in self.optimizers.values():
            for parameter, state in [] if split_of(optimizer) else optimizer.state.items():
                for name, value in state.items():
                    if (
                        isinstance(value, Tensor)
                        and name != "step"
                        and value.shape == parameter.shape
                    ):
                        state[name] = value.to(parameter.device)

    def take_ratios(self) -> None:
        self._initial = {
            name: [
                [_setting(group, name) for group in optimizer.param_groups]
                for optimizer in self.optimizers.values()
            ]
            for name in ["lr", "momentum"]
        }

    def _with_initial(self, name: str) -> list[tuple[dict[str, Any], float]]:
        return [
            pair
            for optimizer, initial in zip(
                self.optimizers.values(), self._initial[name], strict=True
            )
            for pair in zip(optimizer.param_groups, initial, strict=False)
        ]

    def _leader(self, name: str) -> tuple[dict[str, Any], float]:
        pairs = self._with_initial(name)
        return next((pair for pair in pairs if pair[1]), pairs[0])

    def get(self, name: str) -> float:
        return _setting(self._leader(name)[0], name)

    def set(self, name: str, value: float) -> None:
        now, leading = self.get(name), self._leader(name)[1]
        # A resume sets what it has just loaded, and must not undo a scheduler's own ratios.
        if value == now:
            return
        for optimizer, initial in zip(self.optimizers.values(), self._initial[name], strict=True):
            added = optimizer.param_groups[len(initial) :]
            initial += [_setting(group, name) * (leading / now if now else 1) for group in added]
        for group, first in self._with_initial(name):
            own = value * (first / leading) if leading else value
            if name == "momentum" and "betas" in group:
                group["betas"] = (own, *group["betas"][1:])
            elif isinstance(group.get(name), Tensor):
                group[name].fill_(own)
            elif name in group:
                group[name] = own

    def step(self, gradient: Gradient, hold: Tensor | None) -> None:
        """If the device finds `hold` true, the gradient has no effect.

        A fused optimizer then leaves the step out, as under `GradScaler`. Any other gets zeros.
        """
        follow_torch()
        optimizers: list[Any] = list(self.optimizers.values()) if self.steps else []
        if hold is not None and not all(map(_takes_found_inf, optimizers)):
            gradient.zero_where(hold)
        for optimizer in optimizers:
            if hold is not None and _takes_found_inf(optimizer):
                optimizer.found_inf = hold.float()
                try:
                    optimizer.step()
                finally:
                    del optimizer.found_inf
            else:
                optimizer.step()

    def save(self) -> dict[str, Tensor]:
        names = {id(tensor): name for name, tensor in self.model.named_parameters()}
        states = {
            name: _without_functions(optimizer.state_dict())
            | {
                "names": [
                    [names.get(id(each)) for each in group["params"]]
                    for group in optimizer.param_groups
                ]
            }
            for name, optimizer in self.optimizers.items()
        }
        return state_codec.encode({"optimizers": states, "initial": self._initial}, "the optimizer")

    def load(self, tensors: dict[str, Tensor]) -> None:
        saved = state_codec.decode(tensors)
        for name, state in saved["optimizers"].items():
            optimizer = self.optimizers[name]
            # A hook has added these since the run began.
            for names in state.pop("names")[len(optimizer.param_groups) :]:
                optimizer.add_param_group({"params": list(map(self.model.get_parameter, names))})
            groups = optimizer.param_groups
            for group, own in zip(groups, state.get("param_groups", []), strict=False):
                own.update({key: value for key, value in group.items() if callable(value)})
            order = split.cut(state) if (split := split_of(optimizer)) else None
            optimizer.load_state_dict(state)
            _undo_casts(optimizer, state)
            if split:
                split.take_state(order)
            # torch makes new dicts, and the shards' own copies of the settings are kept in the old.
            for group, loaded in zip(groups, optimizer.param_groups, strict=True):
                group.update(loaded | {"params": group["params"]})
            optimizer.param_groups = groups
        self._initial = saved["initial"]

    @contextmanager
    def refusing_calls_from_steps(self) -> Iterator[None]:
        def before_step(*_: object) -> None:
            if Now.step:
                raise ValueError(
                    "the step calls its optimizer, which the runner does itself\n"
                    "hint: return the loss, or pass manual_optimization=True"
                )

        with ExitStack() as stack:
            for optimizer in self.optimizers.values():
                stack.enter_context(optimizer.register_step_pre_hook(before_step))
            yield


def _without_functions(state: dict[str, Any]) -> dict[str, Any]:
    """The script gives a group its functions again."""
    groups = [
        {key: value for key, value in group.items() if not callable(value)}
        for group in state.get("param_groups", [])
    ]
    return state | ({"param_groups": groups} if groups else {})


def _undo_casts(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """torch gives all that it loads its parameter's type, and takes a string for a list."""

    def as_saved(loaded: Any, original: Any) -> Any:
        if isinstance(original, Tensor) and isinstance(loaded, Tensor):
            is_cast = loaded.dtype != original.dtype and loaded.shape == original.shape
            return original.to(loaded.device) if is_cast else loaded
        if isinstance(original, dict) and isinstance(loaded, dict):
            return loaded | {k: as_saved(loaded[k], original[k]) for k in original if k in loaded}
        if type(original) in (list, tuple) and len(original) == len(loaded):
            return type(original)(map(as_saved, loaded, original))
        return original if isinstance(original, str) else loaded

    numbers = [number for group in saved.get("param_groups", []) for number in group["params"]]
    for parameter, number in zip(parameters_of(optimizer), numbers, strict=False):
        if parameter in optimizer.state and number in saved.get("state", {}):
            optimizer.state[parameter] = as_saved(
                optimizer.state[parameter], saved["state"][number]
            )


def _takes_found_inf(optimizer: torch.optim.Optimizer) -> bool:
    # A fused SGD that skips its first step would keep momentum buffers that were never written.
    is_fused = getattr(optimizer, "_step_supports_amp_scaling", False)
    return (
        is_fused
        and all(group.get("fused") for group in optimizer.param_groups)
        and (split.has_state if (split := split_of(optimizer)) else bool(optimizer.state))
    )


def _settings(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Without the settings that are off, so that a torch with further ones can resume the run."""

    def of_group(group: dict[str, Any]) -> tuple[tuple[str, str], ...]:
        # A scheduler may have changed the rate already, by the length of the run.
        own = group | {"lr": group.get("initial_lr", group.get("lr")), "initial_lr": None}
        if isinstance(optimizer, torch.optim.AdamW):
            # Only later versions of torch list it.
            own["decoupled_weight_decay"] = True
        plain = bool, int, float, str, tuple
        return tuple(
            (key, f"{own[key]}") for key in sorted(own) if isinstance(own[key], plain) and own[key]
        )

    return {
        "class": type(optimizer).__name__,
        "tensors": len(parameters_of(optimizer)),
        "param_groups": list(map(dict, dict.fromkeys(map(of_group, optimizer.param_groups)))),
    }
