"""`Run`, and the accumulation of gradients in a loop of the script's own."""

import copy
import itertools
import random
import time

import isotrain
import numpy as np
import pytest
import torch
from helpers import Small, assert_same, in_order, in_pieces, log, points, weights
from isotrain import DataLoader, DataParallel, Run
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler, swa_utils


def own_loop(folder, **more):
    """It accumulates across checkpoints and epochs, and acts before, within and after an epoch."""
    model = Small(0.2)
    adam = torch.optim.Adam(model.parameters(), 0.01)
    halving, average = lr_scheduler.StepLR(adam, 1, 0.5), swa_utils.AveragedModel(model)
    notes, dice = {"losses": [], "scale": 1.0}, random.Random(3)
    state = {"adam": adam, "halving": halving, "average": average, "notes": notes, "dice": dice}
    net, loader = DataParallel(model, 3), DataLoader(points(60), 12)
    with Run(
        net, loader, max_epochs=3, work_dir=folder, state=state, keep_best="loss", **more
    ) as run:
        for epoch in run.epochs():
            notes["scale"] *= 0.9
            model.body[3].p *= 1.1
            noise = random.random()
            for batch in run.batches():
                notes["losses"].append(net.train_step(batch)["loss"])
                if run.iter % 3 == 2:
                    model.head.bias.grad += notes["scale"] * noise * dice.random() * torch.rand(3)
                    adam.step()
                    average.update_parameters(model)
                if epoch == 1 and run.inner_iter == 3:
                    break
            halving.step()
            model.head.bias.data += random.random() / 100
            run.validate(in_order())
    return model, average, notes


@pytest.mark.parametrize("every", [None, 1])
def test_a_loop_that_stops_after_every_step_gets_the_bits_of_an_unbroken_one(
    every, tmp_path, caplog
):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    _, average, notes = own_loop(whole)
    _, resumed_average, resumed_notes = in_pieces(
        lambda **more: own_loop(parts, checkpoint_every=every, **more)
    )
    assert (
        weights(parts) == weights(whole) and resumed_notes == notes and len(notes["losses"]) == 14
    )
    assert_same(resumed_average, average)
    best = [(folder / "model-best.safetensors").read_bytes() for folder in (whole, parts)]
    assert best[0] == best[1]
    for mode in ["train", "val"]:
        lines = [
            [(at["step"], at["loss"], at.get("lr")) for at in log(own, mode)]
            for own in (whole, parts)
        ]
        assert lines[0] == lines[1] and [step for step, *_ in lines[0]] == [5, 9, 14]
    assert "WARNING" not in caplog.text
    assert own_loop(parts)[2] == notes


def test_in_a_run_each_optimizer_takes_only_its_own_gradients():
    def train(model, backward):
        often = torch.optim.SGD(model.head.parameters(), 0.1)
        seldom = torch.optim.SGD(model.body.parameters(), 0.1)
        for step, _ in enumerate(backward):
            with torch.no_grad():
                model.body[0].weight.clamp_(-0.3, 0.3)
            for optimizer in [often, seldom][: 1 + step % 2]:
                optimizer.step()
                optimizer.zero_grad()

    model, plain = Small(), Small()
    train(plain, (plain.train_step(batch)["loss"].backward() for batch in in_order()))
    net = DataParallel(model)
    with Run(net, in_order(), max_epochs=1) as run:
        train(model, map(net.train_step, run.batches()))
    assert_same(model, plain, 1e-6)


def test_a_loop_and_a_runner_give_the_same_bits():
    by_runner, model = Small(0.2), Small(0.2)
    isotrain.Runner(by_runner, isotrain.AdamW(), max_iters=7, shards=3).run(
        DataLoader(points(), 12)
    )
    net, adamw = DataParallel(model, 3), isotrain.AdamW()
    with Run(net, DataLoader(points(), 12), max_iters=7, state={"adamw": adamw}) as run:
        for batch in run.batches():
            net.train_step(batch)
            adamw.step(net)
    assert_same(model, by_runner)


