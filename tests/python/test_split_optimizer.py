"""`split_optimizer`, whose oracle is the unsplit run."""

import copy
import json
import subprocess

import isotrain
import pytest
import torch
from helpers import ROOT, Small, in_order, launcher, run
from torch import nn


def files(folder):
    found = [*folder.glob("*/model.safetensors"), *folder.glob("*/checkpoints/*7/*.safetensors")]
    assert len([path for path in found if "optimizer" in path.name]) == 6
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


@pytest.mark.slow
def test_the_weights_and_checkpoints_are_those_of_an_unsplit_run(tmp_path):
    run(launcher(0), "split.py", tmp_path / "whole", "tied")
    expected = files(tmp_path / "whole")
    for nproc, options in [(4, []), (3, ["in-pieces"])]:
        run(launcher(nproc), "split.py", tmp_path / str(nproc), "tied", "split", *options)
        found = files(tmp_path / str(nproc))
        assert [name for name in expected if found[name] != expected[name]] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("rate", "`param_groups[1]['lr']` is 0.02 on rank 0, but 0.5"),
        ("weight", "`conv.bias`"),
        ("state", "the state that the optimizer was given"),
    ],
)
def test_a_hook_that_acts_on_one_rank_is_named(change, named, tmp_path):
    assert named in run(launcher(2), "split.py", tmp_path, "split", "one-rank", change, status=1)


@pytest.mark.slow
def test_on_four_ranks_each_holds_under_three_model_sizes_with_adamw():
    script = [ROOT / "bench/model_sizes.py", "4", "AdamW", "--split"]
    printed = subprocess.check_output([*launcher(4), *script], timeout=240)
    assert 2.4 < json.loads(printed)["model_sizes"] <= 2.8


def train(model, optimizer, **options):
    options = {"max_iters": 2, "progress": False, "split_optimizer": True} | options
    return isotrain.Runner(model, optimizer, **options).run(in_order())


def test_no_rank_can_take_its_part_of_the_state_for_the_whole():
    model = Small()
    adam, own = torch.optim.Adam(model.parameters()), isotrain.Adam()
    for optimizer in adam, own:
        train(model, optimizer)
    uses = [
        adam.state_dict,
        own.state_dict,
        lambda: adam.state[model.head.bias],
        lambda: copy.deepcopy(adam),
    ]
    for use in uses:
        with pytest.raises(isotrain.Error, match="split over the ranks"):
            use()


@pytest.mark.parametrize("make", [torch.optim.Adam, lambda _: isotrain.Adam()])
def test_the_state_goes_on_from_run_to_run(make):
    def weights_after(*splits):
        model = Small()
        optimizer = make(model.parameters())
        for is_split in splits:
            train(model, optimizer, split_optimizer=is_split)
        return model.head.weight

    assert torch.equal(weights_after(False, True, True), weights_after(False, False, False))
    with pytest.raises(ValueError, match="split by an earlier run"):
        weights_after(True, False)


@pytest.mark.skipif(not hasattr(torch.optim, "Adafactor"), reason="needs a later torch")
def test_an_optimizer_from_one_of_torchs_private_modules_is_split():
    whole, split = Small(), Small()
    train(whole, torch.optim.Adafactor(whole.parameters()), split_optimizer=False)
    train(split, torch.optim.Adafactor(split.parameters()))
    assert torch.equal(whole.head.weight, split.head.weight)


def test_what_cannot_be_split_is_refused():
    class Global(torch.optim.SGD):
        pass

    model = Small()
    with pytest.raises(ValueError, match="not for Global"):
        train(model, Global(model.parameters(), 0.1))
    with pytest.raises(ValueError, match="runs its own optimizers"):
        train(model, torch.optim.SGD(model.parameters(), 0.1), manual_optimization=True)
    net = isotrain.DataParallel(model)
    with pytest.raises(ValueError, match="needs an optimizer in the run's `state`"):
        isotrain.Run(net, in_order(), max_iters=1, split_optimizer=True).__enter__()
    model.row = nn.Parameter(model.head.weight.data[1])
    with pytest.raises(ValueError, match="`head.weight` and `row`"):
        train(model, isotrain.SGD(0.1))
