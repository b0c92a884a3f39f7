"""Writes what Pillow and torchvision make of images, for `crates/data/tests/oracle.rs`.

pillow_images.py OUT [IMAGE...]. With no image, it first writes some of its own to OUT.
"""

import struct
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision import transforms
from torchvision.transforms import functional

out = Path(sys.argv[1])
paths = [Path(path) for path in sys.argv[2:]]


def picture(width, height):
    y, x = np.mgrid[:height, :width]
    waves = [np.sin(x / 7 + y / 11), np.cos(x / 13 - y / 5), np.sin(x * y / 900)]
    return Image.fromarray((127.5 + 127 * np.stack(waves, axis=-1)).astype(np.uint8))


if not paths:
    for name, size, mode, options in [
        ("wide.png", (97, 60), "RGB", {}),
        ("tall.png", (41, 90), "RGBA", {}),
        ("small.png", (21, 35), "P", {}),
        ("grey.png", (50, 50), "L", {}),
        ("plain.jpg", (97, 60), "RGB", {"quality": 90}),
        ("progressive.jpg", (64, 83), "RGB", {"progressive": True, "subsampling": 0}),
        ("grey.jpg", (50, 33), "L", {}),
        ("cmyk.jpg", (40, 40), "CMYK", {}),
    ]:
        paths.append(out / name)
        picture(*size).convert(mode).save(paths[-1], **options)

    # Some cameras leave stray bytes between the headers.
    plain = (out / "plain.jpg").read_bytes()
    paths.append(out / "padded.jpg")
    paths[-1].write_bytes(plain.replace(b"\xff\xdb", b"\0\0\0\0\0\xff\xdb", 1))

for number, path in enumerate(paths):
    image = Image.open(path).convert("RGB")
    window = (1, 2, image.height * 2 // 3, image.width // 2)
    for step, result in {
        "decode": image,
        "resize": functional.resize(image, 48),
        "center_crop": functional.center_crop(image, 38),
        "flip": functional.hflip(image),
        "resized_crop": functional.resized_crop(image, *window, [32, 32]),
    }.items():
        (out / f"{number}.{step}").write_bytes(struct.pack("<II", *result.size) + result.tobytes())
    normalized = functional.normalize(functional.to_tensor(image), [0.4, 0.5, 0.6], [0.2, 0.3, 0.1])
    (out / f"{number}.normalize").write_bytes(normalized.numpy().tobytes())
(out / "images.txt").write_text("\n".join(map(str, paths)))

# The mean left, top, width and height of many random windows, for three shapes of image.
torch.manual_seed(0)
lines = []
for width, height in [(320, 240), (100, 400), (1000, 20)]:
    blank = torch.empty(1, height, width)
    draw = transforms.RandomResizedCrop.get_params
    windows = [draw(blank, [0.08, 1.0], [3 / 4, 4 / 3]) for _ in range(5000)]
    top, left, h, w = np.mean(windows, axis=0)
    lines.append(" ".join(map(str, [width, height, left, top, w, h])))
(out / "windows.txt").write_text("\n".join(lines))
