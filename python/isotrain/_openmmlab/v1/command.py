"""What the `tools/train.py` and `tools/test.py` of 1.x's packages do around their runner."""

import dataclasses
import json
import logging
import re
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from mmcv import Config, DictAction
from mmcv.runner import CheckpointHook, EpochBasedRunner, LoggerHook, set_random_seed
from mmcv.utils import get_logger

from ... import _native
from ..._optim.torch_adapter import Adapter
from ..._parallel.wrapper import DataParallel
from ..._runner.upstream_files import reading_plain_pickles
from ..._weights import load_checkpoint
from ..folder import Wish, forget_best_files_elsewhere
from ..hook_calls import HookCalls
from ..options import KEY, ConfigError, EngineOptions, implied_shards, pipelines_in, settings_of
from ..placement import Placement
from ..run import Training, meta_of, warning_of_lacking_parts
from .building import build_datasets, build_runner, check_config
from .packages import Package, package_of
from .run import EVALUATION, LOSS, MMCVRun, Parts
from .updates import Updates
from .validation import Scoring, eval_hook_of

__all__ = ["Config", "DictAction", "evaluate", "train"]
DECIDING_KEYS = (
    *("model", "train_cfg", "optimizer", "optimizer_config", "lr_config", "momentum_config"),
    *("custom_hooks", "sampler", "precise_bn"),
)
BATCH_SIZE_KEYS = "samples_per_gpu", "videos_per_gpu", "imgs_per_gpu"
# Of `data`, what is not about the training loader or has no effect on its batches.
FREE_DATA_KEYS = re.compile("train|val|test|.*workers|pin_memory|prefetch|timeout")


def _loader_options(cfg: Any) -> dict[str, Any]:
    return {**cfg.data, **cfg.data.get("train_dataloader", {})}


def _batch_size(cfg: Any) -> int | None:
    return next(filter(None, map(_loader_options(cfg).get, BATCH_SIZE_KEYS)), None)


def _settings(cfg: Any) -> dict[str, str]:
    """The parts of a config that decide the weights. The engine compares the samples too."""
    data = {
        key: value
        for key, value in _loader_options(cfg).items()
        if key not in BATCH_SIZE_KEYS and not FREE_DATA_KEYS.match(key)
    }
    data |= {"batch_size": _batch_size(cfg), "pipeline": pipelines_in(cfg.data.train)}
    return settings_of({key: cfg.get(key) for key in DECIDING_KEYS} | {"data": data})


def _wish(cfg: Any, resume: str | None) -> Wish:
    # An `EMAHook` has to be told too, since upstream resumes before the hook has made its buffers.
    told = [hook.pop("resume_from", None) for hook in cfg.get("custom_hooks") or []]
    source = resume or cfg.get("resume_from") or next(filter(None, told), None)
    return Wish(
        load_from=cfg.get("load_from"),
        resumes=bool(source or cfg.get("auto_resume")),
        resume_from=None if source == "auto" else source,
    )


def _flags_of_a_replay(work_dir: Path) -> dict[str, bool]:
    """Those that the run was started with, and that its dumped config does not show."""
    trial = _native.Trial.current()
    if not (trial and trial.is_replay):
        return {}
    identity = json.loads((work_dir / _native.RUN_FILE).read_bytes())["identity"]
    validates = f"val.{EVALUATION}".rstrip(".") in identity["data"]
    is_mixed = identity["engine"]["precision"] != "full"
    return {"validate": validates, "no_validate": not validates, "amp": is_mixed}


def _place(cfg: Any, wish: Wish) -> Placement:
    implied = implied_shards(cfg.filename, cfg.get("auto_scale_lr"), _batch_size(cfg))
    placement = Placement(EngineOptions.of(cfg.get(KEY)), cfg.work_dir, cfg.filename, implied, wish)
    cfg.gpu_ids, cfg.device = range(placement.shards), placement.device.type
    cfg.seed = cfg.get("seed") or 0
    cfg.setdefault("omnisource", False)
    import_module("cv2").setNumThreads(cfg.get("opencv_num_threads", 0))
    return placement


