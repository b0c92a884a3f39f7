"""ResNet-50 from JPEG files beside PyTorch DDP, on every GPU or in miniature on the CPU."""

import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from peer_training import speed
from PIL import Image
from processes import ROOT, launch, run, torchrun
from results import Comparison, say
from training import Training, logged_speed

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


@dataclass(frozen=True)
class Plan:
    nproc: int
    device: str
    size: int
    batch: int
    warm_up: int
    steps: int
    precision: str
    compiler: str
    photos: Path
    # Of each rank.
    workers: int

    def title(self, how: str) -> str:
        return f"ResNet-50 on {self.device}, {self.size} px, batch {self.batch}, {how}"

    def limited_by_decoding(self) -> "Plan":
        """So few workers that the GPU waits for them, and fewer steps to make up for it."""
        return replace(self, workers=min(self.workers, 2), steps=min(self.steps, 2 * self.warm_up))

    def peer_speed(self, recipe: object, *flags: str) -> float:
        usual = [f"--workers={self.workers}", f"--device={self.device}", "--channels-last"]
        return speed(torchrun(self.nproc, "ddp_train", recipe, *usual, *flags))


def prepare(gpus: int, scratch: Path) -> Plan:
    photos = scratch / "photos/train"
    if gpus:
        workers = max(1, len(os.sched_getaffinity(0)) // gpus - 2)
        plan = Plan(gpus, "cuda", 224, 256 * gpus, 20, 120, "bf16", "inductor", photos, workers)
    else:
        plan = Plan(1, "cpu", 32, 4, 1, 2, "full", "eager", photos, 1)
    photos.parent.mkdir()
    # One epoch, so that neither loader starts again.
    make_photos(photos.parent, max(plan.batch * plan.steps, CLASSES))
    return plan


def compare_command(plan: Plan, rounds: int, scratch: Path) -> Iterator[Comparison]:
    out = scratch / "run"
    for deterministic in ["true", "false"] if plan.device == "cuda" else ["true"]:
        settings: dict[str, object] = {
            "model.name": "resnet50",
            "data.root": plan.photos,
            "data.size": plan.size,
            "data.val_share": 0,
            "data.workers": plan.workers,
            "optimizer.lr": 1e-3,
            "train.batch_size": plan.batch,
            "train.precision": plan.precision,
            "train.deterministic": deterministic,
        }
        kernels = "deterministic" if deterministic == "true" else "fastest"
        name = plan.title(f"the command, {kernels} kernels, against DDP")
        say(f"{name} (rounds: {rounds})")
        work = Training(name, "image-folder.toml", settings, plan.warm_up, plan.steps, plan.device)
        pairs = []
        for _ in range(rounds):
            ours = work.samples_per_s(plan.nproc, out)
            pairs.append((ours, plan.peer_speed(shutil.copy(out / "recipe.toml", scratch))))
        yield Comparison(name, "images/s", True, pairs)


def compare_compiled(plan: Plan, rounds: int, scratch: Path) -> Comparison:
    """It needs no engine, so it writes the part of a recipe that both sides read."""
    name = plan.title(f"from Python, JPEGs, workers: {plan.workers}, against compiled DDP")
    say(f"{name} (rounds: {rounds})")
    settings = {
        "model.name": "resnet50",
        "data.root": str(plan.photos),
        "data.size": plan.size,
        "data.mean": [0.485, 0.456, 0.406],
        "data.std": [0.229, 0.224, 0.225],
        "data.workers": plan.workers,
        "optimizer.lr": 1e-3,
        "optimizer.momentum": 0.9,
        "optimizer.nesterov": True,
        "optimizer.weight_decay": 1e-4,
        "train.batch_size": plan.batch,
        "train.steps": plan.steps,
        "train.threads": 1,
        "train.precision": plan.precision,
        "train.deterministic": False,
        "log.every_steps": plan.warm_up,
    }
    recipe, out = scratch / "compiled.toml", scratch / "compiled"
    recipe.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items()))
    script = [ROOT / "bench/python_resnet50.py", recipe, out, plan.device, plan.compiler]

    def ours() -> float:
        shutil.rmtree(out, ignore_errors=True)
        run(launch(plan.nproc, *script))
        return logged_speed(out, plan.warm_up)

    pairs = [(ours(), plan.peer_speed(recipe, f"--compile={plan.compiler}")) for _ in range(rounds)]
    return Comparison(name, "images/s", True, pairs)
