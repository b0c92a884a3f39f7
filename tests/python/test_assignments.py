"""What a hook assigns to a buffer, or to a parameter's `data`, is a copy of the values."""

import isotrain
import pytest
import torch
from helpers import Small, assert_same, in_order
from isotrain import Runner
from torch import nn


class AfterStep(isotrain.Hook):
    def __init__(self, change):
        self.change = change

    def after_train_iter(self, runner):
        if runner.iter == 0:
            with torch.no_grad():
                self.change(runner.model)


def trained(model, change, optimizer=None):
    optimizer = optimizer or isotrain.SGD(0.1, 0.9)
    runner = Runner(model, optimizer, max_iters=4, shards=3)
    runner.register_hook(AfterStep(change))
    runner.run(in_order())
    return model


@pytest.mark.skipif(torch.__version__ < "2.4", reason="has no fused SGD on the CPU")
def test_other_strides_do_not_scramble_a_fused_update():
    def transpose_memory(model):
        model.head.weight.data = model.head.weight.data.t().contiguous().t()

    models = [Small(), Small()]
    for model, change in zip(models, [transpose_memory, lambda _: None], strict=True):
        trained(model, change, torch.optim.SGD(model.parameters(), 0.1, 0.9, fused=True))
    assert_same(*models)


def test_parameters_do_not_come_to_share_memory():
    def share(model):
        model.body[1].bias.data = model.body[0].bias.data

    def copy(model):
        model.body[1].bias.copy_(model.body[0].bias)

    assert_same(trained(Small(), share), trained(Small(), copy))


def test_every_shard_sees_a_buffer_that_was_replaced():
    class Scale(nn.Module):
        def __init__(self, _):
            super().__init__()
            self.register_buffer("scale", torch.ones(()))

        def forward(self, x):
            return x * self.scale

    def replace(model):
        model.body[1].scale = torch.tensor(3.0)

    replaced = trained(Small(norm=Scale), replace)
    assert replaced.body[1].scale == 3
    assert_same(replaced, trained(Small(norm=Scale), lambda model: model.body[1].scale.fill_(3)))
