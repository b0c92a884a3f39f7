"""Packs the wheel, the device tests and a benchmark, for a machine with PyTorch and no Rust.

The Python half suits any torch. The engine's half is built for one.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import portable_wheel
from setup import run_setup
from toolchain import LINK, ROOT, SetupError, libtorch_version, mirror, say

BUNDLE = ROOT / "target" / "gpu-bundle"
LARGEST = 35_000_000
RUN = """#!/bin/sh
set -e
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
trap 'exit 1' INT TERM
tar -xzf "$(dirname "$0")/contents.tar.gz" -C "$folder"
"${PYTHON:-python3}" "$folder/environments.py" "$folder/env" "$folder"/wheels/*.whl
"$folder/env/bin/python" "$folder/bench/run_bundle.py" "$@"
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


def add_python_half(contents: Path) -> None:
    litter = shutil.ignore_patterns("__pycache__", "fixtures")
    for folder in ["bench", "data", "recipes", "tests/device", "tests/python"]:
        shutil.copytree(ROOT / folder, contents / folder, ignore=litter)
    for file in ["pyproject.toml", "scripts/environments.py"]:
        shutil.copy(ROOT / file, contents)
    wheel = portable_wheel.build()
    download = [str(portable_wheel.TOOLS / "bin/pip"), "download", "--quiet", "pytest"]
    subprocess.run([*download, "--dest", contents / "wheels"], check=True)
    shutil.copy(wheel, contents / "wheels")


def add_engines_half(contents: Path, version: str) -> None:
    if LINK.exists() and version == libtorch_version(LINK):
        programs = build(ROOT, LINK)
    else:
        workspace = mirror(version)
        programs = build(workspace, install_torch(workspace, version))
    for place, program in programs.items():
        (contents / place).parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(["strip", "-o", contents / place, program], check=True)
    (contents / "torch-version").write_text(f"{version}\n")


def bundle(version: str) -> None:
    version = version or libtorch_version(LINK)
    shutil.rmtree(BUNDLE, ignore_errors=True)
    BUNDLE.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as contents:
        add_python_half(Path(contents))
        if version != "any":
            add_engines_half(Path(contents), version)
        shutil.make_archive(str(BUNDLE / "contents"), "gztar", contents)
    (BUNDLE / "run").write_text(RUN)
    (BUNDLE / "run").chmod(0o755)
    size = sum(path.stat().st_size for path in BUNDLE.iterdir())
    if size >= LARGEST:
        raise SetupError(f"{BUNDLE} has grown to {size / 1e6:.1f} MB")
    needs = "any torch" if version == "any" else f"torch {version}"
    print(f"{BUNDLE} ({size / 1e6:.1f} MB): start its `run` on a machine with {needs}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--torch", default="", help="its version there, or `any` for no engine [default: this one]"
    )
    chosen = parser.parse_args().torch
    sys.exit(run_setup(lambda: bundle(chosen)))
