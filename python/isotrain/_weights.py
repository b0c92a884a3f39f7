"""Loading weights that may fit only in part."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import _native
from ._base import checks as check
from ._base.errors import logger as own_logger
from ._base.storable import overwrite, restored
from ._distributed.job import job
from ._parallel.variables import named_tensors
from ._parallel.wrapper import DataParallel, check_module

ClassMap = Sequence[int | None] | Mapping[int, int]


@dataclass(frozen=True, kw_only=True)
class LoadReport:
    """What `load_state_dict` did with each tensor. Printing it shows tables.

    Args:
        outcomes: For each key, `matched`, `reshaped`, `cropped`, `class-mapped`, `mismatched`,
            `unexpected`, `missing` or `ignored`.
        text: The tables, as they are logged.
    """

    outcomes: dict[str, str]
    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, kw_only=True)
class LoadRules:
    """The checked options of `load_state_dict`, as the core reads them."""

    strict: bool
    force_matching: bool
    class_maps: list[list[int | None]]
    heads: list[tuple[str, bool]] | None
    ignore_prefixes: list[str]
    ignore_suffixes: list[str]
    renames: list[tuple[str, ...]]
    show_converted: bool


class Change(NamedTuple):
    """How the core wants the model's tensor `name` to be filled from the saved one, `key`."""

    name: str
    key: str
    classes: tuple[int, list[int], list[int]] | None
    """The dimension that counts classes, the saved classes, and the model's that take them."""
    shape: list[int]
    fit: str

    def values(self, saved: Tensor, own: Tensor) -> Tensor:
        if self.classes:
            dim, saved_rows, _ = self.classes
            saved = saved.index_select(dim, torch.tensor(saved_rows, device=saved.device))
        if self.fit == "reshaped":
            saved = saved.reshape(self.shape)
        elif self.fit == "cropped":
            saved = saved[tuple(map(slice, self.shape))]
        if self.classes:
            dim, _, own_rows = self.classes
            saved = own.index_copy(dim, torch.tensor(own_rows, device=own.device), saved.to(own))
        return saved


@torch.no_grad()
def _load(own: dict[str, Tensor], saved: dict[str, Tensor], rules: LoadRules) -> LoadReport:
    shapes = [{name: tensor.shape for name, tensor in side.items()} for side in (own, saved)]
    plan = _native.LoadPlan(shapes[0], shapes[1], rules)
    changes = [Change(*fields) for fields in plan.changes()]
    new = {change.name: change.values(saved[change.key], own[change.name]) for change in changes}
    with_nan = (name for name in new if _has_nan(new[name]) and not _has_nan(own[name]))
    plan.confirm(next(with_nan, None))
    for name, values in new.items():
        overwrite(own[name], values)
    return LoadReport(outcomes=dict(plan.outcomes()), text=plan.text())


def _has_nan(tensor: Tensor) -> bool:
    is_checked = tensor.is_floating_point() and tensor.layout == torch.strided
    return is_checked and tensor.element_size() > 1 and bool(tensor.isnan().any())


def class_map(model_classes: Sequence[str], saved_classes: Sequence[str]) -> list[int | None]:
    """Matches a model's classes with a checkpoint's by name, for `load_state_dict`'s `class_maps`.

    Equal names are matched first, and then without regard to case, spaces, `_` and `-`.

    Args:
        model_classes: The names of the model's classes, in order.
        saved_classes: The names of the checkpoint's classes, in order.

    Returns:
        For each of the model's classes, the index of the saved one of that name, or `None`.

    Examples:
        >>> isotrain.class_map(["dog", "fox"], ["cat", "Dog"])
        [1, None]
    """
    return _native.class_map(
        check.strings("model_classes", model_classes), check.strings("saved_classes", saved_classes)
    )


