"""Checks the built-in models against torchvision and PyTorch.

torchvision_models.py FOLDER MODEL... For each, FOLDER holds the fresh and the trained weights,
and a probe: images with the trained model's logits.
"""

import sys
from pathlib import Path

import torch
from peers.models import build
from safetensors.torch import load_file

folder = Path(sys.argv[1])
torch.manual_seed(0)
for name in sys.argv[2:]:
    model = build(name, 10)
    fresh = load_file(folder / f"{name}-fresh.safetensors")
    assert fresh.keys() == model.state_dict().keys(), name
    for key, theirs in model.state_dict().items():
        ours = fresh[key]
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), key
        if theirs.unique().numel() == 1:
            assert torch.equal(ours, theirs), key
        elif theirs.numel() > 100:
            # Both moments, which tells a uniform from a normal distribution.
            slack = 5 / theirs.numel() ** 0.5
            for moment in [lambda x: x.std(), lambda x: x.abs().mean()]:
                assert abs(moment(ours) / moment(theirs) - 1) < slack, key

    model.load_state_dict(load_file(folder / f"{name}-trained.safetensors"), strict=True)
    probe = load_file(folder / f"{name}-probe.safetensors")
    with torch.no_grad():
        torch.testing.assert_close(
            model.eval()(probe["images"]), probe["logits"], rtol=1e-5, atol=1e-5
        )