def by_data(model):
    for parameter in model.parameters():
        parameter.data -= 0.1 * parameter.grad


def in_place(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.1 * parameter.grad


@pytest.mark.parametrize("update", [by_data, in_place, "torch", "isotrain"])
def test_steps_accumulate_until_an_update_without_zero_grad(update):
    plain, model = Small(norm=nn.Identity).double(), Small(norm=nn.Identity).double()
    net, sgd, own = (
        DataParallel(model, 2),
        torch.optim.SGD(model.parameters(), 0.1),
        isotrain.SGD(0.1),
    )
    update = {"torch": lambda _: sgd.step(), "isotrain": lambda _: own.step(net)}.get(
        update, update
    )
    for number, (x, y) in enumerate(torch.utils.data.DataLoader(points(), 8)):
        net.train_step((x.double(), y))
        plain.train_step((x.double(), y))["loss"].backward()
        if number == 0:
            model.zero_grad(), plain.zero_grad()
        if number in (2, 5):
            update(model), in_place(plain), plain.zero_grad()
    assert_same(model, plain, 1e-14)


def test_an_update_of_one_phase_leaves_the_other_accumulating():
    model, batch = Small(norm=nn.Identity), points()[:8]
    net, sgd = DataParallel(model), torch.optim.SGD(model.head.parameters(), 0.0)
    for _ in range(2):
        net.train_step(batch, phase="body", trains=["body."], last=False)
        net.train_step(batch, phase="head", trains=["head."])
        sgd.step()
    once = Small(norm=nn.Identity)
    once.train_step(batch)["loss"].backward()
    torch.testing.assert_close(model.head.weight.grad, once.head.weight.grad)
    torch.testing.assert_close(model.body[0].weight.grad, 2 * once.body[0].weight.grad)


def test_the_best_file_has_the_weights_that_a_loop_validated_before_its_step(tmp_path):
    def train(**more):
        model = Small()
        net, sgd = DataParallel(model), isotrain.SGD(0.1)
        with Run(
            net,
            in_order(),
            max_iters=6,
            work_dir=tmp_path,
            state={"sgd": sgd},
            keep_best="mse",
            keep_last=1,
            **more,
        ) as run:
            for batch in run.batches():
                scored[run.iter] = copy.deepcopy(model.state_dict())
                run.validate(in_order(), metrics=[lambda _: {"mse": abs(run.iter - 2)}])
                net.train_step(batch)
                sgd.step(net)
        return run

    scored = {}
    assert in_pieces(train).best == (2, 0)
    (tmp_path / "model-best.safetensors").unlink()
    train()
    torch.testing.assert_close(
        load_file(tmp_path / "model-best.safetensors"), dict(scored[2]), rtol=0, atol=0
    )


def test_leaving_the_loop_ends_the_run_and_an_error_does_not(tmp_path):
    def train(leave):
        net, sgd, steps = DataParallel(Small()), isotrain.SGD(0.1), []
        with Run(net, in_order(), max_epochs=9, work_dir=tmp_path, state={"sgd": sgd}) as run:
            for batch in run.batches():
                net.train_step(batch), sgd.step(net), steps.append(run.iter)
                if run.iter == 5 and leave():
                    break
        return steps

    with pytest.raises(ZeroDivisionError):
        train(lambda: 1 / 0)
    assert train(lambda: True) == [4, 5]
    ended = weights(tmp_path)
    assert train(lambda: True) == [] and weights(tmp_path) == ended


def test_what_a_resume_would_lose_is_named(tmp_path, caplog):
    def train(keeps_optimizer, **more):
        model = Small()
        net, sgd = DataParallel(model), torch.optim.SGD(model.parameters(), 0.1)
        lr_scheduler.StepLR(sgd, 1)
        state = {"sgd": sgd} if keeps_optimizer else {}
        folder, tokens = tmp_path / str(keeps_optimizer), 0
        with Run(
            net, in_order(), max_iters=9, work_dir=folder, state=state, checkpoint_every=3, **more
        ) as run:
            for number, batch in enumerate(run.batches(), run.iter):
                tokens += net.train_step(batch)["num_samples"]
                sgd.step()
                assert number == run.iter
                if tokens == 48:
                    raise KeyError

    for keeps_optimizer in [False, True, True]:
        with pytest.raises(KeyError):
            train(keeps_optimizer)
    assert "the SGD is not in the run's `state`" in caplog.text
    assert "the scheduler of the SGD is not in the run's `state`" in caplog.text
    assert "`tokens` was 36 at the checkpoint, and is 0" in caplog.text
    assert "`number`" not in caplog.text


def test_a_loops_mistakes_are_named(tmp_path):
    def start(**more):
        return Run(net, in_order(), **{"max_epochs": 1, "work_dir": tmp_path} | more)

    net = DataParallel(Small())
    with pytest.raises(TypeError, match=r"state\['step'\] must be a dict"):
        start(state={"step": 0})
    with pytest.raises(isotrain.Error, match="within its `with` block"):
        next(start().epochs())
    with pytest.raises(TypeError, match="in the step function"), start() as run:
        for _images, _labels in run.batches():
            pass
    with pytest.raises(isotrain.Error, match="train_step is for its batches"), start():
        net.train_step(points()[:4])
    with (
        pytest.raises(TypeError, match="cannot hold the run's state.state.notes.f"),
        start(state={"notes": {"f": print}}),
    ):
        pass
    with start() as run:
        list(map(net.train_step, run.batches()))
    with (
        pytest.raises(isotrain.Error, match="the checkpoint has no 'notes'"),
        start(state={"notes": {}}) as run,
    ):
        list(run.batches())


def test_a_test_of_other_weights_after_the_loop_changes_no_file(tmp_path):
    def files():
        return {file: file.read_bytes() for file in tmp_path.rglob("*.safetensors")}

    net = DataParallel(model := Small())
    sgd = torch.optim.SGD(model.parameters(), 0.1)
    options = {"max_epochs": 2, "state": {"sgd": sgd}, "keep_best": ("loss", "max")}
    with Run(net, in_order(), work_dir=tmp_path, **options) as run:
        for _ in run.batches():
            net.train_step(_)
            sgd.step()
        last = run.validate(in_order())["loss"]
        before = files()
        model.head.weight.data *= -10
        assert run.validate(in_order())["loss"] > last
    assert files() == before and run.best == (8, last) and len(log(tmp_path, "val")) == 1


def test_a_longer_run_says_that_it_repeats_the_end_of_an_epoch(tmp_path, caplog):
    for steps in (2, 2, 6):
        assert "run twice" not in caplog.text
        net = DataParallel(Small())
        with Run(net, in_order(), work_dir=tmp_path, max_iters=steps) as run:
            for _ in run.epochs():
                for batch in run.batches():
                    net.train_step(batch)
    assert caplog.text.count("run twice") == 1


@pytest.mark.parametrize("steps", [1, 3])
def test_a_resume_names_the_numbers_iterators_and_modules_that_it_lacks(steps, tmp_path, caplog):
    def epoch(net, batches, average):
        for index, batch in enumerate(batches):  # noqa: B007
            net.train_step(batch)
            average.update_parameters(net.module)
            if net.iter == steps:
                raise KeyError

    def train():
        net, weight, second = DataParallel(Small()), 0.0, itertools.cycle("ab")  # noqa: F841
        average = swa_utils.AveragedModel(net.module)
        with Run(net, in_order(), max_epochs=1, work_dir=tmp_path, checkpoint_every=1) as run:
            if not run.iter:
                weight = 0.5  # noqa: F841
            epoch(net, run.batches(), average)

    with pytest.raises(KeyError):
        train()
    assert "`average` is not in the run's `state`" in caplog.text or steps == 1
    steps = 99
    train()
    assert "`weight` was 0.5 at the checkpoint, and is 0; the iterator `second`" in caplog.text
    assert "`index` was" in caplog.text


def test_a_resume_does_not_name_clocks_and_used_up_iterators(tmp_path, caplog):
    def train(**more):
        net = DataParallel(model := Small())
        trained = filter(lambda own: own.requires_grad, model.parameters())
        sgd = torch.optim.SGD(trained, 0.1)
        began, mark, worst = time.time(), time.perf_counter(), np.float32(0)
        with Run(net, in_order(), max_epochs=1, state={"sgd": sgd}, **more) as run:
            for batch in run.batches():
                began, mark, worst = max(began, time.time()), time.perf_counter(), worst + 1
                net.train_step(batch), sgd.step()
        return mark

    in_pieces(lambda **more: train(work_dir=tmp_path, **more))
    assert "in the loop, `worst` was 1 at the checkpoint, and is 0. If" in caplog.text


def test_what_is_assigned_beside_an_object_in_state_is_named(tmp_path, caplog):
    net = DataParallel(model := Small())
    state = {"all": {"sgd": torch.optim.SGD(model.parameters(), 0.1), "best": None}, "notes": {}}
    with Run(net, in_order(), max_epochs=2, work_dir=tmp_path, state=state) as run:
        for _ in run.batches():
            state["all"]["best"] = state["step"] = state["notes"]["step"] = run.iter
    assert "`state['all']['best']` was assigned" in caplog.text
    assert "`state['step']` was assigned" in caplog.text and caplog.text.count("assigned") == 2


def test_state_takes_objects_within_containers_tensors_and_none(tmp_path):
    def train(**more):
        net, total = DataParallel(model := Small()), torch.zeros(())
        optimizers = [torch.optim.Adam(part.parameters()) for part in model.children()]
        average = swa_utils.AveragedModel(model)
        state = {"all": {"adams": optimizers, "average": average}, "total": total, "no": None}
        with Run(net, in_order(), max_epochs=1, state=state, **more) as run:
            for batch in run.batches():
                total += net.train_step(batch)["loss"]
                [optimizer.step() for optimizer in optimizers]
                average.update_parameters(model)
        return average.state_dict(), total

    resumed = in_pieces(lambda **more: train(work_dir=tmp_path, **more))
    torch.testing.assert_close(resumed, train(), rtol=0, atol=0)


def test_torchs_loader_has_the_runs_length_and_a_schedule_by_its_own_is_named(caplog):
    net, loader = DataParallel(model := Small(), 3), torch.utils.data.DataLoader(points(), 4)
    assert (len(loader), net.steps_per_epoch(loader)) == (12, 4)
    for length in (4, 12):
        assert "WARNING" not in caplog.text
        sgd = torch.optim.SGD(model.parameters(), 0.1)
        state = {"sgd": sgd, "cosine": lr_scheduler.CosineAnnealingLR(sgd, 2 * length)}
        state["period"] = lr_scheduler.StepLR(sgd, 6)
        with Run(net, loader, max_epochs=2, state=state) as run:
            assert len(list(run.batches())) == 2 * len(loader) == 8
    assert "counts to 24, and the run has 8 steps" in caplog.text and len(loader) == 12


def test_steps_per_epoch_counts_the_batches_of_a_shards_own_sampler():
    def batches(shard, shards):
        return [[index] for index in range(shard, 48, shards)]

    loader = DataLoader(points(), batch_sampler=batches, shuffle=False)
    assert DataParallel(Small(), 3).steps_per_epoch(loader) == 16


def test_a_validation_of_another_module_than_the_best_files_is_named(tmp_path, caplog):
    average = swa_utils.AveragedModel(model := Small())
    net = DataParallel(model, val_step=lambda _, batch: average.module.val_step(batch))
    options = {"work_dir": tmp_path, "state": {"average": average}, "keep_best": "loss"}
    with Run(net, in_order(), max_epochs=1, **options) as run:
        run.validate(in_order())
    assert "the validation step uses `average`" in caplog.text
