"""Runs the Python tests on the wheel in `dist`, with the torch of another environment.

That environment is left as it is: the wheel goes into a new one that sees its packages.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from environments import environment_over
from openmmlab_environment import OLD_PACKAGES, openmmlab_environment
from portable_wheel import DIST
from toolchain import ROOT, SetupError, say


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
        if args.python == "torch-2.1":
            os.environ["ISOTRAIN_TEST_OPENMMLAB_1"] = str(OLD_PACKAGES)
            test(openmmlab_environment(), args.pytest_args)
        else:
            test(Path(args.python).absolute(), args.pytest_args)
    except (SetupError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
