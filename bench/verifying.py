"""What fingerprints and audits cost: the same training with them and without."""

import shutil
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from processes import ROOT, launch, run
from results import say
from training import Training

AUDIT_EVERY = 100
WITHOUT: dict[str, object] = {"log.fingerprints": "false"}


def added_times(name: str, rounds: int, sides: dict[str, Callable[[], float]]) -> Iterator[str]:
    """Of each side over the one before. Every other round runs them in reverse."""
    say(f"{name}: {rounds} rounds")
    orders = ([*sides][:: -1 if turn % 2 else 1] for turn in range(rounds))
    speeds = [{side: sides[side]() for side in order} for order in orders]
    for before, side in zip(sides, [*sides][1:], strict=False):
        costs = sorted(own[before] / own[side] - 1 for own in speeds)
        spread = f"{costs[0]:+.1%} to {costs[-1]:+.1%}"
        yield f"{name}: {side} cost {statistics.median(costs):+.1%} of the time ({spread})"


def command_costs(work: Training, nproc: int, rounds: int, scratch: Path) -> Iterator[str]:
    # A whole number of audits in the timed steps.
    timed = max(1, (work.steps - work.warm_up) // AUDIT_EVERY) * AUDIT_EVERY
    work, out = replace(work, steps=work.warm_up + timed), scratch / "run"

    def audited() -> float:
        run([*work.command(nproc, out), f"--audit-every={AUDIT_EVERY}"])
        return work.logged_speed(out)

    sides = {
        "plain": lambda: work.but(WITHOUT).samples_per_s(nproc, out),
        "fingerprints": lambda: work.samples_per_s(nproc, out),
        f"audits every {AUDIT_EVERY} steps": audited,
    }
    return added_times(work.name, rounds, sides)


def python_costs(work: Training, nproc: int, rounds: int, scratch: Path) -> Iterator[str]:
    out = scratch / "run"
    for name, own in {"plain": work.but(WITHOUT), "usual": work}.items():
        run(own.command(nproc, scratch / name))

    def speed(name: str, *flags: str) -> float:
        shutil.rmtree(out, ignore_errors=True)
        script, recipe = ROOT / "bench/python_lenet.py", scratch / name / "recipe.toml"
        run(launch(nproc, *flags, script, recipe, out))
        return work.logged_speed(out)

    sides = {
        "plain": lambda: speed("plain"),
        "fingerprints": lambda: speed("usual"),
        f"audits every {AUDIT_EVERY} steps": lambda: speed("usual", f"--audit-every={AUDIT_EVERY}"),
    }
    return added_times(f"{work.name}, from Python", rounds, sides)
