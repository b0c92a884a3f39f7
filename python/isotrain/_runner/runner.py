"""The runner."""

import inspect
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from .. import _native
from .._base import checks as check
from .._base.context import keeping_generators
from .._base.errors import Error, logger
from .._base.upstream import base_named
from .._data.torch_loader import AnyLoader, original_of
from .._distributed.group import settled
from .._distributed.job import job
from .._optim import optim_wrapper
from .._optim.builtin import Optimizer
from .._optim.torch_adapter import Adapter
from .._optim.updates import Update, plan_updates, resolve
from .._parallel.metrics import Metrics, MetricsGiven
from .._parallel.steps import Steps
from .._parallel.wrapper import DataParallel, check_module
from .._weights import load_checkpoint
from .builtin_hooks import BuiltInHook, Ema, RunParts, Scheduler
from .hook_adapter import HookAdapter, check_hook, priority_of
from .hooks import LoopHook, Priority
from .loop import Loop
from .lr_config import scheduler_of
from .mmcv_checkpoint import MmcvCheckpoint
from .plan import checked_options
from .schedulers import TorchScheduler, as_hooks, refuse_two_schedules
from .state import FirstHook, Position, RunState
from .upstream_hooks import (
    KeepingTheHub,
    RunnerView,
    UpstreamHookAdapter,
    check_mmengines,
    is_mmengines,
    warn_of_unused_init_cfg,
)
from .workflow import read_workflow

MMCV_ARGUMENTS = {"batch_processor": "step", "grad_clip": "clip_norm", "save_best": "keep_best"}


@dataclass(frozen=True, kw_only=True)
class Finished:
    """The result of `Runner.run`, for a run that reached its end or that a hook stopped.

    Args:
        validation: The values of the last validation, or `None` if there was none.
        best_step: With `keep_best`, the step of the best validation.
        best_score: With `keep_best`, the watched value in that validation.
        fingerprint: A hash that chains all steps' fingerprints. Equal runs have the same.
    """

    validation: dict[str, float] | None
    best_step: int | None
    best_score: float | None
    fingerprint: str | None = None


