"""What the runner and the wrapper say of a script's mistakes."""

import threading

import isotrain
import pytest
import torch
from helpers import Small, in_order, points
from isotrain import DataLoader, Runner
from torch import nn
from torch.optim import lr_scheduler


def test_a_loss_that_is_not_finite_names_its_shard():
    data = points()
    data.tensors[0][20] = float("nan")
    with pytest.raises(isotrain.NonFiniteError, match="step 2: the loss is NaN in shard 1"):
        Runner(Small(), isotrain.SGD(0.1), max_epochs=1, shards=2).run(
            DataLoader(data, 12, shuffle=False)
        )


def test_the_models_exception_comes_out_as_it_was_raised():
    mine = ZeroDivisionError("mine")

    def fail(*_):
        raise mine

    def failing_backward(model, batch):
        (loss := model(batch[0]).sum()).register_hook(fail)
        return loss

    for step in [fail, failing_backward]:
        with pytest.raises(ZeroDivisionError) as caught:
            Runner(nn.Linear(5, 1), isotrain.SGD(0.1), step=step, max_iters=1).run(in_order())
        assert caught.value is mine and caught.traceback[-1].name == "fail"


class Replaces(isotrain.Hook):
    def after_train_iter(self, runner):
        runner.model.head = nn.Linear(8, 3)


class Holds(isotrain.Hook):
    def __init__(self, best):
        self.state = {"best": best}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


MANUAL = {"manual_optimization": True, "optimizer": {"type": "SGD", "lr": 0.1}}
NO_MANUAL_FP16 = "needs torch 2.2" if torch.__version__ < "2.2" else "cannot scale the loss"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": "resnet"}, TypeError, "model must be an nn.Module"),
        ({"model": nn.Linear(5, 3)}, TypeError, "no train_step.*step="),
        ({"model": nn.LazyLinear(3), "step": print}, ValueError, "`weight` has no values"),
        ({"step": print}, ValueError, "cannot also be given a step"),
        ({"optimizer": None}, TypeError, "optimizer must be"),
        ({"optimizer": {"type": "Sgd"}}, ValueError, "optimizer's type must be one of"),
        ({"optimizer": {"type": "LBFGS"}}, ValueError, "optimizer cannot be LBFGS"),
        ({"optimizer": torch.optim.SGD(Small().parameters(), 0.1)}, ValueError, "not the model's"),
        ({"max_iters": 3}, ValueError, "either max_epochs or max_iters"),
        ({"max_epochs": 1.5}, TypeError, "max_epochs must be an int"),
        ({"shards": 0}, ValueError, "shards must be at least 1"),
        ({"shards": 2**40}, ValueError, "shards"),
        ({"batch_processor": print}, TypeError, "use step"),
        ({"shard": 2}, TypeError, "no argument 'shard'"),
        ({"precision": "half"}, ValueError, "precision must be one of"),
        ({"device": "tpu"}, ValueError, "no device `tpu`"),
        ({"meta": {"model": print}}, TypeError, "meta must hold only"),
        ({"keep_best": "accuracy"}, ValueError, "keep_best needs"),
        ({"lr_config": {"policy": "step"}}, ValueError, "lr_config lacks 'step'"),
        ({"lr_config": {"policy": "inv"}}, ValueError, "no policy 'inv'"),
        ({"hooks": [isotrain.Hook]}, TypeError, "hook must be an object"),
        ({"hooks": [isotrain.EarlyStopping("loss", 1)]}, ValueError, "EarlyStopping needs"),
        (
            {"scheduler": lr_scheduler.StepLR(torch.optim.SGD(Small().parameters(), 0.1), 1)},
            ValueError,
            "another optimizer",
        ),
        ({"hooks": [Holds(print)]}, TypeError, "Holds's state.best"),
        ({"hooks": [Replaces()]}, isotrain.Error, "`head.*replaced"),
        ({"manual_optimization": True}, ValueError, "must be torch's"),
        (MANUAL | {"precision": "fp16"}, ValueError, NO_MANUAL_FP16),
        (MANUAL | {"on_non_finite": "skip"}, ValueError, "cannot skip"),
        ({"hooks": [Holds(threading.Lock())]}, TypeError, "a lock"),
        ({"settings": {"words": {"a", "b"}}}, TypeError, r"settings\['words'\] must hold"),
        ({"time_limit": 1, "work_dir": None}, ValueError, "time_limit needs a work_dir"),
        ({"hooks": [isotrain.Ema(0.9)], "work_dir": None}, ValueError, "Ema needs a work_dir"),
        ({"scheduler": isotrain.Ema(0.9)}, TypeError, "scheduler must be"),
        (
            {"lr_config": {"policy": "fixed"}, "hooks": [isotrain.Scheduler("cosine")]},
            ValueError,
            "the lr of phase `train` has two schedules",
        ),
    ],
)
def test_wrong_arguments_are_named(arguments, error, message, tmp_path):
    usual = {
        "model": Small(),
        "optimizer": isotrain.SGD(0.1),
        "max_epochs": 1,
        "work_dir": tmp_path,
    }
    with pytest.raises(error, match=message):
        Runner(**usual | arguments).run(in_order())


