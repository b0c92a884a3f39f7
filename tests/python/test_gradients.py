"""The backward pass, synchronised layers and manual optimization, against plain PyTorch."""

import copy
import pickle
import random
import threading
import weakref

import isotrain
import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import Small, assert_same, in_order, points
from isotrain import DataLoader, DataParallel, Runner
from torch import nn

X, Y = points().tensors
X = X.double()


def gradients(model):
    return {name: own.grad for name, own in model.named_parameters()}


@pytest.mark.parametrize("crosses", [False, True])
def test_the_backward_pass_starts_from_the_loss(crosses):
    def step(model, batch):
        if crosses:
            dist.barrier()
        (loss := model(batch).mean()).register_hook(lambda start: starts.append(start.item()))
        return {"loss": loss, "num_samples": 512 * len(batch)}

    starts, plain = [], nn.Linear(5, 1).double()
    net = DataParallel(copy.deepcopy(plain), 3, step=step, cross_shard=crosses)
    net.train_step(X[:9])
    net.zero_grad()
    net.train_step(X[:4])
    # A gradient that may cross shards has its shard's weight from the start.
    assert starts == [1, 1, 1] + ([1.5, 0.75, 0.75] if crosses else [1, 1, 1])
    plain(X[:4]).mean().backward()
    torch.testing.assert_close(gradients(net.module), gradients(plain))


@pytest.mark.skipif(torch.__version__ < "2.4", reason="has no GradScaler for the CPU")
def test_fp16_makes_the_updates_that_grad_scaler_makes():
    def step(model, batch):
        return nn.functional.cross_entropy(model(batch[0]).float(), batch[1])

    torch.manual_seed(0)
    models, scaler = [model := nn.Linear(5, 3), copy.deepcopy(model)], torch.amp.GradScaler("cpu")
    theirs, ours = (torch.optim.SGD(model.parameters(), 0.01) for model in models)
    for _ in range(6):
        theirs.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = step(models[0], points().tensors)
        scaler.scale(loss).backward()
        scaler.step(theirs)
        scaler.update()
    runner = Runner(models[1], ours, step=step, precision="fp16", max_iters=6)
    runner.run(DataLoader(points(), 48, shuffle=False))
    assert_same(*models)


def test_the_generators_draw_unrelated_numbers():
    def draws():
        return [int(torch.randint(4, ())), np.random.randint(4), random.getrandbits(32) % 4]

    class Draws:
        def __len__(self):
            return 200

        def __getitem__(self, _):
            own = torch.Generator().manual_seed(isotrain.sample_info().seed)
            return torch.tensor([*draws(), int(torch.randint(4, (), generator=own))])

    def step(model, batch):
        in_steps.append(draws())
        return model(batch.float()).mean()

    in_steps = []
    (in_samples,) = DataLoader(Draws(), 200)
    DataParallel(nn.Linear(4, 1), 200, step=step).train_step(in_samples)
    for drawn in [in_samples, torch.tensor(in_steps)]:
        agreement = (drawn[:, :, None] == drawn[:, None]).float().mean(0).triu(1)
        assert agreement.max() < 0.4


def test_a_shard_that_meets_no_collective_holds_no_other_shards_activations():
    def step(model, batch):
        assert threading.current_thread() is threading.main_thread()
        assert not any(earlier() for earlier in activations)
        activations.append(weakref.ref(hidden := model(batch)))
        return hidden.square().mean() * dist.get_world_size()

    activations = []
    DataParallel(nn.Linear(5, 1).double(), 4, step=step, cross_shard=True).train_step(X)
    assert len(activations) == 4


def test_every_shard_has_the_settings_of_the_scripts_thread():
    def step(model, batch):
        dist.barrier()
        seen.add((model(batch).dtype, torch.ones(()).device.type, torch.is_grad_enabled()))
        return {}

    seen, batch = set(), X.float()
    net = DataParallel(nn.Linear(5, 1), 3, step=step, cross_shard=True)
    with torch.autocast("cpu", torch.bfloat16), torch.device("meta"):
        net.val_step(batch)
    assert seen == {(torch.bfloat16, "meta", False)}


