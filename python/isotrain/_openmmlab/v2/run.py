"""Drives mmengine's loops and hooks, in the order of its own `run` methods."""

import time
from contextlib import ExitStack, suppress
from typing import Any

import torch
from mmengine.hooks import CheckpointHook, IterTimerHook
from mmengine.logging import HistoryBuffer
from mmengine.optim import OptimWrapperDict

from ..._base.patching import patched
from ..._distributed.job import warn
from ..._native import Summary
from ..._parallel.mmengine_steps import forward_to_loss
from ..._state import state_dict
from ..._state.codec import are_alike
from ..hook_calls import HookCalls
from ..run import ConfigRun, Training
from .steps import is_own_step_used
from .validation import Validation

# The hooks set these again as a run starts.
SET_AT_START = {"cfg", "dataset_meta", "experiment_name", "mmengine_version", "seed"}


def schedulers_of(runner: Any) -> list[Any]:
    given = runner.param_schedulers or []
    return [own for some in given.values() for own in some] if isinstance(given, dict) else given


def wrappers_of(runner: Any) -> dict[str, Any]:
    wrapper = runner.optim_wrapper
    return dict(wrapper.items()) if isinstance(wrapper, OptimWrapperDict) else {"train": wrapper}


class MMEngineRun(ConfigRun):
    def __init__(self, training: Training, calls: HookCalls, built: list[dict[str, Any]]) -> None:
        """`built` is each scheduler's first state. Only what differs from that is saved."""
        super().__init__(training, calls)
        self._built_schedulers = built

    def _prepare(self, stack: ExitStack) -> None:
        runner = self._runner
        self._loop = runner.train_loop
        self._hook_states.add("runner.train_loop", self._loop)
        self._uses_own_step = is_own_step_used(runner)
        self._outputs: dict[str, torch.Tensor] = {}
        self._validation = Validation(runner, self._replica, self._calls, self._val_batches)
        if self._training.val:
            stack.enter_context(self._validation.serving_hooks())
        if runner.val_loop:
            self._run_upstreams_validation = runner.val_loop.run
            stack.enter_context(patched(runner.val_loop, {"run": self._validate_for_a_hook}))
        stack.enter_context(patched(runner, {"_config_run": self}))
        super()._prepare(stack)

    def _shared_objects(self) -> dict[str, Any]:
        runner = self._runner
        names = ["logger", "visualizer", "message_hub", "cfg", "train_loop", "train_dataloader"]
        parts = {f"runner.{name}": getattr(runner, name) for name in names} | {"runner": runner}
        if runner.val_loop:
            parts |= {"runner.val_loop": runner.val_loop, "runner.val_data": runner.val_dataloader}
        optimizers = self._training.optimizers.optimizers
        return parts | {f"runner.optimizer.{name}": own for name, own in optimizers.items()}

    def _steered(self) -> dict[str, Any]:
        return {f"optim_wrapper.{name}": own for name, own in wrappers_of(self._runner).items()}

    def _has_only_numbers(self, hook: object) -> bool:
        return isinstance(hook, CheckpointHook)

    def _write_files(self) -> None:
        super()._write_files()
        if self._runner.cfg:
            with self._placement.among_shards():
                self._runner.visualizer.add_config(self._runner.cfg)

    def _train_step(self, model: Any, batch: Any) -> dict[str, Any]:
        wrapper = self._runner.optim_wrapper
        if self._uses_own_step:
            return {"log_vars": model.train_step(batch, wrapper)}
        with wrapper.optim_context(model):
            loss, log_vars = forward_to_loss(model, batch)
        if self._training.is_manual:
            wrapper.update_params(loss)
            return {"log_vars": log_vars}
        return {"loss": wrapper.scale_loss(loss), "log_vars": log_vars}

    def _val_step(self, model: Any, batch: Any) -> dict[str, Any]:
        return self._validation.step(model, batch)

    def _begin_training(self, saved: dict[str, Any] | None) -> None:
        runner, loop = self._runner, self._loop
        if saved:
            loop._epoch, loop._iter, runner._resume = saved["epoch"], saved["iter"], True
            self._load_messages(saved)
        # Upstream would warn that a resume loses the accumulated gradients. These are kept.
        runner.optim_wrapper.initialize_count_status(runner.model, 0, loop.max_iters)
        for wrapper in wrappers_of(runner).values() if not self._uses_own_step else []:
            wrapper._inner_count = loop.iter
        self._calls.call("before_train")

    def _runner_state(self) -> dict[str, Any]:
        runner, hub = self._runner, self._runner.message_hub
        resumed = {key for key, is_resumed in hub._resumed_keys.items() if is_resumed}
        info = {}
        for key in sorted(resumed & hub.runtime_info.keys() - SET_AT_START):
            # What a checkpoint cannot hold is only for the log, such as a figure of a validation.
            with suppress(TypeError):
                state_dict.encode(hub.runtime_info[key], key)
                info[key] = hub.runtime_info[key]
        schedulers = zip(schedulers_of(runner), self._built_schedulers, strict=True)
        return {
            "epoch": self._loop.epoch,
            "iter": self._loop.iter,
            "stop_training": self._loop.stop_training,
            "scalars": {key: own.data for key, own in hub.log_scalars.items() if key in resumed},
            "info": info,
            "wrappers": {
                name: [wrapper._inner_count, wrapper.base_param_settings]
                for name, wrapper in wrappers_of(runner).items()
            },
            "ends": [getattr(own, "end", None) for own in schedulers_of(runner)],
            "schedulers": [
                {
                    key: value
                    for key, value in scheduler.state_dict().items()
                    if key not in built or not are_alike(built[key], value, {})
                }
                for scheduler, built in schedulers
            ],
        }

    def _load_messages(self, saved: dict[str, Any]) -> None:
        hub = self._runner.message_hub
        for key, (values, counts) in saved["scalars"].items():
            hub.log_scalars[key] = HistoryBuffer(values, counts)
            hub._resumed_keys[key] = True
        hub.update_info_dict(saved["info"])

    def _resume(self, saved: dict[str, Any]) -> None:
        runner, hub = self._runner, self._runner.message_hub
        self._loop.stop_training = saved["stop_training"]
        # `before_train` has set these to the position, where a step would have left the one before.
        hub.update_info_dict({k: saved["info"][k] for k in ("epoch", "iter") if k in saved["info"]})
        for name, wrapper in wrappers_of(runner).items():
            wrapper._inner_count, base_settings = saved["wrappers"][name]
            if base_settings:
                wrapper.base_param_settings.update(base_settings)
        schedulers = zip(schedulers_of(runner), saved["schedulers"], saved["ends"], strict=True)
        for scheduler, changes, end in schedulers:
            scheduler.load_state_dict(scheduler.state_dict() | changes)
            if end != getattr(scheduler, "end", None):
                warn(
                    f"the {type(scheduler).__name__} now ends at {scheduler.end}, and not at {end},"
                    " so the weights will differ from those of a run that had this length at first"
                )
        for hook in runner.hooks:
            if isinstance(hook, IterTimerHook):
                hook.t = time.time()
            elif isinstance(hook, CheckpointHook):
                hook.last_ckpt = hub.get_info("last_ckpt")

    def _before_epoch(self) -> None:
        self._calls.call("before_train_epoch")
        self._runner.model.train()

    def _step_arguments(self, shard: int) -> dict[str, Any]:
        return {"batch_idx": self._batch_idx, "data_batch": self._batch.get(shard)}

    def _before_iter(self) -> None:
        if self._by_epoch:
            self._batch_idx = self._progress.data_position()[1]
        else:
            self._batch_idx = self._loop.iter
            self._runner.model.train()
        with self._replica.turns.states.noting_assignments():
            self._calls.call("before_train_iter", self._step_arguments)

    def _update(self, summary: Summary) -> None:
        wrapper = self._runner.optim_wrapper
        if not self._training.is_manual:
            if not self._skips_batch:
                summary.set("loss", summary.loss / wrapper.scale_loss(1.0))
            wrapper._inner_count += 1
            if wrapper.should_update():
                if not summary.is_skipped:
                    wrapper.step()
                wrapper.zero_grad()
        if self._skips_batch:
            # Hooks look for the loss, and get the last one.
            self._outputs = {"loss": torch.tensor(0.0)} | self._outputs
            return
        values = summary.values()
        self._outputs = {name: torch.tensor(own, dtype=torch.float64) for name, own in values}

    def _after_iter(self) -> None:
        loop = self._loop
        self._calls.call(
            "after_train_iter",
            lambda shard: self._step_arguments(shard) | {"outputs": self._outputs},
        )
        loop._iter += 1
        if not self._by_epoch:
            self._decide_what_follows(loop.iter, loop.max_iters)

    def _after_epoch(self) -> None:
        self._calls.call("after_train_epoch")
        self._loop._epoch += 1
        self._decide_what_follows(self._loop.epoch, self._loop.max_epochs)

    def _decide_what_follows(self, done: int, total: int) -> None:
        loop = self._loop
        loop._decide_current_val_interval()
        is_due = done >= loop.val_begin and (done % loop.val_interval == 0 or done == total)
        self._choose_validation(is_due and self._runner.val_loop is not None)
        self._stop_if_asked()

    def _stop_if_asked(self) -> None:
        if self._loop.stop_training:
            self._progress.stop()

    def _score(self) -> dict[str, Any]:
        metrics = self._run_validation(may_abandon=True)
        self._stop_if_asked()
        return metrics

    def _validate_for_a_hook(self) -> dict[str, Any]:
        return {} if self.is_resuming else self._run_validation(may_abandon=False)

    def _run_validation(self, may_abandon: bool) -> dict[str, Any]:
        try:
            if self._training.val:
                return self._validation.run(may_abandon)
            self._replica.turns.share_statistics()
            with self._placement.among_processes():
                return dict(self._run_upstreams_validation() or {})
        finally:
            self._runner.model.train()

    def _end_training(self) -> None:
        if not self._by_epoch:
            self._calls.call("after_train_epoch")
        self._calls.call("after_train")
