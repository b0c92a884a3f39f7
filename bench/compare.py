"""Runs isotrain and PyTorch in turn on the same work, and prints the median of each ratio."""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from hosts import MASTER, can_make_hosts, two_hosts
from loading import compare_loading, index_costs
from processes import (
    ROOT,
    Command,
    isotrain,
    json_lines,
    memory_over_time,
    peak_memory,
    run,
    run_together,
    torchrun,
)
from results import Comparison, print_table, say
from training import Training

Options = tuple[str, ...]


def fastest_options(speed: Callable[[Options], float]) -> Options:
    """Tries the peer's memory layouts, then its worker counts, and keeps the fastest."""
    rates: dict[Options, float] = {}

    def best_after(candidates: list[Options]) -> Options:
        for options in candidates:
            rates[options] = speed(options)
            say(f"  PyTorch with {' '.join(options)}: {rates[options]:,.1f} images/s")
        return max(rates, key=lambda options: rates[options])

    layout = best_after([("--workers=0",), ("--workers=0", "--channels-last")])[1:]
    return best_after([(f"--workers={workers}", *layout) for workers in (1, 2)])


def compare_training(
    work: Training, nproc: int, rounds: int, scratch: Path
) -> Iterator[Comparison]:
    say(f"{work.name}: finding PyTorch's best settings")
    out = scratch / "run"
    run(work.command(nproc, out))
    ddp = torchrun(nproc, "ddp_train", shutil.copy(out / "recipe.toml", scratch))
    peer = [*ddp, *fastest_options(lambda options: run([*ddp, *options])[0]["samples_per_s"])]
    say(f"{work.name}: {rounds} rounds of speed, then memory")
    speeds = [
        (work.samples_per_s(nproc, out), run(peer)[0]["samples_per_s"]) for _ in range(rounds)
    ]
    yield Comparison(f"{work.name}: speed", "images/s", True, speeds)
    # In runs of its own, since reading a process's memory map slows it down.
    memory = [
        (peak_memory(work.command(nproc, out)) / 1e6, peak_memory(peer) / 1e6)
        for _ in range(min(rounds, 3))
    ]
    yield Comparison(f"{work.name}: memory", "MB", False, memory)


def compare_python(work: Training, nproc: int, rounds: int, scratch: Path) -> Comparison:
    name = f"{work.name}, from Python, beside mmengine"
    say(f"{name}: finding its best settings, then {rounds} rounds")
    out = scratch / "run"
    run(work.command(nproc, out))
    recipe = str(shutil.copy(out / "recipe.toml", scratch))
    launch = [str(Path(sys.executable).with_name("isotrain")), "launch", f"--nproc={nproc}"]

    def ours() -> float:
        shutil.rmtree(out)
        run([*launch, str(ROOT / "bench/python_lenet.py"), recipe, str(out)])
        return work.logged_speed(out)

    def theirs(options: Options) -> float:
        return float(run(torchrun(nproc, "mmengine_train", recipe, *options))[0]["samples_per_s"])

    best = fastest_options(theirs)
    return Comparison(name, "images/s", True, [(ours(), theirs(best)) for _ in range(rounds)])


def compare_across_hosts(
    work: Training, rate: str | None, rounds: int, scratch: Path
) -> Comparison:
    name = f"{work.name}, 2 hosts, {rate or 'unlimited'} link"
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
            return float(run_together(on_both(peer))[0]["samples_per_s"])

        ours()
        recipe = shutil.copy(out / "recipe.toml", scratch)
        best = fastest_options(theirs)
        return Comparison(name, "images/s", True, [(ours(), theirs(best)) for _ in range(rounds)])


def compare_all_reduce(nproc: int, rounds: int) -> Iterator[Comparison]:
    say(f"All-reduce: {rounds} rounds")
    times: dict[int, list[tuple[float, float]]] = {}
    for _ in range(rounds):
        ours = run(isotrain("bench", "allreduce", "--nproc", nproc, "--json"))
        theirs = run(torchrun(nproc, "gloo_allreduce", *(line["bytes"] for line in ours)))
        for our, their in zip(ours, theirs, strict=True):
            times.setdefault(int(our["bytes"]), []).append(
                (our["microseconds"], their["microseconds"])
            )
    for size, pairs in times.items():
        label = f"{size >> 20} MiB" if size >= 1 << 20 else f"{size >> 10} KiB"
        yield Comparison(f"All-reduce of {label}", "µs", False, pairs)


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


def trainings(only: list[str], photos: Path | None) -> Iterator[Training]:
    if "lenet" in only:
        data = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
        name = "LeNet, Fashion-MNIST, batch 128"
        if not data.is_dir():
            say(f"{data} is missing (Debian's dataset-fashion-mnist); using the bundled sample")
            data, name = (
                ROOT / "data/fashion-mnist-sample",
                "LeNet, Fashion-MNIST sample, batch 128",
            )
        yield Training(name, "fashion-mnist.toml", {"data.root": data}, warm_up=50, steps=900)
    if "resnet" in only and photos:
        settings: dict[str, object] = {"data.root": photos, "data.size": 64, "data.val_share": 0}
        yield Training(
            "ResNet-18, 64 px photos, batch 32", "image-folder.toml", settings, warm_up=5, steps=35
        )
    elif "resnet" in only:
        say("Leaving out ResNet-18: it needs --photos, a folder of class folders")


def main() -> None:
    parts = [
        "lenet",
        "resnet",
        "python",
        "hosts",
        "allreduce",
        "saving",
        "drift",
        "loader",
        "index",
    ]
    test_data = os.environ.get("ISOTRAIN_TEST_DATA")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", default=5)
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--link", help="a limit on the link between the hosts, such as 1gbit")
    parser.add_argument("--photos", type=Path, default=test_data and Path(test_data) / "flowers")
    args = parser.parse_args()

    results: list[Comparison] = []
    remarks: list[str] = []
    with tempfile.TemporaryDirectory() as scratch:
        for work in trainings(args.only, args.photos):
            results += compare_training(work, args.nproc, args.rounds, Path(scratch))
        for work in trainings(["lenet"] if "python" in args.only else [], None):
            results.append(compare_python(work, args.nproc, args.rounds, Path(scratch)))
        if "hosts" in args.only and can_make_hosts():
            for work in trainings(["resnet"], args.photos):
                results.append(compare_across_hosts(work, args.link, args.rounds, Path(scratch)))
        elif "hosts" in args.only:
            say("Leaving out two hosts: it needs the right to make network namespaces")
        if "saving" in args.only:
            results.append(compare_saving(args.nproc, args.rounds, Path(scratch)))
        if "drift" in args.only:
            remarks.append(memory_drift(args.nproc, Path(scratch)))
        if "index" in args.only:
            remarks.append(index_costs(Path(scratch)))
    if "loader" in args.only and args.photos:
        results += compare_loading(args.photos, args.rounds)
    elif "loader" in args.only:
        say("Leaving out the loader: it needs --photos, a folder of class folders")
    if "allreduce" in args.only:
        results += compare_all_reduce(args.nproc, args.rounds)
    print_table(args.nproc, results)
    for remark in remarks:
        print(f"\n{remark}")


if __name__ == "__main__":
    main()
