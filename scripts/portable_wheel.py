"""Builds the wheel that suits any torch, into `dist`. It needs no torch and no C++ compiler."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from toolchain import ROOT, SetupError, check_tools, say

DIST = ROOT / "dist"
TOOLS = ROOT / "target/wheel-tools"


def install_maturin(extras: str) -> Path:
    if not (TOOLS / "bin/pip").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", TOOLS], check=True)
    pip = [str(TOOLS / "bin/pip"), "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "install", f"maturin{extras}>=1.16,<2"], check=True)
    return TOOLS / "bin/maturin"


def build(glibc: str = "") -> Path:
    """`glibc` is the oldest that the wheel is to run with. The default is this system's."""
    check_tools(needs_cpp=False)
    say("Building the portable wheel (the first time, about 5 minutes on 2 cores)")
    command = [str(install_maturin("[zig]" if glibc else "")), "build", "--release", "--strip"]
    if glibc:
        command += ["--zig", "--compatibility", f"manylinux_{glibc.replace('.', '_')}"]
    staging = TOOLS / "built"
    shutil.rmtree(staging, ignore_errors=True)
    # maturin finds zig through the Python on the path.
    variables = os.environ | {"PATH": f"{TOOLS / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run([*command, "--out", staging], cwd=ROOT, env=variables, check=True)
    (wheel,) = staging.glob("*.whl")
    DIST.mkdir(exist_ok=True)
    for earlier in DIST.glob("isotrain-*-abi3-*.whl"):
        earlier.unlink()
    return Path(shutil.move(wheel, DIST))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--glibc", default="", help="the oldest to run with, such as 2.17")
    oldest = parser.parse_args().glibc
    try:
        print(build(oldest))
    except (SetupError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
