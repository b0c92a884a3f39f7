"""mmcv itself as the oracle."""

import contextlib
import logging

import isotrain
import numpy as np
import pytest
import torch
from helpers import Small, assert_same, in_pieces, points
from torch import nn

pytest.importorskip("mmcv.runner", reason="needs mmcv 1.x")
import mmcv.parallel
import mmcv.runner

SGD = {"type": "SGD", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}


def mmcvs(model, optimizer=SGD, lr_config=None, **length):
    kind = mmcv.runner.EpochBasedRunner if "max_epochs" in length else mmcv.runner.IterBasedRunner
    built = mmcv.runner.build_optimizer(model, optimizer)
    runner = kind(model, optimizer=built, logger=logging.getLogger("mmcv"), meta={}, **length)
    runner.register_training_hooks(lr_config and dict(lr_config), {})
    return runner


def loaders():
    return torch.utils.data.DataLoader(points(), 12), isotrain.DataLoader(
        points(), 12, shuffle=False
    )


@pytest.fixture(autouse=True)
def without_mmcvs_pauses(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)


def test_hooks_are_called_in_mmcvs_order_with_its_counts():
    def record(runner, loader):
        calls = []

        class Recorder(mmcv.runner.Hook):
            def __init__(self, name):
                self.name = name

        def note(stage):
            def method(self, runner):
                inner = (
                    (runner.mode, runner.inner_iter, self.end_of_epoch(runner))
                    if "iter" in stage
                    else ()
                )
                calls.append((self.name, stage, runner.epoch, runner.iter, inner))

            return method

        for stage in mmcv.runner.Hook.stages:
            setattr(Recorder, stage, note(stage))
        for name, priority in enumerate(["LOW", 45, "HIGHEST", "LOW"]):
            runner.register_hook(Recorder(name), priority)
        runner.run([loader, loader], [("train", 2), ("val", 1)])
        return calls

    theirs, ours = loaders()
    expected = record(mmcvs(Small(), max_epochs=4), theirs)
    assert record(isotrain.Runner(Small(), SGD, max_epochs=4), ours) == expected


@pytest.mark.parametrize("length", [{"max_epochs": 6}, {"max_iters": 9}])
@pytest.mark.parametrize(
    "lr_config",
    [
        {"policy": "fixed", "warmup": "constant", "warmup_iters": 3},
        {
            "policy": "step",
            "step": [2, 5],
            "warmup": "linear",
            "warmup_iters": 6,
            "warmup_ratio": 0.01,
        },
        {"policy": "step", "step": 2, "gamma": 0.5, "warmup": "exp", "warmup_iters": 3},
        {"policy": "exp", "gamma": 0.9, "by_epoch": False},
        {"policy": "poly", "power": 0.9, "min_lr": 0.01},
        {"policy": "CosineAnnealing", "min_lr_ratio": 0.1},
        {"policy": "LinearAnnealing", "min_lr": 0.02},
        {
            "policy": "CosineRestart",
            "periods": [2, 4, 8],
            "restart_weights": [1, 1, 1],
            "min_lr": 0,
        },
    ],
)
def test_config_dicts_train_as_under_mmcv(lr_config, length):
    rules = {
        "custom_keys": {"head.w": {"lr_mult": 2, "decay_mult": 3}},
        "norm_decay_mult": 0,
        "bias_lr_mult": 0.5,
    }
    # A floor that is no ratio is the one thing that differs between groups.
    optimizer = SGD if lr_config.get("min_lr") else SGD | {"paramwise_cfg": rules}
    (theirs, ours), plain, model = loaders(), Small(), Small()
    mmcvs(plain, optimizer, lr_config, **length).run([theirs], [("train", 1)])
    isotrain.Runner(model, optimizer, lr_config=lr_config, **length).run(ours)
    assert_same(model, plain, 1e-5)


@pytest.mark.parametrize("optimizer", [SGD, isotrain.SGD(0.1, 0.9, weight_decay=0.01)])
def test_a_run_continues_from_mmcvs_checkpoint_as_mmcv_would(optimizer, tmp_path):
    (theirs, ours), plain, model = loaders(), Small(), Small()
    lr_config = {"policy": "step", "step": [1, 3], "gamma": 0.5}
    original = mmcvs(plain, SGD, lr_config, max_epochs=4)
    original.register_checkpoint_hook({"interval": 2, "out_dir": str(tmp_path)})
    original.work_dir = str(tmp_path)
    original.run([theirs], [("train", 1)])
    runner = isotrain.Runner(model, optimizer, lr_config=lr_config, max_epochs=4)
    runner.resume(next(tmp_path.rglob("epoch_2.pth")))
    runner.run(ours)
    assert_same(model, plain, 1e-5)


