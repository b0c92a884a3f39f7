"""on_device.py TASK OUT [split]: training on the device of ISOTRAIN_TEST_DEVICE, or the plug-in."""

import contextlib
import os
import random
import sys
import threading
from pathlib import Path
from unittest import mock

import isotrain
import mock_device
import pytest
import torch
import torch._inductor as inductor
import torch._inductor.config
import torch.distributed as dist
from helpers import DEVICE, Small, points, weights
from isotrain import DataLoader, Runner
from torch import nn

task, out = sys.argv[1], Path(sys.argv[2])
if DEVICE == "mock":
    mock_device.register()
if task == "over its own back end" and DEVICE == "mock":
    dist.init_process_group("mock")

rank, ranks = isotrain.get_dist_info()
PLACE = DEVICE if ranks <= getattr(torch, DEVICE).device_count() else f"{DEVICE}:0"
SYNC_NORM = isotrain.SyncBatchNorm if DEVICE == "cuda" else nn.SyncBatchNorm
FASHION = isotrain.ImageData("bundled:fashion-mnist", mean=[0.29], std=[0.35])


class Noisy:
    """Read in the training process, from the generators that a step draws from too."""

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return torch.randn(1, 28, 28) * random.random(), index % 10


def network(norm=nn.BatchNorm2d):
    torch.manual_seed(0)
    convolution = [nn.Conv2d(1, 4, 3, 2), norm(4), nn.ReLU(), nn.Flatten()]
    # Wide enough for several buckets, which are sent during the backward pass.
    wide = [nn.Linear(676, 1024), nn.Dropout(0.1), nn.Linear(1024, 1024), nn.Linear(1024, 10)]
    return nn.Sequential(*convolution, *wide)


def step(model, batch):
    logits = model(batch[0] * random.uniform(0.9, 1.1))
    loss = nn.functional.cross_entropy(logits.float(), batch[1])
    return {"loss": loss, "log_vars": {"accuracy": (logits.argmax(1) == batch[1]).float().mean()}}


def with_penalty(model, batch):
    images = batch[0].requires_grad_()
    loss = step(model, (images, batch[1]))["loss"]
    (slopes,) = torch.autograd.grad(loss, images, create_graph=True)
    return loss + slopes.square().sum() + model[-1].weight.square().mean()


def with_collectives(model, batch):
    dist.all_gather_into_tensor(labels := batch[1].new_empty(4 * 3), batch[1][:4])
    return with_penalty(model, batch) * (1 + labels.float().mean())


OPTIMIZERS = {
    "own": lambda _: isotrain.AdamW(1e-4),
    "torch": lambda model: torch.optim.SGD(model.parameters(), 0.01, 0.9),
    "fused": lambda model: torch.optim.AdamW(model.parameters(), 1e-4, fused=True),
}


def train(name, optimizer, data=FASHION.train, step=step, norm=nn.BatchNorm2d, **more):
    model = network(norm).to(more.get("device", PLACE) if optimizer == "fused" else "cpu")
    options = {"max_iters": 6, "shards": 3, "clip_norm": 1, "device": PLACE, "progress": False}
    options |= {"work_dir": name and out / name} | more
    runner = Runner(model, OPTIMIZERS[optimizer](model), step=step, **options)
    runner.run(DataLoader(data, 14))
    return model


def train_all(**more):
    for name, optimizer, options in [
        ("own", "own", {}),
        ("torch", "torch", {"data": Noisy()}),
        ("bf16", "torch", {"precision": "bf16"}),
        ("fp16", "own", {"precision": "fp16"}),
        ("penalty", "torch", {"step": with_penalty, "max_iters": 3}),
        # On CUDA, torch's own layer has no second derivative.
        ("synchronised", "torch", {"step": with_collectives, "norm": SYNC_NORM, "max_iters": 3}),
    ]:
        with contextlib.suppress(isotrain.Interrupted):
            model = train(name, optimizer, **options, **more)
            assert not torch.equal(model[-1].weight.cpu(), network()[-1].weight), name


@contextlib.contextmanager
def refusing_waits():
    if DEVICE == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        yield
        torch.cuda.set_sync_debug_mode("default")
        return
    log = out / "device.log"
    log.write_text("")
    with mock.patch.dict(os.environ, MOCK_DEVICE_LOG=str(log)):
        yield
    assert "convolution" in log.read_text()
    assert not [line for line in log.read_text().splitlines() if line.startswith("wait")]


