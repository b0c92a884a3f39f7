import collections
import contextlib
import json
import logging
import subprocess
import sys
import threading

import isotrain
import numpy as np
import pytest
import torch
from helpers import COMMAND, Small, assert_same, in_order, log, points, weights
from isotrain import DataLoader, Runner
from isotrain._optim.torch_adapter import Adapter
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler


def plain_loop(model, optimizers, after_step=lambda: None, after_epoch=lambda: None):
    for _ in range(3):
        for batch in torch.utils.data.DataLoader(points(), 12):
            model.zero_grad()
            model.train_step(batch)["loss"].backward()
            for optimizer in optimizers:
                optimizer.step()
            after_step()
        after_epoch()
    return model


@pytest.mark.parametrize(
    ("name", "settings"),
    [("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}), ("AdamW", {"lr": 0.01})],
)
def test_both_kinds_of_optimizer_follow_a_plain_loop(name, settings):
    plain = Small(norm=nn.Identity)
    plain_loop(plain, [getattr(torch.optim, name)(plain.parameters(), **settings)])
    for optimizer in [getattr(isotrain, name)(**settings), {"type": name, **settings}]:
        model = Small(norm=nn.Identity)
        Runner(model, optimizer, max_epochs=3, shards=5).run(in_order())
        assert_same(model, plain, 1e-6)


def test_several_optimizers_share_one_loss_and_have_a_scheduler_each():
    def make():
        model = Small(norm=nn.Identity)
        body = torch.optim.RMSprop(model.body.parameters(), 0.01)
        head = torch.optim.SGD(model.head.parameters(), 0.1, momentum=0.9)
        schedulers = lr_scheduler.StepLR(body, 1, 0.5), lr_scheduler.OneCycleLR(head, 0.3, 12)
        return model, {"a": body, "b": head}, schedulers

    plain, optimizers, (by_epoch, by_step) = make()
    plain_loop(plain, optimizers.values(), by_step.step, by_epoch.step)
    model, optimizers, schedulers = make()
    Runner(model, optimizers, scheduler=schedulers, max_epochs=3).run(in_order())
    assert_same(model, plain, 1e-6)


@pytest.mark.parametrize("is_native", [False, True])
def test_a_step_with_a_phase_runs_once_for_each_optimizer(is_native):
    class Game(Small):
        def train_step(self, batch, optimizer=None, phase="head"):
            loss = super().train_step(batch)["loss"]
            return {"loss": loss if phase == "head" else -loss}

    plain, model = Game(), Game()
    for batch in torch.utils.data.DataLoader(points(), 12):
        for name in ["head", "body"]:
            plain.zero_grad()
            plain.train_step(batch, phase=name)["loss"].backward()
            torch.optim.SGD(plain.get_submodule(name).parameters(), 0.1).step()
    sgd = {"type": "SGD", "lr": 0.1}
    optimizers = {name: isotrain.SGD(0.1) if is_native else sgd for name in ["head", "body"]}
    runner = Runner(model, optimizers, max_epochs=1)
    runner.run(in_order())
    assert_same(model, plain, 1e-6)
    assert (runner.outputs["num_samples"], runner.epoch_outputs["num_samples"]) == (12, 48)
    assert {"head.loss", "body.loss"} < runner.outputs["log_vars"].keys()


class Remembers(isotrain.Hook):
    """Changes training in ways that a resumed run must know of."""

    def __init__(self):
        self.state = {"seen": collections.Counter(), 3: (np.float32(0), np.arange(2), {None})}

    def before_train_epoch(self, runner):
        runner.model.body[1].train(runner.epoch == 0)
        runner.model.body[0].bias.requires_grad_(runner.epoch == 0)

        runner.model.body[3].p = 0.1 * (runner.epoch + 1)

    def before_train_iter(self, runner):
        runner.model.extra["noise"] += torch.rand(()).item()

    def after_train_iter(self, runner):
        torch.rand(())
        self.state["seen"][runner.epoch] += 1
        runner.model.head.bias.data += np.random.rand() * self.state["seen"][0] / 100

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        assert repr(state[3]) == repr(self.state[3])
        self.state = state


class Counts(Small):
    def __init__(self):
        super().__init__(0.3)
        self.register_buffer("scale", torch.ones(()))
        self.extra = {"noise": 0}

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state

    def forward(self, x):
        logits = super().forward(x + self.extra["noise"] / 10) * self.scale
        self.scale = self.scale * 1.01
        return logits


SCHEDULERS = {
    "multi-step": lambda one: lr_scheduler.MultiStepLR(one, [1, 2]),
    "plateau": lambda one: isotrain.TorchScheduler(
        lr_scheduler.ReduceLROnPlateau(one, "max", patience=0), metric="loss"
    ),
    "sequence": lambda one: isotrain.TorchScheduler(
        lr_scheduler.SequentialLR(
            one, [lr_scheduler.LinearLR(one), lr_scheduler.CosineAnnealingLR(one, 9)], [3]
        ),
        by_epoch=False,
    ),
    "one cycle": lambda one: lr_scheduler.OneCycleLR(one, [0.03, 0.01], total_steps=13),
    "built-in": lambda _: isotrain.Scheduler("cosine", end=0.1),
}


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_run_that_stops_after_every_step_gets_the_bits_of_an_unbroken_one(scheduler, tmp_path):
    def train(folder, **more):
        model = Counts()
        groups = [
            {"params": model.body.parameters(), "lr": 0.03},
            {"params": model.head.parameters()},
        ]
        adam = torch.optim.NAdam(groups, 0.01)
        hooks = [Remembers(), isotrain.Ema(0.9)]
        settings = {"max_epochs": 3, "shards": 2, "work_dir": folder, "hooks": hooks} | more
        runner = Runner(model, adam, scheduler=SCHEDULERS[scheduler](adam), **settings)
        runner.run([DataLoader(points(), 12), in_order()])
        return runner

    whole = train(tmp_path / "whole")
    assert whole.model.scale.item() == pytest.approx(1.01**12) and whole.current_lr()[1] < 0.01
    for _ in range(12):
        with pytest.raises(isotrain.Interrupted, match="the time limit"):
            train(tmp_path / "parts", time_limit=0)
    train(tmp_path / "parts")
    assert weights(tmp_path / "parts") == weights(tmp_path / "whole")
    averages = [(folder / "model-ema.safetensors").read_bytes() for folder in tmp_path.iterdir()]
    assert averages[0] == averages[1]


def test_a_changed_run_is_refused_and_the_same_runner_can_go_on(tmp_path):
    def runner(lr=0.1, **more):
        more = {
            "max_epochs": 1,
            "work_dir": tmp_path,
            "lr_config": {"policy": "poly", "by_epoch": False},
        } | more
        return Runner(Small(), {"type": "SGD", "lr": lr}, **more)

    first = runner(shards=2, time_limit=0)
    for _ in range(3):
        with pytest.raises(isotrain.Interrupted):
            first.run(in_order())
    with pytest.raises(ValueError, match=r"lr: 0\.1.*is now.*lr: 0\.2"):
        runner(0.2).run(in_order())
    with pytest.raises(ValueError, match="`width` was at its default"):
        runner(settings={"width": 8}).run(in_order())
    runner().run(in_order())
    assert json.loads((tmp_path / "run.json").read_text())["identity"]["shards"] == 2


def test_metrics_see_each_sample_once_and_the_folder_is_the_commands(tmp_path, caplog):
    def agreement(outputs):
        assert outputs["labels"].tolist() == points(29).tensors[1].tolist()
        return {"hits": (outputs["logits"].argmax(1) == outputs["labels"]).sum()}

    model, stopping = Small(), isotrain.EarlyStopping("hits", patience=2, mode="max")
    runner = Runner(
        model,
        isotrain.SGD(0.3),
        max_epochs=99,
        shards=4,
        metrics=[agreement],
        keep_best=("hits", "max"),
        hooks=[stopping],
        work_dir=tmp_path,
        meta={"CLASSES": ("a", "b", "c")},
    )
    with caplog.at_level(logging.INFO):
        finished = runner.run([in_order(), DataLoader(points(29), 9)])
    assert "stopping early" in caplog.text and model.training
    assert finished.validation["hits"] == pytest.approx(29 * finished.validation["accuracy"])
    assert finished.best_score == max(line["hits"] for line in log(tmp_path, "val"))
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), dict(model.state_dict()))
    assert isotrain.load_checkpoint(Small(), tmp_path, strict=True)["classes"] == ["a", "b", "c"]
    subprocess.run([COMMAND, "report", tmp_path, "--out", tmp_path / "page.html"], check=True)


