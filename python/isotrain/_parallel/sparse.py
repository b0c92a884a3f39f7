"""Gives `SparseAdam` the mean gradient as a sparse one, with the rows that any shard has used.

A row that was looked up counts even if its gradient is zero, since its moments then decay.
"""

import functools
import weakref

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._base.context import Now
from .._distributed.group import all_gather_json
from .._native import Job

_ALL: "weakref.WeakSet[SparseRows]" = weakref.WeakSet()


@functools.cache
def _watch_optimizers() -> None:
    def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if isinstance(optimizer, torch.optim.SparseAdam):
            for rows in _ALL:
                rows.make_sparse(optimizer)

    register_optimizer_step_pre_hook(before_step)


class SparseRows:
    def __init__(self, parameters: list[Tensor], job: Job) -> None:
        self._parameters, self._job = parameters, job
        self.rows: dict[int, list[Tensor]] = {}
        """For each parameter with a sparse gradient, the rows that this rank's shards have used."""
        _ALL.add(self)
        _watch_optimizers()

    def of_all_ranks(self) -> dict[int, Tensor]:
        own = [
            (slot, torch.cat([x.cpu() for x in rows]).unique().tolist())
            for slot, rows in self.rows.items()
        ]
        union: dict[int, set[int]] = {}
        for slot, rows in (pair for pairs in all_gather_json(self._job, own) for pair in pairs):
            union.setdefault(slot, set()).update(rows)
        return {slot: torch.tensor(sorted(rows), dtype=torch.int64) for slot, rows in union.items()}

    def make_sparse(self, optimizer: torch.optim.Optimizer) -> None:
        own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        dense = {
            slot: grad
            for slot, parameter in enumerate(self._parameters)
            if id(parameter) in own and (grad := parameter.grad) is not None and not grad.is_sparse
        }
        # Within a step, only the first shard of each rank comes here, and all have the same sum.
        looked_up = self.of_all_ranks() if dense and not Now.step else {}
        for slot, grad in dense.items():
            is_used = grad.reshape(len(grad), -1).any(1)
            if slot in looked_up:
                is_used[looked_up[slot].to(grad.device)] = True
            rows = is_used.nonzero()
            self._parameters[slot].grad = torch.sparse_coo_tensor(
                rows.T, grad[rows[:, 0]], grad.shape, check_invariants=False
            )
