"""Prepares a checkout for cargo: a `.venv` with the pinned torch, and the `.libtorch` link.

It can be interrupted at any point and run again.
"""

from __future__ import annotations

import argparse
import fcntl
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
LINK = ROOT / ".libtorch"
REQUIREMENTS = ROOT / "requirements.txt"
OPENMMLAB = ROOT / "requirements-openmmlab.txt"
# What was last installed in full.
INSTALLED = VENV / "isotrain-installed.txt"
# Present only while pip runs, or after it was cut short.
INSTALLING = VENV / "isotrain-installing"
# Each release of tch fits one version of torch.
TCH = {"2.11": "0.24.0", "2.12": "0.25.0", "2.13": "0.26.0", "2.15": "0.27.0"}


class SetupError(Exception):
    """Something that the user has to put right."""


def say(message: str) -> None:
    print(f"==> {message}", file=sys.stderr, flush=True)


def succeeds(*command: str | Path) -> bool:
    return subprocess.run(command, check=False).returncode == 0


def check_tools() -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")[0]
    tools = {
        "cargo": "install Rust with rustup",
        compiler: "install a C++20 compiler, such as Debian's g++",
    }
    missing = [f"{tool} is missing: {fix}" for tool, fix in tools.items() if not shutil.which(tool)]
    if sys.platform not in ("linux", "darwin"):
        missing.append("isotrain runs on Linux and macOS only")
    if missing:
        raise SetupError("\n       ".join(missing))


def libtorch_version(folder: Path) -> str:
    headers = [
        "include/torch/headeronly/version.h",
        "include/torch/csrc/api/include/torch/version.h",
    ]
    text = "".join((folder / name).read_text() for name in headers if (folder / name).exists())
    found = ".".join(re.findall(r"#define TORCH_VERSION_(?:MAJOR|MINOR|PATCH) (\d+)", text))
    if not found or not any(folder.glob("lib/libtorch_cpu.*")):
        raise SetupError(
            f"{folder} is not a libtorch: it needs include/ and lib/\n"
            "hint: LIBTORCH is an unpacked libtorch, or the torch folder in site-packages"
        )
    return found


def tch_for(version: str) -> str:
    if tch := TCH.get(".".join(version.split(".")[:2])):
        return tch
    raise SetupError(f"isotrain builds against torch {', '.join(TCH)}, and not {version}")


def match_tch(workspace: Path, version: str) -> None:
    tch = tch_for(version)
    if f'name = "tch"\nversion = "{tch}"' not in (workspace / "Cargo.lock").read_text():
        say(f"Choosing tch {tch} for torch {version}, in {workspace / 'Cargo.lock'}")
        update = ["cargo", "update", "--quiet", "tch", "--precise", tch]
        subprocess.run(update, cwd=workspace, check=True)


def mirror(version: str) -> Path:
    """The same sources with a lock file and a build of their own, so that the usual ones stay."""
    tch_for(version)
    workspace = ROOT / "target" / f"torch-{version}"
    workspace.mkdir(parents=True, exist_ok=True)
    # Copies keep their times, so cargo builds only what has changed.
    for folder in [".cargo", "crates", "data", "examples", "python", "recipes", "tests"]:
        shutil.rmtree(workspace / folder, ignore_errors=True)
        built = shutil.ignore_patterns("__pycache__", "*.so")
        shutil.copytree(ROOT / folder, workspace / folder, ignore=built)
    for file in [*ROOT.glob("Cargo.*"), *ROOT.glob("LICENSE-*"), ROOT / "README.md"]:
        shutil.copy2(file, workspace)
    project = re.sub(r"torch==[\d.]+", f"torch=={version}", (ROOT / "pyproject.toml").read_text())
    (workspace / "pyproject.toml").write_text(project)
    match_tch(workspace, version)
    return workspace


def venv_packages() -> Path:
    code = "import sysconfig; print(sysconfig.get_path('purelib'))"
    return Path(subprocess.check_output([PYTHON, "-c", code], text=True).strip())


def wanted(own_torch: Path | None) -> str:
    packages = REQUIREMENTS.read_text() + OPENMMLAB.read_text()
    return f"# torch from: {own_torch or 'the wheel'}\n{packages}"


def venv_is_ready(own_torch: Path | None) -> bool:
    return PYTHON.exists() and INSTALLED.exists() and INSTALLED.read_text() == wanted(own_torch)


def make_venv(own_torch: Path | None) -> None:
    if sys.version_info[:2] < (3, 11):  # noqa: UP036
        raise SetupError("torch needs Python 3.11 or later: pass one with `make PYTHON=...`")
    has_pip = PYTHON.exists() and succeeds(PYTHON, "-c", "import pip")
    if not has_pip and not succeeds(sys.executable, "-m", "venv", VENV):
        raise SetupError("Python cannot make a virtual environment: install python3-venv")

    pointer = venv_packages() / "own-torch.pth"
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
    check_tools()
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
    folder = own or (venv_packages() / "torch").resolve()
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
