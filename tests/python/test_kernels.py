"""`fast_kernels`, with torch in float64 as the oracle."""

import logging
import math
import os
import random
import subprocess
import sys

import isotrain
import pytest
import torch
from helpers import launcher, run, weights
from isotrain._kernels import choice, convolution, products
from isotrain._kernels.stand_ins import all_set
from isotrain._parallel import fast_kernels
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.skipif(not choice.HAS_KERNELS, reason="needs AVX2 or NEON")
LAYOUTS = torch.channels_last, torch.contiguous_format


@pytest.fixture
def in_a_step(monkeypatch):
    monkeypatch.setattr(products, "IS_FASTER", True)
    monkeypatch.setattr(convolution, "BY_PRODUCTS", True)
    torch.manual_seed(0)
    with all_set(True):
        yield


def nodes(tensor):
    """The names of the operations that have made it."""
    found, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) and node not in found:
            found.add(node)
            waiting += [own for own, _ in node.next_functions]
    return {type(node).__name__.removesuffix("Backward") for node in found}


def derivatives(function, tensors, dtype):
    """The value, its gradients without a graph, and those of a penalty on them."""
    inputs = [own.detach().to(dtype).requires_grad_() for own in tensors]
    value = function(*inputs)
    slope = torch.randn(value.shape, generator=torch.Generator().manual_seed(1)).to(dtype)
    first = torch.autograd.grad(value, inputs, slope, retain_graph=True)
    again = torch.autograd.grad((value * value * slope).sum(), inputs, create_graph=True)
    return [value, *first, *torch.autograd.grad(sum(own.square().sum() for own in again), inputs)]


def assert_as_torch(function, *tensors, tolerance=2e-5):
    """Returns the operations that it has used."""
    ours, exact = (derivatives(function, tensors, own) for own in (torch.float32, torch.float64))
    for own, expected in zip(ours, exact, strict=True):
        assert (own - expected).abs().max() <= tolerance * expected.abs().max()
    with all_set(False):
        assert ours[0].stride() == function(*tensors).stride()
    return nodes(ours[0])


