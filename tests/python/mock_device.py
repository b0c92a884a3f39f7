"""The Python half of the tests' plug-in device, as a vendor's package would have it."""

import ctypes
import fcntl
import os
import subprocess
from pathlib import Path
from types import ModuleType

import torch
import torch.distributed as dist
from isotrain._distributed.gloo import cut

ROOT = Path(__file__).resolve().parents[2]
TORCH = Path(torch.__file__).parent


def library():
    """Compiles `tests/device/mock.cpp` for this torch, unless that has been done."""
    if built := os.environ.get("ISOTRAIN_TEST_PLUGIN"):
        return built
    source, built = ROOT / "tests/device/mock.cpp", ROOT / f"target/mock-{torch.__version__}.so"
    built.parent.mkdir(exist_ok=True)
    with source.open() as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        if not built.exists() or built.stat().st_mtime < source.stat().st_mtime:
            flags = ["-std=c++20", "-shared", "-fPIC", "-s", "-isystem", TORCH / "include"]
            partial = built.with_suffix(".partial")
            subprocess.run(
                [os.environ.get("CXX", "c++"), *flags, source, "-o", partial], check=True
            )
            partial.rename(built)
    return str(built)


class Backend(dist.ProcessGroup):
    """The vendor's back end. It takes only the device's tensors, and Gloo carries them."""

    calls = 0

    def __init__(self, store, rank, size, _timeout):
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size)

    def getBackendName(self):
        return "mock"

    def abort(self):
        cut(self.gloo)

    def on_host(self, tensors, call):
        Backend.calls += any(tensor.device.type == "mock" for tensor in tensors)
        copies = [tensor.cpu() for tensor in tensors]
        work = call(*copies)
        work.wait()
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.copy_(copy)
        return work

    def broadcast(self, tensors, options):
        return self.on_host(tensors, lambda copy: self.gloo.broadcast([copy], options))

    def allgather(self, outputs, inputs, options=None):
        gather = lambda own, *all_ranks: self.gloo.allgather([list(all_ranks)], [own])  # noqa: E731
        return self.on_host([*inputs, *outputs[0]], gather)

    def alltoall_base(self, inbox, outbox, received, sent, options):
        exchange = lambda *boxes: self.gloo.alltoall_base(*boxes, received, sent, options)  # noqa: E731
        return self.on_host([inbox, outbox], exchange)

    def all_gather_single(self, gathered, own, options):
        return self.allgather([gathered.view(self.size(), -1).unbind()], [own.flatten()])

    # Its name in later versions of torch.
    all_to_all_single = alltoall_base


def register():
    # The plug-in finds torch's symbols in the process.
    for name in ["libc10.so", "libtorch_cpu.so"]:
        ctypes.CDLL(TORCH / "lib" / name, ctypes.RTLD_GLOBAL)
    plugin = ctypes.CDLL(library())
    plugin.mock_manual_seed.argtypes = [ctypes.c_uint64]
    plugin.mock_copy_rng_state.argtypes = [ctypes.c_void_p, ctypes.c_bool]

    def get_rng_state(_device):
        plugin.mock_copy_rng_state((state := torch.get_rng_state()).data_ptr(), False)
        return state

    module = ModuleType("torch.mock")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 3,
        current_device=lambda: torch.accelerator.current_device_index(),
        set_device=lambda device: torch.accelerator.set_device_index(device),
        manual_seed=plugin.mock_manual_seed,
        manual_seed_all=plugin.mock_manual_seed,
        get_rng_state=get_rng_state,
        set_rng_state=lambda state, _: plugin.mock_copy_rng_state(state.data_ptr(), True),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        Stream=side_stream,
        Event=lambda: torch.Event("mock"),
        current_stream=torch.accelerator.current_stream,
        stream=lambda stream: stream,
    )
    torch._register_device_module("mock", module)
    dist.Backend.register_backend("mock", Backend, devices=["cpu", "mock"])


def side_stream(device, priority):
    kind = torch.accelerator.current_stream(device).device_type
    return torch.Stream(stream_id=1, device_index=device.index, device_type=kind)
