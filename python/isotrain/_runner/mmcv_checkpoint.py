"""Going on from a checkpoint of mmcv or mmengine."""

import copy
import pickle
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._base.errors import count
from .._distributed.job import warn
from .._optim.updates import AnyOptimizer
from .._parallel.wrapper import DataParallel
from .._weights import load_state_dict
from .ema import Averaging
from .hooks import LoopHook
from .upstream_files import read_pth

UNREADABLE = (
    pickle.UnpicklingError,
    RuntimeError,
    EOFError,
    LookupError,
    TypeError,
    IsADirectoryError,
)


class MmcvCheckpoint:
    def __init__(
        self, path: str, model: nn.Module, with_optimizer: bool, holds_average: bool | None
    ) -> None:
        """Loads the weights. The optimizers must wait until the model is on its device."""
        try:
            saved = read_pth(path)
            self.epoch, self.iteration = int(saved["meta"]["epoch"]), int(saved["meta"]["iter"])
            weights = dict(saved["state_dict"])
        except UNREADABLE as error:
            cause = f": {error}" if isinstance(error, pickle.UnpicklingError) else ""
            raise ValueError(
                f"{path} is not a checkpoint of mmcv with only plain values, an epoch and an iter"
                f"{cause}\nhint: isotrain's own runs resume from their work_dir, and"
                " load_checkpoint takes the weights of any file"
            ) from error
        if with_optimizer and "optimizer" not in saved:
            raise ValueError(f"{path} has no optimizer: pass resume_optimizer=False")
        self.path, self._optimizer = path, saved["optimizer"] if with_optimizer else None
        self._schedulers: list[Any] | None = saved.get("param_schedulers")
        self._for_hooks = {k: v for k, v in saved.items() if k != "optimizer"}
        if "ema_state_dict" in saved:
            # mmengine saves the average as the weights, and the weights in its place.
            other = {k.removeprefix("module."): v for k, v in saved["ema_state_dict"].items()}
            other, holds_average = {k: v for k, v in other.items() if k in weights}, True
        else:
            buffers = {name: f"ema_{name.replace('.', '_')}" for name in model.state_dict()}
            own = {k: v for k, v in buffers.items() if v in weights and v not in buffers}
            other = {name: weights.pop(buffer) for name, buffer in own.items()}
        if other and holds_average is None:
            warn(
                f"{path} has the buffers of an EMAHook, which are taken for the average\nhint: pass"
                " holds_average=True if that hook came before the CheckpointHook, and else False"
            )
        self._averages = {name: weights[name] for name in other} if holds_average else other
        load_state_dict(model, weights | other if holds_average else weights, strict=True)

    def check_fits(self, schedulers: list[Any]) -> None:
        if schedulers and not isinstance(self._schedulers, list):
            raise ValueError("scheduler has no state in a checkpoint of mmcv: use lr_config")
        if schedulers and len(schedulers) != len(self._schedulers or []):
            saved = count(len(self._schedulers or []), "scheduler")
            raise ValueError(f"{self.path} has {saved}, and the runner has {len(schedulers)}")

    def load_schedulers(self, schedulers: list[Any]) -> None:
        self.check_fits(schedulers)
        for scheduler, state in zip(schedulers, self._schedulers or [], strict=False):
            scheduler.load_state_dict(state)

    def load_averages(self, hooks: list[LoopHook], has_ema_hook: bool) -> None:
        averaging = [hook for hook in hooks if isinstance(hook, Averaging)]
        for hook in averaging:
            hook.start_from(self._averages)
        # mmengine's hook reads only mmengine's form.
        goes_to_hook = has_ema_hook and "ema_state_dict" in self._for_hooks
        if self._averages and not (averaging or goes_to_hook):
            warn(f"the moving average in {self.path} is not kept up, since the runner has no Ema")

    def for_mmengines_hooks(self) -> dict[str, Any]:
        """Its `EMAHook` swaps the entries of the dicts that it is given."""
        return {key: copy.copy(value) for key, value in self._for_hooks.items()}

    def load_optimizers(
        self, given: AnyOptimizer | dict[str, AnyOptimizer], net: DataParallel, is_scheduled: bool
    ) -> bool:
        """Only the first time, which it says."""
        saved, self._optimizer = self._optimizer, None
        if saved is None:
            return False
        try:
            for name, optimizer in (given if isinstance(given, dict) else {"": given}).items():
                state = saved[name] if name else saved
                if not isinstance(optimizer, torch.optim.Optimizer):
                    optimizer.load_state_dict(_by_name(state, net.module, name), net)
                    continue
                optimizer.load_state_dict(state)
                for group in optimizer.param_groups if is_scheduled else []:
                    # A schedule multiplies the rate that the run began with.
                    group["lr"] = group.get("initial_lr", group["lr"])
        except (ValueError, KeyError) as error:
            raise ValueError(f"the optimizer in {self.path} does not fit: {error}") from error
        return True

    def steps_done(self, max_iters: int, steps_per_epoch: int, counts_epochs: bool) -> int:
        limit, reached = (
            ("max_epochs", self.epoch) if counts_epochs else ("max_iters", self.iteration)
        )
        done = reached * steps_per_epoch if counts_epochs else reached
        if done >= max_iters:
            raise ValueError(f"{limit} must be above the {reached} that {self.path} has reached")
        return done


def _by_name(saved: Mapping[str, Any], model: nn.Module, part: str) -> dict[str, Tensor]:
    """A torch optimizer's state, as isotrain's optimizers keep it."""
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    names = [name for name, _ in model.get_submodule(part).named_parameters(part)]
    # OpenMMLab's constructors make one group, or one for each parameter, in the model's order.
    if len(saved["param_groups"]) not in (1, len(numbers)):
        raise ValueError("its groups may have reordered the parameters, so use torch's optimizer")
    if len(numbers) != len(names):
        raise ValueError(f"it is for {len(numbers)} parameters, and the model has {len(names)}")
    return {
        f"{name}.{key}": torch.as_tensor(value)
        for name, number in zip(names, numbers, strict=True)
        if number in saved["state"]
        for key, value in ({"step": 1} | saved["state"][number]).items()
        if value is not None
    }
