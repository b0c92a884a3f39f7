"""Builds the wheel: maturin's, with the command added, for the torch that is installed.

maturin packs no program beside a module, and knows nothing of libtorch.
"""

import contextlib
import json
import os
import re
import site
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import maturin
from package import add_command
from toolchain import LINK, ROOT, SetupError, check_tools, libtorch_version, mirror, say

(PINNED,) = re.findall(r"torch==([\d.]+)", (ROOT / "pyproject.toml").read_text())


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


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return (
        []
        if find_torch()
        else [f"torch=={PINNED}", "nvidia-cuda-crt==13.*; sys_platform == 'linux'"]
    )


def build_command(workspace: Path) -> Path:
    """Returns the folder that it is in."""
    cargo = ["cargo", "build", "--release", "--locked", "--workspace", "--bin", "isotrain"]
    cargo.append("--message-format=json-render-diagnostics")
    messages = map(json.loads, subprocess.check_output(cargo, cwd=workspace).splitlines())
    return next(Path(one["executable"]).parent for one in messages if one.get("executable"))


def build_wheel(
    wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None
) -> str:
    out, torch = Path(wheel_directory).resolve(), find_torch()
    try:
        check_tools()
        if not torch:
            raise SetupError("without build isolation, torch must be installed first")
        version = libtorch_version(torch)
        # Then make's build serves, and takes only seconds more.
        is_makes = version == PINNED and torch == LINK.resolve()
        workspace = ROOT if is_makes else mirror(version)
        os.environ.pop("LIBTORCH", None)
        if not is_makes:
            os.environ["LIBTORCH"] = str(torch)
        say(f"Building isotrain for torch {version} (the first time, about 8 minutes on 2 cores)")
        add_command(workspace, build_command(workspace), version)
    except (SetupError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
    with contextlib.chdir(workspace):
        name: str = maturin.build_wheel(str(out), config_settings)
    return name


def build_sdist(sdist_directory: str, config_settings: Any = None) -> str:
    sys.exit("error: isotrain's source is its git repository: build a wheel, with `pip wheel .`")
