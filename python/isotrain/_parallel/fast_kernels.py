"""Whether a model's passes use the kernels, and what the user is told of that."""

import functools
from contextlib import AbstractContextManager

import torch
from torch import nn

from .._base.errors import Error, logger
from .._kernels import batch_norm, convolution, cross_entropy, dropout, gelu, products  # noqa: F401
from .._kernels.choice import HAS_KERNELS
from .._kernels.stand_ins import all_set
from .settings import AUTOCAST_DTYPES, StepSettings

# A model with fewer weights in such layers gains too little to be told of the kernels.
FEWEST_WEIGHTS = 1_000_000


def using_kernels(is_on: bool, model: nn.Module) -> AbstractContextManager[None]:
    """Around a pass, so that the runner's hooks and the data sets find torch as it is."""
    for layer in model.modules() if is_on else []:
        if layer._is_full_backward_hook is False and layer._backward_hooks:
            raise Error(
                f"a {type(layer).__name__} has a hook from register_backward_hook, which would see"
                " other gradients with fast_kernels\nhint: use register_full_backward_hook"
            )
    return all_set(is_on)


def _obstacle(device: torch.device, settings: StepSettings) -> str | None:
    if device.type != "cpu":
        return "they are for the CPU"
    if not HAS_KERNELS:
        return "they need a processor with AVX2 or NEON"
    if settings.threads > 1:
        return "they need threads=1\nhint: use more processes instead"
    is_full = AUTOCAST_DTYPES[settings.precision] is None
    return None if is_full else f"they compute in float32, and not in {settings.precision}"


def decide_on_kernels(
    model: nn.Module, device: torch.device, settings: StepSettings, rank: int
) -> bool:
    """Rank 0 says if they are asked for in vain, or would help."""
    obstacle = _obstacle(device, settings)
    if rank == 0 and obstacle and settings.fast_kernels:
        logger.warning("fast_kernels has no effect, since %s", obstacle)
    elif rank == 0 and not obstacle and not settings.fast_kernels and _would_gain(model):
        _mention()
    return settings.fast_kernels and not obstacle


def _would_gain(model: nn.Module) -> bool:
    kinds = (nn.Conv2d, nn.Linear) if products.IS_FASTER else (nn.Conv2d,)
    layers = (layer for layer in model.modules() if isinstance(layer, kinds))
    weights = (own for layer in layers for own in layer.parameters() if own.dtype is torch.float32)
    return sum(own.numel() for own in weights) >= FEWEST_WEIGHTS


@functools.cache
def _mention() -> None:
    logger.info(
        "this model may train faster with fast_kernels=True, or for a config --fast-kernels,"
        " which rounds differently from torch"
    )
