"""Checks that optimizer step hooks still run. The argument says when to call `torch.compile`."""

import sys
import tempfile
from pathlib import Path

import pytest
import torch
from helpers import assert_same, linear, log, regress
from isotrain import DataLoader, DataParallel, Run, Runner
from torch import nn

ROWS = torch.randn(24, 5, generator=torch.Generator().manual_seed(1))
OPTIONS = {"max_epochs": 1, "progress": False}


class Uninitialised(torch.optim.Optimizer):
    """Like accelerate's wrapper, it leaves out `Optimizer.__init__`."""

    def __init__(self):
        pass

    def step(self):
        return "stepped"


def loader():
    return DataLoader(list(ROWS), 6, shuffle=False)


def compile_at(point):
    if point == sys.argv[1]:
        torch.compile(torch.sin, backend="eager")


def scheduled(model):
    sgd = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    compile_at("before_the_scheduler")
    return sgd, torch.optim.lr_scheduler.StepLR(sgd, 1, 0.5)


def a_loop_without_zero_grad_gets_fresh_gradients(folder):
    def step(model, batch):
        compile_at("in_the_step")
        return regress(model, batch)

    compile_at("before_the_optimizer")
    ours, updates = linear(), []
    sgd, halving = scheduled(ours)
    sgd.register_step_post_hook(lambda *_: updates.append(1))
    compile_at("after_the_scheduler")
    net, state = DataParallel(ours, 2, step=step), {"sgd": sgd, "halving": halving}
    with Run(net, loader(), work_dir=folder, state=state, **OPTIONS) as run:
        for _ in run.epochs():
            for batch in run.batches():
                net.train_step(batch), sgd.step(), halving.step()

    plain = linear()
    sgd, halving = scheduled(plain)
    for batch in ROWS.split(6):
        sgd.zero_grad(), regress(plain, batch).backward(), sgd.step(), halving.step()
    assert_same(ours, plain, 1e-12)
    assert len(updates) == 4 and log(folder, "train")[-1]["lr"] == 0.1 / 8


def sparse_adam_gets_a_sparse_gradient():
    def look_up(table, batch):
        return table((batch.sigmoid() * 30).long()).square().mean()

    ours, plain = (nn.Embedding(30, 2, sparse=True).double() for _ in range(2))
    plain.load_state_dict(ours.state_dict())
    Runner(ours, torch.optim.SparseAdam(ours.parameters()), step=look_up, **OPTIONS).run(loader())
    adam = torch.optim.SparseAdam(plain.parameters())
    for batch in ROWS.split(6):
        adam.zero_grad(), look_up(plain, batch).backward(), adam.step()
    assert_same(ours, plain, 1e-12)


def updates_within_a_step_are_refused():
    def step(model, batch, optimizer=None):
        adam.step()
        return regress(model, batch)

    model = linear()
    adam, other = torch.optim.Adam(model.parameters()), torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(ValueError, match="the step calls its optimizer"):
        Runner(model, adam, step=step, **OPTIONS).run(loader())
    with pytest.raises(ValueError, match="that the runner was not given"):
        Runner(model, other, step=step, shards=2, manual_optimization=True, **OPTIONS).run(loader())


def a_subclass_runs_its_hooks_once():
    class Own(torch.optim.RMSprop):
        def step(self):
            super().step()

    own, updates = Own(linear().parameters()), []
    own.register_step_post_hook(lambda *_: updates.append(1))
    own.step()
    assert len(updates) == 1


def an_optimizers_step_can_be_compiled():
    ours, plain = linear(), linear()
    our_step, plain_step = (
        torch.compile(torch.optim.Adam(model.parameters(), 0.1).step, backend="eager")
        for model in (ours, plain)
    )
    net = DataParallel(ours, 2, step=regress)
    for batch in ROWS.split(6):
        net.train_step(batch), our_step()
        plain.zero_grad(), regress(plain, batch).backward(), plain_step()
    assert_same(ours, plain, 1e-12)


wrapper = Uninitialised()
with tempfile.TemporaryDirectory() as work_dir:
    a_loop_without_zero_grad_gets_fresh_gradients(Path(work_dir))
assert wrapper.step() == "stepped"
sparse_adam_gets_a_sparse_gradient()
updates_within_a_step_are_refused()
a_subclass_runs_its_hooks_once()
an_optimizers_step_can_be_compiled()
