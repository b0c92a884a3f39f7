"""mmcv's `EvalHook`, on each sample once, with the same scores on any number of processes."""

from collections.abc import Callable, Iterable
from typing import Any

from ..._base import packing
from ..._base.context import Now
from ..._data.batches import ShardedBatch
from ..._distributed.job import patiently
from ..._distributed.stand_in import as_shard
from ..._parallel.outputs import Outputs
from ..._parallel.replica import Replica
from .packages import Package


class EvaluatesOnShards:
    """It goes before a package's `EvalHook`, as a base class."""

    runs_on_each_shard = False
    evaluate_now: Callable[[], None]

    def __init__(
        self,
        *args: Any,
        broadcast_bn_buffer: bool = True,
        tmpdir: str | None = None,
        gpu_collect: bool = False,
        **options: Any,
    ) -> None:
        """It takes `DistEvalHook`'s arguments, and has no use for them."""
        super().__init__(*args, **options)

    def _do_evaluate(self, runner: Any) -> None:
        self.evaluate_now()


def sharded_eval_hook(kind: type) -> type:
    return type(kind.__name__, (EvaluatesOnShards, kind), {"__module__": kind.__module__})


def eval_hook_of(runner: Any) -> Any:
    return next((hook for hook in runner.hooks if isinstance(hook, EvaluatesOnShards)), None)


class Scoring:
    def __init__(self, package: Package, hook: Any, replica: Replica) -> None:
        self._package, self._hook, self._replica = package, hook, replica
        self._indices: dict[int, list[int]] = {}

    def step(self, model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        assert Now.step
        results = self._package.predict(model, batch)
        if Now.step.samples and getattr(self._hook, "pre_eval", False):
            dataset = self._hook.dataloader.dataset
            results = dataset.pre_eval(results, indices=self._indices[Now.step.shard])
        return {"outputs": results}

    def score(self, runner: Any, batches: Iterable[ShardedBatch]) -> tuple[Any, dict[str, Any]]:
        """All ranks get the score that `save_best` goes by, and what the log is to show."""
        hook, job, outputs = self._hook, self._replica.group.job, list[Outputs]()
        for batch in batches:
            self._indices = {part.shard: part.indices for part in batch._shards}
            self._replica.validate(batch._shards, outputs)
        if self._package.name == "mmseg":
            runner.log_buffer.clear()
        runner.log_buffer.output["eval_iter_num"] = len(hook.dataloader)
        scored = None
        with patiently(job, "computing the metrics"):
            if job.rank == 0:
                hook.latest_results = [result for batch in outputs for result in batch.value]
                before = set(runner.log_buffer.output)
                with as_shard(0, 1):
                    key_score = hook.evaluate(runner, hook.latest_results)
                added = {k: v for k, v in runner.log_buffer.output.items() if k not in before}
                scored = key_score, added
        key_score, metrics = packing.loads(job.all_gather_bytes(packing.dumps(scored))[0])
        runner.log_buffer.output.update(metrics)
        runner.log_buffer.ready = True
        return key_score, metrics
