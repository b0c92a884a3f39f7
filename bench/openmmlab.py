"""Fine-tunes mmpretrain's stock ResNet-18 config with `isotrain train`, and with mmengine's DDP."""

import functools
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from processes import KEEP_FREED_MEMORY, ROOT, isotrain, run, torchrun
from results import Comparison, say

STOCK = "mmpretrain/.mim/configs/resnet/resnet18_8xb32_in1k.py"
WEIGHTS = "hf:timm/resnet18.a1_in1k"
BATCH, EPOCHS = 8, 4
TO_PTH = (
    "import sys, torch, safetensors.torch as s; torch.save(s.load_file(sys.argv[1]), sys.argv[2])"
)


class Result(NamedTuple):
    images_per_s: float
    accuracy: float


def output_of(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True).strip()


class FineTuning:
    def __init__(self, photos: Path, nproc: int, scratch: Path) -> None:
        self.photos, self.nproc, self.scratch = photos.absolute(), nproc, scratch
        self.python = output_of(sys.executable, ROOT / "scripts/openmmlab_environment.py")
        (self.stock,) = Path(self.python).parents[1].glob(f"lib/python3.10/site-packages/{STOCK}")
        self.weights = scratch / "resnet18.pth"
        output_of(
            self.python,
            "-c",
            TO_PTH,
            output_of(*isotrain("weights", "fetch", WEIGHTS)),
            self.weights,
        )

    def _config(self, folder: Path, seed: int, workers: int, epochs: int) -> Path:
        def loader(part: str) -> dict[str, object]:
            root = {"data_root": str(self.photos / part), "split": ""}
            classes = sorted(path.name for path in (self.photos / part).iterdir())
            return {
                "batch_size": BATCH,
                "num_workers": workers,
                "persistent_workers": workers > 0,
                "dataset": root | {"metainfo": {"classes": classes}},
            }

        pretrained = {"type": "Pretrained", "checkpoint": str(self.weights)}
        classes = len(list((self.photos / "train").iterdir()))
        keys = {
            "_base_": str(self.stock),
            "work_dir": str(folder),
            "randomness": {"seed": seed},
            "model": {"backbone": {"init_cfg": pretrained}, "head": {"num_classes": classes}},
            "train_dataloader": loader("train"),
            "val_dataloader": loader("val"),
            "val_evaluator": {"topk": (1,)},
            "optim_wrapper": {"optimizer": {"lr": 0.02}},
            "param_scheduler": {"milestones": [3]},
            "train_cfg": {"max_epochs": epochs, "val_interval": epochs},
            "log_processor": {"window_size": 1},
            "default_hooks": {"logger": {"interval": 1}, "checkpoint": {"interval": -1}},
        }
        path = folder / "flowers.py"
        path.write_text("".join(f"{key} = {value!r}\n" for key, value in keys.items()))
        return path

    def train(self, is_ours: bool, seed: int, workers: int, epochs: int = EPOCHS) -> Result:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        config = self._config(folder, seed, workers, epochs)
        if is_ours:
            variables = [f"ISOTRAIN_PYTHON={self.python}", f"PYTHONPATH={ROOT / 'python'}"]
            ranks = ["--shards", self.nproc, "--nproc", self.nproc, "--checkpoint-every", 10**6]
            run(["env", *variables, *isotrain("train", config, *ranks)])
        else:
            run(
                [
                    *KEEP_FREED_MEMORY,
                    self.python,
                    *torchrun(self.nproc, "mmengine_config", config)[1:],
                ]
            )
        (log,) = folder.glob("*/vis_data/scalars.json")
        *steps, validation = map(json.loads, log.read_text().splitlines())
        # Upstream's own timer, on both sides. The first steps warm up.
        seconds = statistics.mean(step["time"] for step in steps[3:])
        return Result(BATCH * self.nproc / seconds, validation["accuracy/top1"])


def compare_configs(
    photos: Path, nproc: int, rounds: int, scratch: Path
) -> Iterator[Comparison | str]:
    name = f"mmpretrain's ResNet-18 config, 224 px photos, batch {BATCH * nproc}, against mmengine"
    say(f"{name}: {rounds} rounds")
    job = FineTuning(photos, nproc, scratch)
    sides = []
    for is_ours in (True, False):
        trials = {workers: job.train(is_ours, 0, workers, epochs=1) for workers in (0, 1)}
        fastest = max(trials, key=lambda workers: trials[workers].images_per_s)
        sides.append(functools.partial(job.train, is_ours, workers=fastest))
    results = [(sides[0](seed), sides[1](seed)) for seed in range(rounds)]
    speeds = [(ours.images_per_s, peer.images_per_s) for ours, peer in results]
    yield Comparison(name, "images/s", True, speeds)
    for side, own in zip(["isotrain", "mmengine"], zip(*results, strict=True), strict=True):
        scores = [result.accuracy for result in own]
        listed = ", ".join(f"{score:.1f}" for score in scores)
        mean, deviation = statistics.mean(scores), statistics.pstdev(scores)
        yield f"Accuracy of {side}, by seed: {listed} (mean {mean:.1f}, deviation {deviation:.1f})"
