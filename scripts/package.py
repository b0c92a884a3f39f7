"""Puts what cargo has built into the Python package's source, and that into `.venv`."""

import shutil
import sys
from pathlib import Path

from environments import packages_of, write_command
from setup import PYTHON, run_setup
from toolchain import LINK, ROOT, libtorch_version


def copy(source: Path, target: Path) -> None:
    """A process may be running the old file, which must then not be written to."""
    target.unlink(missing_ok=True)
    shutil.copy2(source, target)


def add_engine(packages: Path, engine: Path, torch_version: str) -> None:
    start = packages / "_isotrain_start"
    copy(engine, start / "isotrain")
    (start / "torch-version").write_text(f"{torch_version}\n")


def add_module(packages: Path, built: Path) -> None:
    library = "lib_native.dylib" if sys.platform == "darwin" else "lib_native.so"
    copy(built / library, packages / "isotrain/_native.abi3.so")


def develop() -> None:
    built = ROOT / "target/release"
    add_engine(ROOT / "python", built / "isotrain", libtorch_version(LINK))
    add_module(ROOT / "python", built)
    (packages_of(PYTHON) / "isotrain.pth").write_text(f"{ROOT / 'python'}\n")
    write_command(PYTHON)


if __name__ == "__main__":
    sys.exit(run_setup(develop))