def test_a_hook_can_stop_the_run_and_read_the_log_buffer():
    losses = []

    class Stops(isotrain.Hook):
        def after_train_iter(self, runner):
            losses.append(runner.outputs["loss"])
            assert runner.log_buffer.average(3)["loss"] == pytest.approx(np.mean(losses[-3:]))
            if runner.iter == 5:
                runner.stop()

    wrapped = isotrain.wrap_distributed_model(Small(), shards=2)
    Runner(wrapped, isotrain.SGD(0.1), max_iters=99, hooks=[Stops()]).run(in_order())
    assert len(losses) == wrapped.iter == 6


def test_blocking_calls_release_the_gil():
    data = isotrain.ImageData(
        "bundled:fashion-mnist", size=400, train_transforms=[{"type": "resize"}]
    )
    loader = DataLoader(data.train, 200, num_workers=0, prefetch=0)
    source = loader._make(isotrain.DataParallel(Small())._consumer())
    batches = source.loading.batches((1, 0, 1), (0, 1))
    start, seen = threading.Event(), []
    other = threading.Thread(target=lambda: (start.wait(), seen.append("during")))
    other.start()
    interval = sys.getswitchinterval()
    # The other thread then runs only where this one lets go by itself.
    sys.setswitchinterval(1000)
    try:
        start.set()
        batches.next()
        assert seen == ["during"]
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_a_group_that_a_hook_adds_follows_the_schedule_and_is_resumed(tmp_path):
    class Adds(isotrain.Hook):
        def before_train_epoch(self, runner):
            if runner.epoch == 1:
                runner.optimizer.add_param_group({"params": runner.model.body.parameters()})

    def train(**more):
        model = Small()
        sgd = torch.optim.SGD(model.head.parameters(), 0.1, momentum=0.9)
        runner = Runner(
            model,
            sgd,
            max_epochs=3,
            hooks=[Adds()],
            lr_config={"policy": "exp", "gamma": 0.5},
            **more,
        )
        with contextlib.suppress(isotrain.Interrupted):
            runner.run(in_order())
        return runner

    whole, *_, resumed = train(), *(train(work_dir=tmp_path, time_limit=0) for _ in range(12))
    assert_same(resumed.model, whole.model)
    assert whole.current_lr() == [0.025, 0.025]


