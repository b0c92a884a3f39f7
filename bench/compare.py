"""Runs isotrain and its peers in turn on the same work, and prints the median of each ratio."""

import argparse
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from allreduce import compare_all_reduce
from elastic import compare_under_kills, costs_without_a_fault
from hosts import can_make_hosts
from loading import compare_loading, index_costs
from long_runs import compare_saving, memory_drift
from openmmlab import compare_configs
from own_models import MODELS, compare_own_model, model_sizes
from peer_training import compare_across_hosts, compare_python, compare_start, compare_training
from processes import ROOT
from replicas import compare_replicas
from results import Comparison, print_table, say
from training import Training
from verifying import command_costs, python_costs

NEED_PHOTOS = ["resnet", "resnet224", "openmmlab", "hosts", "loader", "verifying-resnet"]
PARTS = [
    "lenet",
    "start",
    "python",
    *MODELS,
    "sizes",
    "replicas",
    "verifying",
    "elastic",
    "kills",
    *NEED_PHOTOS,
    "allreduce",
    "saving",
    "drift",
    "index",
]


def lenet() -> Training:
    data = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    name = "LeNet, Fashion-MNIST, batch 128"
    if not data.is_dir():
        say(f"{data} is missing (Debian's dataset-fashion-mnist); using the bundled sample")
        data, name = ROOT / "data/fashion-mnist-sample", "LeNet, Fashion-MNIST sample, batch 128"
    return Training(name, "fashion-mnist.toml", {"data.root": data}, 50, 450, fits_in_a_tensor=True)


def resnet(photos: Path, size: int) -> Training:
    settings: dict[str, object] = {"data.root": photos, "data.size": size, "data.val_share": 0}
    warm_up, steps = (5, 35) if size < 100 else (2, 8)
    name = f"ResNet-18, {size} px photos, batch 32"
    return Training(name, "image-folder.toml", settings, warm_up, steps)


def run_part(part: str, args: argparse.Namespace, scratch: Path) -> Iterator[Comparison | str]:
    usual = (args.nproc, args.rounds, scratch)
    match part:
        case _ if part in NEED_PHOTOS and not args.photos:
            say(f"Leaving out {part}: it needs --photos, a folder of class folders")
        case "hosts" if not can_make_hosts():
            say("Leaving out hosts: it needs the right to make network namespaces")
        case "lenet":
            yield from compare_training(lenet(), *usual)
        case "start":
            yield compare_start(lenet(), *usual)
        case "python":
            yield compare_python(lenet(), *usual)
        case _ if part in MODELS:
            yield from compare_own_model(part, args.nproc, args.rounds)
        case "sizes":
            for layers in 64, 16:
                yield from model_sizes(layers)
        case "replicas":
            yield from compare_replicas(args.nproc, args.rounds)
        case "verifying":
            yield from command_costs(lenet(), *usual)
            yield from python_costs(lenet(), *usual)
        case "elastic":
            yield from costs_without_a_fault(lenet(), *usual)
        case "kills":
            yield from compare_under_kills(args.nproc, scratch)
        case "verifying-resnet":
            yield from command_costs(resnet(args.photos, 64), *usual)
        case "resnet":
            yield from compare_training(resnet(args.photos, 64), *usual)
        case "resnet224":
            yield from compare_training(resnet(args.photos, 224), *usual)
        case "openmmlab":
            yield from compare_configs(args.photos, *usual)
        case "hosts":
            yield compare_across_hosts(resnet(args.photos, 64), args.link, args.rounds, scratch)
        case "loader":
            yield from compare_loading(args.photos, args.rounds)
        case "allreduce":
            yield from compare_all_reduce(*usual)
        case "saving":
            yield compare_saving(*usual)
        case "drift":
            yield memory_drift(args.nproc, scratch)
        case "index":
            yield index_costs(scratch)


def main() -> None:
    test_data = os.environ.get("ISOTRAIN_TEST_DATA")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", default=5)
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--link", help="a limit on the link between the hosts, such as 1gbit")
    parser.add_argument("--photos", type=Path, default=test_data and Path(test_data) / "flowers")
    args = parser.parse_args()

    results: list[Comparison] = []
    remarks: list[str] = []
    for part in args.only:
        with tempfile.TemporaryDirectory() as scratch:
            for result in run_part(part, args, Path(scratch)):
                if isinstance(result, str):
                    remarks.append(result)
                else:
                    say(result.row())
                    results.append(result)
    print_table(args.nproc, results)
    for remark in remarks:
        print(f"\n{remark}")


if __name__ == "__main__":
    main()
