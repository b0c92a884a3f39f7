"""Prepares a checkout for cargo: a `.venv` with the pinned torch, and the `.libtorch` link.

It can be interrupted at any point and run again.
"""

from __future__ import annotations

import argparse
import fcntl
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path

from environments import packages_of
from toolchain import (
    LINK,
    PYTHON_OF_PINNED_TORCH,
    ROOT,
    SetupError,
    check_tools,
    libtorch_version,
    match_tch,
    say,
    tch_for,
)

VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
REQUIREMENTS = ROOT / "requirements.txt"
OPENMMLAB = ROOT / "requirements-openmmlab.txt"
# What was last installed in full.
INSTALLED = VENV / "isotrain-installed.txt"
# Present only while pip runs, or after it was cut short.
INSTALLING = VENV / "isotrain-installing"


def succeeds(*command: str | Path) -> bool:
    return subprocess.run(command, check=False).returncode == 0


def wanted(own_torch: Path | None) -> str:
    packages = REQUIREMENTS.read_text() + OPENMMLAB.read_text()
    return f"# torch from: {own_torch or 'the wheel'}\n{packages}"


def venv_is_ready(own_torch: Path | None) -> bool:
    return PYTHON.exists() and INSTALLED.exists() and INSTALLED.read_text() == wanted(own_torch)


def make_venv(own_torch: Path | None) -> None:
    if sys.version_info < PYTHON_OF_PINNED_TORCH:
        raise SetupError("torch needs Python 3.11 or later: pass one with `make PYTHON=...`")
    has_pip = PYTHON.exists() and succeeds(PYTHON, "-c", "import pip")
    if not has_pip and not succeeds(sys.executable, "-m", "venv", VENV):
        raise SetupError("Python cannot make a virtual environment: install python3-venv")

    pointer = packages_of(PYTHON) / "own-torch.pth"
    pointer.unlink(missing_ok=True)
    extension = "_C" + sysconfig.get_config_var("EXT_SUFFIX")
    # The oracles are pinned, so another version would be installed over.
    is_pinned = own_torch and f"torch=={libtorch_version(own_torch)}\n" in REQUIREMENTS.read_text()
    if own_torch and is_pinned and (own_torch / extension).exists():
        say(f"Installing test tools into .venv, using the torch in {own_torch} (about a minute)")
        pointer.write_text(f"{own_torch.parent}\n")
    else:
        say("Installing torch into .venv (a 3 GB download, 6 GB on disk; 2 to 10 minutes)")
    # pip takes a half-unpacked package for a whole one.
    redo = ["--ignore-installed"] if INSTALLING.exists() else []
    INSTALLED.unlink(missing_ok=True)
    INSTALLING.touch()
    pip: list[str | Path] = [PYTHON, "-m", "pip", "install", *redo]
    alone = ["--no-deps", "--no-build-isolation"]
    if not (succeeds(*pip, "-r", REQUIREMENTS) and succeeds(*pip, *alone, "-r", OPENMMLAB)):
        raise SetupError("pip failed, for the reason above; run make again to retry")
    INSTALLED.write_text(wanted(own_torch))
    INSTALLING.unlink()


def point_link_at(folder: Path) -> None:
    if LINK.is_symlink() and LINK.resolve() == folder:
        return
    if (ROOT / "target").exists():
        # Cargo sees only the link's name, so it would keep binaries that load the old folder.
        for profile in ["dev", "release"]:
            clean = ["cargo", "clean", "--quiet", "--profile", profile, "-p", "torch-sys"]
            subprocess.run(clean, cwd=ROOT, check=True)
    LINK.unlink(missing_ok=True)
    LINK.symlink_to(folder.relative_to(ROOT) if folder.is_relative_to(ROOT) else folder)


def set_up(libtorch: str, needs_venv: bool) -> None:
    check_tools(needs_cpp=True)
    # An earlier choice of libtorch stands until another is made.
    chosen = (
        Path(libtorch).expanduser().resolve()
        if libtorch
        else LINK.resolve()
        if LINK.exists()
        else None
    )
    own = chosen if chosen and not chosen.is_relative_to(VENV.resolve()) else None
    if own:
        tch_for(libtorch_version(own))
    if (needs_venv or not own) and not venv_is_ready(own):
        make_venv(own)
    folder = own or (packages_of(PYTHON) / "torch").resolve()
    match_tch(ROOT, libtorch_version(folder))
    point_link_at(folder)


def run_setup(work: Callable[[], None]) -> int:
    try:
        with REQUIREMENTS.open() as lock:
            # A second make in this checkout waits here.
            fcntl.flock(lock, fcntl.LOCK_EX)
            work()
    except (SetupError, OSError, subprocess.CalledProcessError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\ninterrupted: run make again to go on", file=sys.stderr)
        return 130
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libtorch", default="", help="a libtorch to use in place of the wheel")
    parser.add_argument("--venv", action="store_true", help="make .venv even with --libtorch")
    args = parser.parse_args()
    return run_setup(lambda: set_up(args.libtorch, args.venv))


if __name__ == "__main__":
    sys.exit(main())
