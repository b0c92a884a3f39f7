"""Training beside PyTorch DDP and mmengine, which get their fastest settings."""

import functools
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from hosts import MASTER, two_hosts
from processes import (
    KEEP_FREED_MEMORY,
    ROOT,
    Command,
    json_lines,
    launch,
    peak_memory,
    run,
    run_together,
    torchrun,
)
from results import Comparison, in_turn, say
from training import Training

Options = tuple[str, ...]

LAYOUTS: list[Options] = [(), ("--channels-last",)]
# With one, noise can pick a peer's slower setting.
TRIALS = 2


def speed(command: Command, options: Options = ()) -> float:
    return float(run([*KEEP_FREED_MEMORY, *command, *options])[0]["samples_per_s"])


def fastest_options(measure: Callable[[Options], float], loads: bool = True) -> Options:
    """Tries the peer's memory layouts, then if it `loads` its workers, and keeps the fastest."""
    rates: dict[Options, float] = {}

    def best_after(candidates: list[Options]) -> Options:
        for options in candidates * TRIALS:
            rate = measure(options)
            rates[options] = max(rate, rates.get(options, 0))
            say(f"  with [{' '.join(options)}]: {rate:,.1f} images/s")
        return max(rates, key=lambda options: rates[options])

    layout = best_after(LAYOUTS)
    return best_after([(f"--workers={count}", *layout) for count in (1, 2)]) if loads else layout


def at_its_fastest(name: str, command: Command, loads: bool = True) -> Command:
    say(f" Finding the best settings for {name}")
    return [*command, *fastest_options(functools.partial(speed, command), loads)]


def resolved_recipe(work: Training, nproc: int, scratch: Path) -> str:
    run(work.command(nproc, scratch / "run"))
    return str(shutil.copy(scratch / "run/recipe.toml", scratch))


def compare_training(
    work: Training, nproc: int, rounds: int, scratch: Path
) -> Iterator[Comparison]:
    say(work.name)
    recipe, out = resolved_recipe(work, nproc, scratch), scratch / "run"
    ddp = torchrun(nproc, "ddp_train", recipe)
    floor = torchrun(nproc, "floor", recipe)
    peers = {"PyTorch DDP": (ddp, True), "PyTorch's passes alone": (floor, False)}
    if work.fits_in_a_tensor:
        peers["DDP on a tensor"] = ([*ddp, "--as-tensor"], False)
        peers["mmengine"] = (torchrun(nproc, "mmengine_train", recipe), True)
    commands = {name: at_its_fastest(name, *peer) for name, peer in peers.items()}
    native = work.but({"train.reduce": "native"})
    sides: dict[str, Callable[[], float]] = {
        "isotrain": lambda: work.samples_per_s(nproc, out),
        "isotrain with native sums": lambda: native.samples_per_s(nproc, out),
    }
    sides |= {name: functools.partial(speed, command) for name, command in commands.items()}
    say(f" {rounds} rounds of speed, then memory")
    for peer, pairs in in_turn(rounds, sides).items():
        yield Comparison(f"{work.name}, against {peer}", "images/s", True, pairs)
    # In runs of its own, since reading a process's memory map slows it down.
    memory = [
        (peak_memory(work.command(nproc, out)) / 1e6, peak_memory(commands["PyTorch DDP"]) / 1e6)
        for _ in range(min(rounds, 3))
    ]
    yield Comparison(f"{work.name}: memory, against PyTorch DDP", "MB", False, memory)


def compare_start(work: Training, nproc: int, rounds: int, scratch: Path) -> Comparison:
    name = f"{work.name}: to the first step's end, against torchrun"
    say(f"{name}: {rounds} rounds")
    work, out = work.but({"log.every_steps": 1, "train.steps": 2}), scratch / "run"
    peer = torchrun(nproc, "ddp_train", resolved_recipe(work, nproc, scratch))

    def ours() -> float:
        command, began = work.command(nproc, out), time.time()
        run(command)
        return 1e3 * (float(json_lines((out / "log.jsonl").read_text())[0]["wall_time"]) - began)

    def theirs() -> float:
        began = time.time()
        return 1e3 * (float(run(peer)[0]["warm_at"]) - began)

    return Comparison(name, "ms", False, [(ours(), theirs()) for _ in range(rounds)])


def compare_python(work: Training, nproc: int, rounds: int, scratch: Path) -> Comparison:
    name = f"{work.name}, from Python, against mmengine"
    say(f"{name}: {rounds} rounds")
    recipe, out = resolved_recipe(work, nproc, scratch), scratch / "run"

    def ours() -> float:
        shutil.rmtree(out)
        run(launch(nproc, ROOT / "bench/python_lenet.py", recipe, out))
        return work.logged_speed(out)

    peer = at_its_fastest("mmengine", torchrun(nproc, "mmengine_train", recipe))
    return Comparison(name, "images/s", True, [(ours(), speed(peer)) for _ in range(rounds)])


def compare_across_hosts(
    work: Training, rate: str | None, rounds: int, scratch: Path
) -> Comparison:
    name = f"{work.name}, 2 hosts, {rate or 'unlimited'} link, against PyTorch DDP"
    say(f"{name}: finding PyTorch's best settings, then {rounds} rounds")
    out = scratch / "run"
    with two_hosts(rate) as hosts:

        def on_both(command: Command) -> list[Command]:
            job = ["WORLD_SIZE=2", f"MASTER_ADDR={MASTER}", "MASTER_PORT=29500"]
            return [[*host, *job, f"RANK={rank}", *command] for rank, host in enumerate(hosts)]

        def ours() -> float:
            run_together(on_both([*work.command(1, out), "--set=train.shards=2"]))
            return work.logged_speed(out)

        def theirs(options: Options) -> float:
            peer = [sys.executable, "-m", "peers.ddp_train", str(recipe), *options]
            return float(run_together(on_both([*KEEP_FREED_MEMORY, *peer]))[0]["samples_per_s"])

        ours()
        recipe = shutil.copy(out / "recipe.toml", scratch)
        best = fastest_options(theirs)
        return Comparison(name, "images/s", True, [(ours(), theirs(best)) for _ in range(rounds)])
