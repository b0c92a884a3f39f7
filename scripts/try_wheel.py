"""Runs the Python tests on the wheel in `dist`, with the torch of another environment.

That environment is left as it is: the wheel goes into a new one that sees its packages.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from environments import environment_over
from portable_wheel import DIST
from toolchain import ROOT, SetupError, say

OLDEST = ROOT / "target/torch-2.1-env"
# conda-forge has mmcv's compiled operators for this torch, so OpenMMLab's users have it.
CONDA_PACKAGES = ["python=3.10", "mmcv=2.1.0=cpu*", "pip", "torchvision"]
PIP_PACKAGES = [
    *["numpy<2", "opencv-python-headless<4.11", "setuptools<80", "transformers<4.47"],
    *["pytest", "pytest-xdist", "safetensors", "timm"],
]


def oldest_environment() -> Path:
    """Makes the environment of torch 2.1, and returns its Python."""
    python, installed = OLDEST / "bin/python", OLDEST / "isotrain-installed.txt"
    wanted = "\n".join(CONDA_PACKAGES + PIP_PACKAGES)
    if not installed.exists() or installed.read_text() != wanted:
        if not shutil.which("micromamba"):
            raise SetupError("micromamba is missing, which installs torch 2.1 from conda-forge")
        say(f"Installing torch 2.1 into {OLDEST} (about a minute)")
        shutil.rmtree(OLDEST, ignore_errors=True)
        create = ["micromamba", "create", "--quiet", "--yes", "--prefix", str(OLDEST)]
        subprocess.run([*create, "--channel", "conda-forge", *CONDA_PACKAGES], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PIP_PACKAGES], check=True)
        installed.write_text(wanted)
    return python


def install(python: Path, wheel: Path) -> None:
    """Without an index, so it fails if the wheel asks for another torch."""
    pip = [str(python), "-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "install", "--no-index", wheel], check=True)
    # pip has done nothing if the other environment has isotrain too.
    subprocess.run([*pip, "install", "--force-reinstall", "--no-deps", wheel], check=True)


def test(base: Path, pytest_args: list[str]) -> None:
    wheels = list(DIST.glob("isotrain-*.whl"))
    if len(wheels) != 1:
        raise SetupError(f"{DIST} must hold one wheel: run `make wheel`")
    with tempfile.TemporaryDirectory() as folder:
        python = environment_over(base, Path(folder))
        install(python, wheels[0])
        say(f"Testing {wheels[0].name} with the torch of {base}")
        subprocess.run([python, "-m", "pytest", *pytest_args], cwd=ROOT, check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="a Python with torch, pip and pytest, or `torch-2.1`")
    parser.add_argument("pytest_args", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    try:
        is_oldest = args.python == "torch-2.1"
        test(oldest_environment() if is_oldest else Path(args.python).absolute(), args.pytest_args)
    except (SetupError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
