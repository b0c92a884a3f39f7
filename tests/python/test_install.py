"""The wheels, as a user gets them: in a new environment, with nothing of the checkout in reach."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import ROOT, blocks, with_engine

sys.path.append(str(ROOT / "scripts"))
from environments import environment_over, packages_of

pytestmark = pytest.mark.slow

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


def pip(home, *args):
    command = [home / "env/bin/python", "-m", "pip", "--disable-pip-version-check", *args]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def new_home(factory):
    """Its environment sees the packages of this one, so torch is not installed again."""
    home = factory.mktemp("home")
    environment_over(Path(sys.executable), home / "env")
    return home


def install(home, wheel):
    pip(home, "install", "--no-index", "--force-reinstall", "--no-deps", wheel)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """With what `pip install .` gives."""
    home = new_home(tmp_path_factory)
    pip(home, "wheel", "--no-deps", "--wheel-dir", home, ROOT)
    install(home, *home.glob("isotrain-*.whl"))
    return home


@pytest.fixture(scope="module")
def portable(tmp_path_factory):
    """With what `make wheel` gives."""
    wheels = list(ROOT.glob("dist/isotrain-*.whl"))
    if not wheels:
        pytest.skip("needs `make wheel`")
    home = new_home(tmp_path_factory)
    install(home, *wheels)
    return home


def can_hide_folders():
    probe = ["unshare", "--mount", "true"]
    return subprocess.run(probe, capture_output=True, check=False).returncode == 0


def as_user(home, command, status=0):
    script = f"env -i HOME={home} {home}/env/bin/{command}"
    shell = ["sh", "-c", script]
    if can_hide_folders():
        # The rest holds only torch's environments.
        hidden = ["crates", "data", "python", "recipes", "target/release"]
        mounts = [f"mount -t tmpfs none '{ROOT / name}'" for name in hidden]
        shell = ["unshare", "--mount", "sh", "-c", " && ".join([*mounts, script])]
    done = subprocess.run(shell, cwd=home, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def requirements(wheel):
    with zipfile.ZipFile(wheel) as contents:
        (metadata,) = [name for name in contents.namelist() if name.endswith("/METADATA")]
        lines = contents.read(metadata).decode().splitlines()
    return [line.split(": ")[1] for line in lines if line.startswith("Requires-Dist")]


def fake_torch(folder, version):
    (folder / "torch/lib").mkdir(parents=True)
    (folder / "torch/__init__.py").touch()
    (folder / "torch/version.py").write_text(f"__version__ = '{version}'\n")


def test_the_portable_wheel_trains_the_readmes_script_alike_on_1_and_3_ranks(portable):
    (wheel,) = ROOT.glob("dist/isotrain-*.whl")
    assert "-cp310-abi3-manylinux" in wheel.name and requirements(wheel) == ["numpy", "torch"]
    (portable / "train.py").write_text(blocks(ROOT / "README.md", "python")[0])
    results = []
    for nproc in [1, 3]:
        as_user(portable, f"isotrain launch --nproc {nproc} train.py")
        (run,) = (portable / "runs").iterdir()
        results.append((run / "model.safetensors").read_bytes())
        run.rename(portable / f"on-{nproc}")
    assert results[0] == results[1]
    as_user(portable, "isotrain report on-1 on-3 --out page.html")
    assert "weight" in as_user(portable, "isotrain weights inspect on-3/model.safetensors")


def test_the_portable_wheel_has_the_commands_without_a_model_and_names_the_rest(portable):
    assert "3000 training and 1000 validation" in as_user(
        portable, "isotrain data check fashion-mnist"
    )
    assert "2 ranks" in as_user(portable, "isotrain doctor --nproc 2")
    for command in ["train fashion-mnist", "eval run", "predict run a.png", "export run"]:
        assert "hint: `pip install .`" in as_user(portable, f"isotrain {command}", status=2)


def test_a_torch_that_is_too_old_is_a_message(portable):
    fake_torch(portable / "old", "2.0.1+cpu")
    use = "import sys; sys.path.insert(0, 'old'); import isotrain"
    said = as_user(portable, f'python -c "{use}"', status=1)
    assert "needs torch 2.1 or later" in said and "is torch 2.0.1" in said


@with_engine
def test_a_build_for_a_torch_that_tch_lacks_is_the_portable_wheel_and_says_so(tmp_path_factory):
    home = new_home(tmp_path_factory)
    packages = packages_of(home / "env/bin/python")
    fake_torch(packages, "2.16.0")
    (packages / "torch/lib/libtorch_cpu.so").touch()
    header = packages / "torch/include/torch/headeronly/version.h"
    header.parent.mkdir(parents=True)
    header.write_text("#define TORCH_VERSION_MAJOR 2\n#define TORCH_VERSION_MINOR 16\n")
    said = pip(home, "wheel", "--verbose", "--no-deps", "--wheel-dir", home, ROOT)
    assert "without its recipes' engine" in said and "not 2.16.0" in said
    assert requirements(*home.glob("*.whl")) == ["numpy", "torch"]


@with_engine
def test_the_command_trains_a_shipped_recipe_and_its_copy_alike(home):
    assert requirements(*home.glob("*.whl"))[1].startswith("torch==")
    as_user(home, "isotrain train fashion-mnist --set train.epochs=1 --out shipped")
    as_user(home, "isotrain init fashion-mnist --out mine.toml")
    assert "exists already" in as_user(home, "isotrain init --out mine.toml", status=2)
    as_user(home, "isotrain train mine.toml --set train.epochs=1 --out copied")
    shipped, copied = (home / name / "model.safetensors" for name in ["shipped", "copied"])
    assert shipped.read_bytes() == copied.read_bytes()
    imported = as_user(home, "python -X importtime env/bin/isotrain --version")
    assert "_isotrain_start" in imported and "torch" not in imported


@with_engine
def test_the_package_trains_on_two_ranks(home):
    (home / "train.py").write_text(TRAIN)
    mapped = as_user(home, "isotrain launch --nproc 2 train.py")
    assert "libtorch_cpu.so" in mapped and f"{home}/env/lib" in mapped


@with_engine
def test_another_torch_is_a_message(home):
    fake_torch(home / "other", "2.9.1+cpu")
    use = "import sys; sys.path.insert(0, 'other'); import _isotrain_start as s; s.main()"
    said = as_user(home, f'python -c "{use}" train fashion-mnist', status=2)
    assert "is torch 2.9.1" in said and "hint: pip install torch==" in said


@with_engine
def test_a_torch_from_source_keeps_its_own_version(tmp_path):
    from _isotrain_start import version_of
    from toolchain import libtorch_version

    for kept in ["include", "lib"]:
        (tmp_path / kept).symlink_to(ROOT / ".libtorch" / kept)
    release = libtorch_version(tmp_path)
    (tmp_path / "version.py").write_text(f"__version__ = '{release}a0+git1234'\n")
    assert libtorch_version(tmp_path) == version_of(tmp_path) == f"{release}a0"
