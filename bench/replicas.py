"""Several shards on a rank that meet in collectives, against a process for each shard."""

import functools
from collections.abc import Iterator

from processes import ROOT, Command, launch, peak_memory, run
from results import Comparison, in_turn, say

SHARDS = 8


def command(nproc: int, work: str) -> Command:
    return launch(nproc, ROOT / "bench/python_replicas.py", work)


def speed(job: Command) -> float:
    return float(run(job)[0]["samples_per_s"])


def megabytes(job: Command) -> float:
    return peak_memory(job) / 1e6


def compare_replicas(nproc: int, rounds: int) -> Iterator[Comparison]:
    synchronised = f"ResNet-18 with SyncBN, {SHARDS} shards, against {SHARDS} processes"
    idle = "ResNet-18 without collectives, with cross_shard=True against without"
    ours, theirs = command(nproc, "sync"), command(SHARDS, "sync")
    for name, measure, jobs in [
        (synchronised, speed, (ours, theirs)),
        (f"Memory, {synchronised}", megabytes, (ours, theirs)),
        (idle, speed, (command(nproc, "idle"), command(nproc, "plain"))),
    ]:
        count = rounds if measure is speed else min(rounds, 3)
        say(f"{name}: {count} rounds")
        sides = {
            "ours": functools.partial(measure, jobs[0]),
            "peer": functools.partial(measure, jobs[1]),
        }
        unit = "images/s" if measure is speed else "MB"
        yield Comparison(name, unit, measure is speed, in_turn(count, sides)["peer"])
