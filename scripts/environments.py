"""A throwaway environment for a wheel, which uses the packages of another and leaves it alone.

The GPU bundle runs this file as `environments.py FOLDER WHEEL...`, on a machine that may lack pip.
"""

import json
import subprocess
import sys
import zipfile
from pathlib import Path


def packages_of(python: Path) -> Path:
    code = "import sysconfig; print(sysconfig.get_path('purelib'))"
    return Path(subprocess.check_output([python, "-c", code], text=True).strip())


def search_path(python: Path) -> list[str]:
    code = "import json, sys; print(json.dumps(sys.path))"
    return list(json.loads(subprocess.check_output([python, "-c", code])))


def environment_over(base: Path, folder: Path) -> Path:
    """A new environment that also sees the packages of `base`. Returns its Python."""
    subprocess.run([base, "-m", "venv", "--without-pip", folder], check=True)
    python = folder / "bin/python"
    # pip's isolated builds drop what a .pth file names, so the standard library must not be in it.
    own = search_path(python)
    # A checkout's own package must not stand in for the wheel's.
    folders = [path for path in search_path(base) if not (path in own or is_checkout(Path(path)))]
    (packages_of(python) / "base.pth").write_text("\n".join(folders))
    return python


def is_checkout(packages: Path) -> bool:
    return (packages / "_isotrain_start").exists() and (packages.parent / "Cargo.toml").exists()


def write_command(python: Path) -> None:
    """Puts `isotrain` beside that Python, as pip would."""
    command = python.with_name("isotrain")
    command.write_text(f"#!{python}\nfrom _isotrain_start import main\n\nmain()\n")
    command.chmod(0o755)


if __name__ == "__main__":
    target, *wheels = map(Path, sys.argv[1:])
    made = environment_over(Path(sys.executable), target)
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as contents:
            contents.extractall(packages_of(made))
    write_command(made)
