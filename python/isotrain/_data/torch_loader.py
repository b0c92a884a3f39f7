"""torch's `DataLoader` as the engine's. As under DDP, each of its batches is one shard's."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Union

from torch.utils import data

from .._base import checks as check
from .._base.context import keeping_generators
from .loader import DataLoader

AnyLoader = Union[DataLoader, "data.DataLoader[Any]"]

# So that each keeps its epoch, and what was found out about its data.
_CONVERTED: "weakref.WeakKeyDictionary[object, dict[bool, DataLoader]]" = (
    weakref.WeakKeyDictionary()
)


def as_loader(name: str, given: object, training: bool) -> DataLoader:
    if not isinstance(given, data.DataLoader):
        return check.instance(name, given, DataLoader, "isotrain's DataLoader or torch's")
    for method in ("__iter__", "_get_iterator"):
        if getattr(type(given), method) is not getattr(data.DataLoader, method):
            raise TypeError(
                f"{name} is a {type(given).__name__}, which iterates in a way of its own\n"
                "hint: give its data set to isotrain.DataLoader"
            )
    known = _CONVERTED.setdefault(given, {})
    loader = _converted(given, training)
    if earlier := known.get(training):
        loader.epoch, loader._findings = earlier.epoch, earlier._findings
    known[training] = loader
    return loader


def original_of(loader: DataLoader) -> object:
    """torch's loader that it stands for, if any."""
    return next((own for own, known in _CONVERTED.items() if loader in known.values()), None)


def length_of(given: data.DataLoader[Any]) -> int | None:
    try:
        # A sampler may draw, to find its length.
        with keeping_generators():
            return len(given)
    except (TypeError, NotImplementedError):
        return None


def _converted(given: data.DataLoader[Any], training: bool) -> DataLoader:
    is_batched = given.batch_sampler is None
    loader = DataLoader(
        given.dataset,
        num_workers=given.num_workers,
        collate_fn=functools.partial(_convert, given.collate_fn)
        if is_batched
        else given.collate_fn,
        timeout=given.timeout or None,
        prefetch=given.prefetch_factor or 2,
        worker_init_fn=given.worker_init_fn,
        **_order_of(given, training),
    )
    loader._is_per_shard, loader._is_batched = True, is_batched
    loader._training = training
    return loader


def _convert(convert: Callable[[Any], Any], items: list[Any]) -> Any:
    return convert(items[0])


def _order_of(given: data.DataLoader[Any], training: bool) -> dict[str, Any]:
    batches: Any = given.batch_sampler
    sizes = {"batch_size": given.batch_size or 1, "drop_last": given.drop_last}
    if isinstance(given.dataset, data.IterableDataset):
        return sizes
    sampler = given.sampler
    if type(batches) is data.BatchSampler:
        sampler = batches.sampler
        sizes = {"batch_size": batches.batch_size, "drop_last": batches.drop_last}
    elif batches is not None:
        return {"batch_sampler": batches}
    kind: object = type(sampler)
    covers_all = kind in (data.SequentialSampler, data.RandomSampler, data.DistributedSampler) and (
        len(getattr(sampler, "data_source", given.dataset)) == len(given.dataset)  # type: ignore[arg-type]
        and not getattr(sampler, "replacement", False)
        and getattr(sampler, "_num_samples", None) is None
    )
    if covers_all and (kind is data.SequentialSampler or not training):
        return sizes | {"shuffle": False}
    if covers_all and kind is data.RandomSampler and vars(sampler).get("generator") is None:
        return sizes | {"shuffle": True}
    return sizes | {"sampler": sampler}