def test_a_global_setting_around_a_collective_is_the_shards_own():
    def step(model, batch):
        assert torch.backends.mkldnn.enabled
        with torch.backends.mkldnn.flags(enabled=False), nn.utils.parametrize.cached():
            loss = model(batch).square().mean()
            dist.barrier()
            assert not torch.backends.mkldnn.enabled
            return loss + model(batch).mean()

    model = nn.utils.parametrizations.weight_norm(nn.Linear(5, 1).double())
    DataParallel(model, 3, step=step, cross_shard=True).train_step(X)
    assert torch.backends.mkldnn.enabled


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.4", reason="cannot compile collectives")
def test_a_compiled_step_sees_its_own_shard():
    def step(model, x):
        model[0].weight.data.mul_(0.9)
        with torch.no_grad():
            model[0].bias.clamp_(-0.1, 0.1)
        dist.all_reduce(total := x.sum())
        return model(x).sin().mean() * total * (dist.get_rank() + 1)

    models = []
    for function in [step, torch.compile(step, backend="aot_eager")]:
        torch.manual_seed(0)
        models.append(nn.Sequential(nn.Linear(5, 2), nn.SyncBatchNorm(2)).double())
        Runner(models[-1], isotrain.SGD(0.01), step=function, max_iters=3, shards=3).run(
            DataLoader(X, 12)
        )
    assert_same(*models, 1e-12)


def test_a_step_that_asks_for_torch_distributed_in_vain_is_named_once(caplog):
    def reduce_mean():
        return dist.is_available() and dist.is_initialized()

    def step(model, batch):
        return model(batch[0]).mean() + reduce_mean()

    for options in [{"shards": 1}, {"shards": 2, "cross_shard": True}, {"shards": 2}]:
        assert "asks whether" not in caplog.text
        Runner(nn.Linear(5, 1), isotrain.SGD(0.1), step=step, max_iters=2, **options).run(
            in_order()
        )
    assert caplog.text.count("asks whether") == 1 and "reduce_mean (" in caplog.text


class WithActivation(nn.BatchNorm1d):
    """As timm's, it does not call its base's forward."""

    def forward(self, x):
        self.num_batches_tracked += 1
        statistics = self.running_mean, self.running_var
        return nn.functional.batch_norm(
            x, *statistics, self.weight, self.bias, self.training
        ).tanh()


class SyncWithActivation(nn.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x).tanh()


@pytest.mark.parametrize("samples", [7, 2])
@pytest.mark.parametrize(
    ("plain", "synchronise"),
    [
        (nn.BatchNorm1d, nn.SyncBatchNorm.convert_sync_batchnorm),
        (WithActivation, isotrain.SyncBatchNorm.convert),
        (WithActivation, lambda _: Small(norm=SyncWithActivation).double()),
        (WithActivation, lambda m: pickle.loads(pickle.dumps(isotrain.SyncBatchNorm.convert(m)))),
    ],
)
def test_a_synchronised_norm_is_that_of_the_whole_batch(plain, synchronise, samples):
    whole, net = (
        Small(norm=plain).double(),
        DataParallel(synchronise(Small(norm=plain).double()), 3),
    )
    data = torch.utils.data.TensorDataset(X[:samples], Y[:samples])
    (batch,) = net.batches(DataLoader(data, 9, shuffle=False))
    net.train_step(batch)
    whole.train_step(data.tensors)["loss"].backward()
    assert_same(net.module, whole, 1e-12)
    torch.testing.assert_close(gradients(net.module), gradients(whole))
    torch.testing.assert_close(net.module.eval()(X), whole.eval()(X))


def test_timms_and_mmcvs_norms_are_synchronised():
    layers = pytest.importorskip("timm.layers")
    build = pytest.importorskip("mmcv.cnn").build_norm_layer
    images = X[:4].view(4, 1, 1, 5).float()
    for norm, activation in [
        (isotrain.SyncBatchNorm.convert(layers.BatchNormAct2d(1)), torch.relu),
        (layers.convert_sync_batchnorm(layers.BatchNormAct2d(1)), torch.relu),
        (build({"type": "SyncBN"}, 1)[1], torch.clone),
    ]:
        outputs = DataParallel(norm, 2, step=lambda m, x: m(x).exp().mean()).train_step(images)
        expected = activation(nn.BatchNorm2d(1)(images)).exp().mean().item()
        assert outputs["loss"] == pytest.approx(expected)


