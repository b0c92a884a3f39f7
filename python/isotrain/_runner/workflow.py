"""From the arguments of mmcv's `run` to the engine's loaders and stages."""

from typing import Any

from .._base import checks as check
from .._data.loader import DataLoader
from .._data.torch_loader import as_loader
from .._parallel.evaluation import validation_sets
from .plan import Workflow

VALIDATE = 0


def read_workflow(
    data_loaders: object, workflow: object, counts_epochs: bool
) -> tuple[DataLoader, dict[str, DataLoader], Workflow]:
    """The loader for training, those for validation, and the stages."""
    given: list[Any] = (
        list(data_loaders) if isinstance(data_loaders, list | tuple) else [data_loaders]
    )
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
            f"data_loaders has {len(given)} loaders, for {len(workflow)} stages of the workflow\n"
            "hint: several validation sets go in one dict, as in run([train, {'a': a, 'b': b}])"
        )
    by_mode: dict[str, Any] = {}
    for (mode, count), loader in zip(workflow, given, strict=True):
        check.whole("a count of the workflow", count)
        check.one_of("a mode of the workflow", mode, ["train", "val"])
        if by_mode.setdefault(mode, loader) is not loader:
            raise ValueError(f"data_loaders must have the same loader for every {mode!r} stage")
    if "train" not in by_mode:
        raise ValueError(
            "workflow must have a 'train' stage, and data_loaders a loader for it\n"
            "hint: DataParallel.evaluate validates without training"
        )
    train = as_loader("each of data_loaders", by_mode["train"], training=True)
    val = validation_sets("each of data_loaders", by_mode["val"]) if "val" in by_mode else {}
    stages = [count if mode == "train" else VALIDATE for mode, count in workflow]
    return train, val, Workflow(stages=stages, counts_epochs=counts_epochs)
