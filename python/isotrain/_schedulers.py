"""A runner's schedulers, torch's and the engine's, as its hooks."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch.optim import lr_scheduler

from ._hooks import Scheduler, TorchScheduler
from ._torch_optim import Adapter
from ._updates import Update


def as_hooks(given: Any, counts_epochs: bool) -> list[Scheduler | TorchScheduler]:
    """`given` is one scheduler, a list or a dict of them, or `None`."""

    def hook(one: Any) -> Scheduler | TorchScheduler:
        if isinstance(one, Scheduler | TorchScheduler):
            return one
        is_cyclic = isinstance(one, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR)
        return TorchScheduler(one, by_epoch=counts_epochs and not is_cyclic)

    if given is None:
        return []
    schedulers = given.values() if isinstance(given, Mapping) else given
    return list(map(hook, schedulers if isinstance(schedulers, Iterable) else [given]))


def descriptions(hooks: list[Any]) -> dict[str, str]:
    """Those of torch's schedulers, which a resume compares."""
    own = [hook._description for hook in hooks if isinstance(hook, TorchScheduler)]
    return {f"scheduler {number}": text for number, text in enumerate(own, 1)}


def refuse_two_schedules(hooks: list[Any], updates: list[Update], has_lr_config: bool) -> None:
    """The engine refuses two of its own, but knows nothing of torch's."""
    phases = {one._phase for one in hooks if isinstance(one, Scheduler) and one._of == "lr"}
    torchs = [one.scheduler for one in hooks if isinstance(one, TorchScheduler)]
    stepped = [getattr(scheduler, "optimizer", None) for scheduler in torchs]
    for update in updates:
        if (
            (has_lr_config or phases & {None, update.phase})
            and isinstance(update.optimizer, Adapter)
            and any(one in stepped for one in update.optimizer.optimizers.values())
        ):
            raise ValueError("the lr has two schedules, torch's and isotrain's: keep one")
