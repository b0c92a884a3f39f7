"""Starts the `isotrain` command on the installed torch, without importing it."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent


def matching_torch() -> Path:
    """torch's folder. Another version's libraries would lack symbols, or crash."""
    wanted = (HERE / "torch-version").read_text().strip()
    fix = (
        f"hint: pip install torch=={wanted}, or build isotrain for your torch"
        " with `pip install .` in its source"
    )
    spec = find_spec("torch")
    if not (spec and spec.origin):
        raise ImportError(f"isotrain needs torch {wanted}, and no torch is installed\n{fix}")
    folder = Path(spec.origin).parent
    found = version_of(folder)
    if found != wanted:
        raise ImportError(
            f"this isotrain is built for torch {wanted}, but {folder} is torch {found}\n{fix}"
        )
    return folder


def version_of(torch: Path) -> str:
    """Without a tag such as `+cpu`, since those builds are alike to isotrain."""
    file = torch / "version.py"
    for line in file.read_text().splitlines() if file.exists() else []:
        if line.startswith("__version__"):
            return line.partition("=")[2].strip(" '\"").partition("+")[0]
    return "of an unknown version"


def main() -> None:
    try:
        libraries = str(matching_torch() / "lib")
    except ImportError as error:
        sys.exit(f"error: {error}")
    search = "DYLD_LIBRARY_PATH" if sys.platform == "darwin" else "LD_LIBRARY_PATH"
    os.environ[search] = os.pathsep.join(filter(None, [libraries, os.environ.get(search)]))
    os.environ["ISOTRAIN_PYTHON"] = sys.executable
    os.execv(HERE / "isotrain", ["isotrain", *sys.argv[1:]])
