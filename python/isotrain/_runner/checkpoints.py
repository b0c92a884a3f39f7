"""Puts a run's parts into its checkpoints, and takes them out again."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import _native
from .._data.feed import Feed
from .._optim.torch_adapter import Adapter
from .._optim.updates import Update
from .._parallel.modes import Modes
from .._parallel.wrapper import DataParallel
from .._state import state_dict
from .._state.reach import helpers_of
from .._state.tracker import Tracker
from .hooks import LoopHook
from .model_state import ModelState
from .stored_weights import Split

# The files beside the model's. See `docs/checkpoints.md`.
DATA, ACCUMULATED = "data", "accumulated"


class Checkpoints:
    def __init__(
        self,
        net: DataParallel,
        modes: Modes,
        work_dir: str,
        feeds: dict[str, Feed],
        updates: list[Update],
        hooks: list[LoopHook],
    ) -> None:
        self._net, self._feeds, self._updates, self._hooks = net, feeds, updates, hooks
        self.model = ModelState(net._replica, modes, work_dir)
        self._helpers = _helpers_of_the_step(net)
        self._data: dict[str, Any] = {}
        self._accumulated: dict[str, Any] = {}
        self.check_optimizers()

    def check_optimizers(self) -> None:
        """A state that cannot be saved should not wait for the first checkpoint to say so."""
        for update in self._updates:
            update.save()

    def save(self, control: _native.RunControl) -> None:
        """Rank 0 copies the state, and a thread of the core writes it."""

        def split() -> Split:
            # Only one copy of the weights is to be in memory, and the writer removes unused files.
            control.wait_for_writer()
            return self.model.weights.split(self._net.iter)

        checkpoint, may_be_infinite = self._take(split, control.begin_save)
        control.end_save(checkpoint, may_be_infinite, self.model.weights.non_finite)

    def hand_over(self, control: _native.RunControl) -> None:
        """Rank 0 copies the state for newcomers."""
        checkpoint, _ = self._take(self.model.weights.as_last_split, control.begin_hand_over)
        control.end_hand_over(checkpoint)

    def _take(
        self,
        split: Callable[[], Split],
        begin: Callable[[_native.StepControl, dict[str, Tensor]], _native.Checkpoint],
    ) -> tuple[_native.Checkpoint, list[str]]:
        """Also returns the tensors that may be infinite."""
        net, model = self._net, self.model
        model.prepare_to_save()
        self._helpers.look(by_script=True, thoroughly=True)
        data = {name: feed.state() for name, feed in self._feeds.items()}
        files = {
            DATA: {
                name: own for name, own in (data | {"step": self._helpers.encode()}).items() if own
            },
            ACCUMULATED: net._accumulation.state(),
        }
        weights, frozen, tied = split()
        checkpoint = begin(net._replica.control, weights if net._job.rank == 0 else {})
        checkpoint.refer_to(frozen, tied)
        model.save(checkpoint)
        may_be_infinite = model.buffer_names()
        for update in self._updates:
            state = update.save(gathers=True) if net._job.rank == 0 or update.is_split else {}
            if net._job.rank == 0:
                checkpoint.put_optimizer(update.current(), state)
                may_be_infinite += state if isinstance(update.optimizer, Adapter) else []
        if net._job.rank == 0:
            for name, contents in files.items():
                if contents:
                    checkpoint.put_tensors(name, state_dict.encode(contents, "the loader"))
        for hook in self._hooks:
            hook.save(checkpoint)
        return checkpoint, may_be_infinite

    def load(self, checkpoint: _native.Checkpoint) -> None:
        """After `model.read`. `finish_loading` must follow, once the hooks have set the run up."""
        for index, update in enumerate(self._updates):
            update.load(*checkpoint.take_optimizer(index, update.phase.name))
        self.model.load(checkpoint)
        for hook in self._hooks:
            hook.load(checkpoint)
        self._data, self._accumulated = (
            state_dict.decode(tensors) if (tensors := checkpoint.take_tensors(name)) else {}
            for name in (DATA, ACCUMULATED)
        )

    def finish_loading(self, is_within_epoch: bool, rehearsals: list[Callable[[], None]]) -> None:
        data, self._data = self._data, {}
        for name, feed in self._feeds.items():
            feed.load_state(data.get(name, {}), is_within_epoch and name == "train")
        self._helpers.apply(data.get("step", {}))
        self.model.finish_loading(rehearsals)
        accumulated, self._accumulated = self._accumulated, {}
        self._net._accumulation.load_state(accumulated)
        self._net._has_gradient |= bool(accumulated)


def _helpers_of_the_step(net: DataParallel) -> Tracker:
    """The callable objects outside the model that a step names, such as a mixup or a loss."""
    function, states = net._steps.callee(trains=True).function, net._replica.turns.states
    return Tracker(
        helpers_of(function, "step"),
        lambda value: id(value) in states.paths or states.is_engines(value),
        enters_functions=False,
    )
