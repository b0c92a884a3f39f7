"""Runs isotrain's device tests, and benchmarks beside DDP, with the PyTorch of this Python.

Without a GPU, or with --cpu, the tests run on their own plug-in and the benchmark is a miniature.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import processes
from own_models import GPU_MODELS, compare_on_gpus
from processes import ROOT, Command, isotrain
from resnet50 import compare_command, compare_compiled, prepare
from results import Comparison, print_table, say

BENCHMARKS = [*GPU_MODELS, "jpegs", "command"]
# In a process of its own, so that this one holds no GPU and no memory.
ASK_TORCH = "import torch; print(torch.__version__, torch.cuda.device_count(), torch.__file__)"


def environment(device: str, libtorch: Path | None, scratch: str) -> dict[str, str]:
    """`libtorch` is given if the bundle's programs are built for it."""
    variables = {
        "ISOTRAIN_CACHE_DIR": scratch,
        "ISOTRAIN_TEST_DEVICE": device,
        "ISOTRAIN_TEST_ROOT": str(ROOT),
    }
    if libtorch:
        folders = [str(libtorch / "lib"), os.environ.get("LD_LIBRARY_PATH")]
        variables["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
        variables["ISOTRAIN_TEST_PLUGIN"] = str(ROOT / "libmock.so")
    return variables


def engine_fits(torch_version: str) -> bool:
    file = ROOT / "torch-version"
    if not file.exists():
        return False
    needed = file.read_text().strip()
    fits = torch_version.split(".")[:2] == needed.split(".")[:2]
    if not fits:
        say(f"Leaving out the engine's half: it needs torch {needed}, and this is {torch_version}")
    return fits


def tests(gpus: int, has_engine: bool, names: list[str]) -> list[Command]:
    on_device = ["--device=cuda", f"--nproc={gpus}"] if gpus else []
    pytest = [sys.executable, "-m", "pytest", "-q", str(ROOT / "tests/python/test_devices.py")]
    chosen = " or ".join(name.replace("::", "") for name in names)
    commands = [[str(Path(sys.executable).with_name("isotrain")), "doctor", *on_device]]
    commands.append([*pytest, "-k", chosen])
    if has_engine:
        flags = ["--include-ignored", "--test-threads=4"] if gpus else []
        commands += [isotrain("doctor", *on_device), [str(ROOT / "device-tests"), *flags, *names]]
    return commands


def all_pass(commands: list[Command]) -> bool:
    """Runs them side by side, and shows their output one after another."""
    logs = [tempfile.TemporaryFile("w+") for _ in commands]  # noqa: SIM115
    started = [
        subprocess.Popen(command, env=processes.ENVIRONMENT, stdout=log, stderr=log)
        for command, log in zip(commands, logs, strict=True)
    ]
    for process, log in zip(started, logs, strict=True):
        process.wait()
        log.seek(0)
        print(log.read(), flush=True)
    return not any(process.returncode for process in started)


def benchmarks(parts: list[str], gpus: int, rounds: int, scratch: Path) -> Iterator[Comparison]:
    for part in parts:
        if part in GPU_MODELS:
            yield from compare_on_gpus(part, gpus, rounds)
            continue
        folder = scratch / part
        folder.mkdir()
        plan = prepare(gpus, folder)
        if part == "command":
            yield from compare_command(plan, rounds, folder)
        else:
            for own in dict.fromkeys([plan, plan.limited_by_decoding()]):
                yield compare_compiled(own, rounds, folder)


def main() -> int:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="leave any GPU alone")
    parser.add_argument("--only", choices=["tests", "bench", *BENCHMARKS])
    parser.add_argument("--no-engine", action="store_true", help="only the Python half")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", default=1)
    parser.add_argument("names", nargs="*", help="run only the tests whose names contain these")
    args = parser.parse_args()

    asked = subprocess.run(
        [sys.executable, "-c", ASK_TORCH], capture_output=True, text=True, check=False
    )
    if asked.returncode:
        sys.exit(f"error: torch cannot be imported:\n{asked.stderr}hint: PYTHON chooses the Python")
    version, count, file = asked.stdout.strip().split(" ", 2)
    gpus = 0 if args.cpu else int(count)
    has_engine, passed = not args.no_engine and engine_fits(version), True
    with tempfile.TemporaryDirectory() as scratch:
        libtorch = Path(file).parent if has_engine else None
        processes.ENVIRONMENT |= environment("cuda" if gpus else "mock", libtorch, scratch)
        if args.only in (None, "tests"):
            say(
                f"Testing on the GPUs ({gpus})" if gpus else "Testing on the plug-in, without a GPU"
            )
            passed = all_pass(tests(gpus, has_engine, args.names))
        if args.only != "tests":
            parts = [args.only] if args.only in BENCHMARKS else BENCHMARKS
            parts = [part for part in parts if has_engine or part != "command"]
            print_table(gpus or 1, benchmarks(parts, gpus, args.rounds, Path(scratch)))
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
