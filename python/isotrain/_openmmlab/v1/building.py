"""Has a package's own training function build the loaders, the optimizer, the runner and the hooks.

Each package has its own defaults for these. Its function runs as it would on several GPUs. For that
time, the names by which it finds DDP, the runner and the distributed evaluation lead to isotrain's.
"""

import copy
import functools
import inspect
import os
from contextlib import ExitStack
from typing import Any

import mmcv
import torch
from mmcv.runner import RUNNERS

from ..._base.patching import patched
from ..loaders import LoaderView, ShardLoaders
from ..options import ConfigError, pipelines_in
from ..placement import Placement
from .packages import Package
from .runner import Built, ShardedModel, sharded
from .validation import sharded_eval_hook

WRAPPERS = (
    "wrap_distributed_model",
    "build_ddp",
    "MMDistributedDataParallel",
    "DistributedDataParallelWrapper",
)
# Keys with which a package changes its loop or its model as it trains.
REFUSED_KEYS = "omnisource", "multigrid", "apex_amp", "rfsearch_cfg", "ipu_replicas"


def check_config(cfg: Any) -> None:
    for key in ("model", "data"):
        if not cfg.get(key):
            raise ConfigError(f"{cfg.filename} has no `{key}`, so it cannot be trained")
    refused = [key for key in REFUSED_KEYS if cfg.get(key)]
    refused += ["runner.fp16_loss_scaler"] * bool((cfg.get("runner") or {}).get("fp16_loss_scaler"))
    if refused:
        raise ConfigError(f"`{refused[0]}` needs a loop of upstream's own, which isotrain replaces")
    if not cfg.get("optimizer"):
        raise ConfigError("the config has no `optimizer`, and the model may not make its own")
    modes = [mode for mode, _ in cfg.workflow]
    by_iteration = "Iter" in (cfg.get("runner") or {}).get("type", "") or "total_iters" in cfg
    if modes != ["train"] and (modes != ["train", "val"] or by_iteration):
        raise ConfigError(
            f"workflow cannot be {cfg.workflow}\nhint: it has a train stage, and in a loop by"
            " epochs maybe a val stage after that. `evaluation` computes the metrics"
        )


def build_datasets(cfg: Any, package: Package) -> list[Any]:
    """One for each stage of the workflow."""
    build = package.module("datasets").build_dataset
    datasets = [build(cfg.data.train)]
    if not len(datasets[0]):
        raise ConfigError("data.train has no samples\nhint: check its paths and classes")
    if len(cfg.workflow) == 2:
        # The validation loss needs labels, which the training pipeline loads.
        val = copy.deepcopy(cfg.data.val)
        if package.name not in ("mmaction", "mmgen"):
            val.pipeline = next(filter(None, pipelines_in(cfg.data.train)))
        datasets.append(build(val))
    return datasets


def build_runner(
    cfg: Any,
    package: Package,
    placement: Placement,
    model: Any,
    datasets: list[Any],
    validates: bool,
    meta: dict[str, Any],
) -> Built:
    """Without `datasets`, only the loader for the evaluation is built."""
    module = package.module("apis.train")
    build_upstreams_loader = module.build_dataloader

    def build_dataloader(dataset: Any, *args: Any, **options: Any) -> LoaderView | None:
        if dataset is None:
            return None
        options["persistent_workers"] = False
        build = functools.partial(build_upstreams_loader, dataset, *args, **options)
        validates = not datasets or dataset is not datasets[0]
        view = LoaderView(ShardLoaders(build, placement.shards, cfg.seed), validates)
        # mmcv's loop by iterations has the loader under this name.
        view._dataloader = view
        return view

    def build_sharded_runner(config: Any, default_args: dict[str, Any]) -> Any:
        kind = RUNNERS.get(config["type"])
        if not kind:
            raise ConfigError(f"there is no runner {config['type']}")
        own = dict(config) | {"type": sharded(kind, placement)}
        return mmcv.build_from_cfg(own, RUNNERS, default_args)

    names: dict[str, Any] = dict.fromkeys(
        WRAPPERS, lambda *_, **__: ShardedModel(model, placement.device)
    )
    names |= {"build_dataloader": build_dataloader, "build_runner": build_sharded_runner}
    if package.name in ("mmaction", "mmgen"):
        # These call the class itself.
        loop = "EpochBasedRunner" if package.name == "mmaction" else "IterBasedRunner"
        names[loop] = sharded(getattr(module, loop), placement)
    if hasattr(module, "EvalHook"):
        names["DistEvalHook"] = sharded_eval_hook(module.EvalHook)

    train = getattr(module, package.trainer)
    options = {"validate": validates, "timestamp": placement.record.timestamp, "meta": meta}
    if "device" in inspect.signature(train).parameters:
        options["device"] = placement.device.type
    os.environ.setdefault("LOCAL_RANK", "0")
    with ExitStack() as stack:
        stack.enter_context(patched(module, {k: v for k, v in names.items() if k in vars(module)}))
        if placement.device.type != "cuda":
            # The arguments for DDP ask for a GPU.
            stack.enter_context(patched(model, {"cuda": lambda: model}))
            stack.enter_context(patched(torch.cuda, {"current_device": lambda: 0}))
        try:
            train(model, datasets or [None], cfg, distributed=True, **options)
        except Built as built:
            return built
    raise ConfigError(
        f"{module.__name__}.{package.trainer} has not run a runner that isotrain knows"
    )
