"""Starts the `isotrain` command, without importing torch.

An installation that was built from source may hold the recipes' engine: a program that links one
version of libtorch, and has every command. Otherwise the native module runs the commands that need
no built-in model.
"""

import os
import re
import signal
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import NoReturn

HERE = Path(__file__).parent
ENGINE = HERE / "isotrain"
OLDEST_TORCH = (2, 1)
HOW_TO_BUILD = (
    "hint: `pip install .` in isotrain's source builds it, with cargo and a C++ compiler,"
    " for torch 2.11, 2.12, 2.13 or 2.15"
)


def installed_torch() -> Path | None:
    """torch's folder."""
    spec = find_spec("torch")
    return Path(spec.origin).parent if spec and spec.origin else None


def version_of(torch: Path) -> str:
    """Without a tag such as `+cpu`, since those builds are alike to isotrain."""
    file = torch / "version.py"
    for line in file.read_text().splitlines() if file.exists() else []:
        if line.startswith("__version__"):
            return line.partition("=")[2].strip(" '\"").partition("+")[0]
    return "of an unknown version"


def require_torch() -> None:
    """Raises `ImportError` unless the package can run on the installed torch."""
    needed = f"isotrain needs torch {'.'.join(map(str, OLDEST_TORCH))} or later"
    folder = installed_torch()
    if not folder:
        raise ImportError(f"{needed}, and no torch is installed\nhint: pip install torch")
    found = version_of(folder)
    numbers = re.match(r"(\d+)\.(\d+)", found)
    if numbers and tuple(map(int, numbers.groups())) < OLDEST_TORCH:
        raise ImportError(
            f"{needed}, but {folder} is torch {found}\nhint: pip install --upgrade torch"
        )


def _run_engine() -> str:
    """Becomes the recipes' engine. If that cannot run, it returns the reason and the remedy."""
    if not ENGINE.exists():
        return f"which this installation lacks\n{HOW_TO_BUILD}"
    wanted, folder = (HERE / "torch-version").read_text().strip(), installed_torch()
    # Another version's libraries would lack symbols, or crash.
    if not folder or version_of(folder) != wanted:
        found = f"{folder} is torch {version_of(folder)}" if folder else "no torch is installed"
        return (
            f"which is built for torch {wanted}, but {found}\n"
            f"hint: pip install torch=={wanted}, or build the engine again\n{HOW_TO_BUILD}"
        )
    search = "DYLD_LIBRARY_PATH" if sys.platform == "darwin" else "LD_LIBRARY_PATH"
    libraries = [str(folder / "lib"), os.environ.get(search)]
    os.environ[search] = os.pathsep.join(filter(None, libraries))
    os.execv(ENGINE, ["isotrain", *sys.argv[1:]])


def main() -> NoReturn:
    os.environ["ISOTRAIN_PYTHON"] = sys.executable
    without_engine = _run_engine()
    # `import isotrain._native` would import the package first, and so torch.
    spec = PathFinder.find_spec("isotrain._native", [str(HERE.parent / "isotrain")])
    if not spec or not spec.loader:
        sys.exit("error: isotrain's native module is missing: install the package again")
    # Python's own handler would wait until the command has ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    native = module_from_spec(spec)
    spec.loader.exec_module(native)
    sys.exit(native.run_command(sys.argv[1:], without_engine))
