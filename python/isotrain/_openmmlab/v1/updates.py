"""mmcv's optimizer hooks, without the backward pass, which the engine has run."""

from typing import Any

import torch
from mmcv.runner import OptimizerHook, wrap_fp16_model

from ..options import ConfigError

# Those whose `after_train_iter` does no more than this module does.
KNOWN = {
    "OptimizerHook",
    "DistOptimizerHook",
    "Fp16OptimizerHook",
    "GradientCumulativeOptimizerHook",
    "GradientCumulativeFp16OptimizerHook",
}


class Updates:
    def __init__(self, runner: Any, asks_for_fp16: bool, device: torch.device) -> None:
        hooks = [hook for hook in runner.hooks if isinstance(hook, OptimizerHook)]
        self._runner, self._hook = runner, hooks[0] if hooks else None
        self.is_manual = not hooks
        """Without such a hook, the model's step runs its optimizers itself."""
        self.accumulated: int = getattr(self._hook, "cumulative_iters", 1)
        self.is_skipped = False
        for hook in hooks:
            owner = type(hook).after_train_iter.__qualname__.partition(".")[0]
            if owner not in KNOWN or len(hooks) > 1 or isinstance(runner.optimizer, dict):
                raise ConfigError(
                    f"optimizer_config cannot be {type(hook).__name__}, since isotrain runs the"
                    " backward pass\nhint: use one of mmcv's own, with one optimizer"
                )
            asks_for_fp16 |= hasattr(hook, "loss_scaler")
            vars(hook).update(before_run=lambda _: None, after_train_iter=lambda _: self._update())
            hook.runs_on_each_shard = False
        half = "bf16" if device.type == "cpu" else "fp16"
        self.precision = half if asks_for_fp16 else "full"
        if self.precision == "fp16":
            if self.is_manual:
                raise ConfigError("fp16 is not for a step that runs its own optimizers")
            # It turns on `force_fp32` in the losses.
            wrap_fp16_model(runner.model)

    def loss_divisor(self) -> int:
        """The steps whose gradients are added up with this one's."""
        runner, left_over = self._runner, self._runner.max_iters % self.accumulated
        is_left_over = runner.max_iters - left_over <= runner.iter < runner.max_iters
        return left_over if is_left_over else self.accumulated

    def _update(self) -> None:
        runner, hook = self._runner, self._hook
        assert hook
        if (runner.iter + 1) % self.accumulated and runner.iter + 1 != runner.max_iters:
            return
        if not self.is_skipped:
            norm = hook.clip_grads(runner.model.parameters()) if hook.grad_clip else None
            if norm is not None:
                runner.log_buffer.update({"grad_norm": float(norm)}, runner.outputs["num_samples"])
            runner.optimizer.step()
        runner.optimizer.zero_grad()