def test_a_torch_schedulers_new_settings_are_refused(tmp_path):
    def train(epochs):
        model = Small()
        sgd = torch.optim.SGD(model.parameters(), 0.1)
        cosine = lr_scheduler.CosineAnnealingLR(sgd, epochs)
        Runner(model, sgd, scheduler=cosine, max_epochs=epochs, work_dir=tmp_path).run(in_order())

    train(1)
    with pytest.raises(ValueError, match=r"T_max: 1.*is now.*T_max: 2"):
        train(2)


def test_a_run_leaves_the_callers_generators_and_takes_a_rate_that_was_set_since(tmp_path):
    compiled = torch.compile(Small(), backend="eager")
    runner = Runner(compiled, isotrain.SGD(0.1), max_iters=1)
    before = torch.get_rng_state()
    runner.run(in_order())
    assert torch.get_rng_state().equal(before)
    runner.optimizer.lr, runner.work_dir = 0.001, str(tmp_path)
    runner.run(in_order())
    assert log(tmp_path, "train")[0]["lr"] == 0.001
    assert load_file(tmp_path / "model.safetensors").keys() == Small().state_dict().keys()
    with pytest.raises(ValueError, match="another model"):
        Runner(Small(), runner.optimizer, max_iters=1).run(in_order())


def test_a_compiled_model_stays_compiled():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(nn.Sequential(nn.Linear(5, 1)), backend=backend)
    runner = Runner(
        compiled, isotrain.SGD(0.1), step=lambda model, batch: model(batch[0]).sum(), max_iters=1
    )
    runner.run(in_order())
    assert graphs


@pytest.mark.skipif(not hasattr(torch.utils, "swap_tensors"), reason="needs torch 2.2")
def test_an_optimizers_early_state_follows_the_model_to_its_device():
    model = nn.Linear(5, 1)
    adagrad = torch.optim.Adagrad(model.parameters())
    state = adagrad.state[model.weight]
    torch.utils.swap_tensors(model.weight, nn.Parameter(model.weight.detach().to("meta")))
    Adapter({"only": adagrad}, model).move_state()
    assert state["sum"].is_meta and state["step"].is_cpu


def test_a_metrics_direction_follows_a_usual_name_and_is_never_guessed():
    def best(name):
        values = iter([2, 1, 3])
        runner = Runner(
            Small(),
            isotrain.SGD(0.1),
            max_epochs=3,
            keep_best=name,
            metrics=[lambda _: {name: next(values)}],
        )
        return runner.run([in_order(), in_order()]).best_score

    assert list(map(best, ["val/MSE", "valLoss", "top5_error"])) == [1, 1, 1]
    assert list(map(best, ["top-1", "macro_f1", "bbox_mAP"])) == [3, 3, 3]
    for name in ["f_norm", "depth_map_l1", "accuracy_gap", "neg_log_loss"]:
        with pytest.raises(ValueError, match="is not known whether"):
            isotrain.EarlyStopping(name, 1)
    for watch in [best, lambda name: isotrain.EarlyStopping(name, 1)]:
        with pytest.raises(ValueError, match="whether a higher or a lower `overlap` is better"):
            watch("overlap")
