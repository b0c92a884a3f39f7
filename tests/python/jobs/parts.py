"""The parts alone on 2 ranks, each against what plain PyTorch computes."""

import copy
import os
import sys
import tempfile
import time

import isotrain
import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import Small, assert_same, points
from torch import nn

rank, ranks = isotrain.get_dist_info()
assert (rank, ranks) == (int(os.environ["RANK"]), 2)
x, y = points().tensors


def values_are_reduced_by_key():
    own = {"a": torch.tensor([1.0, 2.0]) * (rank + 1), "b": (rank, "text"), f"only{rank}": 5.0}
    value = dict(reversed(own.items())) if rank else own
    mean = isotrain.reduce_tensors(value)
    assert list(mean) == list(value) and own["a"][0] == rank + 1
    assert (mean["a"].tolist(), mean["b"], mean[f"only{rank}"]) == ([1.5, 3], (0.5, "text"), 5)
    assert [isotrain.reduce_tensors(rank + 1, op) for op in ["sum", "min", "max"]] == [3, 1, 2]
    assert isotrain.reduce_tensors(float(rank), count=1 + 2 * rank) == 0.75
    assert isotrain.reduce_tensors(np.array([rank, 2]), "sum").tolist() == [1, 4]
    assert isotrain.master_only(lambda: "done")() == ["done", None][rank]


def the_loader_gives_each_rank_its_part():
    seen = torch.cat(list(isotrain.DataLoader(range(9), 4, shuffle=False)))
    assert seen.tolist() == [[0, 1, 4, 5, 8], [2, 3, 6, 7]][rank]


def wrapping_shares_weights_and_compares_models():
    model = nn.Linear(2, 2)
    nn.init.constant_(model.weight, rank + 1)
    assert isotrain.wrap_distributed_model(model, "cpu").module.weight.unique() == 1
    with pytest.raises(isotrain.Error, match=r"`bias` is a parameter of \[2\].* \[3\]"):
        isotrain.DataParallel(nn.Linear(2, 2 + rank))
    with pytest.raises(ValueError, match="`ipu` cannot be used by 2 ranks"):
        isotrain.wrap_distributed_model(model, "ipu")
    assert isotrain.wrap_non_distributed_model(model, "cpu").shards == 1


def a_global_batch_gives_the_gradient_of_one_process():
    plain, net = Small(norm=nn.Identity), isotrain.DataParallel(Small(norm=nn.Identity), shards=5)
    outputs = net.train_step((x[:23], y[:23]))
    (loss := plain.train_step((x[:23], y[:23]))["loss"]).backward()
    assert (outputs["loss"], outputs["num_samples"]) == (pytest.approx(loss.item()), 23)
    torch.testing.assert_close(net.module.head.weight.grad, plain.head.weight.grad)
    with pytest.raises(isotrain.Error, match="same global batch"):
        net.train_step((x[rank:], y[rank:]))


def synchronised_batch_norm_is_that_of_the_whole_batch():
    for shards in [2, 5, 9]:
        plain = Small().double()
        net = isotrain.DataParallel(isotrain.SyncBatchNorm.convert(copy.deepcopy(plain)), shards)
        net.train_step((x[:7].double(), y[:7]))
        plain.train_step((x[:7].double(), y[:7]))["loss"].backward()
        assert_same(net.module, plain, 1e-12)
        torch.testing.assert_close(net.module.body[0].weight.grad, plain.body[0].weight.grad)


def gathered_rows_get_every_ranks_gradient():
    own = torch.full((rank + 1, 2), float(rank), requires_grad=True)
    rows = isotrain.all_gather(own)
    (rows.sum() * (rank + 1)).backward()
    assert rows[:, 0].tolist() == [0, 1, 1] and own.grad.unique() == 3
    images = x[:4].view(4, 5, 1, 1)
    across = isotrain.MinibatchStdDev(4, sync_std=True)(images.chunk(2)[rank])
    torch.testing.assert_close(across, isotrain.MinibatchStdDev(4)(images).chunk(2)[rank])
    net = isotrain.DataParallel(nn.Linear(5, 1), step=lambda m, x: isotrain.all_gather(m(x)).sum())
    with pytest.raises(ValueError, match="cross_shard=True"):
        net.train_step(x)


def a_shard_without_samples_joins_the_steps_own_collective_and_counts_for_nothing():
    def step(model, batch):
        dist.all_reduce(samples := torch.tensor(len(batch)))
        assert samples == 2
        return {"log_vars": {"value": batch.float().mean()}}

    net = isotrain.DataParallel(nn.Linear(1, 1), step=step)
    (batch,) = net.batches(isotrain.DataLoader([7], 4), training=False)
    assert net.val_step(batch) == {"loss": None, "log_vars": {"value": 7}, "num_samples": 1}


