"""Drives mmcv's runner and hooks, in the order of its own `train` methods.

Here a hook validates, in the midst of the others. When that is due, the hooks from it on wait until
the engine has saved, so that a fault in the validation loses no training.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from mmcv.runner import CheckpointHook, IterTimerHook

from ..._base.context import Now, keeping_generators, seed_for, seed_globals
from ..._base.patching import patched
from ..._base.upstream import is_upstreams
from ..._distributed.job import patiently
from ..._distributed.stand_in import as_shard
from ..._native import Summary
from ..hook_calls import HookCalls
from ..loaders import built_for
from ..run import ConfigRun, Training
from .packages import Package
from .updates import Updates
from .validation import Scoring, eval_hook_of

# The names of the validation sets: for the metrics, and for the workflow's loss.
EVALUATION, LOSS = "", "val"
POSITION = "_epoch", "_iter", "_inner_iter"
GAN_EVALUATION = "GenerativeEvalHook"
LOGGED = "loss", "log_vars", "num_samples"


@dataclass(frozen=True, kw_only=True)
class Parts:
    """What only this generation's loop needs, beside the `Training`."""

    package: Package
    updates: Updates
    loaders: list[Any]
    """As hooks see them, one for each stage of the workflow."""
    workflow: list[tuple[str, int]]


def _is_gan_evaluation(hook: object) -> bool:
    return any(kind.__name__ == GAN_EVALUATION for kind in type(hook).__mro__)


def _within_one_shard(parse_losses: Any) -> Callable[..., Any]:
    """It averages each logged value over the GPUs, before the backward pass.

    All of a process's shards would wait there with their activations, and the engine averages the
    values anyway.
    """

    def parse(model: Any, *args: Any) -> Any:
        with as_shard(0, 1):
            return parse_losses.__get__(model, type(model))(*args)

    return parse


class _RealImages:
    """A GAN's loader for evaluation, which draws from generators of its own.

    The metrics read it once after each start, which must not change the fake images' noise.
    """

    def __init__(self, loader: Any, seed: int) -> None:
        self._loader, self._seed = loader, seed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        batches = None
        for index in range(len(self)):
            with keeping_generators():
                seed_globals(seed_for("real images", self._seed, index))
                batches = batches or iter(self._loader)
                batch = next(batches)
            yield batch