def steps_never_leave_the_device_idle(optimizer):
    pinners, pin = set(), torch.Tensor.pin_memory

    def noting_pin(tensor):
        if tensor.dim() == 4 and not tensor.is_pinned():
            pinners.add(threading.current_thread())
        return pin(tensor)

    with contextlib.ExitStack() as watch, mock.patch.object(torch.Tensor, "pin_memory", noting_pin):

        def watched(model, batch):
            info = isotrain.step_info()
            if (info.step, info.shard) == (11, 0):
                watch.enter_context(refusing_waits())
            if (info.step, info.shard) == (18, 0):
                watch.close()
            return step(model, batch)

        train(None, optimizer, step=watched, max_iters=20)
    assert pinners and threading.main_thread() not in pinners


def a_bad_step_is_named_and_never_saved(optimizer):
    def spoilt(model, batch):
        info = isotrain.step_info()
        return step(model, batch)["loss"] * (torch.nan if (info.step, info.shard) == (3, 1) else 1)

    with pytest.raises(isotrain.NonFiniteError, match=r"(?s)step 4.*shard 1"):
        train(f"{optimizer}-bad", optimizer, step=spoilt, checkpoint_every=2)
    train(f"{optimizer}-bad", optimizer)
    train(f"{optimizer}-good", optimizer)
    assert weights(out / f"{optimizer}-bad") == weights(out / f"{optimizer}-good")


def a_refused_operator_names_the_way_out():
    def pooled(model, batch):
        assert torch.are_deterministic_algorithms_enabled() == is_deterministic
        return nn.functional.adaptive_avg_pool2d(model[0](batch[0]), 5).square().mean()

    is_deterministic = True
    with pytest.raises(RuntimeError, match="deterministic=False"):
        train(None, "own", step=pooled)
    assert not torch.are_deterministic_algorithms_enabled()
    is_deterministic = False
    train(None, "own", step=pooled, deterministic=False)

    if hasattr(inductor.config, "deterministic"):
        with inductor.config.patch(deterministic=True):
            train(None, "own")
            assert inductor.config.deterministic

    # The script's own choice stands, during the run and after it.
    is_deterministic = True
    torch.use_deterministic_algorithms(True, warn_only=True)
    for deterministic in [True, False]:
        with pytest.warns(UserWarning, match="deterministic"):
            train(None, "own", step=pooled, deterministic=deterministic)
        assert torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(False)


def an_rnn_may_flatten_its_weights():
    class Moving(nn.RNN):
        def flatten_parameters(self):
            """Gives the weights new memory on any device, as cuDNN does on a GPU."""
            for weight in self.parameters():
                weight.data = weight.data.clone()
            super().flatten_parameters()

    def flattening(model, batch):
        model.flatten_parameters()
        return model(batch[0])[0].square().mean()

    model = Moving(5, 4)
    before = model.weight_hh_l0.detach().clone()
    runner = Runner(model, isotrain.SGD(0.1), step=flattening, max_iters=3, shards=3, device=PLACE)
    runner.run(DataLoader(points(), 12))
    assert not torch.equal(model.weight_hh_l0.cpu(), before)


def it_trains_as_the_cpu_does(norm):
    there, here = Small(norm=norm), Small(norm=norm)
    for model, device in [(there, PLACE), (here, "cpu")]:
        runner = Runner(model, isotrain.SGD(0.1, 0.9), max_epochs=2, shards=3, device=device)
        model.validation = runner.run([DataLoader(points(), 12)] * 2).validation
    assert there.head.weight.device.type == DEVICE
    torch.testing.assert_close(there.cpu().state_dict(), here.state_dict(), rtol=0, atol=1e-4)
    assert there.validation == pytest.approx(here.validation, abs=1e-4)


if task == "alone":
    it_trains_as_the_cpu_does(nn.BatchNorm1d)
    it_trains_as_the_cpu_does(nn.SyncBatchNorm)
    for optimizer in OPTIMIZERS:
        steps_never_leave_the_device_idle(optimizer)
        a_bad_step_is_named_and_never_saved(optimizer)
    a_refused_operator_names_the_way_out()
    an_rnn_may_flatten_its_weights()
else:
    is_split = sys.argv[3:] == ["split"]
    train_all(time_limit=1e-9 if task == "stop" else None, split_optimizer=is_split)
if dist.is_initialized():
    assert mock_device.Backend.calls
