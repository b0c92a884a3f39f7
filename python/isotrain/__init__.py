"""Data-parallel training of any `nn.Module`, to the same bits on any number of processes.

A `Runner` trains a model on a `DataLoader`'s batches, and calls `Hook`s. For a loop of your own,
`DataParallel` is the runner's step, and `Run` all the rest. `isotrain launch` or torchrun starts
the processes.

The private packages are layers, each of which imports only from earlier ones: `_base`, `_device`,
`_distributed`, `_state`, `_data`, `_kernels`, `_parallel`, `_optim`, `_weights`, `_runner` and
`_openmmlab`. `_native` is Rust.
"""

from _isotrain_start import require_torch as _require_torch

_require_torch()

from ._base.context import SampleInfo, StepInfo, sample_info, step_info
from ._base.errors import Error, Interrupted, NonFiniteError
from ._base.nested import move_to_cpu, move_to_cuda, tensors_to_np, tensors_to_scalars
from ._data.batches import ShardedBatch
from ._data.collate import DataContainer, collate
from ._data.images import ImageData
from ._data.loader import DataLoader, build_dataloader
from ._data.samplers import DistributedSampler, GroupSampler
from ._data.scatter import scatter
from ._data.streams import Stream
from ._data.text_line import TextLine, TextLineResize
from ._distributed.batch_norm import SyncBatchNorm
from ._distributed.job import barrier, get_dist_info, init, master_only
from ._distributed.layers import MinibatchStdDev, all_gather
from ._distributed.reduce import reduce_tensors
from ._native import Images, __version__
from ._native import prepare_for_training as _prepare_for_training
from ._optim.builtin import SGD, Adam, AdamW, Optimizer
from ._parallel.wrapper import DataParallel, wrap_distributed_model, wrap_non_distributed_model
from ._runner.builtin_hooks import EarlyStopping, Ema, Scheduler
from ._runner.hooks import Hook, Priority
from ._runner.run import Run
from ._runner.runner import Finished, Runner
from ._runner.schedulers import TorchScheduler
from ._runner.state import LogBuffer
from ._weights import LoadReport, class_map, load_checkpoint, load_state_dict

_prepare_for_training()

__all__ = [
    "SGD", "Adam", "AdamW", "DataContainer", "DataLoader", "DataParallel", "DistributedSampler",
    "EarlyStopping", "Ema", "Error", "Finished", "GroupSampler", "Hook", "ImageData", "Images",
    "Interrupted", "LoadReport", "LogBuffer", "MinibatchStdDev", "NonFiniteError", "Optimizer",
    "Priority", "Run", "Runner", "SampleInfo", "Scheduler", "ShardedBatch", "StepInfo", "Stream",
    "SyncBatchNorm",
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