def test_mmcvs_own_rate_hook_works_across_resumes_and_those_that_the_engine_replaces_are_refused(
    tmp_path,
):
    settings = {"gamma": 0.3, "warmup": "linear", "warmup_iters": 7}
    (theirs, ours), plain = loaders(), Small()
    mmcvs(plain, SGD, {"policy": "inv", **settings}, max_epochs=2).run([theirs], [("train", 1)])
    for _ in range(8):
        hook = mmcv.runner.InvLrUpdaterHook(**settings)
        runner = isotrain.Runner(
            Small(), SGD, max_epochs=2, hooks=[hook], work_dir=tmp_path, time_limit=0
        )
        with contextlib.suppress(isotrain.Interrupted):
            runner.run(ours)
    assert_same(runner.model, plain, 1e-5)
    with pytest.raises(ValueError, match="mmcv's OptimizerHook"):
        runner.register_hook(mmcv.runner.OptimizerHook())


@pytest.mark.parametrize("container", [mmcv.parallel.DataContainer, isotrain.DataContainer])
def test_containers_are_collated_and_scattered_as_by_mmcv(container):
    def samples(container):
        return [
            {
                "img": container(torch.full((3, 2 + at, 7 - at), at), stack=True, padding_value=9),
                "boxes": [container(torch.ones(at, 4))],
                "meta": container({"index": at}, cpu_only=True),
                "label": at,
            }
            for at in range(4)
        ]

    theirs = mmcv.parallel.collate(samples(mmcv.parallel.DataContainer), 2)
    for part, ours in enumerate(
        isotrain.scatter(isotrain.collate(samples(container), 2), [-1, "cpu"])
    ):
        expected = {key: theirs[key].data[part] for key in ["img", "meta"]}
        expected |= {
            "boxes": [theirs["boxes"][0].data[part]],
            "label": theirs["label"].chunk(2)[part],
        }
        torch.testing.assert_close(ours, expected)

    seen = []

    def step(model, batch):
        seen.append((batch["img"].shape, [len(one) for one in batch["boxes"][0]], batch["meta"]))
        return model.weight.sum()

    isotrain.DataParallel(nn.Linear(1, 1), 3, step=step).train_step(
        isotrain.collate(samples(container))
    )
    assert seen[0] == ((2, 3, 5, 7), [0, 1], [{"index": 0}, {"index": 1}])
    assert seen[2] == ((1, 3, 5, 7), [3], [{"index": 3}])


def test_a_users_hook_keeps_its_attributes_and_begins_no_epoch_twice(tmp_path):
    class Halving(mmcv.runner.Hook):
        epochs = 0

        def before_train_epoch(self, runner):
            self.epochs += 1
            runner.optimizer.param_groups[0]["lr"] /= 1 + self.epochs

    def train(**options):
        runner = isotrain.Runner(Small(), SGD, max_epochs=3, hooks=[Halving()], **options)
        runner.run(loaders()[1])
        return runner

    whole, pieces = train(), in_pieces(lambda **more: train(work_dir=tmp_path, **more))
    assert pieces.current_lr() == whole.current_lr() == [0.1 / 2 / 3 / 4]
    assert_same(pieces.model, whole.model)


@pytest.mark.parametrize("priority", [45, "LOW"])
def test_a_checkpoint_with_a_numpy_score_and_an_average_is_resumed(priority, tmp_path):
    (theirs, ours), plain, model = loaders(), Small(), Small()
    original = mmcvs(plain, max_epochs=2)
    original.meta["hook_msgs"] = {"best_score": np.float64(0.5)}
    original.register_checkpoint_hook({"interval": 1})
    original.register_hook(mmcv.runner.EMAHook(momentum=0.2, warm_up=1), priority)
    original.work_dir = str(tmp_path)
    original.run([theirs], [("train", 1)])

    options = {"max_epochs": 2, "hooks": [isotrain.Ema(0.8)], "work_dir": tmp_path / "ours"}
    runner = isotrain.Runner(model, SGD, **options)
    runner.resume(tmp_path / "epoch_1.pth", holds_average=priority == 45)
    runner.run(ours)
    # mmcv's hook has ended on a swap.
    torch.testing.assert_close(model.head.weight.data, plain.ema_head_weight)
    isotrain.load_checkpoint(model, tmp_path / "ours/model-ema.safetensors")
    torch.testing.assert_close(model.head.weight, plain.head.weight)