@pytest.mark.parametrize(
    ("returned", "error", "message"),
    [
        (lambda loss: None, TypeError, "what step returns"),
        (lambda loss: {}, ValueError, "must return a loss"),
        (lambda loss: loss.detach() + 99, ValueError, "depends on no parameter"),
        (lambda loss: loss.expand(2), ValueError, r"one number, not of shape \[2\]"),
        (lambda loss: {"loss": loss.item()}, TypeError, "the loss of step must be a Tensor"),
        (lambda loss: {"loss": loss, "num_samples": -1}, ValueError, "num_samples"),
        (lambda loss: {"loss": loss, "log_vars": {"a": "b"}}, TypeError, r"log_vars\['a'\]"),
    ],
)
def test_a_wrong_result_of_a_step_is_named(returned, error, message):
    net = isotrain.DataParallel(nn.Linear(5, 1), step=lambda model, x: returned(model(x).sum()))
    with pytest.raises(error, match=message):
        net.train_step(torch.ones(2, 5))


@pytest.mark.skipif(torch.__version__ < "2.2", reason="has no fp16 on the CPU")
def test_a_gradient_that_a_step_leaves_is_added_or_else_refused():
    def gradient(runs_backward, **options):
        def step(model, x):
            loss = model(x).mean()
            if runs_backward:
                loss.backward(retain_graph=True)
            return loss

        model = nn.Linear(5, 1)
        isotrain.DataParallel(model, step=step, shards=2, **options).train_step(torch.ones(5, 5))
        return model.weight.grad

    assert torch.equal(gradient(True), 2 * gradient(False))
    with pytest.raises(isotrain.Error, match="left a gradient in `weight`"):
        gradient(True, precision="fp16")


def test_a_step_must_not_call_the_optimizer_unasked():
    class Updates(Small):
        def train_step(self, batch, optimizer):
            optimizer.step()

    with pytest.raises(ValueError, match="manual_optimization=True"):
        Runner(Updates(), {"type": "SGD", "lr": 0.1}, max_iters=1).run(in_order())


def test_a_loader_that_was_sized_for_other_shards_is_refused():
    with pytest.raises(ValueError, match=r"built for 1 shard, and the model has 4"):
        Runner(Small(), isotrain.SGD(0.1), max_iters=1, shards=4).run(
            isotrain.build_dataloader(points(), 8)
        )


def test_schedulers_and_hooks_that_would_not_do_what_they_say_are_refused():
    model = Small()
    sgd = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(ValueError, match="would be given the loss"):
        Runner(model, sgd, max_epochs=1, scheduler=lr_scheduler.ReduceLROnPlateau(sgd, "max"))
    both = [lr_scheduler.StepLR(sgd, 1), isotrain.Scheduler("cosine", phase="train")]
    with pytest.raises(ValueError, match="two schedules"):
        Runner(model, sgd, max_epochs=1, scheduler=both).run(in_order())
    with pytest.raises(TypeError, match="Mine must derive from Hook"):
        type("Mine", (isotrain.Ema,), {})


def test_what_a_port_leaves_behind_is_pointed_out(caplog):
    class Misnamed(isotrain.Hook):
        def after_train_step(self, runner): ...

    def step(model, batch):
        return {"loss": model(batch[0]).sum(), "acc": 0.5}

    model = nn.Linear(5, 1)
    Runner(model, isotrain.SGD(0.1), step=step, max_iters=2, hooks=[Misnamed()]).run(in_order())
    for notice in ["is it after_train_iter?", "`acc` is not logged"]:
        assert caplog.text.count(notice) == 1

    def with_backward(model, x):
        (loss := model(x).square().sum()).backward()
        return loss

    with pytest.raises(RuntimeError, match="the engine runs the backward pass"):
        isotrain.DataParallel(nn.Linear(5, 1), step=with_backward).train_step(torch.ones(2, 5))
    with pytest.raises(TypeError, match="takes no parameters"):
        isotrain.SGD(model.parameters(), lr=0.1)
