"""Runs the CRNN's weights in PyTorch's own layers, on each line alone and without its padding."""

import sys

import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

saved = load_file(sys.argv[1])
images, widths, logits = (saved.pop(key) for key in ("images", "widths", "logits"))
sizes = [(3, 32, 2), (32, 64, 1), (64, 96, 1), (96, 128, 1)]
blocks = [
    nn.ModuleDict({"conv": nn.Conv2d(a, b, 3, stride, 1, bias=False), "bn": nn.BatchNorm2d(b)})
    for a, b, stride in sizes
]
model = nn.ModuleDict(
    {
        "blocks": nn.ModuleList(blocks),
        "lstm": nn.LSTM(256, 128, bidirectional=True),
        "fc": nn.Linear(256, logits.shape[2]),
    }
)
model.eval().load_state_dict(saved)

for line, width in enumerate(widths.tolist()):
    features = functional.pad(images[line : line + 1, ..., :width], (0, -width % 4))
    for block, pooling in zip(blocks, [1, 2, (2, 1), (2, 1)], strict=True):
        features = block["bn"](block["conv"](features)).relu()
        features = functional.max_pool2d(features, pooling, ceil_mode=True)
    sequence = functional.adaptive_avg_pool2d(features, (2, None)).flatten(1, 2).permute(2, 0, 1)
    theirs = model["fc"](model["lstm"](sequence)[0])[:, 0]
    torch.testing.assert_close(logits[: len(theirs), line], theirs, atol=1e-5, rtol=1e-4)