class Runner(RunState):
    """Trains a model on all ranks, validates, logs, saves, and calls hooks.

    With a `work_dir`, running the same script again resumes it, on any number of ranks up to
    `shards`, to the weights of an uninterrupted run.

    A step gets one shard's batch, and the runner runs the backward pass. The step returns the
    mean loss, or a dict of `loss` and, if you like, `log_vars`, `num_samples` and `outputs`.

    Args:
        model: An `nn.Module`, or a `DataParallel`, which then has the shards and the steps.
        optimizer: One of `torch.optim` that needs no closure, one of isotrain's, mmcv's config
            dict, a dict of these by name, or mmengine's `OptimWrapper`.
        max_epochs: The length of the run in epochs. Give either this or `max_iters`.
        max_iters: The length of the run in training steps, which is to say in batches.
        work_dir: The folder for checkpoints, logs and weights. Give it on every rank; rank 0
            writes it. Without one, nothing is saved.
        shards: The logical replicas that share a batch, as GPUs do under DDP. By default they
            are the processes that the first command asks for, and stay with the run.
        step: The training step, a function of the model and a batch. By default it is the
            model's `train_step` method.
        val_step: The validation step, for a model without that method. By default, `step`.
        scheduler: A `Scheduler`; or for a torch optimizer, one of torch, transformers, timm or
            mmengine, or a `TorchScheduler`. Several go in a list or a dict.
        lr_config: mmcv's config dict for the learning rate, in place of `scheduler`.
        clip_norm: The limit on the gradient's global norm.
        clip_value: The limit on each element of the gradient.
        manual_optimization: The step runs the backward pass and its torch optimizers itself.
        hooks: `Hook`s, the built-in ones such as `Ema`, or those of mmcv or mmengine.
        metrics: Functions from a validation's `outputs` to a dict of numbers, or objects of
            torchmetrics. In a dict of metrics, the keys name the values.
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
        **parallel: Keywords of `DataParallel`, such as `device`, `precision` and `seed`.

    Attributes:
        model: The model, as it was given.
        model_name: The name of the model's class.
        optimizer: The optimizer, or a dict of several by name.
        max_epochs: The run's epochs. With `max_iters`, `run` works them out if it can.
        max_iters: The run's steps. With `max_epochs`, `run` works them out if it can.
        work_dir: The run's folder, or `None`.
        meta: The values for every checkpoint, which count as they are when `run` is called.
        logger: The `logging.Logger` named `isotrain`.

    Examples:
        >>> def step(model, batch):
        ...     inputs, targets = batch
        ...     return torch.nn.functional.mse_loss(model(inputs), targets)
        >>> model = torch.nn.Linear(2, 1)
        >>> sgd = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> data = torch.utils.data.TensorDataset(torch.ones(8, 2), torch.zeros(8, 1))
        >>> loader = isotrain.DataLoader(data, batch_size=4)
        >>> runner = isotrain.Runner(model, sgd, step=step, max_epochs=1, shards=2)
        >>> finished = runner.run([loader, loader])  # for training, and for validation
        >>> runner.iter, list(finished.validation)
        (2, ['loss'])
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        *,
        max_epochs: int | None = None,
        max_iters: int | None = None,
        work_dir: str | os.PathLike[str] | None = None,
        shards: int | None = None,
        step: Callable[..., Any] | None = None,
        val_step: Callable[..., Any] | None = None,
        scheduler: Any = None,
        lr_config: Mapping[str, Any] | None = None,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        manual_optimization: bool = False,
        hooks: Iterable[Any] = (),
        metrics: MetricsGiven = (),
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
        **parallel: Any,
    ) -> None:
        super().__init__()
        self._options = options = checked_options(locals())
        self.max_epochs, self.max_iters = options.max_epochs, options.max_iters
        self._counts_epochs = max_iters is None
        self.work_dir, self.meta, self.logger = options.work_dir, options.meta, logger

        self._wrapping: dict[str, Any] = parallel | {
            "step": step,
            "val_step": val_step,
            "shards": check.optional(check.whole, "shards", shards),
        }
        for key in parallel.keys() - inspect.signature(DataParallel).parameters.keys():
            hint = f": use {MMCV_ARGUMENTS[key]}" if key in MMCV_ARGUMENTS else ""
            raise TypeError(f"Runner has no argument {key!r}{hint}")
        self.model, self._net = model, None
        if isinstance(model, DataParallel):
            for key in (key for key, value in self._wrapping.items() if value is not None):
                raise ValueError(
                    f"{key} is for the DataParallel to take, since the model is wrapped"
                )
            self._net, steps = model, model._steps
        else:
            steps = Steps(check_module("model", model), step, val_step)
        # The first may be compiled.
        self._stepped, self._module = steps.module, steps.variables.module
        self.model_name = type(self._module).__name__

        self._optim_wrapper = wrapper = optim_wrapper.built_wrapper(optimizer, self._module)
        given = optim_wrapper.optimizers_in(wrapper) if wrapper else optimizer
        self.optimizer = resolve(given, self._module)
        self._is_manual = bool(manual_optimization)
        if wrapper and not self._is_manual:
            clipping = optim_wrapper.clipping_of(wrapper)
            clip_norm = clip_norm or clipping.get("clip_norm")
            clip_value = clip_value or clipping.get("clip_value")
        if self._is_manual and (clip_norm or clip_value):
            raise ValueError("clip_norm and clip_value are not for manual_optimization")
        has_phases = "phase" in steps.callee(trains=True).names
        self._updates = plan_updates(self.optimizer, self._module, has_phases, self._is_manual)
        # For each phase and setting that the last run changed, its value before and after.
        self._scheduled: list[tuple[Update, str, float, float]] = []
        self._is_running = False
        self._continues: MmcvCheckpoint | None = None
        self._hooks: list[tuple[Any, int]] = []
        if scheduler is not None and lr_config is not None:
            raise ValueError("give either scheduler or lr_config")
        self._lr_config = check.optional(check.mapping, "lr_config", lr_config)
        for hook in [*as_hooks(scheduler, self._counts_epochs), *check.items("hooks", hooks)]:
            self.register_hook(hook)

        for update in self._updates:
            update.clip_norm = (
                None if clip_norm is None else check.number("clip_norm", clip_norm, True)
            )
            update.clip_value = (
                None if clip_value is None else check.number("clip_value", clip_value, True)
            )
        self._metrics = Metrics(metrics)

    @property
    def _job(self) -> _native.Job:
        if self._net:
            return self._net._job
        return job() if self._wrapping.get("distributed", True) else _native.Job.single()

    @property
    def rank(self) -> int:
        """This process's number among those that train the model."""
        return self._job.rank

    @property
    def world_size(self) -> int:
        """How many processes train the model."""
        return self._job.world_size

    @property
    def optim_wrapper(self) -> Any:
        """mmengine's wrapper around the optimizer, for its models and hooks."""
        self._optim_wrapper = self._optim_wrapper or optim_wrapper.around(self.optimizer)
        return self._optim_wrapper

    @property
    def hooks(self) -> list[Any]:
        """The registered hooks, in order of priority, which is that in which they are called."""
        return [hook for hook, _ in sorted(self._hooks, key=lambda entry: entry[1])]

    def current_lr(self) -> list[float] | dict[str, list[float]]:
        """Returns each parameter group's learning rate, in a dict if optimizers have names."""

        def rates(optimizer: Any) -> list[float]:
            groups = getattr(optimizer, "param_groups", None)
            return [float(group["lr"]) for group in groups] if groups else [optimizer.lr]

        if isinstance(self.optimizer, dict):
            return {name: rates(optimizer) for name, optimizer in self.optimizer.items()}
        return rates(self.optimizer)

    def register_hook(self, hook: Any, priority: int | str | None = None) -> None:
        """Adds a hook, before `run` is called.

        Args:
            hook: A `Hook`, a built-in hook, or one of mmcv or mmengine.
            priority: A `Priority`, its name or a number, in place of the hook's own. Equal
                priorities keep their order. A built-in hook's cannot be set.
        """
        if self._is_running:
            raise Error("a hook must be registered before run is called")
        if isinstance(hook, TorchScheduler):
            own = self.optimizer.values() if isinstance(self.optimizer, dict) else [self.optimizer]
            scheduled = getattr(hook.scheduler, "optimizer", None)
            if base_named(scheduled, "mmengine", "OptimWrapper"):
                scheduled = optim_wrapper.optimizers_in(scheduled)
            if scheduled is not None and not any(optimizer is scheduled for optimizer in own):
                raise ValueError("scheduler is for another optimizer than the runner's")
        if is_mmengines(hook):
            check_mmengines(hook, self._is_manual)
        elif not isinstance(hook, BuiltInHook):
            check_hook(hook)
        elif priority is not None:
            raise ValueError(f"priority cannot be set for the built-in {type(hook).__name__}")
        usual = getattr(hook, "priority", Priority.NORMAL)
        self._hooks.append((hook, priority_of(usual if priority is None else priority)))

    def load_checkpoint(self, filename: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
        """Loads weights to start from, as `isotrain.load_checkpoint` does.

        Args:
            filename: A PyTorch or safetensors file, a run's folder, or `hf:owner/name`.
            **options: Keywords of `isotrain.load_checkpoint`, such as `strict`.

        Returns:
            A dict of `state_dict`, `meta`, `classes` and `report`.
        """
        return load_checkpoint(self._module, filename, **options)

    def resume(
        self,
        checkpoint: str | os.PathLike[str],
        resume_optimizer: bool = True,
        *,
        holds_average: bool | None = None,
    ) -> None:
        """Has the run go on from a checkpoint of mmcv or mmengine.

        It takes the weights, the optimizer, the epoch or iter, mmengine's schedulers, and a moving
        average. Leave the call in the script. Once `work_dir` has a checkpoint, that one counts.
        isotrain's own runs resume without this call.

        Args:
            checkpoint: The path of the file.
            resume_optimizer: Whether the optimizer's state is loaded too.
            holds_average: Pass `True` if mmcv's `EMAHook` ran before the `CheckpointHook`, as it
                does with a priority above NORMAL. It swaps the weights with its `ema_` buffers as
                an epoch ends, so the file's weights are then the average.
        """
        path = check.path("checkpoint", checkpoint)
        saved = MmcvCheckpoint(path, self._module, resume_optimizer, holds_average)
        saved.check_fits([hook for hook in self.hooks if isinstance(hook, TorchScheduler)])
        self._continues = saved

    def run(
        self,
        data_loaders: AnyLoader | Sequence[AnyLoader | Mapping[str, AnyLoader]],
        workflow: Sequence[tuple[str, int]] | None = None,
        **keywords: Any,
    ) -> Finished:
        """Trains to the end, from the checkpoint in `work_dir` if there is one.

        Args:
            data_loaders: A loader, isotrain's or torch's, or a list of one for training and one
                for validation. A dict in place of the latter has several validation sets.
            workflow: Stages such as `[("train", 2), ("val", 1)]`, with a loader for each. It
                counts epochs, or steps with `max_iters`.
            **keywords: Passed to each step.

        Returns:
            The last validation's values, the best step and score, and the run's fingerprint.

        Raises:
            Interrupted: A signal or the time limit has ended the run, which has been saved.
            NonFiniteError: A loss or a gradient is NaN or infinite.
            Error: The ranks disagree, or the run in `work_dir` cannot be resumed.
        """
        for key in keywords.keys() & {"max_epochs", "max_iters"}:
            raise TypeError(f"{key} is an argument of Runner, not of run")
        train, val, stages = read_workflow(data_loaders, workflow, self._counts_epochs)
        self._check_hooks(validates=bool(val))
        if _native.Trial.current():
            self.work_dir = _native.work_dir_for(self.work_dir)
        options = replace(
            self._options,
            max_epochs=self.max_epochs if self._counts_epochs else None,
            max_iters=None if self._counts_epochs else self.max_iters,
            work_dir=self.work_dir,
            meta=self.meta,
            has_metrics=bool(self._metrics),
        )

        def prepare(loop: Loop, stack: ExitStack) -> None:
            loop._workflow, loop._metrics, loop._updates = stages, self._metrics, self._updates
            self._serve(loop._net, keywords, bool(val), stack)
            loop._open(train, val, has_open_epochs=False)
            self._prepare(loop, stack)
            loop._follow_torchs_loader(original_of(train), stack)

        self._is_running = True
        try:
            with keeping_generators():
                self._net = self._net or self._wrap(train._shards)
                Loop(self._net, options, prepare).train()
        finally:
            self._is_running = False
        validation = self._progress.validation()
        step, score = self._progress.best() or (None, None)
        last = dict(validation.values()) if validation else None
        head = self._progress.fingerprint()
        return Finished(validation=last, best_step=step, best_score=score, fingerprint=head)

    def predict(self, loader: AnyLoader, step: Callable[..., Any] | None = None) -> list[Any]:
        """Returns each sample's output, in order and on the CPU, as `DataParallel.predict` does.

        Args:
            loader: isotrain's or torch's.
            step: A function of the module and a batch. By default it is the module's
                `predict_step`, or else the `outputs` of the validation step. Its tensors, arrays
                and lists have a row or an item for each sample, within any dicts and tuples.
        """
        with keeping_generators():
            self._net = self._net or self._wrap(None)
            return self._net.predict(loader, step)

    def _serve(
        self, net: DataParallel, keywords: dict[str, Any], validates: bool, stack: ExitStack
    ) -> None:
        """Gives the steps their optimizers and keywords, for the length of the run."""
        steps = net._steps
        if validates:
            steps.callee(trains=False)
        if self._is_manual:
            _check_manual_optimization(net)
        given = {update.phase.name: update.given for update in self._updates}
        if self._is_manual and steps.is_mmengines:
            given = dict.fromkeys(given, self.optim_wrapper)
            hub = getattr(self.optim_wrapper, "message_hub", self)
            net._replica.turns.states.leave_alone({"message_hub": hub})
        steps.serve({"val": self.optimizer} | given, keywords, self._is_manual)
        stack.callback(steps.serve, {}, {}, False)

    def _prepare(self, loop: Loop, stack: ExitStack) -> None:
        net, modes, per_epoch = loop._net, loop._modes, loop._train.source.length
        self._loop, self._progress = loop, loop._progress
        self._has_open_epochs = loop._has_open_epochs
        self._position, self._point = Position(), "before_run"
        if self._counts_epochs:
            self.max_iters = (self.max_epochs or 0) * per_epoch if per_epoch else None
        else:
            self.max_epochs = -(-(self.max_iters or 0) // per_epoch) if per_epoch else None
        if self._continues:
            if self._has_open_epochs:
                raise ValueError("a checkpoint of mmcv has no position in a stream or a sampler")
            loop._start_after = self._continues.steps_done(
                self.max_iters or 0, per_epoch or 1, self._counts_epochs
            )
        self._prepare_optimizers(net)
        modes.train()
        stack.enter_context(self._undoing_the_last_schedule())
        stack.callback(modes.go_back)
        for update in self._updates:
            if isinstance(update.optimizer, Adapter):
                stack.enter_context(
                    net._replica.passes.optimizing_manually(update.optimizer.optimizers)
                    if self._is_manual
                    else update.optimizer.refusing_calls_from_steps()
                )
        loop._schedulers = [hook for hook in self.hooks if isinstance(hook, TorchScheduler)]
        stored = iter(loop._stored.schedulers_by_epoch)
        for scheduler in loop._schedulers:
            scheduler._review_clock(next(stored, None), self.max_epochs, self.max_iters)
        first = FirstHook(self, net._steps.variables, modes)
        has_mmengines = net._steps.is_mmengines or any(map(is_mmengines, self.hooks))
        view = RunnerView(self) if has_mmengines else None
        loop._hooks = [first, *self._start_hooks(net, per_epoch or 1, view)]
        if view:
            loop._hooks.insert(1, KeepingTheHub(view))
        if self._continues:
            self._continues.load_schedulers(loop._schedulers)
            has_ema_hook = any(base_named(hook, "mmengine", "EMAHook") for hook in self.hooks)
            self._continues.load_averages(loop._hooks, has_ema_hook)
        elif net._steps.is_mmengines and self.rank == 0:
            warn_of_unused_init_cfg(self._module)
        stack.enter_context(net._stepping())

    def _check_hooks(self, validates: bool) -> None:
        given = {"keep_best": self._options.keep_best, "metrics": self._metrics}
        watching = [name for name, value in given.items() if value]
        watching += [
            type(hook).__name__ for hook in self.hooks if getattr(hook, "_needs_validation", False)
        ]
        if watching and not validates:
            raise ValueError(f"{watching[0]} needs a loader for validation")
        averages = [hook for hook in self.hooks if isinstance(hook, Ema)]
        if not all(hook._needs_validation or self.work_dir for hook in averages):
            raise ValueError("Ema needs a work_dir, to save the average in")
        refuse_two_schedules(self.hooks, self._updates, bool(self._lr_config))

    def _wrap(self, loaders_shards: int | None) -> DataParallel:
        shards = self._wrapping["shards"] or loaders_shards
        if shards is None:
            saved = _native.shards_of_run(self.work_dir) if self.work_dir else None
            shards = settled(self._job, "shards", saved)
        options: dict[str, Any] = self._wrapping | {"shards": shards}
        return DataParallel(self._stepped, **options)

    def _prepare_optimizers(self, net: DataParallel) -> None:
        is_scheduled = bool(self._lr_config) or any(
            isinstance(hook, Scheduler) for hook in self.hooks
        )
        if self._continues and self._continues.load_optimizers(self.optimizer, net, is_scheduled):
            for update in self._updates:
                if isinstance(update.optimizer, Adapter):
                    update.optimizer.take_ratios()
        for update in self._updates:
            if isinstance(update.optimizer, Optimizer):
                update.optimizer._bind(net)
            else:
                update.optimizer.move_state()

    @contextmanager
    def _undoing_the_last_schedule(self) -> Iterator[None]:
        """A second run starts from the settings of the first, unless the caller has set others."""
        for update, name, before, after in self._scheduled:
            if update.get(name) == after:
                update.set(name, before)
        first = [
            (update, name, update.get(name))
            for update in self._updates
            for name in ["lr", "momentum"]
        ]
        try:
            yield
        finally:
            self._scheduled = [
                (update, name, before, update.get(name)) for update, name, before in first
            ]

    def _start_hooks(
        self, net: DataParallel, steps_per_epoch: int, view: RunnerView | None
    ) -> list[LoopHook]:
        run = RunParts(
            progress=self._progress,
            updates=self._updates,
            replica=net._replica,
            work_dir=self.work_dir,
        )
        hooks = [
            scheduler_of(
                self._lr_config,
                update.get("lr"),
                steps_per_epoch,
                self._counts_epochs,
                update.phase.name,
            )._start(run)
            for update in self._updates
            if self._lr_config is not None
        ]
        seen: Counter[str] = Counter()
        for hook, priority in self._hooks:
            seen[name := type(hook).__name__.lower()] += 1
            if isinstance(hook, BuiltInHook):
                hooks.append(hook._start(run))
            elif is_mmengines(hook) or base_named(hook, "mmcv", "Hook"):
                hooks.append(UpstreamHookAdapter(hook, priority, seen[name], self, view))
            else:
                hooks.append(HookAdapter(hook, priority, seen[name], self, type(hook).__name__))
        return hooks


def _check_manual_optimization(net: DataParallel) -> None:
    settings = net._replica.settings
    if settings.precision == "fp16":
        raise ValueError("manual_optimization cannot scale the loss for fp16: use bf16")
    if settings.on_non_finite == "skip":
        raise ValueError("manual_optimization cannot skip an update that the step has made")
