"""What is changed in torch while a model steps, and what is checked around its steps."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from .._distributed.batch_norm import SyncBatchNorm, synchronising_torchs_layers
from .._distributed.link import has_torch_group
from .._state.leaks import OuterState, find_cached_rank, name_kept_rank, warn_of_early_answers
from .steps import Steps
from .turns import Turns

# The first passes are checked for state outside the model, and then one in so many.
FIRST, EVERY = 4, 101


class Guards:
    def __init__(self, steps: Steps, turns: Turns) -> None:
        self._steps, self._turns = steps, turns
        self.torchs_sync_layers: dict[nn.Module, str] = {
            layer: name
            for name, layer in steps.variables.module.named_modules()
            if isinstance(layer, nn.SyncBatchNorm) and not isinstance(layer, SyncBatchNorm)
        }
        self.is_built_among_shards = False
        """True if `torch.distributed` showed the shards to the model's constructors."""
        self.kept_rank: str | None = None
        """What differs between the ranks from the start, if each rank runs one shard."""
        self._passes = 0
        self._has_looked_for_rank = self._has_compared_ranks = False
        self._outer: OuterState | None = None

    @contextmanager
    def around_steps(self, crosses_shards: bool) -> Iterator[None]:
        """Around a runner's whole run, or one step of the script's own loop."""
        with ExitStack() as stack:
            stack.enter_context(self._turns.torch_world.watching(crosses_shards))
            stack.enter_context(self._turns.changes.intercepting())
            if self.torchs_sync_layers:
                stack.enter_context(synchronising_torchs_layers(self.torchs_sync_layers))
            if not self._has_compared_ranks:
                self._compare_ranks()
            if crosses_shards and not self._has_looked_for_rank:
                self._look_for_cached_rank()
            yield

    def _any_step(self) -> Callable[..., Any] | None:
        steps = self._steps
        callee = steps.methods.get(True) or steps.function or steps.methods.get(False)
        return callee.function if callee else None

    def _compare_ranks(self) -> None:
        world, self._has_compared_ranks = self._turns.world, True
        if (step := self._any_step()) and 1 < world.size == world.group.job.world_size:
            self.kept_rank = name_kept_rank(self._turns.states, step, world.group.job)

    def _look_for_cached_rank(self) -> None:
        """Before any step or resume, after which the shards' own numbers rightly differ."""
        world, step = self._turns.world, self._any_step()
        objects, job = self._turns.states.objects, world.group.job
        if step and world.size != job.world_size:
            world.cached_rank = find_cached_rank(objects, step, job, world.size)
        self._has_looked_for_rank = True
        is_ddps_world = has_torch_group() and world.size == world.group.job.world_size
        if world.size > 1 and not (is_ddps_world or self.is_built_among_shards):
            warn_of_early_answers(self._turns.states.objects.values(), world.size)

    @contextmanager
    def around_phase(self) -> Iterator[None]:
        states, step = self._turns.states, self._steps.callee(trains=True).function
        self._passes += 1
        if self._passes > FIRST and self._passes % EVERY:
            yield
            return
        self._outer = self._outer or OuterState(
            step, lambda value: id(value) in states.paths or states.is_engines(value)
        )
        self._outer.begin()
        yield
        self._outer.check()