def _build_model(cfg: Any, package: Package, placement: Placement) -> Any:
    placement.work_dir.mkdir(parents=True, exist_ok=True)
    log_file = str(placement.work_dir / f"{placement.record.timestamp}.log")
    get_logger(package.name, log_file, cfg.get("log_level", logging.INFO), file_mode="a")
    set_random_seed(cfg.seed)
    with reading_plain_pickles():
        return package.build_model(cfg)


def _apply_flags(cfg: Any, package: Package, flags: Mapping[str, Any]) -> None:
    if flags["auto_scale_lr"]:
        if not hasattr(package.module("apis.train"), "auto_scale_lr"):
            raise ConfigError(f"{package.name} has no --auto-scale-lr\nhint: set optimizer.lr")
        if "base_batch_size" not in (cfg.get("auto_scale_lr") or {}):
            raise ConfigError("--auto-scale-lr needs `auto_scale_lr.base_batch_size` in the config")
        cfg.auto_scale_lr.enable = True
    if flags["seed"] is not None:
        cfg.seed = flags["seed"]


def _describe(cfg: Any, package: Package, model: Any, dataset: Any, text: str) -> dict[str, Any]:
    """The `meta` of upstream's checkpoints, from which its inference takes the classes."""
    labels = {key: getattr(dataset, key, None) for key in ("CLASSES", "PALETTE")}
    labels = {key: own for key, own in labels.items() if own is not None}
    if "CLASSES" in labels and package.name != "mmgen":
        model.CLASSES = labels["CLASSES"]
    version = {f"{package.name}_version": import_module(package.name).__version__}
    return (
        version | labels | {"config": text, "seed": cfg.seed, "exp_name": Path(cfg.filename).name}
    )


def train(cfg: Any, flags: Mapping[str, Any]) -> None:
    check_config(cfg)
    package, flags = package_of(cfg), {**flags, **_flags_of_a_replay(Path(cfg.work_dir))}
    _apply_flags(cfg, package, flags)
    package.fill_in(cfg)
    placement = _place(cfg, _wish(cfg, flags["resume"]))
    placement.check_for_training()
    placement.announce(_batch_size(cfg))
    settings = _settings(cfg)
    text = cfg.pretty_text
    # The run's record says which weights it starts from.
    cfg.load_from = cfg.resume_from = None
    cfg.auto_resume = False
    # mmaction2 alone validates only when it is asked to.
    validates = flags["validate"] if package.name == "mmaction" else not flags["no_validate"]

    with placement.among_shards():
        model = _build_model(cfg, package, placement)
        if package.calls_init_weights:
            with reading_plain_pickles():
                model.init_weights()
        datasets = build_datasets(cfg, package)
        meta = _describe(cfg, package, model, datasets[0], text)
        built = build_runner(cfg, package, placement, model, datasets, validates, meta)
        runner = built.runner
        updates = Updates(runner, flags["amp"] or cfg.get("fp16") is not None, placement.device)
        if updates.is_manual and placement.options.on_non_finite == "skip":
            raise ConfigError(
                "on_non_finite='skip' cannot undo the update of a step that runs its own optimizers"
            )
        training = _training(cfg, runner, built.loaders, updates, settings)
        calls = HookCalls(runner, placement)
        with reading_plain_pickles():
            _start_hooks(runner, placement, calls)

    parts = Parts(
        package=package,
        updates=updates,
        loaders=built.loaders,
        workflow=cfg.workflow,
    )
    MMCVRun(training, calls, parts).train()
    calls.call("after_run")


