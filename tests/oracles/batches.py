"""Writes torchvision's normalised values and mixing weights, for `crates/data/tests/data`."""

import sys
from pathlib import Path

import torch
from pictures import picture, statistics, write_lines, write_raw
from torchvision.transforms import functional, v2

out = Path(sys.argv[1])
image = picture(97, 60)
write_raw(out / "image", image)
normalized = functional.normalize(functional.to_tensor(image), [0.4, 0.5, 0.6], [0.2, 0.3, 0.1])
(out / "normalized").write_bytes(normalized.numpy().tobytes())

labels = torch.arange(3)
images = (labels * 100 / 255).view(3, 1, 1, 1).expand(3, 3, 16, 24)


def shares_and_shade(mix):
    mixed, shares = mix(images, labels)
    return [*shares.flatten().tolist(), mixed[1].mean().item()]


torch.manual_seed(0)
cases = []
for name, alpha in [("MixUp", 0.2), ("MixUp", 4.0), ("CutMix", 1.0)]:
    mix = getattr(v2, name)(alpha=alpha, num_classes=3)
    cases.append({"name": name, "alpha": alpha} | statistics(lambda m=mix: shares_and_shade(m)))
write_lines(out / "mixes.jsonl", cases)
