"""The loader beside PyTorch's DataLoader, and what a large index costs."""

import json
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from processes import ROOT, Command, isotrain, run
from results import Comparison, say

SECONDS = 4
IMAGES_A_CLASS = 1300
# A GIF of one pixel.
TINY_IMAGE = b"GIF89a\1\0\1\0\x80\0\0\0\0\0\0\0\0,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"


def bench_loader(root: Path, *options: str) -> Command:
    recipe = ROOT / "recipes/image-folder.toml"
    return isotrain("bench", "loader", recipe, f"--set=data.root={root}", "--json", *options)


def rate(command: Command) -> float:
    return float(run(command)[0]["samples_per_s"])


def fastest_peer(photos: Path, pipeline: str) -> Command:
    def command(workers: int) -> Command:
        options = [f"--workers={workers}", f"--pipeline={pipeline}", f"--seconds={SECONDS}"]
        return [sys.executable, "-m", "peers.dataloader", str(photos), *options]

    cores = len(os.sched_getaffinity(0))
    rates = {workers: rate(command(workers)) for workers in (0, cores, cores + 1, 2 * cores)}
    say(f"  DataLoader on {pipeline}, by workers: { {k: round(v) for k, v in rates.items()} }")
    return command(max(rates, key=lambda workers: rates[workers]))


def compare_loading(photos: Path, rounds: int) -> Iterator[Comparison]:
    say(f"Loading: finding PyTorch's best settings, then {rounds} rounds")
    plain = bench_loader(photos, f"--seconds={SECONDS}", "--set=data.val_share=0")
    ours = {"": plain, ", cached": [*plain, "--set=data.cache=true"]}
    peers = {pipeline: fastest_peer(photos, pipeline) for pipeline in ("pillow", "tensors")}
    found = [{name: rate(one) for name, one in (ours | peers).items()} for _ in range(rounds)]
    for pipeline in peers:
        for mode in ours:
            pairs = [(rates[mode], rates[pipeline]) for rates in found]
            work = f"Loading 224 px crops{mode}, against DataLoader on {pipeline}"
            yield Comparison(work, "images/s", True, pairs)


def make_set(root: Path, classes: int) -> None:
    """Links with names as long as ImageNet's, in class folders and in two kinds of list."""
    root.mkdir()
    with (root / "list.txt").open("w") as listing:
        for number in range(classes):
            name = f"n{number:08}"
            (root / name).mkdir()
            files = [f"{name}/{name}_{index:05}.JPEG" for index in range(IMAGES_A_CLASS)]
            (root / files[0]).write_bytes(TINY_IMAGE)
            for file in files[1:]:
                (root / file).hardlink_to(root / files[0])
            listing.writelines(f"{file} {number}\n" for file in files)
    # One line, as json.dump writes it, and never whole in memory: a child's peak counts ours.
    with (root / "list.txt").open() as rows, (root / "list.json").open("w") as document:
        for number, (file, label) in enumerate(map(str.split, rows)):
            document.write(("," if number else "[") + json.dumps({"path": file, "label": label}))
        document.write("]")


def index_cost(root: Path, workers: int) -> tuple[float, float]:
    """The seconds that indexing takes, and the peak resident megabytes of the whole process."""
    form = "folders" if root.is_dir() else "list"
    options = [f"--set=data.format={form}", "--set=data.size=8", "--seconds=1"]
    command = bench_loader(root, *options, f"--workers={workers}")
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status or not process.stdout:
        sys.exit(f"{' '.join(command)} failed")
    return json.load(process.stdout)["index_seconds"], usage.ru_maxrss * 1024 / 1e6


def index_costs(scratch: Path) -> str:
    say("Indexing up to 1.3 million images")
    roots = [scratch / f"{classes}-classes" for classes in (2, 100, 1000)]
    for root in roots:
        make_set(root, int(root.name.split("-")[0]))
    lines = []
    for name in ("", "list.txt", "list.json"):
        _, tenth, whole = (
            statistics.median(index_cost(root / name, 1)[0] for _ in range(3)) for root in roots
        )
        one, many = (
            index_cost(roots[2] / name, workers)[1] - index_cost(roots[0] / name, workers)[1]
            for workers in (1, 16)
        )
        lines.append(
            f"An index of 1.3 million images in {name or 'folders'}: {whole:.2f} s,"
            f" {whole / tenth:.1f}× a tenth's; {one:.0f} MB with 1 worker, {many:.0f} MB with 16"
        )
    for root in roots:
        shutil.rmtree(root)
    return "\n".join(lines)
