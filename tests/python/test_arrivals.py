"""Gradients that are added to the tree during the backward pass."""

import json

import isotrain
import pytest
import torch
from isotrain._parallel import arrivals
from isotrain._runner.tracing import Tracer
from torch import nn
from torch.utils.checkpoint import checkpoint

# Whether the last layer still had its gradient when the backward pass reached the first.
held = []
# Gradients that a hook has taken as they arrived.
taken = []


class Tied(nn.Module):
    """It has a sparse gradient, a layer that it uses twice, and one that only some shards use."""

    def __init__(self, kind):
        super().__init__()
        self.words, self.kind = nn.Embedding(20, 16, sparse=True), kind
        self.twice, self.rare, self.head = (nn.Linear(16, 16) for _ in range(3))
        self.norm, self.calls = nn.BatchNorm1d(1), 0
        if kind == "holding":
            self.head.weight.register_post_accumulate_grad_hook(lambda own: taken.append(own.grad))

    def train_step(self, words):
        self.calls += "counting" in self.kind
        x = self.norm(self.words(words)[:, None])[:, 0] + self.calls
        x.register_hook(self.at_the_first_layer)
        x = checkpoint(self.twice, x, use_reentrant=self.kind == "reentrant")
        x = self.rare(x) if words[0] % 3 == 0 else x
        return self.head(nn.functional.dropout(self.twice(x))).square().mean()

    def at_the_first_layer(self, _):
        def clip():
            nn.utils.clip_grad_norm_(self.head.parameters(), 0.01)

        held.append(torch.Tensor.grad.__get__(self.head.weight) is not None)
        is_due = "later" not in self.kind or isotrain.step_info().step == 2
        if "clipping" in self.kind and is_due:
            torch.autograd.Variable._execution_engine.queue_callback(clip)
        if self.kind == "holding":
            torch.autograd.Variable._execution_engine.queue_callback(lambda: taken.pop().mul_(3))
        if self.kind == "nested":
            with torch.enable_grad():
                self.head.weight.sum().backward()


def train(kind, shards):
    torch.manual_seed(0)
    model = Tied(kind)
    sgd = torch.optim.SGD(model.parameters(), 0.01)
    runner = isotrain.Runner(model, sgd, shards=shards, max_epochs=2, progress=False)
    fingerprint = runner.run(isotrain.DataLoader(list(range(20)), 11, drop_last=False)).fingerprint
    return fingerprint, model.norm.running_mean.item(), model.calls


@pytest.mark.parametrize("shards", [1, 3, 8])
@pytest.mark.parametrize(
    "kind",
    ["plain", "reentrant", "nested", "holding", "clipping", "clipping later", "counting, clipping"],
)
def test_a_gradient_is_let_go_unless_it_is_needed_and_no_bit_changes(kind, shards, monkeypatch):
    held.clear()
    expected = train(kind, shards)
    assert all(held)
    monkeypatch.setattr(arrivals, "PIECE_BYTES", 100)
    assert train(kind, shards) == expected
    # A rank with one shard takes a gradient back when it is needed, and so always lets go.
    assert held[-1] == (kind == "holding" if shards == 1 else kind != "plain")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_one_shards_weight_rounds_alike_whether_it_is_added_early_or_not(dtype, monkeypatch):
    def gradient():
        torch.manual_seed(0)
        model = nn.Linear(64, 64).to(dtype)

        def step(model, x):
            # The shard's weight is this count over its samples.
            return {"loss": model(x).float().square().mean(), "num_samples": 6}

        isotrain.DataParallel(model, step=step).train_step(torch.randn(11, 64).to(dtype))
        return model.weight.grad

    expected = gradient()
    monkeypatch.setattr(arrivals, "PIECE_BYTES", 100)
    assert torch.equal(gradient(), expected)


@pytest.mark.parametrize("shards", [1, 3])
def test_a_check_frees_gradients_as_the_run_does_and_still_sees_them(shards, monkeypatch, tmp_path):
    def trace(folder):
        torch.manual_seed(0)
        net = isotrain.DataParallel(Tied("plain"), shards)
        with Tracer(net._replica, folder).watching():
            net.train_step(torch.arange(9))
        return json.loads((folder / "1-0.json").read_text())["gradients"]

    expected = trace(tmp_path / "whole")
    monkeypatch.setattr(arrivals, "PIECE_BYTES", 100)
    assert trace(tmp_path / "early") == expected and not held[-1]
