"""Going on from a checkpoint of mmcv."""

import pickle
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._optim.updates import AnyOptimizer
from .._parallel.wrapper import DataParallel
from .._weights import load_state_dict

UNREADABLE = (
    pickle.UnpicklingError,
    RuntimeError,
    EOFError,
    LookupError,
    TypeError,
    IsADirectoryError,
)


class MmcvCheckpoint:
    def __init__(self, path: str, model: nn.Module, with_optimizer: bool) -> None:
        """Loads the weights. The optimizers must wait until the model is on its device."""
        try:
            saved = torch.load(path, map_location="cpu", weights_only=True)
            self.epoch, self.iteration = int(saved["meta"]["epoch"]), int(saved["meta"]["iter"])
            weights = saved["state_dict"]
        except UNREADABLE as error:
            raise ValueError(
                f"{path} is not a checkpoint of mmcv with only plain values, an epoch and an iter\n"
                "hint: isotrain's own runs resume from their work_dir, and load_checkpoint takes"
                " the weights of any file"
            ) from error
        if with_optimizer and "optimizer" not in saved:
            raise ValueError(f"{path} has no optimizer: pass resume_optimizer=False")
        load_state_dict(model, weights, strict=True)
        self.path, self._optimizer = path, saved["optimizer"] if with_optimizer else None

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
    if len(numbers) != len(names):
        raise ValueError(f"it is for {len(numbers)} parameters, and the model has {len(names)}")
    return {
        f"{name}.{key}": torch.as_tensor(value)
        for name, number in zip(names, numbers, strict=True)
        if number in saved["state"]
        for key, value in ({"step": 1} | saved["state"][number]).items()
        if value is not None
    }
