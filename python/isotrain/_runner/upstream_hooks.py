"""The hooks of mmcv and mmengine under isotrain's own `Runner`."""

from contextlib import nullcontext
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch

from .._base.upstream import base_named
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


def is_mmengines(hook: object) -> bool:
    return bool(base_named(hook, "mmengine", "Hook"))


def check_mmengines(hook: object) -> None:
    for name in (name for name in REPLACED if base_named(hook, "mmengine", name)):
        raise ValueError(f"hook cannot be mmengine's {name}: use the runner's {REPLACED[name]}")
    for point in LOOP_POINTS:
        reach = reach_of(hook, point)
        needed = {"data_batch", *(["outputs"] if "_val_" in point else [])} & reach.users_names
        if needed := needed or set(filter(EXCHANGE.search, reach.names)):
            raise ValueError(
                f"{type(hook).__name__}.{point} uses {min(needed)}, which belongs to one shard\n"
                "hint: isotrain.mmengine.Runner runs such a hook on each"
            )


class _RunnerView:
    """A `Runner` under the names that mmengine's hooks use."""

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

    def __init__(self, runner: Any) -> None:
        self._view = _RunnerView(runner)

    def call(self, point: str) -> None:
        if point in ("before_run", "before_train_epoch", "before_train_step"):
            names = "epoch", "iter", "max_epochs", "max_iters"
            self._view.message_hub.update_info_dict(
                {own: getattr(self._view, own) for own in names}
            )


class _AsMMCVs(Hook):
    """Calls an mmengine hook at the runner's points, with mmengine's arguments."""

    def __init__(self, hook: Any, runner: Any) -> None:
        self._hook, self._view = hook, _RunnerView(runner)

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

    def __init__(self, hook: Any, priority: int, number: int, runner: Any) -> None:
        called = _AsMMCVs(hook, runner) if is_mmengines(hook) else hook
        super().__init__(called, priority, number, runner, type(hook).__name__)
        self._subject, self._states = hook, HookStates([hook])
        self._saved: dict[str, Any] | None = None
        self._lacks_epoch = False

    def call(self, point: str) -> None:
        if point == "before_train_step" and self._lacks_epoch:
            self.call("before_train_epoch")
        self._lacks_epoch &= point != "before_train_epoch"
        # `master_only` asks torch for the rank. In a world of one, the hook calls no collective.
        is_taken_for_master = self.runner.rank > 0 and not has_torch_group()
        with as_shard(self.runner.rank, 1) if is_taken_for_master else nullcontext():
            super().call(point)
        if point == "before_run" and not self.has_state:
            self._begin()

    def _begin(self) -> None:
        runner = self.runner
        shared = {"runner": runner, "view": getattr(self.hook, "_view", runner)}
        optimizers = (
            runner.optimizer if isinstance(runner.optimizer, dict) else {"": runner.optimizer}
        )
        shared |= {f"optimizer.{name}": own for name, own in optimizers.items()}
        self._states.begin(names_of([self._subject]), lambda _: False, runner._module, shared)
        if self._saved:
            self._states.load(self._saved)
        # Checkpoints of the first release have no attributes.
        self._lacks_epoch = not self._saved or bool(self._saved["incomplete"])

    def save(self, checkpoint: Checkpoint) -> None:
        super().save(checkpoint)
        if not self.has_state and self.runner.rank == 0:
            state = state_codec.encode(self._states.state(), self.name)
            checkpoint.put_tensors(f"{self.key}-attributes", state)

    def load(self, checkpoint: Checkpoint) -> None:
        super().load(checkpoint)
        if tensors := checkpoint.take_tensors(f"{self.key}-attributes"):
            self._saved = state_codec.decode(tensors)
