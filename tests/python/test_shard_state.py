"""Each shard has its own copy of a module's plain attributes, as each process has under DDP."""

import collections
import dataclasses
import enum
import fractions
import random
import threading
import types

import isotrain
import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import assert_same
from shard_helpers import DATA, SHARDS, STEPS, AfterStep, linear, train
from torch import nn

Pair = collections.namedtuple("Pair", "low high")


class Stage(enum.Enum):
    EARLY, LATE = 1, 2


@dataclasses.dataclass(slots=True)
class Meter:
    total: float = 0


class Pool:
    def __init__(self):
        self.items, self.itself = [], self


def appending(items, value):
    items.append(value)
    return sum(items)


def adding(counts, value):
    counts[value > 0] = counts.get(value > 0, 0) + value
    return sum(counts.values())


def assigning(model, value, read):
    model.state = value
    return read(value)


def metering(model, value):
    model.state.total += value
    return model.state.total


def through_data(model, value):
    model.state.data += value
    return model.state.item()


def in_array(model, value):
    model.state += value
    return model.state.sum()


def in_two_views(model, value):
    if model.state is None:
        model.state = torch.zeros(2, 2)
        model.row = model.state[1]
    model.row += value
    return model.state.sum().item()


def with_lock():
    return types.SimpleNamespace(total=0, lock=threading.Lock())


def optimizing(model, value):
    (target,) = model.state.param_groups[0]["params"]
    target.grad = torch.tensor(value)
    model.state.step()
    return target.item()


def made_lazily(make, use):
    def keep(model, value):
        if model.state is None:
            model.state = make()
        return use(model.state, value)

    return lambda: None, keep


# The first value of an attribute, and a function that changes it by a number and gives a number.
KEEPERS = {
    "number": (float, lambda m, x: assigning(m, m.state + x, float)),
    "numpy number": (np.float32, lambda m, x: assigning(m, m.state + np.float32(x), float)),
    "fraction": (int, lambda m, x: assigning(m, m.state + fractions.Fraction(x), float)),
    "named tuple": (lambda: Pair(0, 0), lambda m, x: assigning(m, Pair(m.state.high, x), sum)),
    "enum": (
        lambda: Stage.EARLY,
        lambda m, x: m.state.value + assigning(m, Stage(1 + (x > 0)), lambda _: 0),
    ),
    "list": (list, lambda m, x: appending(m.state, x)),
    "deque": (lambda: collections.deque(maxlen=2), lambda m, x: appending(m.state, x)),
    "counter": (collections.Counter, lambda m, x: adding(m.state, x)),
    "nested": (lambda: {"a": ([], 1)}, lambda m, x: appending(m.state["a"][0], x)),
    "object": (Pool, lambda m, x: appending(m.state.itself.items, x)),
    "slots": (Meter, metering),
    "namespace": (lambda: types.SimpleNamespace(total=0), metering),
    "locked": (with_lock, metering),
    "bound method": (lambda: random.Random(1).random, lambda m, _: m.state()),
    "optimizer": (lambda: torch.optim.SGD([torch.zeros(())], 0.5, 0.9), optimizing),
    "views": (lambda: None, in_two_views),
    "tensor": (lambda: torch.zeros(()), through_data),
    "array": (lambda: np.zeros(2), in_array),
    "torch's generator": (torch.Generator, lambda m, _: torch.rand((), generator=m.state).item()),
    "numpy's generator": (lambda: np.random.default_rng(1), lambda m, _: m.state.random()),
    "python's generator": (lambda: random.Random(1), lambda m, _: m.state.random()),
    "new deque": made_lazily(lambda: collections.deque(maxlen=2), appending),
    "new defaultdict": made_lazily(lambda: collections.defaultdict(float), adding),
    "new object": made_lazily(Pool, lambda pool, x: appending(pool.itself.items, x)),
    "new generator": made_lazily(lambda: np.random.RandomState(1), lambda own, _: own.rand()),
}


@pytest.mark.parametrize("crosses", [False, True])
@pytest.mark.parametrize("kind", KEEPERS)
def test_an_attribute_is_each_shards_own_and_is_resumed(kind, crosses, tmp_path, caplog):
    first, keep = KEEPERS[kind]
    seen = {}

    def step(model, batch):
        before = keep(model, batch.sum().item())
        if crosses:
            dist.barrier()
        info = isotrain.step_info()
        seen[info.step, info.shard] = before, keep(model, batch[0, 0].item())
        return model(batch).mean()

    replicas = [types.SimpleNamespace(state=first()) for _ in range(SHARDS)]
    expected = {
        (number, shard): (keep(own, batch.sum().item()), keep(own, batch[0, 0].item()))
        for number, whole in enumerate(DATA.split(6))
        for shard, (own, batch) in enumerate(zip(replicas, whole.split(2), strict=True))
    }
    train(linear(state=first()), step, cross_shard=crosses)
    assert seen == expected
    seen.clear()
    train(lambda: linear(state=first()), step, tmp_path, cross_shard=crosses)
    assert seen == expected
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize(
    ("first", "reset"),
    [
        (lambda: torch.zeros(()), lambda model: model.state.zero_()),
        (lambda: torch.zeros(()), lambda model: setattr(model, "state", torch.zeros(()))),
        (lambda: None, lambda model: model.state.data.zero_()),
        (lambda: None, lambda model: setattr(model, "state", None)),
    ],
)
def test_what_a_hook_resets_is_reset_for_all_shards_which_then_go_their_own_ways(
    first, reset, tmp_path, caplog
):
    def step(model, batch):
        if model.state is None:
            model.state = torch.zeros(())
        seen.append(model.state.add_(isotrain.step_info().shard + 1).item())
        return model(batch).mean()

    for stops_in in [None, tmp_path]:
        seen, model = [], lambda: linear(state=first())
        train(model if stops_in else model(), step, stops_in, hooks=[AfterStep(reset)])
        assert seen == [1, 2, 3, 2, 4, 6] * 2
    assert "between steps" not in caplog.text


