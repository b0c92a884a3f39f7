"""Writes what Pillow makes of image files, for `crates/data/tests/data/decoding.rs`.

pillow_images.py OUT [IMAGE...]. With no image, it first writes some of its own to OUT.
"""

import sys
from pathlib import Path

import numpy as np
from pictures import picture, write_lines, write_raw
from PIL import Image, ImageOps

out = Path(sys.argv[1])
paths = [Path(path) for path in sys.argv[2:]]


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return {"exif": exif}


def save(name, image, **options):
    paths.append(out / name)
    image.save(paths[-1], **options)


def in_rgb(image):
    # Pillow clips 16-bit grey to white.
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    return image.convert("RGB")


if not paths:
    more_frames = {"save_all": True, "append_images": [picture(97, 60).rotate(90)]}
    for name, mode, options in [
        ("plain.png", "RGB", {}),
        ("png.JPEG", "RGB", {"format": "PNG"}),
        ("alpha.png", "RGBA", {}),
        ("palette.png", "P", {"transparency": 3}),
        ("grey.png", "L", {}),
        ("grey-alpha.png", "LA", {}),
        ("bits.png", "1", {}),
        ("turned.png", "RGB", turned(6)),
        ("plain.jpg", "RGB", {"quality": 90}),
        ("progressive.jpg", "RGB", {"progressive": True, "subsampling": 0}),
        ("grey.jpg", "L", {}),
        ("cmyk.jpg", "CMYK", {}),
        ("rgb.jpg", "RGB", {"keep_rgb": True}),
        ("restarts.jpg", "RGB", {"restart_marker_rows": 1}),
        ("stereo.jpg", "RGB", {"format": "MPO", **more_frames}),
        *[(f"turned-{turn}.jpg", "RGB", turned(turn)) for turn in range(2, 9)],
        ("plain.gif", "P", {}),
        ("clear.gif", "P", {"transparency": 40}),
        ("moving.gif", "RGB", more_frames),
        ("plain.tif", "RGB", {}),
        ("lzw.tif", "RGBA", {"compression": "tiff_lzw"}),
        ("deflate.tif", "L", {"compression": "tiff_adobe_deflate"}),
        ("fax.tif", "1", {"compression": "group4"}),
        ("palette.tif", "P", {}),
        ("grey-alpha.tif", "LA", {}),
        ("cmyk.tif", "CMYK", {}),
        ("jpeg.tif", "RGB", {"compression": "jpeg"}),
        ("ycbcr.tif", "YCbCr", {"compression": "jpeg"}),
        ("lossy.webp", "RGB", {}),
        ("exact.webp", "RGB", {"lossless": True, **turned(8)}),
        ("plain.bmp", "RGB", {}),
        ("palette.bmp", "P", {}),
    ]:
        save(name, picture(97, 60).convert(mode), **options)
    for name in ["40000.png", "40000.tif"]:
        save(name, Image.fromarray(np.full((3, 5), 40000, np.uint16)))

    # Some cameras leave stray bytes between the headers, and others after the end.
    plain = (out / "plain.jpg").read_bytes()
    paths.append(out / "padded.jpg")
    paths[-1].write_bytes(plain.replace(b"\xff\xdb", b"\0\0\0\0\0\xff\xdb", 1) + b"trailer")

cases = []
for path in paths:
    try:
        image = Image.open(path)
    except OSError as error:
        print(f"Pillow cannot read {path}: {error}")
        continue
    lossy = image.format in ("JPEG", "MPO") or image.info.get("compression") == "jpeg"
    if image.format == "WEBP" and image.is_animated:
        write_raw(out / f"{len(cases)}.opacity", image.getchannel("A").convert("RGB"))
    write_raw(out / f"{len(cases)}.stored", in_rgb(image))
    write_raw(out / f"{len(cases)}.upright", in_rgb(ImageOps.exif_transpose(image)))
    cases.append({"path": str(path), "lossy": lossy or b"VP8 " in path.read_bytes()})
write_lines(out / "images.jsonl", cases)
