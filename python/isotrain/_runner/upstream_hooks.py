"""The hooks of mmcv and mmengine under isotrain's own `Runner`."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from .._base.upstream import base_named
from .._distributed.job import warn
from .._distributed.link import has_torch_group
from .._distributed.stand_in import as_shard
from .._native import Checkpoint
from .._state import state_dict as state_codec
from .hook_adapter import HookAdapter
from .hook_code import EXCHANGE, LOOP_POINTS, reach_of
from .hook_state import HookStates, names_of
from .hooks import Hook, LoopHook

# mmengine's hooks that do what the engine does, and the runner's argument for it.
REPLACED = {
    "CheckpointHook": "checkpoint_every, keep_last and keep_best",
    "LoggerHook": "log_every",
    "IterTimerHook": "log_every",
    "RuntimeInfoHook": "message hub, which it keeps up to date itself",
    "ParamSchedulerHook": "scheduler",
    "DistSamplerSeedHook": "loader",
    "SyncBuffersHook": "broadcast_buffers",
}
SET_UP_POINTS = "before_run", "before_train"
LOOP_SETTINGS = {"_max_epochs", "_max_iters", "val_interval", "val_begin"}


def is_mmengines(hook: object) -> bool:
    return bool(base_named(hook, "mmengine", "Hook"))


def check_mmengines(hook: object, is_manual: bool) -> None:
    for name in (name for name in REPLACED if base_named(hook, "mmengine", name)):
        raise ValueError(f"hook cannot be mmengine's {name}: use the runner's {REPLACED[name]}")
    for point in (*SET_UP_POINTS, *LOOP_POINTS):
        if unserved := _unserved_names(hook, point, is_manual):
            raise ValueError(
                f"{type(hook).__name__}.{point} uses {min(unserved)}, which this runner cannot give"
                " it\nhint: isotrain.mmengine.Runner runs such a hook"
            )
    if reach_of(hook, "before_save_checkpoint").users_functions:
        warn(f"{type(hook).__name__}.before_save_checkpoint is never called, as no .pth is written")


def _unserved_names(hook: object, point: str, is_manual: bool) -> set[str]:
    """What a method uses of one shard's values, or of the settings that the engine has taken."""
    reach = reach_of(hook, point)
    unserved = {"data_batch"}
    if "_val_" in point:
        unserved.add("outputs")
    if "train_loop" in reach.users_names:
        unserved |= LOOP_SETTINGS
    if not is_manual:
        unserved.add("clip_grad_kwargs")
    collectives = filter(EXCHANGE.search, reach.names if point in LOOP_POINTS else [])
    return unserved & reach.users_names | set(collectives)


def warn_of_unused_init_cfg(model: nn.Module) -> None:
    """mmengine's runner calls `init_weights`, so a script that was written for it does not."""
    has_config = any(getattr(module, "init_cfg", None) for module in model.modules())
    if has_config and getattr(model, "_is_init", True) is False:
        warn(
            f"{type(model).__name__} has an init_cfg, which has not been applied\n"
            "hint: call model.init_weights() before you load any other weights"
        )


@contextmanager
def _undoing_changes(model: nn.Module, optimizers: Iterable[Any]) -> Iterator[None]:
    """Puts the weights and the optimizers' settings back as they were."""
    weights = {name: own.to("cpu", copy=True) for name, own in _tensors_of(model).items()}
    groups = [group for own in optimizers for group in getattr(own, "param_groups", [])]
    settings = list(map(dict, groups))
    yield
    for name, tensor in _tensors_of(model).items():
        if name in weights and weights[name].shape == tensor.shape:
            tensor.copy_(weights[name])
    for group, before in zip(groups, settings, strict=True):
        group.update(before)


def _tensors_of(model: nn.Module) -> dict[str, torch.Tensor]:
    return {name: own for name, own in model.state_dict().items() if torch.is_tensor(own)}


