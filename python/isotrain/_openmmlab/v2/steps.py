"""Which step an mmengine model trains with, and in what precision."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from mmengine.model import BaseModel
from mmengine.optim import OptimWrapper, OptimWrapperDict

from ..._distributed.job import warn
from ..options import ConfigError

USUAL_WRAPPER, SEPARATE_WRAPPER = "MMDistributedDataParallel", "MMSeparateDistributedDataParallel"
# They belong to another engine.
FOREIGN_OPTIM_WRAPPERS = "Apex", "DeepSpeed", "ColossalAI"
PRECISIONS = {"float16": "fp16", "bfloat16": "bf16", "float32": "full"}


def type_name(config: Mapping[str, Any] | None, default: str = "") -> str:
    """A config may give the class itself, or its name with a scope."""
    kind = (config or {}).get("type", default)
    return str(getattr(kind, "__name__", kind)).rpartition(".")[2]


def is_own_step_used(runner: Any) -> bool:
    """On several GPUs, mmengine's usual wrapper runs its own step and not the model's."""
    wrapper = type_name(runner.cfg.get("model_wrapper_cfg"), USUAL_WRAPPER)
    has_own = type(runner.bare_model).train_step is not BaseModel.train_step
    is_needed = isinstance(runner.optim_wrapper, OptimWrapperDict) or not isinstance(
        runner.bare_model, BaseModel
    )
    return has_own and (is_needed or runner.world_size == 1 or wrapper == SEPARATE_WRAPPER)


def broadcasts_buffers(cfg: Mapping[str, Any]) -> bool:
    """mmengine turns DDP's default off only if the config leaves the wrapper to it."""
    wrapper = cfg.get("model_wrapper_cfg")
    if wrapper is None:
        return False
    by_default = type_name(wrapper, USUAL_WRAPPER) == USUAL_WRAPPER
    return bool(wrapper.get("broadcast_buffers", by_default))


def is_manual(runner: Any) -> bool:
    """True if the step must run its own backward pass, since it or its wrapper is unusual."""
    if is_own_step_used(runner):
        return True
    model, kind = runner.bare_model, type(runner.optim_wrapper)
    if type(model).train_step is not BaseModel.train_step:
        warn(
            f"{type(model).__name__}.train_step is not called, as under mmengine on several GPUs\n"
            f"hint: model_wrapper_cfg=dict(type='{SEPARATE_WRAPPER}') has it called"
        )
    methods = "update_params", "backward"
    return any(getattr(kind, name) is not getattr(OptimWrapper, name) for name in methods)


def without_amp(config: Any, device: torch.device) -> tuple[Any, str]:
    """An optimizer wrapper's config and its precision. The engine casts and scales by itself."""
    if not isinstance(config, Mapping):
        name = type(config).__name__
        if name.startswith(("Amp", *FOREIGN_OPTIM_WRAPPERS)):
            raise ConfigError(f"optim_wrapper is a built {name}\nhint: give its config, as a dict")
        return config, "full"
    name = type_name(config)
    inner = [type_name(own) for own in config.values() if isinstance(own, Mapping)]
    if name.startswith(FOREIGN_OPTIM_WRAPPERS) or "AmpOptimWrapper" in inner:
        raise ConfigError(
            f"optim_wrapper cannot be {name or 'several of AmpOptimWrapper'}\n"
            "hint: use OptimWrapper, or one AmpOptimWrapper"
        )
    if "ZeroRedundancyOptimizer" in inner:
        raise ConfigError(
            "optim_wrapper.optimizer cannot be ZeroRedundancyOptimizer\n"
            "hint: use its optimizer_type with --split-optimizer, which trains the same weights"
        )
    if name != "AmpOptimWrapper":
        return config, "full"
    plain: Any = copy.deepcopy(config)
    plain["type"] = "OptimWrapper"
    for key in ("loss_scale", "use_fsdp"):
        plain.pop(key, None)
    # mmengine's own autocast chooses so too.
    usual = "bfloat16" if device.type == "cpu" else "float16"
    dtype = str(plain.pop("dtype", None) or usual).removeprefix("torch.")
    if dtype not in PRECISIONS:
        raise ConfigError(
            f"optim_wrapper.dtype must be one of {', '.join(PRECISIONS)}, not {dtype}"
        )
    return plain, PRECISIONS[usual if dtype == "float16" else dtype]
