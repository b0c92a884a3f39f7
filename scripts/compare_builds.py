"""Trains a fixed set of small jobs with two builds, and compares the weights byte for byte.

A build is a commit, which is built once and kept in `target/builds`, or `.` for what `make build`
has left. Jobs that can be stopped are also begun with the first build and resumed with the second.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from package import add_engine, add_module
from setup import PYTHON
from toolchain import LINK, ROOT, libtorch_version, say

BUILDS = ROOT / "target/builds"
PROGRAMS = ["isotrain", "own_loop", "own_model"]
JOBS = ROOT / "tests/python/jobs"
INTERRUPTED = 75


@dataclass(frozen=True)
class Build:
    programs: Path
    packages: Path


# A command line from a build, the folder for the results, and whether to stop early.
Command = Callable[[Build, Path, bool], list[str | Path]]


@dataclass(frozen=True)
class Job:
    command: Command
    can_stop: bool = False


def recipe(name: str, *settings: str) -> Job:
    def command(build: Build, out: Path, stops: bool) -> list[str | Path]:
        limit = f"train.time_limit={'1ms' if stops else '1h'}"
        overrides = [f"--set={setting}" for setting in [*settings, "train.steps=4", limit]]
        return [build.programs / "isotrain", "train", name, "--nproc=2", "--out", out, *overrides]

    return Job(command, can_stop=True)


def example(name: str, result: str) -> Job:
    return Job(lambda build, out, _: [build.programs / name, "2", out / result])


def script(name: str, *args: str, can_stop: bool = False) -> Job:
    def command(build: Build, out: Path, stops: bool) -> list[str | Path]:
        launch: list[str | Path] = [build.programs / "isotrain", "launch", "--nproc=2"]
        return [*launch, JOBS / name, out, *args, *(["stop"] if stops else [])]

    return Job(command, can_stop)


SET = {
    "recipe-lenet": recipe("fashion-mnist", "train.shards=7", "train.ema_decay=0.9"),
    "recipe-resnet": recipe("fashion-mnist", "model.name=resnet18", "train.batch_size=8"),
    "recipe-text": recipe("text-recognition", "train.batch_size=4", "data.val_share=0.002"),
    "recipe-boxes": recipe(
        "detection", "train.batch_size=4", "data.size=48", "data.val_share=0.005"
    ),
    "recipe-gan": recipe("gan", "train.batch_size=8", "train.shards=2"),
    "crate-runner": example("own_model", "run"),
    "crate-loop": example("own_loop", "model.safetensors"),
    "python-variety": script("variety.py", can_stop=True),
    "python-resnet": script("resnet.py", "1", "0"),
    "python-transformer": script("transformer.py", "0", "0"),
}


def build_commit(commit: str, kept: Path) -> None:
    """In a folder of its own, since cargo tells sources apart by their times alone."""
    say(f"Building {commit[:7]} (the first commit takes about 12 minutes on 2 cores)")
    source = BUILDS / "source"
    for folder in [source, kept]:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    subprocess.run(["tar", "-xm", "-C", source], input=archive, check=True)
    variables = {"LIBTORCH": str(LINK.resolve()), "CARGO_TARGET_DIR": str(BUILDS / "target")}
    cargo = ["cargo", "build", "--release", "--locked", "--workspace"]
    subprocess.run(cargo, cwd=source, env=os.environ | variables, check=True)
    built = BUILDS / "target/release"
    (kept / "bin").mkdir()
    for program in PROGRAMS:
        shutil.copy2(built / program, kept / "bin")
    shutil.copytree(source / "python", kept / "python")
    add_engine(kept / "python", built / "isotrain", libtorch_version(LINK))
    add_module(kept / "python", built)
    (kept / "complete").touch()


def find_build(name: str) -> Build:
    if name == ".":
        return Build(ROOT / "target/release", ROOT / "python")
    parse = ["git", "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}"]
    commit = subprocess.check_output(parse, cwd=ROOT, text=True).strip()
    kept = BUILDS / commit
    if not (kept / "complete").exists():
        build_commit(commit, kept)
    return Build(kept / "bin", kept / "python")


def train(job: Job, build: Build, out: Path, stops: bool = False) -> dict[Path, bytes]:
    """Returns the weight files that are in `out` afterwards, apart from checkpoints."""
    out.mkdir(exist_ok=True)
    variables = os.environ | {
        "ISOTRAIN_PYTHON": str(PYTHON),
        "PYTHONPATH": os.pathsep.join([str(build.packages), str(JOBS.parent)]),
    }
    command = job.command(build, out, stops)
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    if done.returncode not in ([0, INTERRUPTED] if stops else [0]):
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr}")
    files = (file for file in out.rglob("*.safetensors") if "checkpoints" not in file.parts)
    return {file.relative_to(out): file.read_bytes() for file in files}


def compare(job: Job, first: Build, second: Build) -> list[str]:
    """What differs."""
    with tempfile.TemporaryDirectory() as scratch:
        expected = train(job, first, Path(scratch, "first"))
        if not expected:
            return ["the job has left no weights"]
        results = {"trained": train(job, second, Path(scratch, "second"))}
        if job.can_stop:
            if train(job, first, Path(scratch, "both"), stops=True) == expected:
                return ["the job has not stopped early"]
            results["resumed"] = train(job, second, Path(scratch, "both"))
    return [
        f"{file} differs when {how} with the second build"
        for how, files in results.items()
        for file in sorted(expected.keys() | files.keys())
        if files.get(file) != expected.get(file)
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", help="a commit, or `.`")
    parser.add_argument("second", nargs="?", default=".", help="likewise [default: .]")
    parser.add_argument("--only", default="", help="only the jobs whose names contain this")
    args = parser.parse_args()
    jobs = {name: job for name, job in SET.items() if args.only in name}
    if not jobs:
        parser.error(f"the jobs are {', '.join(SET)}")
    first, second = find_build(args.first), find_build(args.second)
    status = 0
    for name, job in jobs.items():
        try:
            differences = compare(job, first, second)
        except RuntimeError as error:
            differences = [str(error)]
        print(f"{name:20}{'; '.join(differences) or 'the same'}", flush=True)
        status |= bool(differences)
    return status


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
