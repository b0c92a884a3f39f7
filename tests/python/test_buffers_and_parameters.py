"""A step that changes buffers or parameters has the effect that it has under DDP."""

import copy
import io

import isotrain
import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import assert_same
from isotrain import DataParallel
from shard_helpers import DATA, SHARDS, STEPS, AfterStep, linear, train
from torch import nn


@pytest.mark.parametrize("name", ["seen", "plain", "bias"])
def test_a_collective_gets_each_shards_own_values_of_a_tensor_that_they_share(name):
    def step(model, batch):
        tensor = getattr(model, name).data.fill_(dist.get_rank() + 1)
        dist.all_gather(parts := [torch.empty_like(tensor) for _ in range(SHARDS)], tensor)
        dist.all_reduce(tensor)
        seen.append([part.item() for part in [*parts, tensor]])
        return model(batch).mean()

    seen, model = [], with_buffer()
    model.plain = torch.zeros(())
    train(model, step, cross_shard=True)
    assert seen == [[1, 2, 3, 6]] * STEPS * SHARDS


def with_buffer(persistent=True):
    model = linear()
    model.register_buffer("seen", torch.zeros((), dtype=torch.float64), persistent)
    return model


@pytest.mark.parametrize("persistent", [True, False])
@pytest.mark.parametrize("broadcast", [True, False])
@pytest.mark.parametrize(
    "add",
    [
        lambda model, value: model.seen.add_(value),
        lambda model, value: setattr(model, "seen", model.seen + value),
        lambda model, value: setattr(model.seen, "data", model.seen + value),
    ],
)
def test_buffers_are_shard_0s_or_else_each_shards_own(add, broadcast, persistent, tmp_path, caplog):
    def step(model, batch):
        add(model, isotrain.step_info().shard + 1)
        # The backward pass needs this shard's value.
        loss = (model.bias * model.seen).sum()
        dist.barrier()
        seen.append(model.seen.item())
        return loss

    seen, hook = [], AfterStep(lambda model: setattr(model, "seen", model.seen * 0))
    options = {"broadcast_buffers": broadcast, "cross_shard": True, "hooks": [hook]}
    model = train(lambda: with_buffer(persistent), step, tmp_path, **options)
    assert seen == ([1, 2, 3, 2, 3, 4] if broadcast else [1, 2, 3, 2, 4, 6]) * 2
    assert model.bias.item() == pytest.approx(linear().bias.item() - 0.1 * sum(seen) / SHARDS)
    assert ("`seen` learns from shard 0" in caplog.text) == broadcast


def test_a_count_of_samples_is_named_and_a_count_of_steps_is_not(caplog):
    def counting(amount):
        return lambda model, batch: (model.seen.add_(amount), model(batch).mean())[1]

    train(with_buffer(), counting(1))
    assert "`seen`" not in caplog.text
    train(with_buffer(), counting(2))
    assert caplog.text.count("`seen` learns from shard 0") == 1


def test_a_buffer_that_is_replaced_leaves_its_old_tensor_alone():
    def step(model, batch):
        model.previous, model.before, model.seen = model.seen, model.seen, model.seen + 1
        return model(batch).mean()

    model = with_buffer()
    model.register_buffer("previous", model.seen.clone())
    train(model, step)
    assert [model.before, model.previous, model.seen] == [STEPS - 1, STEPS - 1, STEPS]


@pytest.mark.parametrize("dtype", [torch.complex64, torch.bool, torch.bfloat16, torch.float8_e5m2])
def test_constants_and_state_of_any_type_are_kept(dtype, tmp_path):
    def with_table():
        (model := linear()).register_buffer("table", torch.ones(3).to(dtype), persistent=False)
        model.constant = model.table.clone()
        return model

    def step(model, batch):
        model.last = getattr(model, "last", model.table).clone()
        return model(batch).mean()

    model = train(with_table, step, tmp_path)
    assert model.last.dtype == dtype and model.last.view(torch.uint8).any()


def test_a_cache_may_grow_in_each_shard(tmp_path):
    def step(model, batch):
        length = len(model.cache) + isotrain.step_info().shard
        model.register_buffer("cache", torch.arange(length), persistent=False)
        seen.append(length)
        return model(batch).mean()

    def cached():
        (model := linear()).register_buffer("cache", torch.arange(1), persistent=False)
        return model

    seen = []
    train(cached, step, tmp_path)
    assert seen == [1 + number * shard for number in range(1, STEPS + 1) for shard in range(SHARDS)]


