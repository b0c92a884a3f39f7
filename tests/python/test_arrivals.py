"""Gradients that are added to the tree during the backward pass."""

import isotrain
import pytest
import torch
from isotrain._parallel import arrivals
from torch import nn
from torch.utils.checkpoint import checkpoint

# Whether the last layer still had its gradient when the backward pass reached the first.
held = []


class Tied(nn.Module):
    """It has a sparse gradient, a layer that it uses twice, and one that only some shards use."""

    def __init__(self, is_reentrant):
        super().__init__()
        self.words, self.is_reentrant = nn.Embedding(20, 16, sparse=True), is_reentrant
        self.twice, self.rare, self.head = (nn.Linear(16, 16) for _ in range(3))

    def train_step(self, words):
        x = self.words(words)
        x.register_hook(lambda _: held.append(self.head.weight.grad is not None))
        x = checkpoint(self.twice, x, use_reentrant=self.is_reentrant)
        x = self.rare(x) if words[0] % 3 == 0 else x
        return self.head(self.twice(x)).square().mean()


def train(model, shards):
    sgd = torch.optim.SGD(model.parameters(), 0.1)
    runner = isotrain.Runner(model, sgd, shards=shards, max_epochs=2, progress=False)
    return runner.run(isotrain.DataLoader(list(range(20)), 11)).fingerprint


@pytest.mark.parametrize("shards", [1, 3, 8])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_gradient_is_let_go_once_it_is_whole_and_no_bit_changes(
    shards, is_reentrant, monkeypatch
):
    torch.manual_seed(0)
    expected = train(Tied(is_reentrant), shards)
    assert all(held)
    monkeypatch.setattr(arrivals, "PIECE_BYTES", 100)
    torch.manual_seed(0)
    assert train(Tied(is_reentrant), shards) == expected
    assert held[-1] == is_reentrant
    held.clear()


def test_a_second_gradient_from_a_hook_is_refused(monkeypatch):
    class Nesting(Tied):
        def train_step(self, words):
            def again(_):
                with torch.enable_grad():
                    self.head.weight.sum().backward()

            x = self.words(words)
            x.register_hook(again)
            return self.head(x).sum()

    monkeypatch.setattr(arrivals, "PIECE_BYTES", 100)
    with pytest.raises(isotrain.Error, match="`head.weight` has got a second gradient"):
        train(Nesting(False), 2)
