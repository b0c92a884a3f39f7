"""Reads the `.pth` files of mmcv and mmengine, without running code that a file names.

Beside tensors they hold NumPy's numbers and the history of the log, which torch's `weights_only`
refuses. On torch 2.1 it has no way to allow them.
"""

import os
import pickle
import re
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import IO, Any

import torch

from .._base.patching import patched

# torch's own switch for files that the user trusts.
TRUST_VARIABLE = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"
PLAIN = re.compile(
    r"""
    collections\.(OrderedDict|Counter|deque|defaultdict)
    | (builtins|__builtin__)\.(set|frozenset|list|dict|int|float|complex|slice|x?range|bytearray)
    | _codecs\.encode
    | numpy\.(dtype|ndarray) | numpy\._?core\.multiarray\.(_reconstruct|scalar)
    | torch\.(Size|device|\w+Storage|b?float\d+|u?int\d+|bool)
    | torch\._utils\._rebuild_(tensor|tensor_v[23]|parameter|sparse_tensor)
    | torch\.serialization\._get_layout
    | (mmengine\.config|mmcv\.utils)\.config\.ConfigDict
    | mmengine\.logging\.history_buffer\.HistoryBuffer
    """,
    re.VERBOSE,
)
_LOAD = torch.load


def _statistic(owner: Any, name: str) -> Any:
    """mmengine's log history is saved with its methods, for which pickle calls `getattr`."""
    is_history = getattr(owner, "__name__", None) == "HistoryBuffer"
    if not is_history or name not in ("min", "max", "mean", "current"):
        raise pickle.UnpicklingError(f"it asks for the attribute `{name}`")
    return getattr(owner, name)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in ("builtins", "__builtin__") and name == "getattr":
            return _statistic
        if not PLAIN.fullmatch(f"{module}.{name}"):
            raise pickle.UnpicklingError(
                f"the file holds a {module}.{name}, and reading that could run any code\n"
                f"hint: if you trust the file, set {TRUST_VARIABLE}=1"
            )
        return super().find_class(module, name)


def _load(file: IO[bytes], **options: Any) -> Any:
    return _Unpickler(file, **options).load()


_PICKLE = SimpleNamespace(Unpickler=_Unpickler, load=_load, __name__="pickle")


def read_pth(file: Any, map_location: Any = "cpu", **_: object) -> Any:
    if os.environ.get(TRUST_VARIABLE):
        return _LOAD(file, map_location, weights_only=False)
    return _LOAD(file, map_location, _PICKLE, weights_only=False)


def reading_plain_pickles() -> AbstractContextManager[None]:
    """Around upstream's loading. From 2.6 on, torch's default refuses upstream's own files."""
    is_needed = torch.__version__ >= "2.6"
    return patched(torch, {"load": read_pth}) if is_needed else nullcontext()
