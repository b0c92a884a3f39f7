"""Run folders that releases have written. Never change a fixture: add one."""

import json
import shutil

import isotrain
import pytest
import torch
from helpers import FIXTURES, Small, points
from jobs import every_file, stateful, variety
from safetensors.torch import load_file


class Counts(isotrain.Hook):
    steps = 0

    def after_train_iter(self, runner):
        self.steps += 1

    def state_dict(self):
        return {"steps": (self.steps,)}

    def load_state_dict(self, state):
        (self.steps,) = state["steps"]
        self.loaded = self.steps


def train(folder, **more):
    model, counts = Small(0.2), Counts()
    sgd = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    halving = torch.optim.lr_scheduler.StepLR(sgd, 1, 0.5)
    settings = {"max_iters": 4, "shards": 2, "settings": {"width": 8}, "work_dir": folder} | more
    runner = isotrain.Runner(model, sgd, scheduler=halving, hooks=[counts], **settings)
    runner.run(isotrain.DataLoader(points(), 12))
    return model, counts


def assert_close_if_dropout_is_the_fixtures(resumed, new, tolerance):
    """The first step was taken on another processor. conda-forge's torch draws other masks."""
    has_dropout = any(getattr(layer, "p", 0) for layer in new.modules())
    if torch.__version__ >= "2.11" or not has_dropout:
        states = [model.state_dict() for model in (resumed, new)]
        # Batch norm cancels this bias. Its gradient is rounding alone, which Adam then follows.
        for state in states:
            state.pop("body.0.bias", None), state.pop("body.1.running_mean", None)
        torch.testing.assert_close(*states, rtol=0, atol=tolerance)


def test_a_run_of_version_0_1_resumes(tmp_path):
    shutil.copytree(FIXTURES / "run-0.1", tmp_path / "old")
    (resumed, counts), (new, _) = train(tmp_path / "old"), train(tmp_path / "new")
    assert (counts.loaded, counts.steps) == (1, 4)
    assert_close_if_dropout_is_the_fixtures(resumed, new, 1e-5)


@pytest.mark.parametrize(
    ("fixture", "step"),
    [("attributes", stateful.with_lazy_hook), ("shard-state", stateful.with_each_shards_own)],
)
def test_each_form_of_a_models_attributes_resumes(fixture, step, tmp_path, caplog):
    shutil.copytree(FIXTURES / fixture, tmp_path / "old")
    resumed = stateful.train(step, tmp_path / "old")
    assert "from step 1 of 3" in caplog.text and "could not be saved" not in caplog.text
    unbroken = stateful.train(step, tmp_path / "new")
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=1e-12)


def test_a_run_of_format_2_resumes(tmp_path, caplog):
    old, new = tmp_path / "old", tmp_path / "new"
    shutil.copytree(FIXTURES / "format-2", old)
    own = old / "checkpoints/step-00000001/weights.safetensors"
    assert load_file(own).keys().isdisjoint({"frozen", "second"})
    isotrain.load_checkpoint(every_file.Tied(), own, strict=True)
    with caplog.at_level("INFO", "isotrain"):
        assert every_file.train(old) == pytest.approx(every_file.train(new), 1e-12)
    assert "from step 1," in caplog.text and "again" not in caplog.text
    for file in ["model.safetensors", "model-best.safetensors"]:
        torch.testing.assert_close(load_file(old / file), load_file(new / file))


def identity_of(folder):
    return json.loads((folder / "run.json").read_text())["identity"]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("case", variety.CASES, ids=lambda case: case.__name__)
def test_each_version_of_the_identity_refuses_a_change_and_resumes(version, case, tmp_path, caplog):
    old, new, name = tmp_path / "old", tmp_path / "new", case.__name__
    shutil.copytree(FIXTURES / f"identity-v{version}" / name, old / name)
    with pytest.raises(ValueError, match="`optimizer of .*` was .*, and is now .*7"):
        variety.train(case, old, clip_norm=7)
    with caplog.at_level("INFO", "isotrain"):
        resumed = variety.train(case, old)
    assert "from step 1 of 5" in caplog.text
    assert_close_if_dropout_is_the_fixtures(
        resumed, variety.train(case, new), 1e-2 if "bf16" in name else 1e-4
    )
    assert identity_of(old / name) == identity_of(new / name)
    assert identity_of(new / name)["version"] == 2


def test_an_identity_from_a_later_version_is_refused_by_name(tmp_path):
    folder = tmp_path / "own_sgd"
    variety.train(variety.own_sgd, tmp_path)
    shutil.rmtree(folder / "checkpoints")
    for file in folder.glob("*.safetensors"):
        file.unlink()
    stored = json.loads((folder / "run.json").read_text())
    stored["identity"]["version"] = 3
    (folder / "run.json").write_text(json.dumps(stored))
    with pytest.raises(ValueError, match="identity is of version 3"):
        variety.train(variety.own_sgd, tmp_path)
