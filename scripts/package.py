"""Puts what cargo has built into the Python package's source, and that into `.venv`."""

import shutil
import sys
from pathlib import Path

from setup import PYTHON, VENV, run_setup, venv_packages
from toolchain import LINK, ROOT, libtorch_version


def copy(source: Path, target: Path) -> None:
    """A process may be running the old file, which must then not be written to."""
    target.unlink(missing_ok=True)
    shutil.copy2(source, target)


def add_command(workspace: Path, built: Path, torch_version: str) -> None:
    start = workspace / "python/_isotrain_start"
    copy(built / "isotrain", start / "isotrain")
    (start / "torch-version").write_text(f"{torch_version}\n")


def develop() -> None:
    built = ROOT / "target/release"
    add_command(ROOT, built, libtorch_version(LINK))
    library = "lib_native.dylib" if sys.platform == "darwin" else "lib_native.so"
    copy(built / library, ROOT / "python/isotrain/_native.abi3.so")
    (venv_packages() / "isotrain.pth").write_text(f"{ROOT / 'python'}\n")
    command = VENV / "bin/isotrain"
    command.write_text(f"#!{PYTHON}\nfrom _isotrain_start import main\n\nmain()\n")
    command.chmod(0o755)


if __name__ == "__main__":
    sys.exit(run_setup(develop))
