"""collectives.py GROUP: every collective in a step of 4 shards.

With a Gloo GROUP of 4 processes, the same function is also run on that, as the oracle.
"""

import sys

import isotrain
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from torch import nn

SHARDS = 4


def of(rank, length=SHARDS):
    return torch.arange(length, dtype=torch.float64) + 10 * rank + 1


def collectives(group=None):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    got = {"place": (rank, size)}

    def blanks():
        return [torch.zeros(size, dtype=torch.float64) for _ in range(size)]

    for op in ["SUM", "MIN", "MAX", "PRODUCT"]:
        dist.all_reduce(got.setdefault(op, of(rank)), getattr(dist.ReduceOp, op), group)
    dist.all_reduce(got.setdefault("bits", of(rank).long()), dist.ReduceOp.BXOR, group)
    work = dist.all_reduce(got.setdefault("async", of(rank).int()), group=group, async_op=True)
    dist.broadcast(got.setdefault("broadcast", of(rank)), 3, group)
    work.wait()
    dist.reduce(reduced := of(rank), 2, group=group)
    got["reduce"] = reduced if rank == 2 else None
    dist.all_gather(got.setdefault("all_gather", blanks()), of(rank), group)
    dist.gather(of(rank), got.setdefault("gather", blanks() if rank == 1 else None), 1, group)
    parts = [of(other) for other in range(size)] if rank == 3 else None
    dist.scatter(got.setdefault("scatter", of(0)), parts, 3, group)
    sent, received = list(range(size)), [rank] * size
    got["all_to_all"] = torch.zeros(sum(received), dtype=torch.float64)
    dist.all_to_all_single(got["all_to_all"], of(rank, sum(sent)), received, sent, group)
    dist.barrier(group)

    dist.all_gather_object(got.setdefault("objects", [None] * size), "x" * rank, group)
    dist.broadcast_object_list(got.setdefault("object", [{"from": rank}]), 1, group)
    dist.gather_object(rank, got.setdefault("to 0", None if rank else [None] * size), 0, group)
    texts = ["y" * other for other in range(size)]
    dist.scatter_object_list(got.setdefault("from 2", [None]), texts, 2, group)

    for name, function in {
        "d all_reduce": differentiable.all_reduce,
        "d broadcast": lambda x, group: differentiable.broadcast(x, 1, group),
        "d all_gather": lambda x, group: torch.cat(differentiable.all_gather(x, group)),
        "d all_to_all": lambda x, group: differentiable.all_to_all_single(of(0), x, group=group),
    }.items():
        x = of(rank).requires_grad_()
        y = function(x, group=group or dist.group.WORLD)
        got[name] = y.detach(), torch.autograd.grad((y.square() * (rank + 1)).sum(), x)
    return got


def those_that_gloo_lacks():
    rank = dist.get_rank()
    dist.all_gather_into_tensor(joined := torch.zeros(SHARDS**2, dtype=torch.float64), of(rank))
    assert joined.tolist() == torch.cat([of(other) for other in range(SHARDS)]).tolist()
    dist.reduce_scatter_tensor(share := of(0, 1), of(rank), dist.ReduceOp.AVG)
    assert share.item() == 16 + rank
    dist.reduce_scatter(share, list(of(rank).chunk(SHARDS)))
    assert share.item() == 64 + 4 * rank
    dist.all_to_all(inbox := list(of(0).chunk(SHARDS)), list(of(rank).chunk(SHARDS)))
    assert torch.cat(inbox).tolist() == [10 * other + 1 + rank for other in range(SHARDS)]
    dist.all_reduce(total := torch.tensor([1e16, 1.0, -1e16, 1.0][rank], dtype=torch.float64))
    assert total.item() == (1e16 + 1.0) + (-1e16 + 1.0), "sums follow the tree"
    if torch.__version__ >= "2.4":
        term = torch.tensor([1e16, 1.0, -1e16, 1.0][rank], dtype=torch.float64)
        assert functional.all_reduce(term, "sum", kept_world or dist.group.WORLD) + 0 == total
    assert isotrain.reduce_tensors({"rank": rank}, "max") == {"rank": 3}


def step(model, batch):
    results[dist.get_rank()] = collectives()
    if kept_world is not None:
        assert repr(collectives(kept_world)) == repr(results[dist.get_rank()])
    those_that_gloo_lacks()
    return model(batch).mean()


results, kept_world = {}, None
if sys.argv[1] == "gloo":
    dist.init_process_group("gloo")
    kept_world = dist.group.WORLD
net = isotrain.DataParallel(nn.Linear(1, 1), SHARDS, step=step, cross_shard=kept_world is None)
net.train_step(torch.ones(SHARDS, 1))
process, processes = isotrain.get_dist_info()
assert len(results) == SHARDS // processes and dist.group.WORLD is kept_world
for shard, got in results.items():
    assert got["place"] == (shard, SHARDS) and got["SUM"].tolist() == [64, 68, 72, 76]
    assert got["objects"] == ["", "x", "xx", "xxx"] and got["from 2"] == ["y" * shard]
    assert got["d all_gather"][1][0].tolist() == (20 * of(shard)).tolist()
if processes == SHARDS:
    assert repr(collectives()) == repr(results[process])
elif kept_world is not None:
    assert (dist.get_rank(), dist.get_world_size()) == (process, processes)
print("compared")
