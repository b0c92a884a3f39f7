"""Runs isotrain's device tests, and ResNet-50 beside PyTorch, with the PyTorch of this Python.

Without a GPU, or with --cpu, the tests run on their own plug-in and the benchmark is a miniature.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import processes
from processes import ROOT, isotrain
from resnet50 import compare_resnet50
from results import print_table, say

# In a process of its own, so that this one holds no GPU and no memory.
ASK_TORCH = "import torch; print(torch.__version__, torch.cuda.device_count(), torch.__file__)"


def environment(libtorch: Path, device: str, scratch: str) -> dict[str, str]:
    earlier = os.environ.get("LD_LIBRARY_PATH")
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(libtorch / "lib"), earlier])),
        "ISOTRAIN_CACHE_DIR": scratch,
        "ISOTRAIN_TEST_DEVICE": device,
        "ISOTRAIN_TEST_PLUGIN": str(ROOT / "libmock.so"),
        "ISOTRAIN_TEST_ROOT": str(ROOT),
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="leave any GPU alone")
    parser.add_argument("--only", choices=["tests", "bench"])
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", default=3)
    parser.add_argument("names", nargs="*", help="run only the tests whose names contain these")
    args = parser.parse_args()

    needed = (ROOT / "torch-version").read_text().strip()
    asked = subprocess.run(
        [sys.executable, "-c", ASK_TORCH], capture_output=True, text=True, check=False
    )
    found, count, file = (
        ("none", "0", "") if asked.returncode else asked.stdout.strip().split(" ", 2)
    )
    if found.split(".")[:2] != needed.split(".")[:2]:
        sys.exit(
            f"error: this bundle needs torch {needed}, and {sys.executable} has {found}\n"
            "hint: PYTHON chooses the Python"
        )
    gpus = 0 if args.cpu else int(count)
    with tempfile.TemporaryDirectory() as scratch:
        processes.ENVIRONMENT |= environment(Path(file).parent, "cuda" if gpus else "mock", scratch)
        commands = [isotrain("doctor", *(["--device=cuda", f"--nproc={gpus}"] if gpus else []))]
        if args.only != "bench":
            say(f"Testing on {gpus} GPU(s)" if gpus else "Testing on the plug-in, without a GPU")
            on_gpus = ["--include-ignored", "--test-threads=4"] if gpus else []
            commands.append([str(ROOT / "device-tests"), *on_gpus, *args.names])
        statuses = [subprocess.call(command, env=processes.ENVIRONMENT) for command in commands]
        if args.only != "tests":
            print_table(gpus or 1, compare_resnet50(gpus, args.rounds, Path(scratch)))
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main())
