"""Puts the stand-ins in the place of torch's functions, and says whether they would help."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from .._base.errors import logger
from .._base.patching import patched
from .._parallel.settings import AUTOCAST_DTYPES, StepSettings
from . import batch_norm, convolution, cross_entropy, dropout, products
from .choice import HAS_KERNELS, Switch

# For each of torch's modules and names: its own function, and the stand-in.
STAND_INS: dict[object, dict[str, tuple[object, object]]] = {
    nn.functional: {
        "conv2d": (convolution.usual, convolution.conv2d),
        "linear": (products.usual_linear, products.linear),
        "batch_norm": (batch_norm.usual, batch_norm.batch_norm),
        "relu": (batch_norm.usual_relu, batch_norm.relu),
        "hardswish": (batch_norm.usual_hardswish, batch_norm.hardswish),
        "dropout": (dropout.usual, dropout.dropout),
        "cross_entropy": (cross_entropy.usual, cross_entropy.cross_entropy),
    },
    torch: {"addmm": (products.usual_addmm, products.addmm)},
}
# A model with fewer weights in such layers gains too little to be told of the kernels.
FEWEST_WEIGHTS = 1_000_000


@contextmanager
def using_kernels(is_on: bool) -> Iterator[None]:
    """Around a pass, so that hooks and data sets find torch as it is.

    A function that the script has replaced with one of its own stays so.
    """
    with ExitStack() as stack:
        stack.enter_context(patched(Switch, {"is_on": is_on}))
        for owner, functions in STAND_INS.items() if is_on else []:
            pairs = functions.items()
            chosen = {name: own for name, (usual, own) in pairs if getattr(owner, name) is usual}
            stack.enter_context(patched(owner, chosen))
        yield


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
