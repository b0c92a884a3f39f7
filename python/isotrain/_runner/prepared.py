"""What a run is made of: its model, loaders, updates and hooks, and the plan that they give."""

import dataclasses
import json
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.utils.data import DataLoader as TorchLoader

from .. import _native
from .._base import checks as check
from .._base.errors import count, logger
from .._base.patching import patched
from .._data.feed import Feed
from .._data.loader import DataLoader
from .._data.torch_loader import length_of
from .._distributed.job import warn
from .._optim.torch_adapter import Adapter
from .._optim.updates import Update
from .._parallel.metrics import Metrics
from .._parallel.modes import Modes
from .._parallel.wrapper import DataParallel
from .first_settings import first_settings
from .hooks import LoopHook
from .plan import IdentityParts, RunOptions, RunPlan, Workflow, stored_choices
from .schedulers import doubt_length


class PreparedRun:
    def __init__(self, net: DataParallel, options: RunOptions) -> None:
        self._net, self._options, self._replica = net, options, net._replica
        self._job, self._modes = net._job, Modes(net._steps.variables.module)
        self._updates: list[Update] = []
        self._hooks: list[LoopHook] = []
        self._schedulers: list[Any] = []
        self._metrics = Metrics(())
        self._workflow, self._start_after = Workflow(), 0
        self._may_swap_weights = True
        """True if the script may give a validation other weights than it trains."""

    def _open(self, train: DataLoader, val: dict[str, DataLoader], has_open_epochs: bool) -> None:
        """Opens the loaders, and works out the run's length. Every rank must call it."""
        net, options = self._net, self._options
        for built_for in {own._shards for own in [train, *val.values()]} - {None, net.shards}:
            raise ValueError(
                f"a loader was built for {count(built_for or 0, 'shard')},"
                f" and the model has {net.shards}\n"
                "hint: give build_dataloader and the model the same shards"
            )
        self._stored = stored_choices(self._job, options.work_dir)
        self._take_stored_seed()
        consumer = dataclasses.replace(
            net._consumer(),
            saves=bool(options.work_dir),
            allows_new_data=options.allow_new_data,
            takes_digests=options.fingerprints,
        )
        self._train_loader = train._for(
            True, consumer, net._script_seed or 0, is_run=True, lists=self._stored.shuffles_a_list
        )
        consumer = dataclasses.replace(consumer, in_order=bool(self._metrics))
        self._val_loaders = {
            name: own._for(False, consumer, is_run=True) for name, own in val.items()
        }
        source = self._train_loader._opened
        if train._is_per_shard and net.shards > 1 and train.sampler is None and self._job.rank == 0:
            logger.info(
                "as under DDP, each of the %d shards takes a batch of torch's loader", net.shards
            )
        self._has_open_epochs = has_open_epochs or not source.has_fixed_length
        steps = options.max_iters or 0
        if self._has_open_epochs:
            self._progress = _native.Progress.with_open_epochs(
                self._job.rank, source.length, options.max_epochs, steps
            )
        else:
            steps = steps or check.whole(
                "max_epochs", (options.max_epochs or 0) * (source.length or 0)
            )
            self._progress = _native.Progress(self._job.rank, source.length or 0, steps)
        self._train = Feed(source, "training data", None if self._has_open_epochs else steps)
        self._val = {
            name: Feed(own._opened, f"validation data {name}".strip())
            for name, own in self._val_loaders.items()
        }

    def _follow_torchs_loader(self, given: object, stack: ExitStack) -> None:
        """Its `len` counts one process's batches, where a script of DDP means an epoch's steps."""
        steps = self._train.source.length
        if not steps or not isinstance(given, TorchLoader) or (own := length_of(given)) == steps:
            return
        usual = TorchLoader.__len__
        lengths = {"__len__": lambda loader: steps if loader is given else usual(loader)}
        stack.enter_context(patched(TorchLoader, lengths))
        for settings in self._schedulers if own and self._options.max_epochs else []:
            doubt_length(settings.scheduler, own or 0, steps, self._options.max_epochs or 0)

    def _take_stored_seed(self) -> None:
        net, stored = self._net, self._stored.seed
        if net._script_seed is not None and stored is not None and stored != net._script_seed:
            warn(
                f"the run in {self._options.work_dir} keeps its seed {stored}, although the"
                f" script's is now {net._script_seed}\nhint: another seed needs another folder"
            )
            net._script_seed = stored
            self._replica.control.reseed(stored)

    def _plan(self, stack: ExitStack) -> RunPlan:
        net, options = self._net, self._options
        device, layout = self._replica.device, self._replica.parameters
        frozen = zip(layout.names, layout.tensors, strict=True)

        def as_first(owner: object, given: object, current: Callable[[], object]) -> str:
            settings = first_settings(
                owner, options.work_dir, json.dumps(given), lambda: json.dumps(current())
            )
            return stack.enter_context(settings)

        identity = IdentityParts(
            settings=options.settings,
            frozen_parameters=sum(
                not parameter.requires_grad and name not in net._steps.variables.unlisted
                for name, parameter in frozen
            ),
            device=None if device.is_cpu else device.model(),
            updates=[
                as_first(_owner_of(own), own.settings(), own.current_settings)
                for own in self._updates
            ],
            hooks=[hook.settings for hook in self._hooks if hook.settings],
            torch_schedulers=[
                as_first(own.scheduler, own._settings(), own._current_settings)
                for own in self._schedulers
            ],
        )
        return RunPlan(
            train=self._train.source.settings(),
            val={name: feed.source.settings() for name, feed in self._val.items()},
            workflow=self._workflow.stages,
            workflow_counts_epochs=self._workflow.counts_epochs,
            saves_before_validation=self._may_swap_weights,
            start_after=self._start_after,
            meta=check.as_json("meta", options.meta),
            options=options,
            identity=identity,
        )


def _owner_of(update: Update) -> object:
    optimizer = update.optimizer
    return (
        next(iter(optimizer.optimizers.values())) if isinstance(optimizer, Adapter) else optimizer
    )
