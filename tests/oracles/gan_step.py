"""Repeats a GAN's first discriminator step in one process, where R1 outweighs all else.

The runs had a rate of 0 and of 1e-6, and a gamma of 1e9.
"""

import gzip
import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.nn import functional

data, before, after = map(Path, sys.argv[1:])
file = next(data.glob("train-images*"))
pixels = (gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes())[16:]
real = torch.tensor(list(pixels[: 32 * 28 * 28])).view(32, 1, 28, 28) / 127.5 - 1
real.requires_grad_()
saved, stepped = (load_file(run / "model.safetensors") for run in (before, after))
weights = {key: saved[key].requires_grad_() for key in saved if key.startswith("discriminator.")}


def layer(name):
    return [weights[f"discriminator.{name}.{part}"] for part in ("weight", "bias")]


features = real
for block in range(2):
    features = functional.leaky_relu(
        functional.conv2d(features, *layer(f"blocks.{block}"), 2, 1), 0.2
    )
deviation = (features.view(4, 8, -1).var(0, correction=0) + 1e-8).sqrt().mean(1).repeat(4)
features = torch.cat([features, deviation.view(32, 1, 1, 1).expand(32, 1, 7, 7)], 1)
features = functional.leaky_relu(functional.conv2d(features, *layer("last"), 1, 1), 0.2)
logits = functional.linear(features.flatten(1), *layer("score"))
r1 = torch.autograd.grad(logits.sum(), real, create_graph=True)[0].square().sum() / 32
(1e9 / 2 * r1).backward()

logged = json.loads((after / "log.jsonl").read_text())
for key, theirs in [("r1", r1), ("real", logits.sigmoid().mean())]:
    assert abs(logged[f"discriminator.{key}"] / theirs.item() - 1) < 1e-5, (key, logged, theirs)
for key, weight in weights.items():
    if key.endswith("weight"):
        step = -1e-6 * weight.grad
        gap = (stepped[key] - weight - step).norm() / step.norm()
        assert gap < 1e-3, (key, gap)
