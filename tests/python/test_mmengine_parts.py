"""mmengine's models, optimizer wrappers, schedulers and hooks under `isotrain.Runner`."""

import sys

import isotrain
import pytest
import torch
from helpers import JOBS, assert_same, in_pieces, launcher, run, weights

pytest.importorskip("mmengine")
sys.path.append(str(JOBS))
import mmengine
import toy_parts
from mmengine.hooks import CheckpointHook, EMAHook
from mmengine.optim import ExponentialLR, LinearLR, build_optim_wrapper

UNSHUFFLED = {"train_dataloader.sampler.shuffle": False, "train_dataloader.dataset.count": 32}
EMA = {"momentum": 0.2, "update_buffers": True}


class Model(toy_parts.Toy):
    def __init__(self):
        torch.manual_seed(3)
        super().__init__()

    def forward(self, inputs, labels, place, mode="tensor"):
        assert mmengine.MessageHub.get_current_instance().get_info("iter") is not None
        return super().forward(inputs, labels, torch.tensor([[0, 1]]), mode)


def accuracy(outputs):
    return {"acc": sum(own["is_right"] for own in outputs) / len(outputs)}


def train(resume=None, hooks=None, **options):
    model = Model()
    wrapper = build_optim_wrapper(model, toy_parts.config("").optim_wrapper.to_dict())
    schedulers = [LinearLR(wrapper, 0.1, by_epoch=False, end=4), ExponentialLR(wrapper, 0.8)]
    hooks = hooks or [EMAHook(**EMA)]
    options |= {"max_epochs": 3, "metrics": [accuracy], "progress": False}
    runner = isotrain.Runner(model, wrapper, scheduler=schedulers, hooks=hooks, **options)
    if resume:
        runner.resume(resume)
    sets = toy_parts.Points(32), toy_parts.Points(11)
    finished = runner.run([isotrain.DataLoader(own, 4, shuffle=False) for own in sets])
    return model, hooks[0], finished


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    changes = UNSHUFFLED | {"custom_hooks": [{"type": "EMAHook", **EMA}]}
    cfg = toy_parts.config(tmp_path_factory.mktemp("upstream"), **changes)
    runner = mmengine.runner.Runner.from_cfg(cfg)
    runner.train()
    (hook,) = [hook for hook in runner.hooks if isinstance(hook, EMAHook)]
    return runner, hook


@pytest.mark.parametrize("manual", [False, True])
def test_a_model_a_wrapper_schedulers_and_a_hook_train_as_under_mmengine(manual, upstream, recwarn):
    model, hook, finished = train(manual_optimization=manual)
    assert_same(model, upstream[0].model, 1e-6)
    assert_same(hook.ema_model, upstream[1].ema_model, 1e-6)
    assert finished.validation["acc"] == upstream[0].message_hub.get_scalar("val/toy/acc").current()
    assert not [own for own in recwarn if "scheduler.step()" in str(own.message)]


def test_a_hooks_own_model_is_resumed(tmp_path):
    _, whole, _ = train(shards=2, work_dir=tmp_path / "whole")
    _, hook, _ = in_pieces(lambda **more: train(shards=2, work_dir=tmp_path / "pieces", **more))
    assert weights(tmp_path / "pieces") == weights(tmp_path / "whole")
    assert_same(hook.ema_model, whole.ema_model)


def test_a_run_goes_on_from_mmengines_checkpoint_with_its_schedulers_and_average(
    upstream, tmp_path
):
    file = f"{upstream[0].work_dir}/epoch_2.pth"
    model, hook, _ = in_pieces(lambda **more: train(file, work_dir=tmp_path / "hook", **more))
    assert_same(model, upstream[0].model, 1e-6)
    assert_same(hook.ema_model, upstream[1].ema_model, 1e-6)

    train(file, [isotrain.Ema(0.8)], work_dir=tmp_path / "own")
    isotrain.load_checkpoint(model, tmp_path / "own/model-ema.safetensors")
    torch.testing.assert_close(model.head.weight, hook.ema_model.module.head.weight)


