"""mmengine's validation, on each sample once, with the same scores on any number of processes.

Each shard has the evaluator process its own batch. Rank 0 gets what that adds to the metrics'
results, in the data set's order, and computes the metrics alone.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from mmengine.evaluator import BaseMetric
from mmengine.runner import ValLoop
from mmengine.structures import BaseDataElement

from ..._base import packing
from ..._base.context import Now
from ..._base.patching import patched
from ..._data.batches import ShardedBatch
from ..._distributed.job import patiently, warn
from ..._distributed.stand_in import as_shard
from ..._native import Summary
from ..._parallel.outputs import Outputs
from ..._parallel.replica import Replica
from ..._runner.hook_code import reach_of
from ..._state.tracker import Tracker, name_of
from ..hook_calls import HookCalls
from .steps import type_name


def is_usual(loop_config: Any, loader_config: Any, evaluator: Any) -> bool:
    """False if validation needs its own loop, its own order, or its own collectives."""
    return (
        isinstance(loop_config, Mapping)
        and type_name(loop_config, ValLoop.__name__) == ValLoop.__name__
        and isinstance(loader_config, Mapping)
        and type_name(loader_config.get("sampler")) == "DefaultSampler"
        and not loader_config.get("batch_sampler")
        and all(type(metric).evaluate is BaseMetric.evaluate for metric in evaluator.metrics)
    )


class Validation:
    def __init__(
        self,
        runner: Any,
        replica: Replica,
        calls: HookCalls,
        batches: Callable[[bool], Iterator[ShardedBatch]],
    ) -> None:
        self._runner, self._replica, self._calls, self._batches = runner, replica, calls, batches
        self._job = replica.group.job
        self._predictions: dict[int, Any] = {}
        self._results: list[Outputs] = []
        self._losses = Summary()
        self._has_watched = False

    @contextmanager
    def serving_hooks(self) -> Iterator[None]:
        """A hook may go through the batches itself, as mmpretrain's `EMAHook` does."""
        loop, batches = self._runner.val_loop, iter(list[ShardedBatch]())
        self._evaluate_alone = loop.evaluator.evaluate

        def run_iter(idx: int, data_batch: Any) -> None:
            # The hook has only one shard's batch.
            nonlocal batches
            batches = batches if idx else self._batches(False)
            self._run_batch(idx, next(batches))

        with ExitStack() as stack:
            stack.enter_context(patched(loop, {"run_iter": run_iter}))
            stack.enter_context(patched(loop.evaluator, {"evaluate": self._evaluate}))
            yield

    def run(self, may_abandon: bool) -> dict[str, Any]:
        runner, calls = self._runner, self._calls
        calls.call("before_val")
        calls.call("before_val_epoch")
        runner.model.eval()
        self._results, self._losses = [], Summary()
        for index, batch in enumerate(self._batches(may_abandon)):
            self._run_batch(index, batch)
        losses = dict(self._losses.values())
        metrics = self._evaluate(len(runner.val_dataloader.dataset))
        if losses:
            total = sum(value for name, value in losses.items() if "loss" in name)
            metrics |= losses | {"val_loss": total}
        calls.call("after_val_epoch", lambda _: {"metrics": metrics})
        calls.call("after_val")
        return metrics

    def _run_batch(self, index: int, batch: ShardedBatch) -> None:
        data = {part.shard: part.data for part in batch._shards}
        self._predictions = {}
        with torch.no_grad():
            self._calls.call(
                "before_val_iter", lambda shard: {"batch_idx": index, "data_batch": data[shard]}
            )
            self._losses.absorb(self._replica.validate(batch._shards, self._results))
            for hook in list(self._runner.hooks):
                self._after_batch(hook, index, data)

    def _after_batch(self, hook: Any, index: int, data: dict[int, Any]) -> None:
        """A hook that looks at predictions gets each shard's in turn, as that shard."""

        def arguments(shard: int) -> dict[str, Any]:
            outputs = self._predictions.get(shard, [])
            return {"batch_idx": index, "data_batch": data[shard], "outputs": outputs}

        reads = {"outputs", "data_batch"} & reach_of(hook, "after_val_iter").names
        if not reads or any(hook is own for own in self._calls.on_each_shard.values()):
            self._calls.call("after_val_iter", arguments, [hook])
            return
        for shard in sorted(self._predictions):
            with as_shard(shard, self._replica.place.shards):
                hook.after_val_iter(self._runner, **arguments(shard))

    def step(self, model: Any, batch: Any) -> dict[str, Any]:
        assert Now.step
        loop, device = self._runner.val_loop, self._replica.device
        # Training's precision does not hold for validation, which has a setting of its own.
        is_cast = loop.fp16 or self._replica.settings.precision != "full"
        with torch.autocast(device.type, enabled=loop.fp16) if is_cast else nullcontext():
            predictions = model.val_step(batch)
        if not Now.step.samples:
            return {}
        losses = {}
        if isinstance(last := predictions[-1], BaseDataElement) and last.keys() == ["loss"]:
            predictions = predictions[:-1]
            losses = {
                name: torch.stack(value).mean() if isinstance(value, list) else value
                for name, value in last.loss.items()
            }
        self._predictions[Now.step.shard] = predictions
        with (
            torch.autocast(device.type, enabled=False) if is_cast else nullcontext(),
            self._watching_the_metrics(),
        ):
            loop.evaluator.process(data_samples=predictions, data_batch=batch)
        results = [list(metric.results) for metric in loop.evaluator.metrics]
        for metric in loop.evaluator.metrics:
            metric.results.clear()
        return {"outputs": results, "log_vars": losses}

    @contextmanager
    def _watching_the_metrics(self) -> Iterator[None]:
        """Around the first batch. As under upstream's DDP, only `results` reaches rank 0."""
        is_due, self._has_watched = not self._has_watched and self._replica.place.shards > 1, True
        metrics = self._runner.val_evaluator.metrics if is_due else []
        trackers = {type(own).__name__: Tracker({"": own}) for own in metrics}
        yield
        for name, tracker in trackers.items():
            changed = map(name_of, tracker.look(by_script=False, thoroughly=True))
            if kept := next((own for own in changed if not own.startswith("results")), None):
                warn(
                    f"{name}.process changes `{kept}`. If the score uses that, it counts only the"
                    " first process's samples\nhint: add what it needs to `self.results`"
                )

    def _evaluate(self, size: int) -> dict[str, Any]:
        results, self._results = self._results, []
        metrics = None
        with patiently(self._job, "computing the metrics"):
            if self._job.rank == 0:
                for index, metric in enumerate(self._runner.val_evaluator.metrics):
                    metric.results.extend(own for batch in results for own in batch.value[index])
                with as_shard(0, 1):
                    metrics = self._evaluate_alone(size)
        return dict(packing.loads(self._job.all_gather_bytes(packing.dumps(metrics))[0]))