@pytest.mark.parametrize("norm", [nn.SyncBatchNorm, isotrain.SyncBatchNorm])
def test_a_norm_may_have_no_row_in_any_shard(norm):
    net = DataParallel(norm(5).double(), 2, step=lambda model, x: model(x[:0]).sum())
    net.train_step(X)
    assert (net.module.running_var == 1).all() and not net.module.weight.grad.any()


class Manual(Small):
    """Accumulates two batches, clips, and steps a scheduler that is no attribute of its own."""

    def __init__(self, schedulers):
        super().__init__(norm=nn.Identity)
        self.calls, self.schedule = 0, lambda: schedulers[0].step()

    def train_step(self, batch, optimizer):
        if not self.calls:
            # Set-up that a resume must rehearse, without adding to the gradient.
            self.head.register_forward_hook(lambda _, __, logits: logits * 2)
        self.calls += 1
        super().train_step(batch)["loss"].backward()
        if self.calls % 2 == 0:
            nn.utils.clip_grad_norm_(self.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
            self.schedule()
        return {}


def test_a_step_of_its_own_accumulates_clips_and_schedules_as_in_one_process(tmp_path):
    def parts():
        model = Manual(schedulers := []).double()
        sgd = torch.optim.SGD(model.parameters(), 1, 0.9)
        schedulers.append(torch.optim.lr_scheduler.StepLR(sgd, 2, 0.5))
        return model, sgd

    data = torch.utils.data.TensorDataset(X, Y)
    plain, sgd = parts()
    for batch in zip(X.split(6), Y.split(6), strict=True):
        plain.train_step(batch, sgd)
    options = {"max_epochs": 1, "shards": 3, "manual_optimization": True, "progress": False}
    runner = Runner(*parts(), **options)
    runner.run(DataLoader(data, 6, shuffle=False))
    assert_same(runner.model, plain, 1e-12)
    for start in range(8):
        resumed = Runner(*parts(), work_dir=tmp_path, time_limit=1e-9, **options)
        with pytest.raises(isotrain.Interrupted) if start < 7 else torch.enable_grad():
            resumed.run(DataLoader(data, 6, shuffle=False))
    assert_same(resumed.model, runner.model)


def by_closure(model, batch, optimizer):
    def closure():
        optimizer.zero_grad()
        (loss := Small.train_step(model, batch)["loss"]).backward()
        return loss

    return {"loss": optimizer.step(closure)}


def by_hand(model, batch, optimizer):
    loss = Small.train_step(model, batch)["loss"]
    for own, gradient in zip(
        model.parameters(), torch.autograd.grad(loss, list(model.parameters())), strict=True
    ):
        own.grad = gradient
    optimizer.step()
    return {"log_vars": {"loss": loss}}


@pytest.mark.parametrize(
    ("step", "kind"), [(by_closure, torch.optim.LBFGS), (by_hand, torch.optim.Adam)]
)
def test_an_optimizer_gets_the_mean_gradient_however_the_step_makes_it(step, kind):
    ours, plain = (
        type("Own", (Small,), {"train_step": step})(norm=nn.Identity).double() for _ in "ab"
    )
    optimizers = [kind(model.parameters(), 0.05) for model in (ours, plain)]
    runner = Runner(ours, optimizers[0], max_iters=2, shards=3, manual_optimization=True)
    runner.run(DataLoader(torch.utils.data.TensorDataset(X, Y), 24, shuffle=False))
    for batch in zip(X.split(24), Y.split(24), strict=True):
        plain.train_step(batch, optimizers[1])
    assert_same(ours, plain, 1e-8)


def test_an_optimizer_that_the_runner_was_not_given_is_refused():
    model = type("Own", (Small,), {"train_step": lambda self, batch: other.step()})()
    given, other = (torch.optim.SGD(part.parameters(), 0.1) for part in (model.body, model.head))
    with pytest.raises(ValueError, match="calls a SGD that the runner was not given"):
        Runner(model, given, max_iters=1, shards=2, manual_optimization=True).run(in_order())


def test_a_step_that_edits_the_optimizers_state_is_refused():
    def halving(model, batch, optimizer):
        by_hand(model, batch, optimizer)
        optimizer.state[model.head.bias]["momentum_buffer"].mul_(0.5)
        return {}

    model = type("Own", (Small,), {"train_step": halving})()
    sgd = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    with pytest.raises(ValueError, match="changes an optimizer's `state`"):
        Runner(model, sgd, max_iters=1, shards=2, manual_optimization=True).run(in_order())
