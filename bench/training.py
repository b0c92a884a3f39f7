"""isotrain's side of a training benchmark."""

import itertools
import shutil
import statistics
from dataclasses import dataclass, replace
from pathlib import Path

from processes import ROOT, Command, isotrain, json_lines, run


@dataclass
class Training:
    name: str
    recipe: str
    settings: dict[str, object]
    warm_up: int
    steps: int
    device: str = "cpu"
    # Whether a peer can hold the whole data set, already transformed.
    fits_in_a_tensor: bool = False

    def but(self, settings: dict[str, object]) -> "Training":
        return replace(self, settings=self.settings | settings)

    def command(self, nproc: int, out: Path) -> Command:
        shutil.rmtree(out, ignore_errors=True)
        # The peer neither validates nor saves, so here both wait for the end.
        lengths = ["train.steps", "val.every_steps", "checkpoint.every_steps"]
        settings: dict[str, object] = dict.fromkeys(lengths, self.steps)
        settings |= {"log.every_steps": self.warm_up, "train.shards": nproc} | self.settings
        overrides = [f"--set={key}={value}" for key, value in settings.items()]
        flags = ["--nproc", nproc, "--out", out, "--device", self.device]
        return isotrain("train", ROOT / "recipes" / self.recipe, *flags, *overrides)

    def samples_per_s(self, nproc: int, out: Path) -> float:
        run(self.command(nproc, out))
        return self.logged_speed(out)

    def logged_speed(self, out: Path) -> float:
        return logged_speed(out, self.warm_up)


def logged_speed(out: Path, warm_up: int) -> float:
    lines = [line for line in json_lines((out / "log.jsonl").read_text()) if "lr" in line]
    timed = [(before, line) for before, line in itertools.pairwise(lines) if line["step"] > warm_up]
    weights = [line["step"] - before["step"] for before, line in timed]
    rates: list[float] = [line["samples_per_s"] for _, line in timed]
    return statistics.harmonic_mean(rates, weights)
