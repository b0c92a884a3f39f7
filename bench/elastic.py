"""What a lost process costs with `--min-nproc`, beside DDP under torchrun's restarts."""

import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

from processes import ENVIRONMENT, KEEP_FREED_MEMORY, ROOT, Command, run, torchrun
from results import Comparison, say
from training import Training
from verifying import added_times

KILL_EVERY, KILLS = 30, 3
# The peer's steps between checkpoints, of which it gets the best.
INTERVALS = [10, 30]
LAUNCH = [str(Path(sys.executable).with_name("isotrain")), "launch"]


class Job:
    """Each of its ranks appends a line with the step, the time and its process to a file."""

    def __init__(self, steps: Path) -> None:
        self._steps = steps

    def lines(self) -> list[tuple[int, float, int]]:
        rows = map(str.split, self._steps.read_text().split("\n")[:-1])
        return [(int(step), float(at), int(pid)) for step, at, pid in rows]

    def wait_for_step(self, step: int) -> None:
        while not any(own >= step for own, _, _ in self.lines()):
            time.sleep(0.05)

    def kill_a_rank(self) -> float:
        os.kill(self.lines()[-1][2], signal.SIGKILL)
        return time.time()


@contextmanager
def running(command: Command, scratch: Path) -> Iterator[Job]:
    folder = scratch / str(time.time_ns())
    folder.mkdir()
    (folder / "steps").touch()
    quiet = subprocess.DEVNULL
    process = subprocess.Popen([*command, folder], env=ENVIRONMENT, stdout=quiet, stderr=quiet)
    try:
        yield Job(folder / "steps")
    finally:
        process.terminate()
        process.wait()


def _ours(nproc: int) -> Command:
    flags = [f"--nproc={nproc}", "--min-nproc=1", "--max-restarts=99"]
    return [*LAUNCH, *flags, str(ROOT / "bench/python_resnet18.py"), str(nproc)]


class UnderKills(NamedTuple):
    steps_a_minute: float
    """Those that last."""
    usual_step: float
    """The median, in seconds."""
    pauses: list[float]
    """From each kill to the next finished step."""
    next_steps: list[float]
    """The step after that one, on the same processes."""


def _under_kills(command: Command, scratch: Path) -> UnderKills:
    with running(command, scratch) as job:
        job.wait_for_step(3)
        began, kills = time.time(), []
        for number in range(KILLS):
            time.sleep(max(0, began + (number + 0.5) * KILL_EVERY - time.time()))
            kills.append(job.kill_a_rank())
        time.sleep(max(0, began + KILLS * KILL_EVERY - time.time()))
        lines = job.lines()
    ends = [next(same)[1] for _, same in groupby(lines, key=lambda line: line[0])]
    # A step that ends just after a kill had all that it needed of that rank.
    following = [[at for at in ends if at > kill + 0.05] for kill in kills]
    return UnderKills(
        steps_a_minute=(lines[-1][0] - 3) * 60 / (KILLS * KILL_EVERY),
        usual_step=statistics.median(end - start for start, end in pairwise(ends)),
        pauses=[own[0] - kill for own, kill in zip(following, kills, strict=True)],
        next_steps=[own[1] - own[0] for own in following],
    )


def compare_under_kills(nproc: int, scratch: Path) -> Iterator[Comparison | str]:
    work = f"Python ResNet-18, 64 px, a kill every {KILL_EVERY} s"
    say(work)
    ours = {
        "isotrain": _under_kills(_ours(nproc), scratch),
        "fast_kernels": _under_kills([*_ours(nproc), "--fast-kernels"], scratch),
    }
    restarting = torchrun(nproc, "ddp_restarts")
    restarting.insert(restarting.index("--rdzv-backend=c10d"), "--max-restarts=99")
    peers = [[*KEEP_FREED_MEMORY, *restarting, str(interval)] for interval in INTERVALS]
    best = max(_under_kills(peer, scratch) for peer in peers)
    for name, own in ours.items():
        rounds = [(own.steps_a_minute, best.steps_a_minute)]
        yield Comparison(f"{work}, {name}", "steps/min", True, rounds)
    for name, own in (ours | {"torchrun": best}).items():
        yield (
            f"{name} keeps {own.steps_a_minute * own.usual_step / 60:.0%} of its usual"
            f" {60 / own.usual_step:.0f} steps a minute. From a kill to the next finished step it"
            f" takes {statistics.median(own.pauses):.2f} s at the median and"
            f" {max(own.pauses):.2f} s at most, and such a step alone"
            f" {statistics.median(own.next_steps):.2f} s"
        )


def costs_without_a_fault(work: Training, nproc: int, rounds: int, scratch: Path) -> Iterator[str]:
    out, flags = scratch / "run", ["--min-nproc=1", "--max-restarts=9"]
    run(work.command(nproc, scratch / "recipe"))
    script = [str(ROOT / "bench/python_lenet.py"), str(scratch / "recipe/recipe.toml"), str(out)]

    def speed(from_python: bool, flags: list[str]) -> float:
        command = work.command(nproc, out)
        run([*LAUNCH, f"--nproc={nproc}", *flags, *script] if from_python else [*command, *flags])
        return work.logged_speed(out)

    sides = {"plain": lambda: speed(False, []), "the flags": lambda: speed(False, flags)}
    yield from added_times(work.name, rounds, sides)
    sides = {"plain": lambda: speed(True, []), "the flags": lambda: speed(True, flags)}
    yield from added_times(f"{work.name}, from Python", rounds, sides)
