"""mmcv's `optimizer` dict."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from .._base import checks as check

MULTIPLIERS = ["bias_lr_mult", "bias_decay_mult", "norm_decay_mult", "dwconv_decay_mult"]


def build_optimizer(model: nn.Module, config: Mapping[str, Any]) -> torch.optim.Optimizer:
    settings = dict(config)
    kinds = {
        name: kind
        for name, kind in vars(torch.optim).items()
        if isinstance(kind, type)
        and issubclass(kind, torch.optim.Optimizer)
        and name != "Optimizer"
    }
    kind: Any = kinds[check.one_of("optimizer's type", settings.pop("type", None), kinds)]
    rules = settings.pop("paramwise_cfg", None)
    parameters = _groups(model, settings, rules) if rules else model.parameters()
    try:
        optimizer: torch.optim.Optimizer = kind(parameters, **settings)
    except (TypeError, ValueError) as error:
        raise type(error)(f"optimizer: {error}") from None
    return optimizer


def _groups(model: nn.Module, settings: Mapping[str, Any], rules: Mapping[str, Any]) -> list[Any]:
    """One for each parameter, which is how mmcv's checkpoints have them."""
    for key in rules:
        check.one_of("a key of paramwise_cfg", key, ["custom_keys", *MULTIPLIERS])
    custom = rules.get("custom_keys", {})
    longest_first = sorted(sorted(custom), key=len, reverse=True)
    groups = []
    for name, parameter in model.named_parameters():
        owner_name, _, leaf = name.rpartition(".")
        owner, lr, decay = model.get_submodule(owner_name), 1.0, 1.0
        if found := next((key for key in longest_first if key in f"{owner_name}.{leaf}"), None):
            lr, decay = custom[found].get("lr_mult", 1.0), custom[found].get("decay_mult", 1.0)
        elif isinstance(owner, _NormBase | nn.GroupNorm | nn.LayerNorm):
            decay = rules.get("norm_decay_mult", 1.0)
        else:
            if leaf == "bias":
                lr, decay = rules.get("bias_lr_mult", 1.0), rules.get("bias_decay_mult", 1.0)
            if isinstance(owner, nn.Conv2d) and owner.in_channels == owner.groups:
                decay = rules.get("dwconv_decay_mult", 1.0)
        scaled = {"lr": lr, "weight_decay": decay} if parameter.requires_grad else {}
        for setting, multiplier in scaled.items():
            if multiplier != 1 and setting not in settings:
                raise ValueError(f"optimizer must have a {setting} for paramwise_cfg to multiply")
        own = {setting: settings[setting] * scaled[setting] for setting in scaled.keys() & settings}
        groups.append({"params": [parameter]} | own)
    return groups