def _training(
    cfg: Any, runner: Any, loaders: list[Any], updates: Updates, settings: dict[str, str]
) -> Training:
    by_epoch, model = isinstance(runner, EpochBasedRunner), runner.model.module
    if runner.placement.options.split_optimizer:
        raise ConfigError(
            "split_optimizer is not for OpenMMLab 1.x, whose hooks save the optimizer on one rank"
        )
    if by_epoch:
        runner._max_iters = runner.max_epochs * len(loaders[0])
    if not len(loaders[0]):
        raise ConfigError("data.train has no batch\nhint: each shard needs a whole one")
    for hook in runner.hooks:
        if hasattr(hook, "before_fetch_train_data"):
            raise ConfigError(f"{type(hook).__name__} builds another loader as the run goes on")
    val = {LOSS: loaders[1].loaders} if loaders[1:] else {}
    if hook := eval_hook_of(runner):
        val[EVALUATION] = hook.dataloader.loaders
    given = runner.optimizer
    optimizers = given if isinstance(given, dict) else {"train": given}
    intervals = [hook.interval for hook in runner.hooks if isinstance(hook, LoggerHook)]
    return Training(
        model=model,
        optimizers=Adapter(optimizers, model, steps=not updates.is_manual),
        train=loaders[0].loaders,
        val=val,
        max_epochs=runner.max_epochs if by_epoch else None,
        max_iters=None if by_epoch else runner.max_iters,
        seed=cfg.seed,
        precision=updates.precision,
        is_manual=updates.is_manual,
        accumulates=updates.accumulated > 1,
        settings=settings,
        config_text=runner.meta["config"],
        meta=meta_of(getattr(model, "CLASSES", None)),
        log_every=min(intervals, default=50),
    )


def _start_hooks(runner: Any, placement: Placement, calls: HookCalls) -> None:
    """Loads the weights that the run starts from, and calls `before_run`."""
    record, model = placement.record, runner.model.module
    source = None if placement.is_resumed else record.resumed_from
    if source:
        meta = runner.meta
        with warning_of_lacking_parts(runner, ["optimizer"]):
            runner.resume_from(source)
        runner.meta = meta | {"hook_msgs": runner.meta.get("hook_msgs", {})}
        forget_best_files_elsewhere(runner.meta["hook_msgs"], placement.work_dir)
        start = {"start_epoch": runner.epoch, "start_iter": runner.iter}
        placement.record = dataclasses.replace(record, **start)
    elif placement.is_resumed:
        runner._epoch, runner._iter = record.start_epoch, record.start_iter
    elif record.load_from:
        runner.load_checkpoint(record.load_from)
    entries = len(model.state_dict())
    calls.call("before_run")
    if source and len(model.state_dict()) > entries:
        _load_averages(runner, source)


def _load_averages(runner: Any, source: str) -> None:
    """Only now has a hook made the buffers for them."""
    runner.load_checkpoint(source)
    is_saved_before_the_swap = False
    for hook in runner.hooks if isinstance(runner, EpochBasedRunner) else []:
        is_saved_before_the_swap |= isinstance(hook, CheckpointHook)
        if is_saved_before_the_swap and hasattr(hook, "_swap_ema_parameters"):
            # The next epoch begins with a swap, which undoes the one that ended the last.
            hook._swap_ema_parameters()


def evaluate(cfg: Any, weights: str) -> dict[str, Any]:
    """`cfg.work_dir` is a folder for the logs alone."""
    package = package_of(cfg)
    if package.name == "mmgen":
        raise ConfigError("a GAN has no validation data: use mmgeneration's tools/evaluation.py")
    cfg.merge_from_dict({f"{KEY}.shards": 1, "custom_hooks": None, "precise_bn": None})
    placement = _place(cfg, Wish(load_from=None, resumes=False, resume_from=None))
    cfg.load_from = cfg.resume_from = None
    cfg.auto_resume, cfg.log_level, cfg.workflow = False, "WARNING", [("train", 1)]
    cfg.setdefault("evaluation", {}).pop("save_best", None)
    with placement.among_shards():
        model = _build_model(cfg, package, placement)
        runner = build_runner(cfg, package, placement, model, [], True, {}).runner
    load_checkpoint(model, weights, strict=True, ignore_prefixes=["ema_"], logger=runner.logger)
    hook = eval_hook_of(runner)
    net = DataParallel(model, placement.shards, cross_shard=True)
    net._replica.passes.guards.is_built_among_shards = True
    scoring = Scoring(package, hook, net._replica)
    net._steps.replace(scoring.step, scoring.step)
    with net._evaluating():
        batches = net._validation_batches(hook.dataloader.loaders.for_validation(), in_order=True)
        return scoring.score(runner, batches)[1]
