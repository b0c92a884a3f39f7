"""Makes the environment that OpenMMLab's users have, and prints its Python.

conda-forge has mmcv's compiled operators for torch 2.1, the oldest that isotrain takes.
"""

import shutil
import subprocess
import sys
from pathlib import Path

from toolchain import ROOT, SetupError, say

FOLDER = ROOT / "target/torch-2.1-env"
# The packages of 1.x have the names of 2.0's, so they lie apart, for PYTHONPATH to choose.
OLD_PACKAGES = FOLDER / "openmmlab-1"
CONDA_PACKAGES = ["python=3.10", "mmcv=2.1.0=cpu*", "pip", "torchvision"]
PIP_PACKAGES = [
    *["numpy<2", "opencv-python-headless<4.11", "setuptools<80", "transformers<4.47"],
    *["pytest", "pytest-xdist", "safetensors", "timm", "ftfy", "regex", "seaborn"],
    *["mmdet==3.3.0", "mmsegmentation==1.2.2", "mmpretrain==1.2.0", "mmocr==1.0.1"],
]
OLD_PIP_PACKAGES = [
    *["mmcv==1.7.0", "yapf==0.40.1", "mmcls==0.25.0", "mmdet==2.28.2", "mmsegmentation==0.30.0"],
    *["mmocr==0.6.3", "mmaction2==0.24.1", "mmgen==0.7.3"],
]


def openmmlab_environment() -> Path:
    python, installed = FOLDER / "bin/python", FOLDER / "isotrain-installed.txt"
    wanted = "\n".join(CONDA_PACKAGES + PIP_PACKAGES + OLD_PIP_PACKAGES)
    if not installed.exists() or installed.read_text() != wanted:
        if not shutil.which("micromamba"):
            raise SetupError("micromamba is missing, which installs torch 2.1 from conda-forge")
        say(f"Installing torch 2.1 and OpenMMLab into {FOLDER} (about two minutes)")
        shutil.rmtree(FOLDER, ignore_errors=True)
        create = ["micromamba", "create", "--quiet", "--yes", "--prefix", str(FOLDER)]
        conda = [*create, "--channel", "conda-forge", *CONDA_PACKAGES]
        subprocess.run(conda, check=True, stdout=sys.stderr)
        pip = [str(python), "-m", "pip", "install", "--quiet"]
        subprocess.run([*pip, *PIP_PACKAGES], check=True)
        apart = ["--no-deps", "--no-build-isolation", "--target", str(OLD_PACKAGES)]
        subprocess.run([*pip, *apart, *OLD_PIP_PACKAGES], check=True)
        installed.write_text(wanted)
    return python


if __name__ == "__main__":
    try:
        print(openmmlab_environment())
    except (SetupError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
