"""PyTorch's side of `crates/isotrain/tests/library/weights.rs`.

torch_files.py write OUT: saves one set of tensors in many ways, and as `expected.safetensors`.
torch_files.py same FILE.pth FILE.safetensors: checks that torch.load gives these tensors.
"""

import argparse
import collections
import io
import pickle
import struct
import sys
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from safetensors.torch import load_file, save_file


class Trap:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


class Config(dict):
    pass


def clutter(module):
    """What training scripts keep beside the weights."""
    sgd = torch.optim.SGD(module.parameters(), 0.1)
    loop = {}
    loop["self"] = loop
    return {
        "history": collections.defaultdict(list, loss=[np.float64(n) for n in range(100_000)]),
        "config": Config(class_names=["cat"]),
        "class_to_idx": {"é": 1, "cat": 0},
        "schedule": torch.optim.lr_scheduler.OneCycleLR(sgd, 0.1, total_steps=9),
        "odd": [collections.deque([1]), {0.5: 1, (1, 2): 3, None: 4}, {1, 2}, 2**70, loop],
        "held": argparse.Namespace(x=torch.ones(2, dtype=torch.complex64)),
        "features": np.zeros(10_000_000, np.float32),
        "best": torch.tensor(0.9),
    }


def write_tar(path, values):
    """PyTorch's first format: `w` is every other value of a view of the storage."""

    def dump(*records):
        return b"".join(pickle.dumps(record, 2) for record in records)

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return "3" if value is values else None

    Pickler(main := io.BytesIO(), 2).dump({"w": values})
    storage = struct.pack("<q8f", 8, *values.tolist())
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as tar:
        for name, data in {
            "storages": dump(1, (1, "cpu", torch.FloatStorage)) + storage + dump([(2, 1, 1, 7)]),
            "tensors": dump(1, (3, 2, None)) + struct.pack("<i4x3q", 1, 3, 2, 1),
            "pickle": main.getvalue(),
        }.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    assert torch.load(path, weights_only=False)["w"].tolist() == [2, 4, 6]


def write(out):
    torch.manual_seed(0)
    base = torch.randn(6, 8)
    tensors = {
        "a.weight": base,
        "a.tied": base,
        "b.transposed": base.t(),
        "b.slice": base[1::2, 3:7],
        "b.expanded": base[0, :1].expand(3, 2),
        "c.parameter": torch.nn.Parameter(
            torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last)
        ),
        "c.empty": torch.zeros(0, 4),
        "c.count": torch.tensor(7),
    }
    for kind in ["float16", "bfloat16", "float64", "int32", "int16", "int8", "uint8", "bool"]:
        tensors[f"d.{kind}"] = (base.abs() * 3).to(getattr(torch, kind))
    plain = {key: tensor.detach().contiguous().clone() for key, tensor in tensors.items()}
    save_file(plain, out / "expected.safetensors")

    optimizer = {"state": {0: {"momentum_buffer": base * 2}}, "param_groups": [{"lr": 0.1}]}
    others = {"args": argparse.Namespace(lr=1), "best": np.float64(1), "trap": Trap(out / "sprung")}
    for name, saved in {
        "bare": tensors,
        "mmcv": {"meta": {"CLASSES": ("cat", "é")}, "state_dict": tensors, "optimizer": optimizer},
        "mmengine": {"meta": {"dataset_meta": {"classes": ["cat", "é"]}}, "state_dict": tensors},
        "script": {"model": tensors, "model_ema": {"x": base}, "rng": base} | others,
        "deep": {"checkpoint": {"epoch": 3, "my_net": tensors, "optimizer": optimizer}},
    }.items():
        torch.save(saved, out / f"{name}.zip.pth")
        torch.save(saved, out / f"{name}.legacy.pth", _use_new_zipfile_serialization=False)
    with mock.patch("torch.serialization.location_tag", return_value="cuda:3"):
        torch.save(tensors, out / "gpu.zip.pth")
    assert b"cuda:3" in (out / "gpu.zip.pth").read_bytes()
    torch.save({"generator": tensors, "critic": {"x": base}}, out / "two.pt")
    torch.save({"x": base[0, 0].expand(40_000, 40_000)}, out / "bomb.pt")
    layers = [torch.nn.Linear(2, 3), torch.nn.ReLU(), torch.nn.Linear(3, 1, bias=False)]
    module = torch.nn.Sequential(*layers)
    module.register_buffer("unsaved", base, persistent=False)
    for protocol, is_zip in [(2, True), (2, False), (5, True)]:
        how = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_zip}
        torch.save(module, out / f"module.{protocol}.{is_zip}.pt", **how)
        torch.save(
            {"net_g": tensors} | clutter(module), out / f"clutter.{protocol}.{is_zip}.pt", **how
        )
    torch.jit.save(torch.jit.script(layers[0]), out / "script.pt")
    write_tar(out / "tar.pth", torch.arange(8.0))


def same(pth, safetensors):
    loaded = torch.load(pth, map_location="cpu", weights_only=True)
    tensors, expected = loaded.get("state_dict", loaded), load_file(safetensors)
    torch.testing.assert_close(dict(tensors), expected, rtol=0, atol=0)
    if "check" in loaded.get("meta", {}):
        assert loaded["meta"] == {"check": [None, True, -(2**40), 0.5, "猫", {}]}, loaded["meta"]


{"write": write, "same": same}[sys.argv[1]](*map(Path, sys.argv[2:]))
