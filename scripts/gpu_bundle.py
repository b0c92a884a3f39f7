"""Packs the command, the device tests and a benchmark, for a machine with PyTorch and no Rust."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setup import run_setup
from toolchain import LINK, ROOT, SetupError, libtorch_version, mirror, say

BUNDLE = ROOT / "target" / "gpu-bundle"
LARGEST = 25_000_000
RUN = """#!/bin/sh
set -e
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
trap 'exit 1' INT TERM
tar -xzf "$(dirname "$0")/contents.tar.gz" -C "$folder"
"${PYTHON:-python3}" "$folder/bench/run_bundle.py" "$@"
"""


def install_torch(workspace: Path, version: str) -> Path:
    venv, done = workspace / "venv", workspace / "venv" / "isotrain-installed.txt"
    if not done.exists():
        say(f"Installing torch {version} into {venv} (a 3 GB download)")
        subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
        headers = ["nvidia-cuda-crt==13.0.*", "nvidia-cuda-cccl==13.0.*"]
        packages = [f"torch=={version}", *headers, "numpy", "torchvision"]
        subprocess.run([venv / "bin/pip", "install", "--quiet", *packages], check=True)
        done.touch()
    return next(venv.glob("lib/python*/site-packages/torch"))


def build(workspace: Path, libtorch: Path) -> dict[str, Path]:
    """Returns each file's place in the bundle, and where it was built."""
    say("Building the command and the device tests (the first time, about 12 minutes on 2 cores)")
    variables = os.environ | {"LIBTORCH": str(libtorch)}
    cargo = ["cargo", "test", "--release", "--locked", "--workspace", "--test=devices", "--no-run"]
    cargo.append("--message-format=json-render-diagnostics")
    lines = subprocess.check_output(cargo, cwd=workspace, env=variables, text=True).splitlines()
    built = [message for message in map(json.loads, lines) if message.get("executable")]
    programs = {message["target"]["name"]: Path(message["executable"]) for message in built}
    say("Trying the build, which also compiles the tests' plug-in")
    # A build without NCCL is only a warning to cargo.
    of_cuda = ["with_cuda_build"] if (libtorch / "lib/libtorch_cuda.so").exists() else []
    tests = ["--include-ignored", "library::wrapping", *of_cuda]
    subprocess.run([programs["devices"], *tests], env=variables, check=True)
    return {
        "target/release/isotrain": programs["isotrain"],
        "device-tests": programs["devices"],
        "libmock.so": programs["devices"].with_name("libmock.so"),
    }


def gather(contents: Path, programs: dict[str, Path], version: str) -> None:
    for folder in ["bench", "data", "recipes"]:
        litter = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / folder, contents / folder, ignore=litter)
    for place, program in programs.items():
        (contents / place).parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(["strip", "-o", contents / place, program], check=True)
    (contents / "torch-version").write_text(f"{version}\n")


def pack(programs: dict[str, Path], version: str) -> int:
    shutil.rmtree(BUNDLE, ignore_errors=True)
    BUNDLE.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as contents:
        gather(Path(contents), programs, version)
        shutil.make_archive(str(BUNDLE / "contents"), "gztar", contents)
    (BUNDLE / "run").write_text(RUN)
    (BUNDLE / "run").chmod(0o755)
    return sum(path.stat().st_size for path in BUNDLE.rglob("*") if path.is_file())


def bundle(version: str) -> None:
    own = libtorch_version(LINK) if LINK.exists() else None
    if own and version in ("", own):
        version, workspace, libtorch = own, ROOT, LINK
    else:
        workspace = mirror(version or "(none)")
        libtorch = install_torch(workspace, version)
    size = pack(build(workspace, libtorch), version)
    if size >= LARGEST:
        raise SetupError(f"{BUNDLE} has grown to {size / 1e6:.1f} MB")
    print(f"{BUNDLE} ({size / 1e6:.1f} MB): start its `run` on a machine with torch {version}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--torch", default="", help="its version there [default: that of this build]"
    )
    chosen = parser.parse_args().torch
    sys.exit(run_setup(lambda: bundle(chosen)))