def load_state_dict(
    module: nn.Module,
    state_dict: Mapping[str, Any],
    strict: bool = False,
    logger: logging.Logger | None = None,
    *,
    force_matching: bool = False,
    class_maps: Sequence[ClassMap] = (),
    heads: Mapping[str, str] | None = None,
    ignore_prefixes: Sequence[str] = (),
    ignore_suffixes: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    show_converted: bool = False,
) -> LoadReport:
    """Copies the tensors that fit into a module, and reports on the rest.

    Each rank loads for itself, and rank 0 logs the report. After an error, nothing has changed.

    Args:
        module: The model, or a `DataParallel` around it.
        state_dict: The saved tensors by name. A leading `module.` or `_orig_mod.` is dropped.
        strict: Whether a missing, unexpected or mismatched key is an error.
        logger: Where the report goes. By default, to the logger `isotrain`.
        force_matching: Crops saved tensors that are larger than the model's.
        class_maps: One map for all heads, or one for each. A map is a list or a dict that gives
            the saved class for each of the model's. Those without one keep their values.
        heads: The layers that `class_maps` applies to, as `{"fc": "rows"}` or `"columns"`,
            whichever counts the classes. By default, the layers with a head's usual names.
        ignore_prefixes: Keys that start with one of these are not loaded, and are not missed.
        ignore_suffixes: The same for keys that end with one of these.
        rename: Replaces the starts of saved keys, as in `{"encoder.": ""}`.
        show_converted: Whether the report also lists the keys that matched.

    Returns:
        The outcome for each key.

    Raises:
        ValueError: Nothing fits, a tensor would bring in a NaN, or `strict` is not met.

    Examples:
        >>> model = torch.nn.Linear(2, 1)
        >>> report = isotrain.load_state_dict(model, {"weight": torch.ones(1, 2)})
        >>> sorted(report.outcomes.items())
        [('bias', 'missing'), ('weight', 'matched')]
    """
    log = own_logger if logger is None else check.instance("logger", logger, logging.Logger)
    inner = module.module if isinstance(module, DataParallel) else check_module("module", module)
    saved = {
        str(name): value
        for name, value in check.mapping("state_dict", state_dict).items()
        if isinstance(value, Tensor)
    }
    rules = LoadRules(
        strict=bool(strict),
        force_matching=bool(force_matching),
        class_maps=[_listed(mapping) for mapping in check.items("class_maps", class_maps)],
        heads=None
        if heads is None
        else [_head(*head) for head in check.mapping("heads", heads).items()],
        ignore_prefixes=check.strings("ignore_prefixes", ignore_prefixes),
        ignore_suffixes=check.strings("ignore_suffixes", ignore_suffixes),
        renames=[
            tuple(check.strings("rename", pair)) for pair in check.mapping("rename", rename).items()
        ],
        show_converted=bool(show_converted),
    )
    report = _load(named_tensors(inner), saved, rules)
    if job().rank == 0:
        log.info("%s", report.text)
    return report


def load_checkpoint(
    model: nn.Module,
    filename: str | os.PathLike[str],
    map_location: object = None,
    strict: bool = False,
    logger: logging.Logger | None = None,
    *,
    section: str | None = None,
    classes: Sequence[str] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Reads weights from a file, and loads those that fit, as `load_state_dict` does.

    It runs no code from the file.

    Args:
        model: The model, or a `DataParallel` around it.
        filename: A PyTorch or safetensors file, a run's folder, or `hf:owner/name` for a model
            on the Hugging Face hub.
        map_location: Ignored, since the tensors are copied to wherever the model is.
        strict: Whether a missing, unexpected or mismatched key is an error.
        logger: Where the report goes. By default, to the logger `isotrain`.
        section: The key of a PyTorch file that holds the weights, such as `"state_dict_ema"`.
            By default it is looked for under the usual keys.
        classes: The names of the model's classes. The head is mapped by the file's class names.
        **options: Keywords of `load_state_dict`, such as `rename` and `ignore_prefixes`.

    Returns:
        A dict of the file's `state_dict`, `meta` and `classes`, and the `LoadReport` as `report`.

    Raises:
        FileNotFoundError: There is no such file or folder.
        ValueError: `classes` is given, and the file has no class names.

    Examples:
        >>> torch.save(torch.nn.Linear(2, 1).state_dict(), "linear.pth")
        >>> loaded = isotrain.load_checkpoint(torch.nn.Linear(2, 1), "linear.pth", strict=True)
        >>> sorted(loaded["report"].outcomes.items())
        [('bias', 'matched'), ('weight', 'matched')]
    """
    source = check.path("filename", filename)
    if not source.startswith("hf:"):
        os.stat(source)  # noqa: PTH116
    tensors, values, saved_classes = _native.read_weights(
        check.path_as_text("filename", source), section
    )
    tensors = restored(tensors)
    if classes is not None:
        if saved_classes is None:
            raise ValueError(f"classes cannot be matched, since {source} names none")
        options["class_maps"] = [class_map(classes, saved_classes)]
    report = load_state_dict(model, tensors, strict, logger, **options)
    meta = json.loads(values) or {}
    meta = meta.get("meta", meta) if isinstance(meta, dict) else meta
    return {"state_dict": tensors, "meta": meta, "classes": saved_classes, "report": report}


def _head(name: object, classes_are: object) -> tuple[str, bool]:
    along = check.one_of(f"heads[{name!r}]", classes_are, ["rows", "columns"])
    return str(name), along == "columns"


def _listed(classes: ClassMap) -> list[int | None]:
    if isinstance(classes, Mapping):
        count = max(
            (check.whole("a class of class_maps", own, 0, 2**24) for own in classes), default=-1
        )
        classes = [classes.get(own) for own in range(count + 1)]
    return [
        None if saved is None else check.whole("a class of class_maps", saved, 0)
        for saved in check.items("each of class_maps", classes)
    ]
