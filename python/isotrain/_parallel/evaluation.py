"""One validation, on one set of data or several named ones."""

from collections.abc import Mapping
from typing import Any

from .._base import checks as check
from .._data.batches import ShardedBatch
from .._data.loader import DataLoader
from .._data.torch_loader import as_loader
from .._distributed.group import of_rank_0
from .._distributed.job import patiently
from .._native import Summary
from .metrics import Metrics, Scores
from .outputs import Outputs
from .replica import Replica

# The name of a set that is the only one.
ONLY_SET = ""


def validation_sets(name: str, given: Any) -> dict[str, DataLoader]:
    if not isinstance(given, Mapping):
        return {ONLY_SET: as_loader(name, given, training=False)}
    if not given or not all(isinstance(key, str) and key for key in given):
        raise check.wrong_type(name, "a loader, or a dict of them by name", given)
    return {key: as_loader(f"{name}[{key!r}]", own, training=False) for key, own in given.items()}


class Evaluation:
    def __init__(self, replica: Replica, metrics: Metrics) -> None:
        self._replica, self._metrics, self._job = replica, metrics, replica.group.job
        self._outputs: list[Outputs] = []
        self._of_set = Summary()
        self.scores: Scores = []
        """Those of the sets that have ended. All ranks have rank 0's."""

    def add(self, name: str, batch: ShardedBatch) -> Summary:
        """Validates a batch. The values of a named set are called `NAME/VALUE`."""
        outputs = self._outputs if self._metrics else None
        summary = self._replica.validate(batch._shards, outputs, name or None)
        self._of_set.absorb(summary)
        return summary.prefixed(name) if name else summary

    def end_set(self, name: str) -> None:
        """Has rank 0 compute its metrics, for however long."""
        self._of_set.require_samples()
        if self._metrics:
            with patiently(self._job, "computing the metrics"):
                scores = self._metrics.compute(self._outputs) if self._job.rank == 0 else []
            named = [(f"{name}/{key}" if name else key, value) for key, value in scores]
            self.scores += map(tuple, of_rank_0(self._job, named))
        self._outputs, self._of_set = [], Summary()