class MMCVRun(ConfigRun):
    def __init__(self, training: Training, calls: HookCalls, parts: Parts) -> None:
        super().__init__(training, calls)
        self._parts = parts

    def _prepare(self, stack: ExitStack) -> None:
        runner, kind = self._runner, type(self._training.model)
        self._eval_hook = eval_hook_of(runner)
        self._scoring = Scoring(self._parts.package, self._eval_hook, self._replica)
        self._waiting: tuple[str, int] | None = None
        """The point, and the number of the first hook that has not been called at it yet.

        The runner's `iter` or `epoch` moves on only once those have been called.
        """
        self._metrics_found: dict[str, Any] = {}
        self._may_abandon = False
        self._epoch_start = "before_train_epoch" if self._by_epoch else "before_epoch"
        self._step_outputs: dict[int, dict[str, Any]] = {}
        own = {"call_hook": self._calls.call, "request_checkpoint": self.request_checkpoint}
        stack.enter_context(patched(runner, own))
        if self._eval_hook:
            stack.enter_context(patched(self._eval_hook, {"evaluate_now": self._evaluate}))
        for hook in filter(_is_gan_evaluation, runner.hooks):
            self._run_alone(hook)
        parsers = (
            vars(base)["_parse_losses"] for base in kind.__mro__ if "_parse_losses" in vars(base)
        )
        if is_upstreams(getattr(parser := next(parsers, None), "__func__", parser)):
            stack.enter_context(patched(kind, {"_parse_losses": _within_one_shard(parser)}))
        super()._prepare(stack)

    def _run_alone(self, hook: Any) -> None:
        """mmgeneration's metrics keep each GPU's features, so the first process computes all."""
        evaluate, job = hook.after_train_iter, self._job
        seed = self._training.seed
        hook.dataloader = _RealImages(built_for(hook.dataloader.loaders.build, 0, 1, seed), seed)

        def after_train_iter(runner: Any) -> None:
            if hook.every_n_iters(runner, hook.get_current_interval(runner)):
                with patiently(job, "computing the metrics"), keeping_generators(), as_shard(0, 1):
                    if job.rank == 0:
                        evaluate(runner)

        hook.after_train_iter = after_train_iter

    def _shared_objects(self) -> dict[str, Any]:
        runner = self._runner
        parts = {"runner": runner, "runner.logger": runner.logger, "runner.model": runner.model}
        parts |= {
            "runner.log_buffer": runner.log_buffer,
            "runner.data_loader": self._parts.loaders[0],
        }
        optimizers = self._training.optimizers.optimizers
        return parts | {f"runner.optimizer.{name}": own for name, own in optimizers.items()}

    def _has_only_numbers(self, hook: object) -> bool:
        return (
            hook is self._eval_hook or isinstance(hook, CheckpointHook) or _is_gan_evaluation(hook)
        )

    def _train_step(self, model: Any, batch: Any) -> dict[str, Any]:
        assert Now.step
        runner, keywords = self._runner, {}
        if getattr(runner, "pass_training_status", False):
            keywords["running_status"] = {"iteration": runner.iter, "epoch": runner.epoch}
        outputs = model.train_step(batch, runner.optimizer, **keywords)
        if not isinstance(outputs, dict):
            raise TypeError(f"train_step must return a dict, not {type(outputs).__name__}")
        # Such as a GAN's pictures, for a hook to draw.
        self._step_outputs[Now.step.shard] = {k: v for k, v in outputs.items() if k != "loss"}
        logged = {"log_vars": outputs.get("log_vars")}
        if self._training.is_manual:
            return logged
        divisor = self._parts.updates.loss_divisor()
        return logged | {"loss": outputs["loss"] / divisor if divisor > 1 else outputs["loss"]}

    def _val_step(self, model: Any, batch: Any) -> dict[str, Any]:
        if self._runner.mode == "train":
            return self._scoring.step(model, batch)
        return {"log_vars": model.val_step(batch, self._runner.optimizer).get("log_vars")}

    def _begin_training(self, saved: dict[str, Any] | None) -> None:
        runner = self._runner
        runner.mode, runner.data_loader = "train", self._parts.loaders[0]
        if saved:
            vars(runner).update(zip(POSITION, saved["position"], strict=True))

    def _runner_state(self) -> dict[str, Any]:
        runner = self._runner
        return {
            "position": [getattr(runner, name) for name in POSITION],
            "log_buffer": dict(vars(runner.log_buffer)),
            "hook_msgs": runner.meta.get("hook_msgs", {}),
            "waiting": self._waiting,
            "outputs": {k: v for k, v in getattr(runner, "outputs", {}).items() if k in LOGGED},
        }

    def _resume(self, saved: dict[str, Any]) -> None:
        runner = self._runner
        vars(runner.log_buffer).update(saved["log_buffer"])
        runner.outputs, self._waiting = saved["outputs"], saved["waiting"]
        messages = runner.meta["hook_msgs"] = saved["hook_msgs"]
        for hook in runner.hooks:
            if isinstance(hook, IterTimerHook):
                hook.t = time.time()
            elif hook is self._eval_hook:
                hook.best_ckpt_path = messages.get("best_ckpt")
            for name in getattr(hook, "_curr_best_ckpt_path", {}):
                hook._curr_best_ckpt_path[name] = messages.get(f"best_ckpt_{name}")

    def _before_epoch(self) -> None:
        self._runner.model.train()
        self._calls.call(self._epoch_start)

    def _before_iter(self) -> None:
        runner = self._runner
        runner.batches = self._batch
        if self._by_epoch:
            runner._inner_iter = self._progress.data_position()[1]
        else:
            runner.model.train()
            runner._epoch = runner.iter // len(runner.data_loader)
            runner._inner_iter = runner.iter % self._parts.workflow[0][1]
        with self._replica.turns.states.noting_assignments():
            self._calls.call("before_train_iter")

    def _update(self, summary: Summary) -> None:
        self._parts.updates.is_skipped = summary.is_skipped
        if self._skips_batch:
            # Hooks look for the loss, and get the last one.
            runner = self._runner
            runner.outputs = {"loss": torch.tensor(0.0)} | (getattr(runner, "outputs", None) or {})
            return
        first = self._step_outputs[min(self._step_outputs)]
        if not self._training.is_manual:
            summary.set("loss", summary.loss * self._parts.updates.loss_divisor())
        self._step_outputs = {}
        self._show(first, summary)

    def _show(self, outputs: dict[str, Any], summary: Summary) -> None:
        """Gives the hooks the means of all shards' values."""
        runner, means = self._runner, dict(summary.values())
        log_vars = {name: means[name] for name in outputs.get("log_vars") or () if name in means}
        samples = round(summary.count / self._net.shards) or 1
        runner.outputs = outputs | {"log_vars": log_vars, "num_samples": samples}
        if "loss" in means:
            runner.outputs["loss"] = torch.tensor(means["loss"])
        runner.log_buffer.update(log_vars, samples)

    def _after_iter(self) -> None:
        self._call_up_to_evaluation("after_train_iter")

    def _after_epoch(self) -> None:
        # An evaluation after the epoch's last step has had no time yet.
        self._call_waiting_hooks()
        self._call_up_to_evaluation("after_train_epoch")

    def _call_up_to_evaluation(self, point: str) -> None:
        runner, hook = self._runner, self._eval_hook
        hooks = runner.hooks
        is_its_point = hook and hook.by_epoch == (point == "after_train_epoch")
        is_due = is_its_point and hook._should_evaluate(runner)
        first_waiting = hooks.index(hook) if is_due else len(hooks)
        self._calls.call(point, hooks=hooks[:first_waiting])
        self._waiting = point, first_waiting
        has_loss_stage = point == "after_train_epoch" and self._is_loss_due(runner.epoch + 1)
        self._choose_validation(bool(is_due) or has_loss_stage)
        if not self._is_validation_due:
            self._call_waiting_hooks()

    def _call_waiting_hooks(self) -> None:
        if self._waiting:
            (point, first), self._waiting = self._waiting, None
            self._calls.call(point, hooks=self._runner.hooks[first:])
            if point == "after_train_epoch":
                self._runner._epoch += 1
            else:
                self._runner._iter += 1

    def _is_loss_due(self, epochs: int) -> bool:
        is_last = epochs == self._runner.max_epochs
        return len(self._parts.workflow) == 2 and (
            epochs % self._parts.workflow[0][1] == 0 or is_last
        )

    def _score(self) -> dict[str, Any]:
        self._metrics_found = {}
        ends_epoch = self._waiting and self._waiting[0] == "after_train_epoch"
        with patched(self, {"_may_abandon": True}):
            self._call_waiting_hooks()
        if ends_epoch and self._is_loss_due(self._runner.epoch):
            self._compute_loss()
        return self._metrics_found

    def _evaluate(self) -> None:
        """The evaluation hook calls it."""
        runner, hook = self._runner, self._eval_hook
        self._modes.evaluate()
        try:
            batches = self._val_batches(self._may_abandon, EVALUATION)
            key_score, self._metrics_found = self._scoring.score(runner, batches)
        finally:
            self._modes.go_back()
        # mmsegmentation alone keeps a best file whose score is 0.
        is_scored = key_score or (key_score == 0 and self._parts.package.name == "mmseg")
        if hook.save_best and is_scored and self._job.rank == 0:
            hook._save_ckpt(runner, key_score)

    def _compute_loss(self) -> None:
        """The workflow's val stage."""
        runner, total = self._runner, Summary()
        self._modes.evaluate()
        with (
            patched(runner, {"mode": "val", "data_loader": self._parts.loaders[1]}),
            torch.no_grad(),
        ):
            self._calls.call("before_val_epoch")
            for runner._inner_iter, batch in enumerate(self._val_batches(True, LOSS)):
                runner.batches = {part.shard: part.data for part in batch._shards}
                self._calls.call("before_val_iter")
                summary = self._replica.validate(batch._shards)
                self._show({"log_vars": dict(summary.values())}, summary)
                total.absorb(summary)
                self._calls.call("after_val_iter")
            self._calls.call("after_val_epoch")
        self._modes.go_back()
        self._metrics_found |= dict(total.values())

    def _end_training(self) -> None:
        if not self._by_epoch:
            self._calls.call("after_epoch")
