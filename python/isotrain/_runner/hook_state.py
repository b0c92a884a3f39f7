"""Saves what upstream's hooks keep in their attributes, which upstream itself mostly loses."""

import copy
import re
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import chain
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn

from .._state.cells import storage_of
from .._state.tracker import Tracker
from .hook_code import LOOP_POINTS, reach_of

LONGEST = 10_000


def names_of(hooks: Iterable[object]) -> dict[str, Any]:
    """Such as `EMAHook`, and `EMAHook[2]` for a second one. Checkpoints know a hook by that."""
    seen: Counter[str] = Counter()
    named = {}
    for hook in hooks:
        seen[name := type(hook).__name__] += 1
        named[name if seen[name] == 1 else f"{name}[{seen[name]}]"] = hook
    return named


def _is_numbers(value: object) -> bool:
    """Strings are left out, since those that hooks work out are mostly paths."""
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        is_plain = type(value) in (list, tuple, dict) and len(value) <= LONGEST
        return is_plain and all(map(_is_numbers, items))
    return value is None or isinstance(value, Number)


def numbers_of(hook: object) -> dict[str, Any]:
    return copy.deepcopy({key: own for key, own in vars(hook).items() if _is_numbers(own)})


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return dict(chain(module.named_parameters(), module.named_buffers()))


class HookStates:
    """A resumed run sets its hooks up as at first, and then this gives them their later state.

    Three kinds are saved: numbers that differ from the constructor's, the tensors of the hooks' own
    modules, and whatever else has changed since the set-up. A hook is `incomplete` if it has made
    something that cannot be saved, such as a progress bar. Its epoch must then begin again.
    """

    def __init__(self, hooks: Iterable[object]) -> None:
        """Call it before any of their methods."""
        self._built = {name: numbers_of(hook) for name, hook in names_of(hooks).items()}
        self._others: dict[str, Any] = {}

    def add(self, name: str, owner: object) -> None:
        """Also saves the numbers that hooks go on to set in another object, such as the runner."""
        self._others[name], self._built[name] = owner, numbers_of(owner)

    def begin(
        self,
        hooks: dict[str, Any],
        has_only_numbers: Callable[[object], bool],
        model: nn.Module,
        shared: dict[str, Any],
    ) -> None:
        """After the set-up. The model and the `shared` objects are saved in other ways."""
        self._hooks = hooks | self._others
        shared = shared | {f"model.{name}": module for name, module in model.named_modules()}
        self._shared = set(map(id, shared.values()))
        self._storages = set(map(storage_of, _tensors_of(model).values()))
        tracked = {name: hook for name, hook in hooks.items() if not has_only_numbers(hook)}
        # Through its methods, a hook also reaches the global variables that they name.
        methods = {
            f"{name}.{function.__qualname__}": function
            for name, hook in hooks.items()
            for point in LOOP_POINTS
            for function in reach_of(hook, point).users_functions
        }
        self._tracker = Tracker(tracked | shared | methods, self._stops_at, follows_generators=True)
        self._parts = {
            path: own
            for path, own in self._tracker.objects.items()
            if isinstance(own, nn.Module | torch.optim.Optimizer) and id(own) not in self._shared
        }

    def _stops_at(self, value: object) -> bool:
        if isinstance(value, Tensor):
            return storage_of(value) in self._storages
        return id(value) in self._shared or isinstance(value, nn.Module | torch.utils.data.Dataset)

    def _own_tensors(self, module: nn.Module) -> dict[str, Tensor]:
        tensors = _tensors_of(module).items()
        return {name: own for name, own in tensors if storage_of(own) not in self._storages}

    def state(self) -> dict[str, Any]:
        self._tracker.look(by_script=True, thoroughly=True)
        numbers = {
            name: {
                key: value
                for key, value in numbers_of(hook).items()
                if key not in (built := self._built.get(name, {})) or built[key] != value
            }
            for name, hook in self._hooks.items()
        }
        parts = {
            path: self._own_tensors(own) if isinstance(own, nn.Module) else own.state_dict()
            for path, own in self._parts.items()
        }
        changes = self._tracker.encode()
        owners = {re.split(r"\.|\[\D", path)[0] for path, _ in self._tracker.unsaved}
        return {
            "numbers": numbers,
            "parts": parts,
            "changes": changes,
            "incomplete": sorted(owners),
        }

    @torch.no_grad()
    def load(self, state: dict[str, Any]) -> None:
        for name, numbers in state["numbers"].items():
            if hook := self._hooks.get(name):
                now = numbers_of(hook)
                # In a notebook the hook may have had these from the start of this run.
                built = self._built.get(name, {}).items()
                self._built[name] = {key: own for key, own in built if key not in numbers}
                # An equal list stays, since something else may refer to it.
                vars(hook).update({k: v for k, v in numbers.items() if k not in now or now[k] != v})
        self._tracker.apply(state["changes"])
        for path, saved in state["parts"].items():
            part = self._parts.get(path)
            if isinstance(part, nn.Module):
                for name, tensor in self._own_tensors(part).items():
                    tensor.copy_(saved[name])
            elif part:
                part.load_state_dict(saved)
