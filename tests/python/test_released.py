"""Run folders that releases have written. Never change a fixture: add one."""

import shutil
from pathlib import Path

import isotrain
import torch
from helpers import Small, assert_same, points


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


def test_a_run_of_version_0_1_resumes(tmp_path):
    shutil.copytree(Path(__file__).parent / "fixtures/run-0.1", tmp_path / "old")
    (resumed, counts), (new, _) = train(tmp_path / "old"), train(tmp_path / "new")
    assert (counts.loaded, counts.steps) == (1, 4)
    # The first step was taken on another processor.
    assert_same(resumed, new, 1e-5)
