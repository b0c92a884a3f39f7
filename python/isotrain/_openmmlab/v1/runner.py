"""What hooks see of mmcv's runner and of DDP's wrapper, when the engine runs the loop."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from mmcv.parallel import MODULE_WRAPPERS
from mmcv.runner import EpochBasedRunner
from torch import nn

from ..._data.scatter import opened
from ..folder import PARTIAL, replacing
from ..options import ConfigError
from ..placement import Placement

LOOPS = "EpochBasedRunner", "IterBasedRunner", "DynamicIterBasedRunner"


@MODULE_WRAPPERS.register_module(force=True)
class ShardedModel(nn.Module):
    """Stands where hooks expect DDP's wrapper. The engine trains its `module`."""

    def __init__(self, module: Any, device: torch.device) -> None:
        super().__init__()
        self.module, self._device = module.to(device), device

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = opened((args, kwargs), self._device)
        return self.module(*args, **kwargs)

    def train_step(self, *_: object, **__: object) -> None:
        raise ConfigError("a hook calls the model's train_step, which only the engine can run")


class Built(Exception):
    """Upstream has set its runner up, and has called `run`."""

    def __init__(self, runner: Any, loaders: list[Any]) -> None:
        self.runner, self.loaders = runner, loaders


class Sharded:
    """It goes before one of mmcv's runners, as a base class."""

    placement: Placement
    model: ShardedModel
    epoch: int
    iter: int
    request_checkpoint: Callable[[], None]
    batches: dict[int, Any]

    @property
    def rank(self) -> int:
        return self.placement.running_shard

    @property
    def data_batch(self) -> Any:
        return self.batches[self.rank]

    def run(self, loaders: list[Any], workflow: Any, length: int | None = None) -> None:
        if length is not None:
            counted = "_max_epochs" if isinstance(self, EpochBasedRunner) else "_max_iters"
            setattr(self, counted, length)
        raise Built(self, loaders)

    def resume(self, *_: object, **__: object) -> None:
        """The run's record says where it starts, and `resume_from` loads that."""

    def resume_from(self, path: str) -> None:
        super().resume(path, map_location="cpu")  # type: ignore[misc]

    def save_checkpoint(
        self,
        out_dir: str,
        filename_tmpl: str | None = None,
        create_symlink: bool = True,
        **options: Any,
    ) -> None:
        """Writes upstream's file, whole or not at all. One of the engine's checkpoints follows."""
        self.request_checkpoint()
        by_epoch = isinstance(self, EpochBasedRunner)
        usual = "epoch_{}.pth" if by_epoch else "iter_{}.pth"
        name = (filename_tmpl or usual).format((self.epoch if by_epoch else self.iter) + 1)
        save = super().save_checkpoint  # type: ignore[misc]
        if "://" in out_dir:
            save(out_dir, filename_tmpl=name, create_symlink=False, **options)
            return
        with replacing(Path(out_dir, name)) as partial:
            save(str(partial.parent), filename_tmpl=partial.name, create_symlink=False, **options)
        if create_symlink:
            link = Path(out_dir, f".latest.pth{PARTIAL}")
            link.unlink(missing_ok=True)
            link.symlink_to(name)
            os.replace(link, link.with_name("latest.pth"))  # noqa: PTH105


def sharded(kind: type, placement: Placement) -> Any:
    """The class that takes the place of one of upstream's runners."""
    if kind.__name__ not in LOOPS:
        raise ConfigError(
            f"runner cannot be {kind.__name__}, since isotrain takes the loop's place\n"
            "hint: use EpochBasedRunner or IterBasedRunner, with hooks for what it adds"
        )
    members = {"placement": placement, "request_checkpoint": lambda _: None, "batches": {}}
    return type(kind.__name__, (Sharded, kind), members)
