"""mmengine's runner, with the engine in place of its loop, its wrapper and its samplers' ranks."""

import copy
import dataclasses
import inspect
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import mmengine.runner
from mmengine.dataset import InfiniteSampler
from mmengine.hooks import LoggerHook
from mmengine.model import convert_sync_batchnorm
from mmengine.model.efficient_conv_bn_eval import turn_on_efficient_conv_bn_eval
from mmengine.registry import LOOPS, MODEL_WRAPPERS
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop
from mmengine.runner.activation_checkpointing import turn_on_activation_checkpointing
from torch import nn

from ..._base.errors import logger
from ..._base.patching import patched
from ..._native import work_dir_for
from ..._optim.torch_adapter import Adapter
from ..._parallel.evaluation import ONLY_SET
from ..._runner.upstream_files import reading_plain_pickles
from ..folder import Wish, forget_best_files_elsewhere, replacing
from ..hook_calls import HookCalls
from ..loaders import LoaderView, ShardLoaders, built_for
from ..options import KEY, ConfigError, EngineOptions, implied_shards, pipelines_in, settings_of
from ..placement import Placement
from ..run import Training, meta_of, warning_of_lacking_parts
from . import steps, validation
from .run import MMEngineRun, schedulers_of, wrappers_of
from .steps import type_name

WATCHING_HOOKS = "logger", "checkpoint", "visualization", "timer"
LOOP_METHODS = "run", "run_epoch", "run_iter"


