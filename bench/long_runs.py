"""What a checkpoint costs, and whether memory grows."""

import statistics
import sys
from pathlib import Path

from processes import json_lines, memory_over_time, run
from results import Comparison, say
from training import Training


def compare_saving(nproc: int, rounds: int, scratch: Path) -> Comparison:
    say(f"Saving ResNet-50 with AdamW: {rounds} rounds")
    settings: dict[str, object] = {
        "model.name": "resnet50",
        "optimizer.name": "adamw",
        "optimizer.lr": 1e-4,
        "train.batch_size": 32,
        "checkpoint.every_steps": 4,
    }
    work, out = Training("", "fashion-mnist.toml", settings, warm_up=1, steps=13), scratch / "run"

    def stall() -> float:
        run(work.command(nproc, out))
        lines = json_lines((out / "log.jsonl").read_text())
        stalls: list[float] = [line["seconds"]["save"][0] for line in lines if "seconds" in line]
        return statistics.median(seconds for seconds in stalls if seconds > 0)

    peer = [sys.executable, "-m", "peers.torch_save", str(scratch), "10"]
    pairs = [(1e3 * stall(), 1e3 * run(peer)[0]["seconds"]) for _ in range(rounds)]
    return Comparison("Training stalled by saving ResNet-50 with AdamW", "ms", False, pairs)


def memory_drift(nproc: int, scratch: Path) -> str:
    say("Memory over 10,000 steps")
    settings: dict[str, object] = {
        "optimizer.name": "adamw",
        "optimizer.lr": 1e-3,
        "train.ema_decay": 0.99,
        "val.every_steps": 100,
        "checkpoint.every_steps": 100,
    }
    work = Training("", "fashion-mnist.toml", settings, warm_up=50, steps=10_000)
    readings = memory_over_time(work.command(nproc, scratch / "run"))
    tenth = len(readings) // 10
    early, late = (statistics.median(readings[at * tenth :][:tenth]) / 1e6 for at in (1, 9))
    return f"Over 10,000 LeNet steps: {early:.1f} MB in the second tenth, {late:.1f} MB in the last"
