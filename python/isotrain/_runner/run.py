"""A run for a loop of the script's own."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch

from .._base import checks as check
from .._base.context import follow_torch
from .._base.errors import Error
from .._base.patching import patched
from .._data.batches import ShardedBatch
from .._data.feed import Feed
from .._data.torch_loader import AnyLoader, as_loader
from .._distributed.job import is_the_job, warn
from .._distributed.link import has_torch_group
from .._optim.builtin import Optimizer
from .._optim.split_torch import parameters_of
from .._optim.torch_adapter import Adapter
from .._optim.updates import Update, resolve
from .._parallel.evaluation import validation_sets
from .._parallel.metrics import Metrics, MetricsGiven
from .._parallel.settings import Phase
from .._parallel.wrapper import DataParallel
from .._state.cells import checksum
from .._state.reach import helpers_of
from .base import BaseRun
from .kept import Containers, KeptObjects, kept_parts
from .loop_variables import LoopVariables
from .plan import checked_options
from .schedulers import SchedulerSettings

if TYPE_CHECKING:
    from typing_extensions import Self


class Run(BaseRun):
    """Gives a loop of your own its batches, and between them logs, saves, resumes and stops.

    Use it in a `with` block. With a `work_dir`, running the script again resumes the loop, also
    within an epoch. Leaving the loop early ends the run for good.

    Args:
        model: The wrapped model, whose `train_step` the loop calls.
        loader: The training loader, isotrain's or torch's.
        max_epochs: The length of the run in epochs. Give either this or `max_iters`.
        max_iters: The length of the run in training steps, which is to say in batches.
        work_dir: The folder for checkpoints, logs and weights. Give it on every rank; rank 0
            writes it. Without one, nothing is saved.
        state: What checkpoints keep beside the model, by name: optimizers, schedulers, any other
            object with `state_dict` and `load_state_dict`, and tensors, dicts, lists and
            generators, which are refilled in place.
        keep_best: The validation value whose best weights are kept, or `(name, "min")` or
            `(name, "max")`. Only a usual name, such as `loss` or `accuracy`, needs no direction.
        checkpoint_every: Steps between checkpoints. By default, one follows each epoch.
        keep_last: How many of the newest checkpoints stay, beside the best.
        time_limit: Seconds after which the run saves, and raises `Interrupted`.
        log_every: Steps that a line of the log covers.
        progress: Whether progress is shown.
        allow_reshard: Resume although the number of shards has changed. The weights will differ
            from an uninterrupted run's.
        allow_new_data: Resume although the data has changed.
        allow_new_model: Resume although the model's layers have changed.
        fingerprints: Whether each step records digests, by which the run can be verified.
        audit_every: Once in so many steps, a shard is computed again to find a faulty machine.
        split_optimizer: Each rank updates a share of the parameters, and keeps only their
            optimizer state, as in ZeRO-1. The result is the same.
        meta: JSON values to store in every checkpoint. `CLASSES` there names the classes.
        settings: JSON values that decide the result. A resume is refused if one has changed.

    Examples:
        >>> def step(model, batch):
        ...     return model(batch).square().mean()
        >>> model = torch.nn.Linear(2, 1)
        >>> loader = isotrain.DataLoader(list(torch.ones(2, 2)), batch_size=2)
        >>> net = isotrain.DataParallel(model, shards=2, step=step)
        >>> sgd = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> with isotrain.Run(net, loader, max_epochs=2, state={"sgd": sgd}) as run:
        ...     for epoch in run.epochs():
        ...         for batch in run.batches():
        ...             outputs = net.train_step(batch)
        ...             sgd.step()
        ...             sgd.zero_grad()
        ...         print(epoch, list(run.validate(loader)))
        0 ['loss']
        1 ['loss']
    """

    def __init__(
        self,
        model: DataParallel,
        loader: AnyLoader,
        *,
        max_epochs: int | None = None,
        max_iters: int | None = None,
        work_dir: str | os.PathLike[str] | None = None,
        state: Mapping[str, Any] | None = None,
        keep_best: str | tuple[str, str] | None = None,
        checkpoint_every: int | None = None,
        keep_last: int = 2,
        time_limit: float | None = None,
        log_every: int = 50,
        progress: bool = True,
        allow_reshard: bool = False,
        allow_new_data: bool = False,
        allow_new_model: bool = False,
        fingerprints: bool = True,
        audit_every: int | None = None,
        split_optimizer: bool = False,
        meta: Mapping[str, Any] | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        options = checked_options(locals())
        net = check.instance("model", model, DataParallel, "an isotrain.DataParallel")
        super().__init__(net, options)
        self._loader = as_loader("loader", loader, training=True)
        self._others: dict[str, Any] = {}
        for key, value in check.mapping("state", state).items():
            for name, part in kept_parts(check.instance("each key of state", key, str), value):
                self._keep(name, part)
        self._containers = Containers(state)
        self._given_loader, self._has_doubted_best = loader, False
        self._position = 0, 0, 0
        self._warned: set[int] = set()
        self._has_epoch_loop = False
        self._final: list[int] | None = None
        """The checksums of the last step's weights, while those have not been validated."""

    def _keep(self, name: str, value: Any) -> None:
        module = self._net._steps.variables.module
        if isinstance(value, Optimizer):
            value._bind(self._net)
            self._updates.append(Update(Phase(name), value, value))
        elif isinstance(value, torch.optim.Optimizer):
            resolve(value, module)
            self._updates.append(
                Update(Phase(name), value, Adapter({name: value}, module, steps=False))
            )
        elif not any(value is own for own in (module, self._net, self._net.module)):
            self._others[name] = value
            if hasattr(value, "optimizer") and hasattr(value, "state_dict"):
                self._schedulers.append(SchedulerSettings(value, "loop"))

    def __enter__(self) -> "Self":
        is_saved = self._options.work_dir and self._job.rank == 0
        self._variables = LoopVariables(sys._getframe(1) if is_saved else None)
        return super().__enter__()

    @property
    def epoch(self) -> int:
        """The current epoch, from 0."""
        return self._position[0]

    @property
    def inner_iter(self) -> int:
        """The current batch's number within its epoch, from 0."""
        return self._position[1]

    @property
    def iter(self) -> int:
        """The current batch's number within the run, from 0. Outside a batch, the finished ones."""
        return self._position[2]

    @property
    def best(self) -> tuple[int, float] | None:
        """The step and the score of the best validation, with `keep_best`."""
        return self._progress.best()

    @property
    def work_dir(self) -> str | None:
        """The folder for the loop's own files. Under `--check` and `--verify` it is temporary."""
        return self._options.work_dir

    @property
    def fingerprint(self) -> str | None:
        """A hash that chains the finished steps' fingerprints. Equal runs have the same."""
        return self._progress.fingerprint()

    def stop(self) -> None:
        """On any rank, ends training for good after this batch."""
        self._progress.stop()

    def validate(
        self, loader: AnyLoader | Mapping[str, AnyLoader], *, metrics: MetricsGiven = ()
    ) -> dict[str, float]:
        """Evaluates as `DataParallel.evaluate` does, logs the values, and keeps the best weights.

        Every rank calls it, within the `with` block.

        Args:
            loader: A validation loader, or a dict of them by name. The values of a dict's loaders
                are called `NAME/VALUE`.
            metrics: Functions from all the steps' `outputs` to a dict of numbers, or objects of
                torchmetrics. In a dict of metrics, the keys name the values.

        Returns:
            The mean loss, the means of `log_vars`, and the metrics, by name.
        """
        net = self._net
        if not net._is_in_run:
            raise Error("validate is for within the run's `with` block")
        if self._checkpoint:
            # The script is on its way to where it was, and has logged this one before.
            return net.evaluate(loader, metrics=metrics)
        if self._has_left and not self._control.on_all_ranks(self._final == self._checksums()):
            # A test, which must change neither the last checkpoint nor the best weights.
            return net.evaluate(loader, metrics=metrics)
        if net._phases:
            self._end_step()
        self._doubt_best()
        scoring = Metrics(metrics)
        feeds, consumer = {}, net._consumer(in_order=bool(scoring))
        with ExitStack() as stack:
            for name, own in validation_sets("loader", loader).items():
                source = own._for(False, consumer)._opened
                feeds[name] = Feed(source, f"validation data {name}".strip())
                self._job.agree("loaders", {feeds[name].name: source.describe()})
                source.compare_ranks(feeds[name].name)
                stack.enter_context(source.reading(is_watched=True))
            with net._evaluating():
                self._validate(feeds, scoring, may_abandon=False)
        if self._has_left:
            self._final = None
            self._advance()
            self._control.wait_for_writer()
        summary = self._progress.validation()
        return dict(summary.values()) if summary else {}

    def _doubt_best(self) -> None:
        if not self._options.keep_best or self._has_doubted_best:
            return
        self._has_doubted_best, steps = True, self._net._steps
        trained, validated = (
            set(map(id, helpers_of(steps.callee(trains).function, "").values()))
            for trains in (True, False)
        )
        for name, own in self._others.items():
            if isinstance(own, torch.nn.Module) and id(own) in validated - trained:
                warn(
                    f"the validation step uses `{name}`, but the best file gets the model's own"
                    " weights\nhint: load those to be scored into the model around validate"
                )

    def _checksums(self) -> list[int]:
        return list(map(checksum, self._net._steps.variables.weights().values()))

    def _prepare(self, stack: ExitStack) -> None:
        self._open(self._loader, {}, has_open_epochs=True)
        saves = bool(self._options.work_dir) and self._job.rank == 0
        self._kept = KeptObjects(self._others, self._containers, self._variables, saves)
        self._hooks = [self._kept]
        for update in self._updates:
            if isinstance(update.optimizer, Adapter):
                update.optimizer.move_state()
                for optimizer in update.optimizer.optimizers.values():
                    # The loop may set a rate at any point before the update.
                    stack.enter_context(
                        optimizer.register_step_post_hook(lambda *_: self._note_rates())
                    )
        stack.callback(setattr, self._variables, "outermost", None)
        self._follow_torchs_loader(self._given_loader, stack)
        if has_torch_group() and is_the_job(self._replica.group):
            # A rank that validates or saves alone would wait for ever for those in a barrier.
            stack.enter_context(self._replica.turns.torch_world.watching(False))
        stack.enter_context(patched(self._net._accumulation, {"is_in_run": True}))

    def _obstacle_to_going_on(self) -> str | None:
        return "the loop is the script's own"

    def _start(self) -> None:
        self._read_checkpoint()
        self._call("before_run")
        self._note_position()
        self._kept.is_within_epoch = not self._progress.is_between_epochs()
        if self._checkpoint and self._checkpoints:
            self._checkpoints.model.load_weights(keeps=True)

    def _catch_up(self) -> None:
        """Loads the checkpoint where the loop was, so that what it has just repeated is undone."""
        if self._checkpoint:
            self._load()
            if not self._progress.is_over():
                inner_iter = self._progress.data_position()[1]
                self._variables.compare(self._kept.saved_variables, inner_iter)
            if self._kept.has_cut_epoch_short and not self._progress.is_over():
                self._kept.has_cut_epoch_short = False
                warn(
                    "the run had ended within this epoch, so the loop's code after the batches will"
                    " run twice for it, and the weights may differ from an unbroken run's"
                )
            with self._net._stepping():
                self._finish_loading([Phase("train")])

    def _advance(self) -> bool:
        if self._checkpoint and self._kept.is_within_epoch and not self._progress.is_over():
            return True
        self._catch_up()
        return super()._advance()

    def batches(self) -> Iterator[ShardedBatch]:
        """Yields what is left of the epoch's batches, or outside `epochs` of the whole run's.

        Give each to `DataParallel.train_step`. Between two of them, the run logs, saves, and stops
        if a signal has asked it to.

        Raises:
            Interrupted: A signal or the time limit has ended the run, which has been saved.
        """
        caller = sys._getframe(1)
        if caller.f_globals is not vars(sys.modules[BaseRun.__module__]):
            self._has_epoch_loop = self._is_in_epoch
        return super().batches()

    def _note_position(self) -> None:
        self._position = (*self._progress.data_position(), self._replica.control.step)

    def _begin_epoch(self) -> None:
        # What the loop draws before an epoch's batches is the same when a resume repeats that code.
        control, step = self._replica.control, self._replica.control.step
        control.go_to(step - self._progress.data_position()[1], 0)
        super()._begin_epoch()
        control.go_to(step, 0)
        follow_torch(again=True)
        self._note_position()

    def _begin_step(self) -> ShardedBatch | None:
        self._catch_up()
        self._note_position()
        self._variables.before_step()
        batch = super()._begin_step()
        follow_torch()
        return batch

    def _end_step(self) -> None:
        if self._net._phases is not None:
            if not any(isinstance(update.optimizer, Adapter) for update in self._updates):
                self._note_rates()
            self._name_what_is_not_kept()
            self._variables.after_step()
        super()._end_step()
        follow_torch()

    def _name_what_is_not_kept(self) -> None:
        net, kept = self._net, [update.given for update in self._updates]
        if self._variables.outermost and (net.iter + 1).bit_count() == 1:
            modules = [own for own in self._others.values() if isinstance(own, torch.nn.Module)]
            saved = {id(own) for module in [net, *modules] for own in module.parameters()}
            self._variables.name_unsaved_modules(lambda own: id(own) in saved)
        for optimizer in net._accumulation.stepped.values() if self._options.work_dir else []:
            if id(optimizer) in self._warned:
                continue
            self._warned.add(id(optimizer))
            is_models = not set(map(id, parameters_of(optimizer))).isdisjoint(
                map(id, net.parameters())
            )
            is_scheduled = any("initial_lr" in group for group in optimizer.param_groups)
            has_scheduler = any(own.scheduler.optimizer is optimizer for own in self._schedulers)
            name = type(optimizer).__name__
            if is_models and not any(optimizer is own for own in kept):
                warn(f"the {name} is not in the run's `state`, so a resume would start it anew")
            elif is_models and is_scheduled and not has_scheduler:
                warn(
                    f"the scheduler of the {name} is not in the run's `state`, so a resume would"
                    f" start it anew"
                )

    def _end_epoch(self) -> None:
        self._catch_up()
        super()._end_epoch()
        self._kept.has_cut_epoch_short = (
            self._has_epoch_loop and not self._progress.is_between_epochs()
        )

    def _leave(self) -> None:
        self._note_position()
        super()._leave()
        self._final = None if self._progress.is_validated() else self._checksums()