def test_convolutions_of_many_shapes(in_a_step):
    draw, taken = random.Random(0), []
    for case in range(72):
        inputs, outputs, groups = [
            (draw.choice([64, 128]), 64, 1),
            (draw.randint(24, 300), draw.randint(1, 300), 1),
            (draw.randint(96, 270),) * 3,
        ][case % 3]
        taps = [draw.choice([1, 3, 3, 4]) for _ in "yx"] if case % 3 else [3, 3]
        stride = [draw.choice([1, 1, 2, 3]) for _ in "yx"] if case % 3 else 1
        padding = [draw.randrange(own) for own in taps] if case % 3 else 1
        sides = [draw.randint(own, 13) for own in taps]
        maps = torch.randn(draw.randint(1, 3), inputs, *sides)
        filters = torch.randn(outputs, inputs // groups, *taps)
        tensors = [own.to(memory_format=LAYOUTS[draw.random() < 0.2]) for own in (maps, filters)]
        bias = torch.randn(outputs) if draw.random() < 0.5 else None

        def convolve(maps, filters, bias=None, how=(stride, padding, 1, groups)):
            return F.conv2d(maps, filters, bias, *how)

        used = assert_as_torch(convolve, *tensors, *[] if bias is None else [bias])
        taken += [case % 3] * ("_Convolution" in used)
    assert min(map(taken.count, range(3))) >= 6


@pytest.mark.parametrize("how", [(3, 4, 4, 0), (24, 3, 1, 1), (32, 1, 2, 0)], ids=str)
def test_a_convolution_of_more_patches_than_fit_in_a_piece(how, in_a_step):
    inputs, taps, stride, padding = how
    maps = torch.randn(3, inputs, 30 * stride, 31 * stride).to(memory_format=torch.channels_last)
    filters = torch.randn(20, inputs, taps, taps)
    used = assert_as_torch(lambda *own: F.conv2d(*own, None, stride, padding), maps, filters)
    assert "_Convolution" in used


def test_products_of_many_shapes(in_a_step):
    draw = random.Random(0)
    for _ in range(12):
        rows, inputs, outputs = (
            draw.randint(60, 120),
            draw.randint(150, 600),
            draw.randint(150, 300),
        )
        weight, bias = torch.randn(outputs, inputs), torch.randn(outputs)
        x, turned = torch.randn(2, rows, inputs), torch.randn(inputs, 2 * rows).t()
        assert "_Product" in assert_as_torch(F.linear, x, weight, bias)
        assert "_Product" in assert_as_torch(F.linear, turned, weight)
        assert "_Product" in assert_as_torch(torch.addmm, bias, turned, weight.t().contiguous())


def norm_inputs(channels=24, offset=0.0):
    maps = torch.randn(5, channels, 23, 19) + offset
    return maps.to(memory_format=torch.channels_last), torch.randn(channels), torch.randn(channels)


def normalise(maps, weight, bias):
    return F.batch_norm(maps, None, None, weight, bias, True)


@pytest.mark.parametrize(("channels", "offset"), [(8, 0), (13, 0), (301, 0), (24, 30)])
def test_batch_norm_and_its_running_statistics(channels, offset, in_a_step):
    maps, *parameters = norm_inputs(channels, offset)
    assert "_BatchNorm" in assert_as_torch(normalise, maps, *parameters, tolerance=1e-4)
    ours, exact = nn.BatchNorm2d(channels), nn.BatchNorm2d(channels).double()
    assert "_BatchNorm" in nodes(ours(maps))
    exact(maps.double())
    torch.testing.assert_close(ours.state_dict(), exact.state_dict(), check_dtype=False)


@pytest.mark.parametrize("name", ["relu", "hardswish"])
def test_an_activation_joins_its_batch_norm_whatever_else_uses_that(name, in_a_step):
    seen, tensors = [], norm_inputs()

    def layer(before):
        def function(*inputs):
            output = normalise(*inputs)
            other = before(output)
            return getattr(F, name)(output, inplace=True) + (0 if other is None else other)

        return "_Activation" in assert_as_torch(function, *tensors, tolerance=1e-4)

    def watch(output):
        if output.requires_grad:
            output.register_hook(lambda gradient: seen.append(gradient.abs().sum()))

    assert layer(lambda _: None) and layer(lambda output: output * 2)
    assert layer(lambda output: output[:, :1]), "a view, which sees the activated values"
    assert not layer(lambda output: output.add_(1)) and not layer(watch) and min(seen) > 0


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_in_any_layout_and_far_from_zero(approximate, in_a_step):
    layer, maps = nn.GELU(approximate), torch.randn(5, 33, 23, 19) * 3
    for layout in LAYOUTS:
        assert "_Gelu" in assert_as_torch(layer, maps.to(memory_format=layout))
    assert "_Gelu" not in assert_as_torch(layer, maps.transpose(0, 3))
    values = torch.cat([torch.linspace(-20, 20, 1 << 16), torch.tensor([-1e9, 0, 1e-30, 1e9])])
    ours, exact = (derivatives(layer, [values], own)[:2] for own in (torch.float32, torch.float64))
    torch.testing.assert_close(ours, exact, rtol=1e-6, atol=1e-6, check_dtype=False)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_cross_entropy_with_masked_classes_and_ignored_rows(reduction, in_a_step):
    logits, classes = torch.randn(200, 777) * 5 + 50, torch.randint(1, 777, (200,))
    logits[:, 0], classes[::7] = -math.inf, -100
    loss = nn.CrossEntropyLoss(reduction=reduction)
    assert "_Losses" in assert_as_torch(lambda own: loss(own, classes), logits)
    smooth = F.cross_entropy(logits.requires_grad_(), classes, label_smoothing=0.1)
    assert "_Losses" not in nodes(smooth)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_dropouts_draws_follow_torchs_generator_and_are_independent(layout, in_a_step):
    ones = torch.ones(4, 16, 64, 64).to(memory_format=layout).requires_grad_()
    first, second = F.dropout(ones, 0.25), F.dropout(ones, 0.25)
    torch.manual_seed(0)
    assert "_Dropout" in nodes(first) and first.stride() == ones.stride()
    assert torch.equal(first, F.dropout(ones, 0.25))
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    slope = torch.randn(ones.shape)
    for keeps_graph in False, True:
        found = torch.autograd.grad(first, ones, slope, retain_graph=True, create_graph=keeps_graph)
        assert torch.equal(found[0], first * slope)
    # Five standard deviations.
    limit, centred = 5 / math.sqrt(3 * ones.numel()), first - 1
    others = [1, second - 1, *(centred.roll(1, dim) for dim in range(4))]
    assert all((centred * other).mean().abs() < limit for other in others)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_value_that_is_not_finite_spreads(bad, in_a_step):
    maps, weight, bias = norm_inputs(64)
    maps[1, 2, 3, 4] = bad
    rows, classes = maps.reshape(-1, 874), torch.zeros(160, dtype=torch.int64)
    for output in [
        F.conv2d(maps, torch.randn(64, 64, 3, 3), padding=1),
        F.conv2d(maps, torch.randn(64, 1, 5, 5), groups=64),
        F.relu(normalise(maps.requires_grad_(), weight, bias), inplace=True),
        F.linear(rows, torch.randn(99, 874)),
        F.dropout(maps, 0.999),
        F.gelu(maps),
        F.gelu(maps, approximate="tanh"),
        F.cross_entropy(rows, classes),
    ]:
        assert not output.isfinite().all()


def test_wrong_arguments_get_torchs_errors(in_a_step):
    (maps, weight, bias), logits = norm_inputs(64), torch.randn(300, 600)
    for call in [
        lambda: F.conv2d(maps, torch.randn(64, 128, 3, 3), padding=1),
        lambda: F.conv2d(maps, torch.randn(64, 64, 3, 3), bias[:5], padding=1),
        lambda: F.conv2d(maps, torch.randn(64, 64, 30, 3)),
        lambda: F.conv2d(maps, torch.randn(64, 64, 3, 3), stride=0),
        lambda: F.conv2d(maps, torch.randn(64, 64, 3, 3), padding=-1),
        lambda: F.linear(logits, torch.randn(99, 601)),
        lambda: F.batch_norm(maps, None, None, weight[:32], bias[:32], True),
        lambda: F.dropout(maps, 1.5),
        lambda: F.gelu(maps, approximate="sigmoid"),
        lambda: F.cross_entropy(logits, torch.full([300], 600)),
    ]:
        with pytest.raises((RuntimeError, ValueError, IndexError)) as ours:
            call()
        with all_set(False), pytest.raises(ours.type) as theirs:
            call()
        assert str(ours.value) == str(theirs.value)


def block():
    layers = nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(True), nn.Dropout(0.5)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_repeats_the_kernels_bits(is_reentrant, in_a_step):
    model, maps = block(), norm_inputs(64)[0]

    def gradient(forward):
        torch.manual_seed(1)
        own = maps.clone().requires_grad_()
        forward(own).square().sum().backward()
        return own.grad

    saving = gradient(lambda own: checkpoint(model, own, use_reentrant=is_reentrant))
    assert torch.equal(saving, gradient(model))


def test_what_records_or_transforms_operations_gets_torchs(in_a_step):
    layer, maps = block()[0], norm_inputs(64)[0].requires_grad_()
    with all_set(False):
        expected = layer(maps)
    assert not torch.equal(layer(maps), expected)
    assert torch.equal(torch.func.jvp(layer, (maps,), (maps,))[0], expected)
    assert torch.equal(torch.jit.trace(layer, maps, check_trace=False)(maps), expected)
    with torch.autocast("cpu"):
        assert layer(maps).dtype == torch.bfloat16
    output, slopes = layer(maps), torch.randn(2, *maps.shape)
    batched = torch.autograd.grad(output, maps, slopes, retain_graph=True, is_grads_batched=True)
    single = torch.autograd.grad(output, maps, slopes[1])
    torch.testing.assert_close(batched[0][1], single[0], rtol=0, atol=1e-4)


def test_subclasses_and_modes_get_the_functions_that_they_know(in_a_step):
    with all_set(False):
        table, calls = {F.relu, F.conv2d, F.batch_norm, F.dropout}, []

    def note(function):
        calls.extend([function] * (function in table or function is F.linear))

    class Subclass(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            note(function)
            return super().__torch_function__(function, types, args, kwargs)

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            note(function)
            return function(*args, **kwargs or {})

    model, maps = block().append(nn.Linear(19, 99)), norm_inputs(64)[0]
    model(maps.as_subclass(Subclass))
    with Mode():
        model(maps)
    assert len(calls) == 10 and "_Convolution" in nodes(model(maps))


def test_what_torch_allows_around_its_functions_still_works(in_a_step):
    def scripted(x: torch.Tensor) -> torch.Tensor:
        return F.dropout(F.relu(F.linear(x, x), True), 0.0)

    x, weight = torch.randn(300, 600, requires_grad=True), torch.randn(600, 600)
    torch.testing.assert_close(torch.jit.script(scripted)(x), scripted(x), rtol=1e-4, atol=1e-3)
    hidden = x * 1
    hidden += F.linear(hidden, weight)
    loss = F.cross_entropy(hidden, torch.zeros(300, dtype=torch.int64))
    hidden.detach().zero_()
    loss.backward()
    layer = nn.Linear(600, 600)
    (slope,) = torch.autograd.grad(layer(x).abs().sum(), x, create_graph=True)
    slope.square().sum().backward()
    assert x.grad.any() and layer.weight.grad.any()


@pytest.mark.parametrize("name", ["relu", "hardswish"])
def test_watching_a_gradient_changes_no_bit(name, in_a_step):
    found, tensors = [], [own.requires_grad_() for own in norm_inputs()]
    for is_watched in False, True:
        output = normalise(*tensors)
        if is_watched:
            output.register_hook(lambda _: None)
        found += [torch.autograd.grad(getattr(F, name)(output, True).sin().sum(), tensors)]
    assert all(map(torch.equal, *found))


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        maps = torch.randn(1, 64, 16, 16, requires_grad=True)
        assert "_Convolution" not in nodes(F.conv2d(maps, torch.randn(64, 64, 3, 3), padding=1))
        return maps[0].detach()


def train(model, used, **options):
    def step(model, batch):
        loss = model(batch).square().mean()
        used.update(nodes(loss))
        return loss

    sgd = torch.optim.SGD(model.parameters(), 0.1)
    runner = isotrain.Runner(model, sgd, step=step, max_iters=3, progress=False, **options)
    runner.run(isotrain.DataLoader(Images(), 4))


def test_only_the_steps_of_a_run_with_the_option_use_the_kernels(tmp_path, caplog):
    model, usual, outputs = block(), F.conv2d, []
    model[1].register_forward_hook(lambda *own: outputs.append(own[2].min().item()))
    train(model, used := set(), fast_kernels=True, work_dir=tmp_path)
    assert used >= {"_Convolution", "_BatchNorm", "_Activation", "_Dropout"}
    assert F.conv2d is usual and len(outputs) >= 3 and max(outputs) < 0
    with pytest.raises(ValueError, match="`fast_kernels` was true"):
        train(block(), used, work_dir=tmp_path)
    for options in {}, {"fast_kernels": True, "precision": "bf16"}:
        train(block(), used := set(), **options)
        assert not any(name.startswith("_") for name in used)
    assert "fast_kernels has no effect, since they compute in float32" in caplog.text


def test_hooks_find_torch_as_it_is_and_a_scripts_own_functions_stay(monkeypatch):
    class Exporting(isotrain.Hook):
        def after_train_iter(self, runner):
            assert F.linear is linear

    linear, used = F.linear, set()
    monkeypatch.setattr(torch._VF, "dropout", lambda input, *_: input.tanh())
    train(block(), used, fast_kernels=True, hooks=[Exporting()])
    assert {"_Convolution", "TanhBackward0"} <= used and "_Dropout" not in used


@pytest.mark.parametrize("norm", [nn.SyncBatchNorm, isotrain.SyncBatchNorm])
def test_batch_norm_across_shards_stays_so(norm):
    results = []
    for layer, options in (nn.BatchNorm2d, {}), (norm, {"shards": 2, "fast_kernels": True}):
        torch.manual_seed(0)
        model = nn.Sequential(block()[0], layer(64), nn.Softplus())
        maps = torch.randn(4, 64, 16, 16) * torch.arange(1, 5).view(4, 1, 1, 1)
        net = isotrain.DataParallel(model, step=lambda net, x: net(x).square().mean(), **options)
        net.train_step(maps)
        results.append(model[0].weight.grad)
    torch.testing.assert_close(*results, rtol=0, atol=1e-5)


def test_a_hook_that_would_see_other_gradients_is_refused():
    model = block()
    model[2].register_backward_hook(lambda *_: None)
    with pytest.raises(isotrain.Error, match="a ReLU has a hook from register_backward_hook"):
        train(model, set(), fast_kernels=True)


def test_a_run_that_would_gain_says_so_once(caplog):
    fast_kernels._mention.cache_clear()
    caplog.set_level(logging.INFO, "isotrain")
    isotrain.DataParallel(nn.Conv2d(8, 8, 3))
    isotrain.DataParallel(nn.Conv2d(512, 512, 3), fast_kernels=True)
    assert "fast_kernels" not in caplog.text
    for _ in range(2):
        isotrain.DataParallel(nn.Conv2d(512, 512, 3))
    assert caplog.text.count("may train faster with fast_kernels=True") == 1


@pytest.mark.slow
def test_linear_stays_with_torch_where_aten_has_no_avx_512():
    script = (
        "import torch\n"
        "from isotrain._parallel.fast_kernels import all_set\n"
        "with all_set(True):\n"
        "    print(torch.nn.Linear(256, 256)(torch.ones(256, 256)).grad_fn.name())"
    )
    limited = os.environ | {"ATEN_CPU_CAPABILITY": "avx2"}
    found = subprocess.check_output([sys.executable, "-c", script], env=limited, text=True)
    assert found == "AddmmBackward0\n"


@pytest.mark.slow
def test_a_compiled_module_is_one_graph_of_torchs_operations():
    model, graphs = block(), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.backends.registry.lookup_backend("aot_eager")(graph, inputs)

    def forward(maps, layers=model.forward):
        rows = F.hardswish(layers(maps), True).reshape(-1, 256)
        logits = torch.addmm(rows[0], rows, F.linear(rows.t(), rows.t()))
        return F.cross_entropy(logits / 1e4, torch.zeros(len(rows), dtype=torch.int64))

    model.forward = torch.compile(forward, backend=backend, fullgraph=True)
    train(model, used := set(), fast_kernels=True)
    assert len(graphs) == 1 and not any(name.startswith("_") for name in used)


@pytest.mark.slow
def test_the_bits_are_the_same_on_any_ranks_and_after_a_resume(tmp_path):
    run(launcher(1), "fast_kernels.py", tmp_path / "one", 4)
    for ranks, steps in (3, 2), (2, 4):
        run(launcher(ranks), "fast_kernels.py", tmp_path / "more", steps)
    assert weights(tmp_path / "one") == weights(tmp_path / "more")
