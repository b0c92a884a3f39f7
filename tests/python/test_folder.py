"""A run owns its folder, and a hangup saves it."""

import os
import shutil
import signal

import isotrain
import pytest
import torch
from helpers import Small, in_order
from PIL import Image


class At(isotrain.Hook):
    def __init__(self, step, act):
        self.act_once = lambda runner: act() if runner.iter == step else None

    def before_train_iter(self, runner):
        self.act_once(runner)


def train(work_dir, *hooks, **options):
    options |= {"max_iters": 6, "checkpoint_every": 2, "progress": False}
    runner = isotrain.Runner(Small(), isotrain.SGD(0.1), work_dir=work_dir, hooks=hooks, **options)
    runner.run(in_order())


@pytest.mark.parametrize("step", [0, 1, 5])
def test_a_run_whose_folder_is_replaced_stops_and_leaves_it_alone(step, tmp_path):
    def replace():
        (tmp_path / "run").rename(tmp_path / "moved")
        shutil.copytree(tmp_path / "other", tmp_path / "run")

    def contents(folder):
        files = [path for path in folder.rglob("*") if path.is_file()]
        return {path.relative_to(folder): path.read_bytes() for path in files}

    train(tmp_path / "other", seed=7)
    with pytest.raises(isotrain.Error, match="run was moved, removed or taken by another job"):
        train(tmp_path / "run", At(step, replace))
    assert contents(tmp_path / "run") == contents(tmp_path / "other")


def test_a_hangup_saves_unless_the_script_has_a_use_for_it(tmp_path):
    hang_up = At(2, lambda: os.kill(os.getpid(), signal.SIGHUP))
    before, heard = signal.signal(signal.SIGHUP, signal.SIG_DFL), []
    try:
        with pytest.raises(isotrain.Interrupted, match="after step 3"):
            train(tmp_path / "saved", hang_up)
        signal.signal(signal.SIGHUP, lambda *_: heard.append(True))
        train(tmp_path / "whole", hang_up)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert heard == [True]


def test_paths_need_not_be_utf8(tmp_path):
    root = tmp_path / os.fsdecode(b"caf\xe9")
    for name in "ab":
        (root / "data" / name).mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(root / "data" / name / "0.png")
    assert isotrain.ImageData(root / "data", val_share=0).classes == ["a", "b"]
    torch.save(Small().state_dict(), tmp_path / "weights.pt")
    weights = (tmp_path / "weights.pt").rename(root / "weights.pt")
    isotrain.load_checkpoint(Small(), weights, strict=True)
    train(root / "run")
    assert (root / "run/model.safetensors").exists()
