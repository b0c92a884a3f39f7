"""From the arguments of mmcv's `run` to the engine's loaders and stages."""

from typing import Any

import torch.utils.data

from .._base import checks as check
from .._data.loader import DataLoader

VALIDATE = 0


def read_workflow(
    data_loaders: object, workflow: object, counts_epochs: bool
) -> tuple[dict[str, DataLoader], list[int]]:
    """The loader of each mode, and each stage's training steps."""
    given: list[Any] = (
        list(data_loaders) if isinstance(data_loaders, list | tuple) else [data_loaders]
    )
    for loader in given:
        if isinstance(loader, torch.utils.data.DataLoader):
            raise TypeError(
                "data_loaders must be isotrain's, which can resume and cut batches into shards\n"
                "hint: isotrain.DataLoader takes the same data set, and the global batch size"
            )
        check.instance("each of data_loaders", loader, DataLoader, "an isotrain.DataLoader")
    if workflow is None:
        workflow, counts_epochs = [("train", 1), ("val", 1)][: len(given)], True
    if not isinstance(workflow, list | tuple) or not all(
        isinstance(stage, list | tuple) and len(stage) == 2 for stage in workflow
    ):
        raise TypeError(
            "workflow must be a list such as [('train', 2), ('val', 1)]\n"
            "hint: several loaders go in one list, as in run([train, val])"
        )
    if len(workflow) != len(given):
        raise ValueError(
            f"data_loaders has {len(given)} loaders, for {len(workflow)} stages of the workflow"
        )
    by_mode: dict[str, DataLoader] = {}
    for (mode, count), loader in zip(workflow, given, strict=True):
        check.whole("a count of the workflow", count)
        if (
            by_mode.setdefault(
                check.one_of("a mode of the workflow", mode, ["train", "val"]), loader
            )
            is not loader
        ):
            raise ValueError(f"data_loaders must have the same loader for every {mode!r} stage")
    if "train" not in by_mode:
        raise ValueError(
            "workflow must have a 'train' stage, and data_loaders a loader for it\n"
            "hint: DataParallel.evaluate validates without training"
        )
    loaders = {mode: loader._for(mode == "train") for mode, loader in by_mode.items()}
    unit = len(loaders["train"]) if counts_epochs else 1
    return loaders, [count * unit if mode == "train" else VALIDATE for mode, count in workflow]
