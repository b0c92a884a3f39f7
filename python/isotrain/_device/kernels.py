"""Chooses between kernels that repeat their bits and the fastest ones."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.backends import cudnn

from .._base.errors import add_note
from .device import Device

# In deterministic mode torch refuses cuBLAS without it, and reads it at the first matrix product.
if torch.backends.cuda.is_built():
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def prepare_kernels(device: Device, deterministic: bool) -> list[str]:
    """Call it before the first kernel. Returns warnings about the script's settings."""
    if device.type == "npu" and hasattr(npu := sys.modules["torch"].npu, "set_compile_mode"):
        npu.set_compile_mode(jit_compile=False)
    if device.is_cpu or not deterministic:
        return []
    chosen = {
        "torch.backends.cudnn.benchmark": device.type == "cuda" and cudnn.benchmark,
        "warn_only for deterministic algorithms": (
            torch.is_deterministic_algorithms_warn_only_enabled()
        ),
    }
    return [
        f"the script has turned on {setting}, so two runs may not give the same bits"
        for setting, is_on in chosen.items()
        if is_on
    ]


@contextmanager
def choosing_kernels(device: Device, deterministic: bool) -> Iterator[None]:
    """Turns on what `deterministic` asks for. What the script has turned on itself stays on.

    The CPU's kernels are deterministic anyway.
    """
    if device.is_cpu:
        yield
        return
    script_is_deterministic = torch.are_deterministic_algorithms_enabled()
    with ExitStack() as undo:

        def change(owner: object, name: str, value: bool) -> None:
            if hasattr(owner, name):
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)

        if deterministic and not script_is_deterministic:
            warns_only = torch.is_deterministic_algorithms_warn_only_enabled()
            # The same call sets Inductor's flag, which the script may have turned on alone.
            change(sys.modules.get("torch._inductor.config"), "deterministic", True)
            undo.callback(torch.use_deterministic_algorithms, False, warn_only=warns_only)
            torch.use_deterministic_algorithms(True, warn_only=warns_only)
            # That mode would also fill all new memory, which only costs time.
            change(getattr(torch.utils, "deterministic", None), "fill_uninitialized_memory", False)
            change(cudnn, "deterministic", True)
        elif not (deterministic or script_is_deterministic or cudnn.deterministic):
            change(cudnn, "benchmark", True)
        try:
            yield
        except RuntimeError as error:
            is_refusal = "use_deterministic_algorithms" in str(error)
            if is_refusal and deterministic and not script_is_deterministic:
                add_note(
                    error,
                    "hint: isotrain has asked for deterministic kernels. Pass deterministic=False"
                    " to allow this operator; two runs may then give different weights",
                )
            raise