@pytest.mark.parametrize("crosses", [False, True])
@pytest.mark.parametrize(
    ("period", "shrink"),
    [
        (3, lambda model: model.weight.mul_(0.9)),
        (3, lambda model: model.weight.detach()[0].mul_(0.9)),
        (3, lambda model: model.weight.data.mul_(0.9)),
        (3, lambda model: setattr(model.weight, "data", model.weight * 0.9)),
        (1, lambda model: torch._foreach_mul_([model.weight], 0.9)),
        (3, lambda model: model.alias.mul_(0.9)),
    ],
)
def test_a_parameter_that_a_step_changes_is_changed_once(period, shrink, crosses):
    def loss_of(model, batch, number):
        if (number + 1) % period == 0:
            with torch.no_grad():
                shrink(model)
        return model(batch.requires_grad_()).square().mean()

    def step(model, batch):
        loss = loss_of(model, batch, isotrain.step_info().step)
        if crosses:
            dist.barrier()
        return loss

    ours, plain = linear(), linear()
    for model in (ours, plain) if "alias" in shrink.__code__.co_names else ():
        model.alias = model.weight.data
    sgd = torch.optim.SGD(plain.parameters(), 0.1)
    for number, batch in enumerate(DATA.split(6)):
        sgd.zero_grad()
        loss_of(plain, batch.clone(), number).backward()
        sgd.step()
    assert_same(train(ours, step, cross_shard=crosses), plain, 1e-12)


def test_a_change_of_a_parameter_that_is_seen_too_late_is_refused():
    def step(model, batch):
        if isotrain.step_info().step == 2:
            with torch.no_grad():
                torch.clamp_(model.bias, 0, 0)
        return model(batch).mean()

    with pytest.raises(isotrain.Error, match="changes the parameter `bias` in a way"):
        train(linear(), step)


def test_a_skipped_step_is_not_run_twice_on_the_state():
    def step(model, batch):
        model.calls += 1
        model.log.append(model.calls)
        model.bias.data.add_(1)
        return model(batch).mean() * torch.nan

    model = train(linear(calls=0, log=[]), step, on_non_finite="skip")
    assert (model.calls, model.log) == (STEPS, [1, 2, 3, 4])
    assert model.bias.item() == pytest.approx(linear().bias.item() + STEPS)


def test_what_is_trained_and_resumed_does_not_depend_on_the_state_dict(tmp_path):
    def halved():
        def hook(_module, state, *_):
            state["weight"] = state["weight"].detach().half()
            del state["bias"]

        (model := linear())._register_state_dict_hook(hook)
        return model

    def step(model, batch):
        return (model(batch) - 1).square().mean()

    ours, plain = train(halved, step, tmp_path), train(linear(), step)
    assert torch.equal(ours.weight, plain.weight) and torch.equal(ours.bias, plain.bias)
    saved = isotrain._native.read_weights(str(tmp_path / "model.safetensors"), None)[0]
    torch.testing.assert_close(saved, dict(ours.state_dict()))


@pytest.mark.parametrize("part", [lambda w: w, lambda w: w[1:], lambda w: w[:, 1:]])
def test_parameters_that_share_memory_train_as_in_pytorch(part):
    def tied():
        torch.manual_seed(0)
        model = nn.Linear(2, 3).double()
        model.part = nn.Parameter(part(model.weight.data))
        return model

    def step(model, batch):
        return model(batch).square().mean() + model.part.sin().sum()

    plain = tied()
    sgd = torch.optim.SGD(plain.parameters(), 0.1)
    for batch in DATA.split(6):
        sgd.zero_grad()
        step(plain, batch).backward()
        sgd.step()
    assert_same(train(tied(), step), plain, 1e-12)


def test_a_script_can_go_on_after_a_shard_has_failed():
    def step(model, batch):
        model.seen += 1
        try:
            dist.barrier()
            if fails and dist.get_rank() == 1:
                raise KeyError("the user's own")
            dist.barrier()
        finally:
            unwound.append(dist.get_rank())
        return model(batch).mean()

    fails, unwound = True, []
    net = DataParallel(with_buffer(), SHARDS, step=step, cross_shard=True)
    with pytest.raises(KeyError) as raised:
        net.train_step(DATA)
    assert raised.traceback[-1].name == "step" and sorted(unwound) == [0, 1, 2]
    assert not dist.is_initialized() and net.module.seen == 0
    fails = False
    net.train_step(DATA)
    assert net.module.seen == 1 and net.module.bias.grad == 1
    assert copy.deepcopy(net.module).seen == 1


@pytest.mark.parametrize(
    "halve",
    [
        lambda table: table.mul_(0.5),
        lambda table: torch._foreach_mul_([table], 0.5),
        lambda table: np.multiply(table.numpy(), 0.5, out=table.numpy()),
    ],
)
@pytest.mark.parametrize("is_full", [False, True])
def test_a_large_frozen_parameter_that_a_step_changes_is_changed_once(halve, is_full, monkeypatch):
    if is_full:
        monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: io.FileIO("/dev/full", "r+"))

    def step(model, batch):
        halve(model.table)
        seen.append(torch.equal(model.table, start / 2 ** (isotrain.step_info().step + 1)))
        return model(batch).mean()

    model, start, seen = linear(), torch.rand(600, 500).t(), []
    model.table = nn.Parameter(start.clone(), requires_grad=False)
    train(model, step)
    assert seen == [True] * SHARDS * STEPS
