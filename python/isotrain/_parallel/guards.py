"""What is changed in torch while a model steps, and what is checked around its steps."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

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
        """What has kept its process's rank, if each rank runs one shard."""
        self._passes = 0
        self._has_looked_for_rank = False
        self._outer: OuterState | None = None

    @contextmanager
    def around_steps(self, crosses_shards: bool) -> Iterator[None]:
        """Around a runner's whole run, or one step of the script's own loop."""
        with ExitStack() as stack:
            stack.enter_context(self._turns.torch_world.watching(crosses_shards))
            stack.enter_context(self._turns.changes.intercepting())
            if self.torchs_sync_layers:
                stack.enter_context(synchronising_torchs_layers(self.torchs_sync_layers))
            if crosses_shards and not self._has_looked_for_rank:
                self._look_for_cached_rank()
            yield

    def _look_for_cached_rank(self) -> None:
        """Before any step or resume, after which the shards' own numbers rightly differ."""
        world, steps = self._turns.world, self._steps
        callee = steps.methods.get(True) or steps.function or steps.methods.get(False)
        objects, job = self._turns.states.objects, world.group.job
        if callee and world.size != job.world_size:
            world.cached_rank = find_cached_rank(objects, callee.function, job, world.size)
        elif callee and world.size > 1:
            self.kept_rank = name_kept_rank(objects, callee.function, job)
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