def test_a_reset_reaches_the_other_shards_if_the_first_has_that_value_already():
    def step(model, batch):
        model.count += isotrain.step_info().shard
        seen.append(model.count)
        return model(batch).mean()

    seen = []
    train(linear(count=0), step, hooks=[AfterStep(lambda model: setattr(model, "count", 0))])
    assert seen == [0, 1, 2, 0, 2, 4] * 2


def test_a_gradient_hook_that_a_step_registers_runs_once(tmp_path):
    def step(model, batch):
        if not hasattr(model.bias, "is_hooked"):
            model.bias.is_hooked = True
            model.bias.register_hook(lambda gradient: gradient * 2)
        return model(batch).mean()

    for model in [train(linear(), step), train(linear, step, tmp_path)]:
        assert model.bias.item() == pytest.approx(linear().bias.item() - STEPS * 0.2)


def test_a_hook_that_computes_with_one_shards_state_is_named(caplog):
    def step(model, batch):
        model.hidden, model.calls = batch.mean(), model.calls + 1
        return model(batch).mean()

    def halve(model):
        model.hidden, model.calls = model.hidden / 2, 100

    assert train(linear(calls=0), step, hooks=[AfterStep(halve)]).calls == 102
    assert caplog.text.count("was changed between steps") == 1 and "`hidden`" in caplog.text


def lazily_hooked(model, batch):
    if not hasattr(model, "_is_hooked"):
        model._is_hooked, model.outputs = True, (outputs := [])
        model.register_forward_hook(lambda _, __, output: outputs.append(output))
        model.bias.data -= batch.mean()
    model.outputs.clear()
    model(batch)
    (output,) = model.outputs
    return output.square().mean()


def test_lazy_set_up_happens_again_on_a_resume_and_a_data_dependent_start_does_not(
    tmp_path, caplog
):
    assert_same(train(linear, lazily_hooked, tmp_path), train(linear(), lazily_hooked))
    assert "could not be saved" not in caplog.text


def test_what_no_checkpoint_can_hold_is_named(tmp_path, caplog):
    def step(model, batch):
        model.numbers = getattr(model, "numbers", None) or iter(range(99))
        return model(batch).mean() * next(model.numbers)

    hook = AfterStep(lambda model: setattr(model, "activation", lambda x: x), at=0)
    train(linear, step, tmp_path, hooks=[hook])
    assert "`numbers` holds a range_iterator, which no checkpoint can" in caplog.text
    assert "`activation` could not be saved" in caplog.text


def test_an_iterator_a_large_constant_and_what_cannot_be_copied_are_named(caplog):
    class ByKey(dict):
        __getattr__ = dict.__getitem__

    model = linear(order=iter([1]), table=np.zeros(5 << 20))
    hook = AfterStep(lambda model: setattr(model, "options", ByKey(a=[])))
    train(model, lambda model, batch: model(batch).mean(), hooks=[hook])
    for warning in ["`order` is an iterator", "`table` is large", "`options` cannot be copied"]:
        assert caplog.text.count(warning) == 1


def test_state_outside_the_model_and_a_kept_world_size_are_named(caplog):
    calls, noise = 0, torch.Generator()

    def step(model, batch):
        nonlocal calls
        calls += 1
        return model(batch).mean() * torch.rand((), generator=noise) * model.world_size

    train(linear(world_size=1), step)
    assert [caplog.text.count(f"the step changes `{name}`") for name in ["calls", "noise"]] == [
        1,
        1,
    ]
    with pytest.raises(isotrain.Error, match="`world_size` has kept the number of processes"):
        train(linear(world_size=1), step, cross_shard=True)


def test_a_constructor_that_asks_for_the_world_is_named(caplog):
    class Codebook(nn.Linear):
        def __init__(self):
            super().__init__(2, 1, dtype=torch.float64)
            self.synchronises = is_distributed()

    train(Codebook(), lambda model, batch: model(batch).mean(), cross_shard=True)
    assert caplog.text.count("Codebook.__init__` may have asked torch.distributed") == 1


def is_distributed():
    return dist.is_initialized() and dist.get_world_size() > 1
