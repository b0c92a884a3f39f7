"""What `tools/train.py` and `tools/test.py` do to an mmengine config before they build a runner."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config, DictAction

from ..._weights import load_checkpoint
from ..folder import has_checkpoint, last_pth
from ..options import KEY, ConfigError
from .runner import Runner
from .steps import type_name

__all__ = ["Config", "DictAction", "evaluate", "train"]
USUAL_RUNNERS = "Runner", ""


def _prepare(cfg: Any) -> None:
    if (name := type_name({"type": cfg.get("runner_type") or ""})) not in USUAL_RUNNERS:
        raise ConfigError(
            f"runner_type cannot be {name}, since isotrain takes the runner's place\n"
            "hint: use a config without a `strategy`, which trains the same model under DDP"
        )
    # mmpretrain's tools set this, and its configs rely on it.
    if cfg.get("default_scope") == "mmpretrain":
        for name in ("train_dataloader", "val_dataloader", "test_dataloader"):
            if isinstance(cfg.get(name), Mapping):
                cfg[name].setdefault("collate_fn", {"type": "default_collate"})


def build_runner(cfg: Any, flags: Mapping[str, Any]) -> Runner:
    for key in ("model", "train_dataloader", "train_cfg", "optim_wrapper"):
        if not cfg.get(key):
            raise ConfigError(f"{cfg.filename} has no `{key}`, so it cannot be trained")
    _prepare(cfg)
    if flags.get("amp"):
        name = type_name(cfg.optim_wrapper, "OptimWrapper")
        if name not in ("OptimWrapper", "AmpOptimWrapper"):
            raise ConfigError(f"--amp replaces an OptimWrapper, and the config has a {name}")
        cfg.optim_wrapper.type = "AmpOptimWrapper"
    if flags.get("auto_scale_lr"):
        if "base_batch_size" not in (cfg.get("auto_scale_lr") or {}):
            raise ConfigError("--auto-scale-lr needs `auto_scale_lr.base_batch_size` in the config")
        cfg.auto_scale_lr.enable = True
    if flags.get("no_validate"):
        cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    if flags.get("seed") is not None:
        cfg.merge_from_dict({"randomness.seed": flags["seed"]})
    resume, work_dir = flags.get("resume"), Path(cfg.work_dir)
    if resume and resume != "auto":
        cfg.resume, cfg.load_from = True, resume
    elif resume and (has_checkpoint(work_dir) or last_pth(work_dir)):
        # With nothing to resume, `load_from` still counts.
        cfg.resume, cfg.load_from = True, None
    runner: Runner = Runner.from_cfg(cfg)
    return runner


def train(cfg: Any, flags: Mapping[str, Any]) -> None:
    build_runner(cfg, flags).train()


def evaluate(cfg: Any, weights: str) -> dict[str, Any]:
    """`cfg.work_dir` is a folder for the logs alone."""
    if not cfg.get("val_dataloader"):
        raise ConfigError(f"{cfg.filename} has no `val_dataloader` to score the run on")
    _prepare(cfg)
    is_upstreams = weights.endswith(".pth")
    cfg.resume, cfg.load_from, cfg.log_level = False, weights if is_upstreams else None, "WARNING"
    cfg.merge_from_dict({f"{KEY}.shards": 1, "default_hooks.checkpoint": None})
    runner = Runner.from_cfg(cfg)
    if not is_upstreams:
        load_checkpoint(runner.bare_model, weights, strict=True)
    return dict(runner.val())
