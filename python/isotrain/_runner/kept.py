"""The objects that a script's own loop has a run keep in its checkpoints."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from .._base import checks as check
from .._base.errors import Error
from .._base.storable import overwrite
from .._distributed.job import warn
from .._native import Checkpoint
from .._optim.builtin import Optimizer
from .._state import state_dict
from .._state.cells import GENERATORS, GeneratorCell
from .hooks import LoopHook
from .loop_variables import LoopVariables
from .schedulers import state_of_scheduler

FILE = "loop"


def _has_state(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _members(value: object) -> list[tuple[object, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list | tuple) else []


def _holds_objects(value: object) -> bool:
    return any(
        _has_state(own) or isinstance(own, Optimizer) or _holds_objects(own)
        for _, own in _members(value)
    )


def kept_parts(name: str, value: object) -> Iterator[tuple[str, Any]]:
    """Objects within a dict or a list are loaded in place too, so each counts by itself."""
    if _has_state(value) or isinstance(value, Optimizer):
        yield name, value
    elif _holds_objects(value):
        for key, own in _members(value):
            yield from kept_parts(f"{name}.{key}", own)
    elif isinstance(value, (dict, list, Tensor, *GENERATORS)):
        yield name, value
    elif value is not None:
        wanted = (
            "a dict of your numbers, a list, a tensor, a generator, or have state_dict and"
            " load_state_dict"
        )
        raise check.wrong_type(f"state[{name!r}]", wanted, value)


class Containers:
    """`state`, and the dicts and lists of objects in it. A resume does not refill these."""

    def __init__(self, state: object) -> None:
        self._known = list(self._within("state", state))
        self._named: set[tuple[str, object]] = set()

    def _within(self, name: str, value: object) -> Iterator[tuple[str, object, dict[object, Any]]]:
        yield name, value, dict(_members(value))
        for key, own in _members(value):
            if _holds_objects(own) and not _has_state(own):
                yield from self._within(f"{name}[{key!r}]", own)

    def name_new_members(self) -> None:
        for name, container, known in self._known:
            for key, own in _members(container):
                if own is not known.get(key) and (name, key) not in self._named:
                    self._named.add((name, key))
                    warn(
                        f"`{name}[{key!r}]` was assigned during the run, and no checkpoint has it\n"
                        "hint: keep numbers in a dict of their own, and change objects in place"
                    )


def _state_of(value: Any) -> Any:
    if hasattr(value, "state_dict"):
        return state_of_scheduler(value)
    if isinstance(value, GENERATORS):
        return GeneratorCell(value, "").read()
    return value if isinstance(value, Tensor) else value.copy()


def _restore(value: Any, state: Any) -> None:
    if hasattr(value, "state_dict"):
        value.load_state_dict(state)
    elif isinstance(value, Tensor):
        overwrite(value, state)
    elif isinstance(value, GENERATORS):
        GeneratorCell(value, "").write(state)
    elif isinstance(value, list):
        value[:] = state
    else:
        moved = {
            key: own.to(value[key].device)
            for key, own in state.items()
            if isinstance(own, Tensor) and isinstance(value.get(key), Tensor)
        }
        value.clear()
        value.update(state | moved)


class KeptObjects(LoopHook):
    def __init__(
        self,
        objects: Mapping[str, Any],
        containers: Containers,
        variables: LoopVariables,
        saves: bool,
    ) -> None:
        """Only rank 0 `saves`."""
        self._objects, self._containers = objects, containers
        self._variables, self._saves = variables, saves
        self.saved_variables: dict[Any, Any] = {}
        self.is_within_epoch = False
        self.has_cut_epoch_short = False
        """True if the run has ended within an epoch, after the loop's code for the end of that."""

    def _encoded(self) -> dict[str, Tensor]:
        self._containers.name_new_members()
        states = {name: _state_of(value) for name, value in self._objects.items()}
        own = {"variables": self._variables.state(), "cut_short": self.has_cut_epoch_short}
        return state_dict.encode({"state": states} | own, "the run")

    def call(self, point: str) -> None:
        if point == "before_run" and self._saves:
            # A state that cannot be saved should not wait for the first checkpoint to say so.
            self._encoded()

    def save(self, checkpoint: Checkpoint) -> None:
        if self._saves:
            checkpoint.put_tensors(FILE, self._encoded())

    def load(self, checkpoint: Checkpoint) -> None:
        tensors = checkpoint.take_tensors(FILE)
        saved = state_dict.decode(tensors) if tensors else {"state": {}}
        for name in sorted(saved["state"].keys() ^ self._objects.keys()):
            side = "the checkpoint" if name in self._objects else "the run's `state`"
            raise Error(
                f"the run cannot be resumed: {side} has no {name!r}\n"
                "hint: undo the change to `state`, or choose another folder"
            )
        for name, value in self._objects.items():
            _restore(value, saved["state"][name])
        self.has_cut_epoch_short = saved.get("cut_short", False)
        self.saved_variables = saved.get("variables", {})
