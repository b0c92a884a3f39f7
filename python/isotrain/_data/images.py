"""Images that the engine reads, decodes and augments itself."""

import os
from typing import Any

from .. import _native
from .._base import checks as check
from .._distributed.job import group_for, job


class ImageData:
    """Labelled images that the engine reads, decodes and augments on its own threads.

    Give `train` and `val` to a `DataLoader`. Its batches are `(images, labels)` for classes, and
    dicts for text lines and boxes.

    Args:
        root: A folder or a file in any format that the command reads, such as a folder for each
            class or a COCO file. `"bundled:fashion-mnist"` is a sample that comes with isotrain.
        **keys: The keys of a recipe's `[data]`, such as `size`, `mean`, `std`, `val_share` and
            `train_transforms`. `workers`, `drop_last` and any `sampler` but `"group"` are for the
            `DataLoader` to decide.

    Attributes:
        train (Images): The training images.
        val (Images | None): The validation images, if there are any.
        classes (list[str]): The names of the classes, in the order of their labels.

    Examples:
        >>> data = isotrain.ImageData("bundled:fashion-mnist", mean=[0.29], std=[0.35])
        >>> images, labels = next(iter(isotrain.DataLoader(data.val, batch_size=2)))
        >>> images.shape, labels.shape, len(data.classes)
        (torch.Size([2, 1, 28, 28]), torch.Size([2]), 10)
    """

    def __init__(self, root: str | os.PathLike[str], **keys: Any) -> None:
        of_loader = [key for key in ("workers", "drop_last") if key in keys]
        if of_loader or keys.get("sampler", "group") != "group":
            raise TypeError(f"{[*of_loader, 'sampler'][0]} is for the DataLoader to decide")
        given = {key: value for key, value in keys.items() if value is not None}
        paths = {key: given[key] for key in ("images", "val_root") if key in given} | {"root": root}
        given |= {key: check.path_as_text(key, path) for key, path in paths.items()}
        for key, value in given.items():
            check.as_json(key, value)
        text = check.as_json("the keywords", given)
        ranks = group_for("a cache").job if "cache" in given else job()
        self.train, self.val = _native.Images.open(ranks, text)
        self.classes = self.train.classes