@MODEL_WRAPPERS.register_module(force=True)
class ShardedModel(nn.Module):
    """Stands where hooks expect DDP's wrapper. The engine trains its `module`."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def val_step(self, data: Any) -> Any:
        return self.module.val_step(data)

    def test_step(self, data: Any) -> Any:
        return self.module.test_step(data)


class _SharingItsDataset(dict[str, Any]):
    """A loader's config with a built data set, which mmengine's deep copy is to leave alone."""

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(dict(self), memo | {id(self["dataset"]): self["dataset"]})


class Runner(mmengine.runner.Runner):  # type: ignore[misc]
    """mmengine's `Runner`, whose `train` gives the same weights on any number of processes.

    It takes mmengine's arguments, and `isotrain`: a dict with `shards` and the engine's other
    options. By default that is the config's key of the same name.
    """

    # Each is a config until it has been built.
    optim_wrapper: Any
    param_schedulers: Any
    _train_loop: Any
    _val_loop: Any
    _val_evaluator: Any

    def __init__(
        self, *args: Any, isotrain: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        bound = inspect.signature(mmengine.runner.Runner).bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        given["work_dir"] = work_dir_for(given["work_dir"])
        cfg, loader = given["cfg"] or {}, given["train_dataloader"]
        filename, resumes = getattr(cfg, "filename", None), bool(given["resume"])
        self._batch_size = loader.get("batch_size") if isinstance(loader, Mapping) else None
        self._placement = Placement(
            EngineOptions.of(cfg.get(KEY) if isotrain is None else isotrain),
            given["work_dir"],
            filename,
            implied_shards(filename, given["auto_scale_lr"], self._batch_size),
            Wish(
                load_from=None if resumes else given["load_from"],
                resumes=resumes,
                resume_from=given["load_from"] if resumes else None,
            ),
        )
        # Upstream's builders change the dicts that they are given.
        self._settings = _settings(given)
        self._calls: HookCalls | None = None
        self._config_run: MMEngineRun | None = None
        with self._placement.among_shards(), ExitStack() as self._while_built:
            super().__init__(*bound.args, **bound.kwargs)

    @property
    def rank(self) -> int:
        return self._placement.running_shard

    @property
    def bare_model(self) -> Any:
        return self.model.module if isinstance(self.model, ShardedModel) else self.model

    def setup_env(self, env_cfg: Mapping[str, Any]) -> None:
        placement = self._placement
        # Upstream would start a process group, and change the number of threads.
        self._distributed = False
        tunes = env_cfg.get("cudnn_benchmark") and not placement.options.deterministic
        super().setup_env({**env_cfg, "cudnn_benchmark": tunes})
        self._distributed = placement.shards > 1
        self._timestamp = placement.record.timestamp

    def set_randomness(
        self, seed: int | None = None, diff_rank_seed: bool = False, deterministic: bool = False
    ) -> None:
        """Each shard's steps and samples have seeds of their own anyway."""
        super().set_randomness(seed or 0, False, deterministic)

    def build_visualizer(self, visualizer: Any = None) -> Any:
        built = super().build_visualizer(visualizer)
        self._while_built.enter_context(patched(built, {"add_config": lambda _: None}))
        return built

    def dump_config(self) -> None:
        """The run does it, once the folder is known to be its own."""

    def wrap_model(self, model_wrapper_cfg: Mapping[str, Any] | None, model: nn.Module) -> Any:
        name = type_name(model_wrapper_cfg, steps.USUAL_WRAPPER)
        if name not in (steps.USUAL_WRAPPER, steps.SEPARATE_WRAPPER):
            raise ConfigError(
                f"model_wrapper_cfg cannot be {name}, since isotrain takes the wrapper's place\n"
                "hint: pass --cfg-options model_wrapper_cfg=None"
            )
        model = model.to(self._placement.device)
        if self._placement.shards == 1:
            return model
        if self.cfg.get("sync_bn"):
            model = convert_sync_batchnorm(model, "torch")
        return ShardedModel(model)

    def call_hook(self, fn_name: str, **kwargs: Any) -> None:
        if self._calls:
            self._calls.call(fn_name, lambda _: kwargs)
        else:
            super().call_hook(fn_name, **kwargs)

    def save_checkpoint(self, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        """Writes upstream's file, whole or not at all. One of the engine's checkpoints follows."""
        run = self._config_run
        if run:
            run.request_checkpoint()
            if run.is_resuming:
                return
        with_optimizer = args[1] if len(args) > 1 else kwargs.get("save_optimizer", True)
        with run.gathering_optimizers() if run and with_optimizer else nullcontext():
            if self.rank == 0:
                self._write_checkpoint(out_dir, filename, *args, **kwargs)

    def _write_checkpoint(self, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        with self._placement.among_shards():
            if "://" in str(out_dir):
                super().save_checkpoint(out_dir, filename, *args, **kwargs)
                return
            with replacing(Path(out_dir, filename)) as partial:
                super().save_checkpoint(str(partial.parent), partial.name, *args, **kwargs)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        with reading_plain_pickles():
            return super().load_checkpoint(*args, **kwargs)

    def build_val_loop(self, loop: Any) -> Any:
        with self._placement.among_processes():
            return super().build_val_loop(loop)

    def build_test_loop(self, loop: Any) -> Any:
        with self._placement.among_processes():
            return super().build_test_loop(loop)

    def val(self) -> Any:
        """mmengine's own, with each process as one GPU."""
        with self._placement.among_processes():
            return super().val()

    def test(self) -> Any:
        """mmengine's own, with each process as one GPU."""
        with self._placement.among_processes():
            return super().test()

    def train(self) -> nn.Module:
        """Trains to the end, or goes on with the run that `work_dir` holds."""
        placement = self._placement
        placement.check_for_training()
        if self._train_loop is None:
            raise ConfigError("training needs train_dataloader, train_cfg and optim_wrapper")
        placement.announce(self._batch_size)
        calls = HookCalls(self, placement)
        with patched(self, {"_calls": calls}):
            with placement.among_shards():
                training = self._build_training()
                built = [copy.deepcopy(own.state_dict()) for own in schedulers_of(self)]
                self.call_hook("before_run")
                self._prepare_weights()
            MMEngineRun(training, calls, built).train()
            self.call_hook("after_run")
        model: nn.Module = self.model
        return model

    def _build_training(self) -> Training:
        """Builds the parts in upstream's order."""
        placement = self._placement
        self._check_loop(self._train_loop)
        config, precision = steps.without_amp(self.optim_wrapper, placement.device)
        train = self._shard_loaders("train_dataloader", self._train_dataloader)
        with patched(self, {"_train_dataloader": LoaderView(train, validates=False)}):
            self._train_loop = loop = self.build_train_loop(self._train_loop)
        by_epoch = isinstance(loop, EpochBasedTrainLoop)
        _check_length(train, by_epoch)

        self.optim_wrapper = self.build_optim_wrapper(config)
        self.scale_lr(self.optim_wrapper, self.auto_scale_lr)
        if self.param_schedulers is not None:
            self.param_schedulers = self.build_param_scheduler(self.param_schedulers)
        is_manual, wrappers = steps.is_manual(self), wrappers_of(self)
        if is_manual and (precision == "fp16" or placement.options.on_non_finite == "skip"):
            raise ConfigError(
                "a step that runs its own optimizers cannot have an update skipped, as float16 and"
                " on_non_finite need\nhint: set optim_wrapper.dtype='bfloat16'"
            )
        optimizers = {name: wrapper.optimizer for name, wrapper in wrappers.items()}
        intervals = [hook.interval for hook in self.hooks if isinstance(hook, LoggerHook)]
        classes = getattr(train.first.dataset, "metainfo", {}).get("classes")
        return Training(
            model=self.bare_model,
            optimizers=Adapter(optimizers, self.bare_model, steps=not is_manual),
            train=train,
            val=self._build_validation(),
            max_epochs=loop.max_epochs if by_epoch else None,
            max_iters=None if by_epoch else loop.max_iters,
            seed=self.seed,
            precision=precision,
            is_manual=is_manual,
            accumulates=not is_manual and self.optim_wrapper._accumulative_counts > 1,
            broadcasts_buffers=steps.broadcasts_buffers(self.cfg),
            settings=self._settings,
            config_text=self.cfg.pretty_text,
            meta=meta_of(classes),
            log_every=min(intervals, default=50),
        )

    def _check_loop(self, config: Any) -> None:
        if not isinstance(config, Mapping):
            raise ConfigError("train_cfg must be a dict, and not a built loop")
        kind = config.get("type", EpochBasedTrainLoop)
        kind = LOOPS.get(kind) if isinstance(kind, str) else kind
        for base in (EpochBasedTrainLoop, IterBasedTrainLoop):
            if all(getattr(kind, name, None) is getattr(base, name, None) for name in LOOP_METHODS):
                return
        raise ConfigError(
            f"train_cfg cannot be {type_name(config)}, since isotrain takes the loop's place\n"
            "hint: use EpochBasedTrainLoop or IterBasedTrainLoop, with hooks for what it adds"
        )

    def _shard_loaders(self, name: str, given: Any) -> ShardLoaders:
        samplers = ["sampler", "batch_sampler"]
        if not isinstance(given, Mapping) or not all(
            isinstance(given.get(key) or {}, Mapping) for key in samplers
        ):
            raise ConfigError(
                f"{name} and its samplers must be dicts, since each shard needs its own\n"
                "hint: the data set within it may be a built one"
            )
        build, shards = super().build_dataloader, self._placement.shards
        config = dict(given)
        if isinstance(config["dataset"], Mapping):
            config["dataset"] = mmengine.DATASETS.build(copy.deepcopy(config["dataset"]))
            if hasattr(config["dataset"], "full_init"):
                config["dataset"].full_init()
        if not len(config["dataset"]):
            raise ConfigError(f"{name}.dataset has no samples\nhint: check its paths and classes")
        if config.get("num_batch_per_epoch"):
            cut = built_for(lambda: build(_SharingItsDataset(config), self.seed), 0, shards, 0)
            config |= {"dataset": cut.dataset, "num_batch_per_epoch": None}
        return ShardLoaders(lambda: build(_SharingItsDataset(config), self.seed), shards, self.seed)

    def _build_validation(self) -> dict[str, ShardLoaders]:
        """Empty if there is no validation, or if upstream's own loop has to run it."""
        if self._val_loop is None:
            return {}
        self._val_evaluator = self.build_evaluator(self._val_evaluator)
        if not validation.is_usual(self._val_loop, self._val_dataloader, self._val_evaluator):
            if self._placement.job.rank == 0:
                logger.info(
                    "validation has a loop, a sampler or a metric of its own, so mmengine runs it,"
                    " with each process as one GPU"
                )
            self._val_loop = self.build_val_loop(self._val_loop)
            return {}
        loaders = self._shard_loaders("val_dataloader", self._val_dataloader)
        with patched(self, {"_val_dataloader": LoaderView(loaders, validates=True)}):
            self._val_loop = self.build_val_loop(self._val_loop)
        return {ONLY_SET: loaders}

    def _prepare_weights(self) -> None:
        placement, model = self._placement, self.bare_model
        if hasattr(model, "init_weights"):
            with reading_plain_pickles():
                model.init_weights()
        if modules := self.cfg.get("activation_checkpointing"):
            turn_on_activation_checkpointing(model, modules)
        if modules := self.cfg.get("efficient_conv_bn_eval"):
            turn_on_efficient_conv_bn_eval(model, modules)
        if compiling := self.cfg.get("compile"):
            model.compile(**(compiling if isinstance(compiling, Mapping) else {}))
        record = placement.record
        if placement.is_resumed:
            return
        self._resume = bool(record.resumed_from)
        if record.resumed_from:
            # Upstream would take the file's seed now, which is too late for the samplers.
            parts = ["optimizer", *(["param_schedulers"] if self.param_schedulers else [])]
            with (
                patched(self, {"set_randomness": lambda **_: None}),
                warning_of_lacking_parts(self, parts),
            ):
                self.resume(record.resumed_from, map_location="cpu")
            forget_best_files_elsewhere(self.message_hub.runtime_info, placement.work_dir)
            start = {"start_epoch": self.epoch, "start_iter": self.iter}
            placement.record = dataclasses.replace(record, **start)
        elif record.load_from and not self._has_loaded:
            self.load_checkpoint(record.load_from)


def _check_length(train: ShardLoaders, by_epoch: bool) -> None:
    sampler = getattr(train.first.batch_sampler, "sampler", None)
    if by_epoch and isinstance(sampler, InfiniteSampler):
        raise ConfigError(
            "train_dataloader.sampler is an InfiniteSampler, so an epoch would never end\n"
            "hint: use DefaultSampler, or IterBasedTrainLoop"
        )
    if by_epoch and not len(train.first):
        raise ConfigError(
            "train_dataloader has no batch\nhint: with drop_last, each shard needs a whole one"
        )


def _settings(given: Mapping[str, Any]) -> dict[str, str]:
    """The parts of a config that decide the weights. The engine compares the samples too."""
    loader = given["train_dataloader"] if isinstance(given["train_dataloader"], Mapping) else {}
    keys = (
        "batch_size",
        "sampler",
        "batch_sampler",
        "drop_last",
        "num_batch_per_epoch",
        "collate_fn",
    )
    names = "model", "data_preprocessor", "optim_wrapper", "param_scheduler", "custom_hooks"
    data = {key: loader.get(key) for key in keys} | {
        "pipeline": pipelines_in(loader.get("dataset"))
    }
    cfg, hooks = given["cfg"] or {}, (given["default_hooks"] or {}).items()
    parts: dict[str, Any] = {
        "train_dataloader": data,
        "default_hooks": {
            name: hook or "None" for name, hook in hooks if name not in WATCHING_HOOKS
        },
        "broadcast_buffers": steps.broadcasts_buffers(cfg) or None,
        "model_wrapper_cfg.type": (cfg.get("model_wrapper_cfg") or {}).get("type"),
    }
    parts |= {key: cfg.get(key) for key in ("sync_bn", "compile", "efficient_conv_bn_eval")}
    return settings_of({name: given[name] for name in names} | parts)
