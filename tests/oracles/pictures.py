"""What the image oracles share."""

import json
import struct

import numpy as np
from PIL import Image


def picture(width, height):
    y, x = np.mgrid[:height, :width]
    waves = [np.sin(x / 7 + y / 11), np.cos(x / 13 - y / 5), np.sin(x * y / 900)]
    return Image.fromarray((120 + 100 * np.stack(waves, axis=-1)).astype(np.uint8))


def write_raw(path, image):
    path.write_bytes(struct.pack("<II", *image.size) + image.tobytes())


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def statistics(draw):
    """The mean and the deviation of each part of 4,000 draws."""
    draws = np.array([draw() for _ in range(4000)], dtype=float)
    return {"mean": draws.mean(axis=0).tolist(), "std": draws.std(axis=0).tolist()}
