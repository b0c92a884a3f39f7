"""ResNet-50 from JPEG files beside PyTorch DDP, on every GPU or in miniature on the CPU."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from peer_training import speed
from PIL import Image
from processes import torchrun
from results import Comparison, say
from training import Training

CLASSES = 8


def make_photos(root: Path, count: int) -> None:
    """Smooth noise of ImageNet's usual size. The files are links to a few different ones."""
    originals = [root / f"{index}.jpg" for index in range(min(count, 64))]
    for path in originals:
        noise = Image.frombytes("RGB", (125, 94), os.urandom(125 * 94 * 3))
        noise.resize((500, 375), Image.Resampling.BICUBIC).save(path, quality=90)
    for index in range(count):
        folder = root / "train" / str(index % CLASSES)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{index}.jpg").hardlink_to(originals[index % len(originals)])


def compare_resnet50(gpus: int, rounds: int, scratch: Path) -> Iterator[Comparison]:
    nproc, device = (gpus, "cuda") if gpus else (1, "cpu")
    size, batch, warm_up, steps = (224, 256 * gpus, 20, 200) if gpus else (32, 4, 1, 2)
    workers = max(1, len(os.sched_getaffinity(0)) // nproc - 2)
    photos, out = scratch / "photos", scratch / "run"
    photos.mkdir()
    # One epoch, so that neither loader starts again.
    make_photos(photos, max(batch * steps, CLASSES))
    for deterministic in ["true", "false"] if gpus else ["true"]:
        settings: dict[str, object] = {
            "model.name": "resnet50",
            "data.root": photos / "train",
            "data.size": size,
            "data.val_share": 0,
            "data.workers": workers,
            "optimizer.lr": 1e-3,
            "train.batch_size": batch,
            "train.precision": "bf16" if gpus else "full",
            "train.deterministic": deterministic,
        }
        kernels = "deterministic" if deterministic == "true" else "fastest"
        name = f"ResNet-50 on {device}, {size} px, batch {batch}, {kernels} kernels"
        say(f"{name}: {rounds} round(s)")
        work, pairs = Training(name, "image-folder.toml", settings, warm_up, steps, device), []
        for _ in range(rounds):
            ours = work.samples_per_s(nproc, out)
            recipe = shutil.copy(out / "recipe.toml", scratch)
            flags = [f"--workers={workers}", f"--device={device}", "--channels-last"]
            pairs.append((ours, speed(torchrun(nproc, "ddp_train", recipe, *flags))))
        yield Comparison(name, "images/s", True, pairs)
