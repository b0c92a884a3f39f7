"""What DDP keeps in each process belongs to the shard. One process runs all shards here."""

import collections
import copy
import dataclasses
import enum
import fractions
import io
import random
import threading
import types

import isotrain
import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import assert_same
from isotrain import DataLoader, DataParallel, Runner
from torch import nn

SHARDS, STEPS = 3, 4
DATA = torch.randn(STEPS * 6, 2, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
Pair = collections.namedtuple("Pair", "low high")


class Stage(enum.Enum):
    EARLY, LATE = 1, 2


@dataclasses.dataclass(slots=True)
class Meter:
    total: float = 0


class Pool:
    def __init__(self):
        self.items, self.itself = [], self


def linear(**attributes):
    torch.manual_seed(0)
    model = nn.Linear(2, 1).double()
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


def train(model, step, stops_in=None, **options):
    """With a folder to stop in, `model` makes a new one for each step, which resumes."""
    options = {"step": step, "max_iters": STEPS, "shards": SHARDS, "progress": False} | options
    if stops_in:
        options |= {"work_dir": stops_in, "time_limit": 1e-9}
    for _ in range(STEPS + 1):
        own = model() if stops_in else model
        try:
            Runner(own, isotrain.SGD(0.1), **options).run(DataLoader(DATA, 6, shuffle=False))
        except isotrain.Interrupted:
            continue
        return own
    raise AssertionError("the run makes no progress")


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


class AfterStep(isotrain.Hook):
    def __init__(self, change, at=1):
        self.change, self.at = change, at

    def after_train_iter(self, runner):
        if runner.iter == self.at:
            self.change(runner.model)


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
