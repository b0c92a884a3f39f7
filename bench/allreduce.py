"""The all-reduce over shared memory, beside Gloo's and Open MPI's."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from processes import KEEP_FREED_MEMORY, ROOT, Command, isotrain, run, torchrun
from results import Comparison, in_turn, say

Times = dict[int, float]

# Its own choice, recursive doubling, a ring, a segmented ring, and Rabenseifner's.
MPI_ALGORITHMS = (0, 3, 4, 5, 6)


def times(command: Command) -> Times:
    return {line["bytes"]: line["microseconds"] for line in run(command)}


def open_mpi(nproc: int, scratch: Path) -> list[Command]:
    """A command for each of its algorithms, with and without the kernel's single copy."""
    program, source = scratch / "mpi_allreduce", ROOT / "bench/peers/mpi_allreduce.c"
    subprocess.run(["mpicc.openmpi", "-O2", source, "-o", program], check=True)
    as_root = ["--allow-run-as-root"] if os.geteuid() == 0 else []
    launcher = [*KEEP_FREED_MEMORY, "mpirun.openmpi", *as_root, "--oversubscribe", "-n", str(nproc)]
    shared_memory = "--mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo"
    return [
        [
            *launcher,
            *f"{shared_memory} {copies} --mca coll_tuned_use_dynamic_rules 1".split(),
            *["--mca", "coll_tuned_allreduce_algorithm_segmentsize", "262144"],
            *["--mca", "coll_tuned_allreduce_algorithm", str(algorithm), str(program)],
        ]
        for algorithm in MPI_ALGORITHMS
        for copies in ["", "--mca btl_vader_single_copy_mechanism none"]
    ]


def has_open_mpi() -> bool:
    if not shutil.which("mpicc.openmpi"):
        return False
    probe = ["mpicc.openmpi", "-E", "-include", "mpi.h", "-x", "c", os.devnull]
    return subprocess.run(probe, capture_output=True, check=False).returncode == 0


def compare_all_reduce(nproc: int, rounds: int, scratch: Path) -> Iterator[Comparison]:
    say(f"All-reduce: {rounds} rounds")
    ours = isotrain("bench", "allreduce", "--nproc", nproc, "--json")
    sizes = list(times(ours))
    sides = {
        "isotrain": lambda: times(ours),
        "Gloo": lambda: times(torchrun(nproc, "gloo_allreduce", *sizes)),
    }
    if has_open_mpi():
        commands = open_mpi(nproc, scratch)

        def fastest() -> Times:
            tried = [times([*command, *map(str, sizes)]) for command in commands]
            return {size: min(one[size] for one in tried) for size in sizes}

        sides["Open MPI"] = fastest
    else:
        say("Leaving out Open MPI: it needs Debian's libopenmpi-dev")
    for peer, pairs in in_turn(rounds, sides).items():
        for size in sizes:
            label = f"{size >> 20} MiB" if size >= 1 << 20 else f"{size >> 10} KiB"
            each = [(our[size], their[size]) for our, their in pairs]
            yield Comparison(f"All-reduce of {label}, against {peer}", "µs", False, each)
