"""The wheel, as a user gets it: in a new environment, with nothing of the checkout in reach."""

import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

TRAIN = """
import pathlib, isotrain, torch
model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, 10))
step = lambda model, batch: torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
data = isotrain.ImageData("bundled:fashion-mnist")
runner = isotrain.Runner(model, isotrain.SGD(0.1), step=step, max_epochs=1)
done = runner.run([isotrain.DataLoader(data.train, 64), isotrain.DataLoader(data.val, 64)])
assert done.validation["loss"] < 1.5 and isotrain.get_dist_info()[1] == 2
print(pathlib.Path("/proc/self/maps").read_text())
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
    pip = [folder / "env/bin/pip", "--disable-pip-version-check", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
    subprocess.run([*pip, "install", "--no-compile", *folder.glob("isotrain-*.whl")], check=True)
    yield folder
    shutil.rmtree(folder)


def can_hide_folders():
    probe = ["unshare", "--mount", "true"]
    return subprocess.run(probe, capture_output=True, check=False).returncode == 0


def as_user(home, command, status=0):
    script = f"env -i HOME={home} {home}/env/bin/{command}"
    shell = ["sh", "-c", script]
    if can_hide_folders():
        shell = ["unshare", "--mount", "sh", "-c", f"mount -t tmpfs none '{ROOT}' && {script}"]
    done = subprocess.run(shell, cwd=home, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def test_the_command_trains_a_shipped_recipe_and_its_copy_alike(home):
    as_user(home, "isotrain train fashion-mnist --set train.epochs=1 --out shipped")
    as_user(home, "isotrain init fashion-mnist --out mine.toml")
    assert "exists already" in as_user(home, "isotrain init --out mine.toml", status=2)
    as_user(home, "isotrain train mine.toml --set train.epochs=1 --out copied")
    shipped, copied = (home / name / "model.safetensors" for name in ["shipped", "copied"])
    assert shipped.read_bytes() == copied.read_bytes()
    imported = as_user(home, "python -X importtime env/bin/isotrain --version")
    assert "_isotrain_start" in imported and "torch" not in imported


def test_the_package_trains_on_two_ranks(home):
    (home / "train.py").write_text(TRAIN)
    mapped = as_user(home, "isotrain launch --nproc 2 train.py")
    assert "libtorch_cpu.so" in mapped and str(ROOT) not in mapped


def test_another_torch_is_a_message(home):
    (home / "other/torch").mkdir(parents=True)
    (home / "other/torch/__init__.py").touch()
    (home / "other/torch/version.py").write_text("__version__ = '2.9.1+cpu'\n")
    start = "import sys; sys.path.insert(0, 'other')"
    for use in ["import isotrain", "import _isotrain_start as s; s.main()"]:
        said = as_user(home, f'python -c "{start}; {use}"', status=1)
        assert "is torch 2.9.1" in said and "hint: pip install torch==" in said


def test_a_torch_from_source_keeps_its_own_version(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from _isotrain_start import version_of
    from toolchain import libtorch_version

    for kept in ["include", "lib"]:
        (tmp_path / kept).symlink_to(ROOT / ".libtorch" / kept)
    release = libtorch_version(tmp_path)
    (tmp_path / "version.py").write_text(f"__version__ = '{release}a0+git1234'\n")
    assert libtorch_version(tmp_path) == version_of(tmp_path) == f"{release}a0"
