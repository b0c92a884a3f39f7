"""What a build needs: the compilers, a libtorch, and the tch that fits it."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LINK = ROOT / ".libtorch"
# Each release of tch fits one version of torch.
TCH = {"2.11": "0.24.0", "2.12": "0.25.0", "2.13": "0.26.0", "2.15": "0.27.0"}
PYTHON_OF_PINNED_TORCH = (3, 11)


class SetupError(Exception):
    """Something that the user has to put right."""


def say(message: str) -> None:
    print(f"==> {message}", file=sys.stderr, flush=True)


def pinned_torch() -> str:
    (version,) = re.findall(r"(?m)^torch==([\d.]+)", (ROOT / "requirements.txt").read_text())
    return str(version)


def check_tools(*, needs_cpp: bool) -> None:
    tools = {"cargo": "install Rust with rustup"}
    if needs_cpp:
        compiler = shlex.split(os.environ.get("CXX") or "c++")[0]
        tools[compiler] = "install a C++20 compiler, such as Debian's g++"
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
    # The headers lack the `a0` of a torch that was built from source, which pip insists on.
    package = folder / "version.py"
    text = package.read_text() if package.exists() else ""
    named = re.search(r"^__version__ = ['\"]([^'\"+]+)", text, re.MULTILINE)
    return named[1] if named else found


def tch_for(version: str) -> str:
    if tch := TCH.get(".".join(version.split(".")[:2])):
        return tch
    raise SetupError(f"the engine builds against torch {', '.join(TCH)}, and not {version}")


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
    for folder in [".cargo", "crates", "data", "examples", "recipes", "tests"]:
        shutil.rmtree(workspace / folder, ignore_errors=True)
        built = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / folder, workspace / folder, ignore=built)
    for file in [*ROOT.glob("Cargo.*"), ROOT / "README.md"]:
        shutil.copy2(file, workspace)
    match_tch(workspace, version)
    return workspace
