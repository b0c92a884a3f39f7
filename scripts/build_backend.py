"""Builds the wheel: maturin's portable one, with the recipes' engine added if it can be built.

The engine links libtorch, so it is built for the torch that is installed, or for the pinned one if
there is none. `pip install --config-settings engine=no` leaves it out.
"""

import contextlib
import json
import os
import re
import site
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import maturin
from package import add_engine
from toolchain import (
    LINK,
    PYTHON_OF_PINNED_TORCH,
    ROOT,
    SetupError,
    check_tools,
    libtorch_version,
    mirror,
    pinned_torch,
    say,
    tch_for,
)

Settings = dict[str, str] | None
HAS_PINNED_TORCH = sys.version_info >= PYTHON_OF_PINNED_TORCH


def site_folders() -> list[str]:
    """Those of the environment, in Python's order. pip's isolation takes them off the path."""
    own = [] if sys.prefix == sys.base_prefix else site.getsitepackages([sys.prefix])
    if sys.base_prefix not in site.PREFIXES:
        return own
    return [*own, site.getusersitepackages(), *site.getsitepackages([sys.base_prefix])]


def find_torch() -> Path | None:
    spec = find_spec("torch")
    folders = [Path(folder, "torch") for folder in site_folders()]
    folders.append(Path(spec.origin).parent if spec and spec.origin else LINK)
    return next((folder.resolve() for folder in folders if (folder / "lib").exists()), None)


def wants_engine(settings: Settings) -> bool:
    choice = (settings or {}).get("engine", "yes")
    if choice not in ("yes", "no"):
        sys.exit(f"error: the setting `engine` is `yes` or `no`, and not `{choice}`")
    return choice == "yes"


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    if find_torch() or not wants_engine(config_settings) or not HAS_PINNED_TORCH:
        return []
    return [f"torch=={pinned_torch()}", "nvidia-cuda-crt==13.*; sys_platform == 'linux'"]


def tell_user(message: str) -> None:
    """pip hides what a successful build prints, so this goes to the terminal as well."""
    say(message)
    if not sys.stderr.isatty():
        with contextlib.suppress(OSError):
            Path("/dev/tty").write_text(f"\n{message}\n")


def torch_for_engine() -> Path | None:
    torch = find_torch()
    if not torch and HAS_PINNED_TORCH:
        raise SetupError("without build isolation, torch must be installed first")
    try:
        if not torch:
            raise SetupError(f"no torch is installed, and {pinned_torch()} needs a later Python")
        tch_for(libtorch_version(torch))
    except SetupError as reason:
        tell_user(
            "isotrain is installed without its recipes' engine: the Python package is whole, but"
            f" `isotrain train` and the other commands with built-in models are missing ({reason})"
        )
        return None
    return torch


def build_engine(torch: Path) -> Path:
    version = libtorch_version(torch)
    # Then make's build serves, and takes only seconds more.
    is_makes = version == pinned_torch() and torch == LINK.resolve()
    workspace = ROOT if is_makes else mirror(version)
    variables = {name: value for name, value in os.environ.items() if name != "LIBTORCH"}
    if not is_makes:
        variables["LIBTORCH"] = str(torch)
    say(f"Building the engine for torch {version} (the first time, about 10 minutes on 2 cores)")
    cargo = ["cargo", "build", "--release", "--locked", "--workspace", "--bin", "isotrain"]
    cargo.append("--message-format=json-render-diagnostics")
    lines = subprocess.check_output(cargo, cwd=workspace, env=variables).splitlines()
    built = (message.get("executable") for message in map(json.loads, lines))
    return Path(next(filter(None, built)))


def repack_with_engine(portable: Path, engine: Path, torch_version: str, out: Path) -> str:
    """The result needs that very torch, and this system's libraries. Returns its name."""
    wheel = [sys.executable, "-m", "wheel"]
    subprocess.run([*wheel, "unpack", "--dest", portable.parent, portable], check=True)
    (metadata,) = portable.parent.glob("*/*.dist-info/METADATA")
    contents = metadata.parents[1]
    add_engine(contents, engine, torch_version)
    pinned = f"Requires-Dist: torch=={torch_version}"
    metadata.write_text(re.sub(r"(?m)^Requires-Dist: torch$", pinned, metadata.read_text()))
    subprocess.run([*wheel, "pack", "--dest-dir", out, contents], check=True)
    return portable.name


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    name: str
    try:
        check_tools(needs_cpp=False)
        torch = torch_for_engine() if wants_engine(config_settings) else None
        if not torch:
            name = maturin.build_wheel(wheel_directory, config_settings)
            return name
        check_tools(needs_cpp=True)
        engine = build_engine(torch)
        with tempfile.TemporaryDirectory() as scratch:
            name = maturin.build_wheel(scratch, config_settings)
            out = Path(wheel_directory)
            return repack_with_engine(Path(scratch, name), engine, libtorch_version(torch), out)
    except (SetupError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")


def build_sdist(sdist_directory: str, config_settings: Settings = None) -> str:
    sys.exit("error: isotrain's source is its git repository: build a wheel, with `pip wheel .`")
