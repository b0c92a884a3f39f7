"""Data-parallel training of any `nn.Module`, to the same bits on any number of processes.

A `Runner` trains a model on a `DataLoader`'s batches, and calls `Hook`s. For a loop of your own,
`DataParallel` is the runner's step alone. `isotrain launch` or torchrun starts the processes.
"""

from _isotrain_start import matching_torch as _matching_torch

_matching_torch()

# The native module needs the libraries that this loads.
import torch  # noqa: F401

# isort: split
from ._collate import DataContainer, collate, scatter
from ._context import SampleInfo, StepInfo, sample_info, step_info
from ._errors import Error, Interrupted, NonFiniteError
from ._hooks import EarlyStopping, Ema, Hook, Priority, Scheduler, TorchScheduler
from ._images import ImageData
from ._job import barrier, get_dist_info, init, master_only
from ._layers import MinibatchStdDev, SyncBatchNorm, all_gather
from ._loader import DataLoader, build_dataloader
from ._native import Images, ShardedBatch, __version__
from ._nested import move_to_cpu, move_to_cuda, reduce_tensors, tensors_to_np, tensors_to_scalars
from ._optim import SGD, Adam, AdamW, Optimizer
from ._parallel import DataParallel, wrap_distributed_model, wrap_non_distributed_model
from ._run_state import LogBuffer
from ._runner import Finished, Runner
from ._samplers import DistributedSampler, GroupSampler
from ._text_line import TextLine, TextLineResize
from ._weights import LoadReport, class_map, load_checkpoint, load_state_dict

__all__ = [
    "SGD", "Adam", "AdamW", "DataContainer", "DataLoader", "DataParallel", "DistributedSampler",
    "EarlyStopping", "Ema", "Error", "Finished", "GroupSampler", "Hook", "ImageData", "Images",
    "Interrupted", "LoadReport", "LogBuffer", "MinibatchStdDev", "NonFiniteError", "Optimizer",
    "Priority", "Runner", "SampleInfo", "Scheduler", "ShardedBatch", "StepInfo", "SyncBatchNorm",
    "TextLine", "TextLineResize", "TorchScheduler", "__version__", "all_gather", "barrier",
    "build_dataloader", "class_map", "collate", "get_dist_info", "init", "load_checkpoint",
    "load_state_dict", "master_only", "move_to_cpu", "move_to_cuda", "reduce_tensors",
    "sample_info", "scatter", "step_info", "tensors_to_np", "tensors_to_scalars",
    "wrap_distributed_model", "wrap_non_distributed_model",
]  # fmt: skip

# Tracebacks and pickles then name the package, and no private module.
for _public in map(globals().get, __all__):
    if isinstance(_public, type) and _public.__module__ != __name__:
        _public.__module__ = __name__