class RunsCode:
    def __reduce__(self):
        return print, ("it ran",)


def test_no_code_in_a_checkpoint_is_run(upstream, tmp_path, capsys):
    saved = torch.load(f"{upstream[0].work_dir}/epoch_2.pth", weights_only=False)
    torch.save(saved | {"extra": RunsCode()}, tmp_path / "odd.pth")
    with pytest.raises(ValueError, match=r"odd.pth .* holds a \w+\.print"):
        train(tmp_path / "odd.pth")
    assert "it ran" not in capsys.readouterr().out


def test_what_belongs_to_mmengines_own_loop_is_refused_by_name():
    for hook, message in [
        (CheckpointHook(), "mmengine's CheckpointHook: use the runner's checkpoint_every"),
        (toy_parts.OnEachBatch(), "OnEachBatch.* uses .*isotrain.mmengine.Runner"),
    ]:
        with pytest.raises(ValueError, match=message.replace(".*iso", ".*\\n.*iso")):
            train(hooks=[hook])
    wrapper = {"optimizer": {"type": "SGD", "lr": 0.1}, "accumulative_counts": 2}
    with pytest.raises(ValueError, match="accumulative_counts"):
        isotrain.Runner(Model(), wrapper, max_epochs=1)
    gan = toy_parts.ToyGan()
    with pytest.raises(ValueError, match="ToyGan has a train_step of its own"):
        isotrain.Runner(gan, isotrain.SGD(0.1), max_epochs=1).run(
            isotrain.DataLoader(toy_parts.Points(4), 2)
        )


class SetsUpAndCounts(mmengine.hooks.Hook):
    def before_train(self, runner):
        runner.count = 0
        runner.model.head.weight.data.zero_()
        runner.optim_wrapper.optimizer.param_groups[0]["weight_decay"] += 0.1

    def before_train_epoch(self, runner):
        runner.message_hub.update_info("shift", runner.epoch + 1)

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        runner.count += 1
        runner.model.head.bias.data[0] += runner.count * runner.message_hub.get_info("shift") / 1e3


def test_a_hooks_set_up_counts_once_and_its_numbers_on_the_runner_are_resumed(tmp_path):
    def start(name, **more):
        mmengine.MessageHub.get_instance(f"hub {len(mmengine.MessageHub._instance_dict)}")
        return train(hooks=[SetsUpAndCounts()], work_dir=tmp_path / name, **more)

    start("whole")
    in_pieces(lambda **more: start("pieces", **more))
    assert weights(tmp_path / "pieces") == weights(tmp_path / "whole")


class Clips(mmengine.hooks.Hook):
    def before_train(self, runner):
        runner.optim_wrapper.clip_grad_kwargs["max_norm"] = 0.1


def test_what_would_have_no_effect_is_named(caplog):
    with pytest.raises(ValueError, match="Clips.before_train uses clip_grad_kwargs"):
        train(hooks=[Clips()])
    train()
    assert "init_cfg" not in caplog.text
    model = Model()
    model.init_cfg = {"type": "Constant", "val": 1, "layer": "Linear"}
    loader = isotrain.DataLoader(toy_parts.Points(4), 4)
    isotrain.Runner(model, isotrain.SGD(0.1), max_epochs=1, progress=False).run(loader)
    assert "Model has an init_cfg, which has not been applied" in caplog.text


def test_data_samples_are_collated_into_a_list():
    samples = [
        {"x": torch.ones(2), "sample": mmengine.structures.BaseDataElement(n=n)} for n in range(3)
    ]
    batch = isotrain.collate(samples)
    assert batch["x"].shape == (3, 2) and [own.n for own in batch["sample"]] == [0, 1, 2]


@pytest.mark.slow
def test_master_only_means_one_process():
    assert run(launcher(2), "master_only.py").count("the master was here") == 1