class _Attributes:
    """Shows a dict's entries as its attributes."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self.__dict__ = entries


class RunnerView:
    """A `Runner` under the names that mmengine's hooks use. A run's hooks share one."""

    _resume = False

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self.message_hub = import_module("mmengine.logging").MessageHub.get_current_instance()
        self.train_loop = SimpleNamespace(stop_training=False)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    @property
    def model(self) -> Any:
        return self._runner._module

    @property
    def train_dataloader(self) -> Any:
        return self._runner._loop._train_loader

    @property
    def val_dataloader(self) -> Any:
        return next(iter(self._runner._loop._val_loaders.values()), None)

    @property
    def param_schedulers(self) -> list[Any]:
        return [own.scheduler for own in self._runner._loop._schedulers]


class KeepingTheHub(LoopHook):
    """mmengine's models and hooks read the run's position from its message hub."""

    priority = 0

    def __init__(self, view: RunnerView) -> None:
        self._view = view

    def call(self, point: str) -> None:
        if point in ("before_run", "before_train_epoch", "before_train_step"):
            names = "epoch", "iter", "max_epochs", "max_iters"
            self._view.message_hub.update_info_dict(
                {own: getattr(self._view, own) for own in names}
            )


class _AsMMCVs(Hook):
    """Calls an mmengine hook at the runner's points, with mmengine's arguments."""

    def __init__(self, hook: Any, view: RunnerView) -> None:
        self._hook, self._view = hook, view

    def _call(self, *points: str, **arguments: Any) -> None:
        for point in points:
            getattr(self._hook, point)(self._view, **arguments)
        if self._view.train_loop.stop_training:
            self._view.stop()

    def before_run(self, runner: Any) -> None:
        self._view._resume = runner.iter > 0
        self._call("before_run")
        if runner._continues and not runner._loop._checkpoint:
            self._call("after_load_checkpoint", checkpoint=runner._continues.for_mmengines_hooks())
        self._call("before_train")

    def after_run(self, runner: Any) -> None:
        self._call("after_train", "after_run")

    def before_train_epoch(self, runner: Any) -> None:
        self._call("before_train_epoch")

    def after_train_epoch(self, runner: Any) -> None:
        self._call("after_train_epoch")

    def before_train_iter(self, runner: Any) -> None:
        self._call("before_train_iter", batch_idx=runner.inner_iter, data_batch=None)

    def after_train_iter(self, runner: Any) -> None:
        outputs = {name: torch.tensor(own) for name, own in runner.outputs["log_vars"].items()}
        self._call(
            "after_train_iter", batch_idx=runner.inner_iter, data_batch=None, outputs=outputs
        )

    def before_val_epoch(self, runner: Any) -> None:
        self._call("before_val", "before_val_epoch")

    def after_val_epoch(self, runner: Any) -> None:
        self._call("after_val_epoch", metrics=runner.epoch_outputs["log_vars"])
        self._call("after_val")

    def before_val_iter(self, runner: Any) -> None:
        self._call("before_val_iter", batch_idx=runner.inner_iter, data_batch=None)

    def after_val_iter(self, runner: Any) -> None:
        self._call("after_val_iter", batch_idx=runner.inner_iter, data_batch=None, outputs=None)


class UpstreamHookAdapter(HookAdapter):
    """Such a hook has no `state_dict`, so its attributes are saved."""

    def __init__(
        self, hook: Any, priority: int, number: int, runner: Any, view: RunnerView | None
    ) -> None:
        """Only mmengine's hooks need the `view`."""
        self._view = view if is_mmengines(hook) else None
        called = _AsMMCVs(hook, self._view) if self._view else hook
        super().__init__(called, priority, number, runner, type(hook).__name__)
        self._subject, self._states = hook, HookStates([hook])
        if self._view:
            self._states.add("view", self._view)
            self._states.add("message_hub", _Attributes(self._view.message_hub.runtime_info))
        self._saved: dict[str, Any] | None = None
        self._must_begin_epoch = False
        """True after a resume that could not restore all that `before_train_epoch` had made."""

    def call(self, point: str) -> None:
        if point == "before_train_step" and self._must_begin_epoch:
            self.call("before_train_epoch")
        if point == "before_train_epoch":
            self._must_begin_epoch = False
        with ExitStack() as stack:
            if self.runner.rank > 0 and not has_torch_group():
                # `master_only` asks torch for the rank. In a world of one, no collective is called.
                stack.enter_context(as_shard(self.runner.rank, 1))
            if point == "before_run" and self._repeats_users_set_up():
                optimizers = self._optimizers().values()
                stack.enter_context(_undoing_changes(self.runner._module, optimizers))
            super().call(point)
        if point == "before_run" and not self.has_state:
            self._begin()

    def _repeats_users_set_up(self) -> bool:
        """The checkpoint has what that did to the weights and the optimizers the first time."""
        is_users = any(reach_of(self._subject, own).users_functions for own in SET_UP_POINTS)
        return is_users and self.runner._loop._checkpoint is not None

    def _optimizers(self) -> dict[str, Any]:
        given = self.runner.optimizer
        return given if isinstance(given, dict) else {"": given}

    def _begin(self) -> None:
        runner = self.runner
        shared = {"runner": runner, "view": self._view or runner}
        shared |= {f"optimizer.{name}": own for name, own in self._optimizers().items()}
        self._states.begin(names_of([self._subject]), lambda _: False, runner._module, shared)
        if self._saved:
            self._states.load(self._saved)
        # Checkpoints of the first release have no attributes.
        self._must_begin_epoch = not self._saved or bool(self._saved["incomplete"])

    def save(self, checkpoint: Checkpoint) -> None:
        super().save(checkpoint)
        if not self.has_state and self.runner.rank == 0:
            state = state_codec.encode(self._states.state(), self.name)
            checkpoint.put_tensors(f"{self.key}-attributes", state)

    def load(self, checkpoint: Checkpoint) -> None:
        super().load(checkpoint)
        if tensors := checkpoint.take_tensors(f"{self.key}-attributes"):
            self._saved = state_codec.decode(tensors)