def a_shard_without_samples_runs_only_if_the_others_call_a_collective():
    def step(model, batch):
        ran.append(isotrain.step_info().shard)
        if meets:
            dist.barrier()
        return model(batch).sum()

    net = isotrain.DataParallel(nn.Linear(5, 1), 4, step=step, cross_shard=True)
    for meets, expected in [(False, [[0], []]), (True, [[0, 1], [2, 3]])]:  # noqa: B007
        ran = []
        net.train_step(x[:1])
        assert ran == expected[rank]


class UpdatesItself(Small):
    def train_step(self, batch, optimizer):
        optimizer.zero_grad()
        super().train_step(batch)["loss"].backward()
        optimizer.step()
        return {"log_vars": {"done": 1}}


def loops_and_steps_with_their_own_backward_pass_follow_ddp():
    loader = isotrain.DataLoader(points(), 12, shuffle=False)
    trained = []
    for wrap in [nn.parallel.DistributedDataParallel, isotrain.DataParallel]:
        net = wrap(Small())
        sgd = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
        for inputs, labels in loader:
            sgd.zero_grad()
            nn.functional.cross_entropy(net(inputs), labels).backward()
            sgd.step()
        trained.append(net.module)
    model = UpdatesItself()
    sgd = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    isotrain.Runner(model, sgd, max_epochs=1, manual_optimization=True).run(loader)
    assert_same(model, trained[1], 1e-6)
    # DDP leaves its last buffers unshared.
    if rank == 0:
        assert_same(*trained, 1e-6)


def a_validation_alone_gives_all_ranks_the_metrics():
    def hits(outputs):
        return {"hits": (outputs["logits"].argmax(1) == y).sum()}

    net = isotrain.DataParallel(Small(), shards=3)
    values = net.evaluate(isotrain.DataLoader(points(), 10), metrics=[hits])
    assert net.module.training
    assert values["hits"] == (net.module.eval()(x).argmax(1) == y).sum()
    assert values["accuracy"] == pytest.approx(values["hits"] / len(y))


def a_split_that_differs_between_ranks_is_refused():
    own = torch.Generator().manual_seed(rank)
    part, _ = torch.utils.data.random_split(points(), [24, 24], own)
    with pytest.raises(isotrain.Error, match="training data"):
        isotrain.Runner(Small(), isotrain.SGD(0.1), max_iters=1).run(isotrain.DataLoader(part, 12))
    with pytest.raises(isotrain.Error, match="data differs"):
        isotrain.DataParallel(Small()).batches(isotrain.DataLoader(part, 12))


def one_rank_can_train_and_resume_alone():
    def epochs(**more):
        sgd = torch.optim.SGD((model := Small()).parameters(), 1)
        halving = torch.optim.lr_scheduler.StepLR(sgd, 1, 0.5)
        runner = isotrain.Runner(model, sgd, scheduler=halving, distributed=False, **more)
        runner.run(isotrain.DataLoader(points(), 12))
        return runner.rank, halving.last_epoch

    if rank == 1:
        with tempfile.TemporaryDirectory() as folder:
            assert [epochs(max_epochs=count, work_dir=folder) for count in (1, 2)] == [
                (0, 1),
                (0, 2),
            ]


def the_script_can_deal_with_what_all_ranks_raise():
    with pytest.raises(isotrain.NonFiniteError):
        isotrain.DataParallel(Small()).train_step((x * torch.nan, y))
    # Rank 1 exits meanwhile.
    time.sleep(2 * (rank == 0))


values_are_reduced_by_key()
the_loader_gives_each_rank_its_part()
wrapping_shares_weights_and_compares_models()
a_global_batch_gives_the_gradient_of_one_process()
synchronised_batch_norm_is_that_of_the_whole_batch()
gathered_rows_get_every_ranks_gradient()
a_shard_without_samples_runs_only_if_the_others_call_a_collective()
dist.init_process_group("gloo")
a_shard_without_samples_joins_the_steps_own_collective_and_counts_for_nothing()
loops_and_steps_with_their_own_backward_pass_follow_ddp()
dist.destroy_process_group()
a_validation_alone_gives_all_ranks_the_metrics()
a_split_that_differs_between_ranks_is_refused()
one_rank_can_train_and_resume_alone()
isotrain.barrier()
the_script_can_deal_with_what_all_ranks_raise()
print(sys.argv[1:])
