"""Writes what torchvision and OpenCV make of images, for `crates/data/tests/data/transforms.rs`.

transforms.py OUT [IMAGE...]. With no image it makes its own, and also samples the random draws.
"""

import math
import sys
from pathlib import Path

import cv2
import numpy as np
import torch
from pictures import picture, statistics, write_lines, write_raw
from PIL import Image
from torchvision import transforms, tv_tensors
from torchvision.transforms import InterpolationMode, autoaugment
from torchvision.transforms.v2 import functional

out = Path(sys.argv[1])
images = [Image.open(path).convert("RGB") for path in sys.argv[2:]]
images = images or [picture(97, 60), picture(41, 90), picture(21, 35), picture(50, 50).convert("L")]


def opencv(image, size):
    return Image.fromarray(cv2.resize(np.asarray(image), size, interpolation=cv2.INTER_LINEAR))


def with_boxes(image):
    """Changes that torchvision makes to an image and to its boxes alike."""
    right, bottom = -max(image.width, 70) % 32 + max(70 - image.width, 0), -image.height % 32
    yield "resize", [], lambda x: functional.resize(x, [48])
    if min(image.size) >= 38:
        yield "center_crop", [], lambda x: functional.center_crop(x, [38])
    yield "crop", [], lambda x: functional.crop(x, 2, -3, 25, 30)
    yield "pad", [], lambda x: functional.pad(x, [0, 0, right, bottom], fill=114)
    yield "flip", [], functional.horizontal_flip
    yield "vertical_flip", [], functional.vertical_flip
    for size in [(32, 17), (130, 75)]:
        yield "stretch", size, lambda x, size=size: functional.resize(x, size[::-1])


def without_boxes(image):
    # Where this pads by an odd number, torchvision moves boxes a pixel further than the image.
    yield "center_crop", [], functional.center_crop(image, [38])
    for size in [(32, 17), (130, 75), (7, 100)]:
        yield "opencv_stretch", size, opencv(image, size)
    factor = min(80 / max(image.size), 48 / min(image.size))
    kept = [int(side * factor + 0.5) for side in image.size]
    yield "opencv_keep_ratio", (80, 48), opencv(image, kept)
    width = min(160, max(48, 16 * round(math.ceil(32 / image.height * image.width) / 16)))
    line = functional.pad(opencv(image, (width, 32)), [0, 0, 160 - width, 0], fill=7)
    yield "opencv_text_line", [], line
    # On floats, since Pillow's 8-bit HSV loses more than the turn does.
    for turn in [-0.4, 0.07, 0.5]:
        result = functional.adjust_hue(functional.pil_to_tensor(image) / 255, turn)
        yield "hue", [turn], functional.to_pil_image((result * 255).round().to(torch.uint8))


def rand_augment(image, boxes):
    space = transforms.RandAugment()._augmentation_space(31, image.size[::-1])
    for name, (magnitudes, signed) in space.items():
        for level, sign in [(9, 1), (9, -1), (23, 1), (30, -1)]:
            amount = float(magnitudes[level]) * (sign if signed else 1) if magnitudes.ndim else 0
            result = autoaugment._apply_op(image, name, amount, InterpolationMode.NEAREST, None)
            pair = [amount, 0] if name.endswith("X") else [0, amount]
            moved = boxes
            if name == "Rotate":
                moved = functional.rotate(boxes, amount)
            elif name.startswith("Translate"):
                moved = functional.affine(boxes, 0, [int(part) for part in pair], 1, [0, 0])
            elif name.startswith("Shear"):
                angles = [math.degrees(math.atan(part)) for part in pair]
                moved = functional.affine(boxes, 0, [0, 0], 1, angles, center=[0, 0])
            yield name, [sign * level / 30], result, moved


def visible(boxes):
    return [box for box in boxes.tolist() if min(box[2] - box[0], box[3] - box[1]) >= 1]


cases = []
for number, image in enumerate(images):
    write_raw(out / f"image-{number}", image)
    corners = torch.tensor([[0.1, 0.2, 0.6, 0.7], [0.55, 0.5, 1, 1]]) * torch.tensor(image.size * 2)
    boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=image.size[::-1])
    results = [(name, args, do(image), do(boxes)) for name, args, do in with_boxes(image)]
    results += [(*result, None) for result in without_boxes(image)]
    for name, args, result, moved in [*results, *rand_augment(image, boxes)]:
        write_raw(out / str(len(cases)), result)
        files = {"before": f"image-{number}", "after": str(len(cases))}
        both = {"boxes_before": boxes.tolist(), "boxes_after": moved is not None and visible(moved)}
        cases.append({"name": name, "args": args} | files | both)
write_lines(out / "cases.jsonl", cases)


def draws(size):
    blank = torch.full((3, *size[::-1]), 9, dtype=torch.uint8)

    def edges(top, left, height, width, padding=0):
        return [edge - padding for edge in (left, top, left + width, top + height)]

    def shade(transform, image):
        return lambda: [np.asarray(transform(image)).mean()]

    window, padded = transforms.RandomResizedCrop.get_params, functional.pad(blank, 4)
    yield "random_resized_crop", lambda: edges(*window(blank, [0.08, 1], [3 / 4, 4 / 3]))
    yield "random_crop", lambda: edges(*transforms.RandomCrop.get_params(padded, (16, 16)), 4)
    if size == (40, 30):
        yield "random_erasing", shade(transforms.RandomErasing(value=255), blank)
        blank = functional.to_pil_image(blank)
        yield "color_jitter", shade(transforms.ColorJitter(brightness=1.5), blank)
        yield "rand_augment", shade(transforms.RandAugment(), blank)


if not sys.argv[2:]:
    torch.manual_seed(0)
    found = [
        {"name": name, "size": size} | statistics(draw)
        for size in [(40, 30), (20, 80), (300, 10)]
        for name, draw in draws(size)
    ]
    write_lines(out / "draws.jsonl", found)
