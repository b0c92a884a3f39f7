"""Calls upstream's hooks: most once in each process, and some on each shard.

A process runs a hook as the first of its shards, so `master_only` means one process, and what the
hook changes in the model reaches all shards. That is not enough for a hook that combines the GPUs'
values, as those for batch norm do, or that works on the batch. Such a hook runs on each shard, like
a step, and each shard has its own copy of the hook's attributes.
"""

from collections.abc import Callable, Iterable
from typing import Any

from .._base.context import follow_torch, seed_for
from .._base.frames import caller
from .._base.upstream import is_upstreams
from .._distributed.job import warn
from .._distributed.world import Call
from .._parallel.replica import Replica
from .._runner.hook_code import EXCHANGE, reach_of
from .._runner.hook_state import HookStates, names_of
from .placement import Placement

FLAG = "runs_on_each_shard"
# It keeps each GPU's queue from one epoch to the next.
WITH_STATE_FOR_EACH_GPU = {"SwAVHook"}
STEP_POINTS = "before_train_iter", "after_train_iter"
LOOP_POINTS = (
    *STEP_POINTS,
    *("before_train_epoch", "after_train_epoch", "before_epoch", "after_epoch"),
    *("before_val", "after_val", "before_val_epoch", "after_val_epoch"),
    *("before_val_iter", "after_val_iter"),
)
# Gives a shard's keyword arguments for a hook.
Arguments = Callable[[int], dict[str, Any]]


def _needs_each_shard(hook: object) -> bool:
    if (told := getattr(hook, FLAG, None)) is not None:
        return bool(told)
    # mmcv's CheckpointHook names a collective, and calls it only if it is asked to.
    if getattr(hook, "sync_buffer", None) is False:
        return False
    return (
        any(base.__name__ in WITH_STATE_FOR_EACH_GPU for base in type(hook).__mro__)
        or any("data_batch" in reach_of(hook, point).users_names for point in STEP_POINTS)
        or any(EXCHANGE.search(name) for at in LOOP_POINTS for name in reach_of(hook, at).names)
    )


class HookCalls:
    def __init__(self, runner: Any, placement: Placement) -> None:
        """Make it once the hooks are registered, and before any is called."""
        self.runner, self.placement = runner, placement
        self.states = HookStates(runner.hooks)
        self._replica: Replica | None = None
        self.on_each_shard: dict[str, Any] = {}
        self._running: object = None
        self._warned: set[int] = set()
        placement.first_shard.on_exchange = self._warn_of_exchange

    def for_each_shard(self) -> dict[str, Any]:
        hooks = names_of(self.runner.hooks) if self.placement.shards > 1 else {}
        return {name: hook for name, hook in hooks.items() if _needs_each_shard(hook)}

    def start(self, replica: Replica, shared: dict[str, Any]) -> None:
        """Once the engine has the model. Hooks may refer to the `shared` objects."""
        self._replica = replica
        self.on_each_shard = self.for_each_shard()
        replica.turns.states.leave_alone(shared)
        if self.on_each_shard:
            replica.turns.states.add_roots(self.on_each_shard)

    def stop(self) -> None:
        self._replica, self.on_each_shard = None, {}

    def call(
        self, point: str, arguments: Arguments = lambda _: {}, hooks: Iterable[Any] | None = None
    ) -> None:
        for hook in list(self.runner.hooks if hooks is None else hooks):
            method = getattr(hook, point, None)
            reach = reach_of(hook, point)
            if method and (reach.is_overridden or point in vars(hook)):
                # An average of the weights is kept once in a process. Sharing shard 0's statistics
                # around its swap keeps the processes' different averages out of the model.
                swaps = "_swap_ema_parameters" in reach.names and point in LOOP_POINTS
                self._share_statistics(swaps)
                self._call_one(hook, point, method, arguments)
                self._share_statistics(swaps)

    def _share_statistics(self, is_needed: bool) -> None:
        if is_needed and self._replica:
            self._replica.turns.share_statistics()

    def _call_one(
        self, hook: object, point: str, method: Callable[..., object], arguments: Arguments
    ) -> None:
        is_for_each = any(hook is own for own in self.on_each_shard.values())
        if self._replica and is_for_each and point in LOOP_POINTS:
            name = f"{type(hook).__name__}.{point}"
            self._replica.run_on_each_shard(
                name, lambda shard: method(self.runner, **arguments(shard))
            )
            return
        if self._replica and point in LOOP_POINTS:
            # What an earlier hook has drawn, maybe on one process alone, must not matter.
            seed = self._replica.control.seed_between()
            self._replica.device.seed(seed_for(seed, point, self.runner.hooks.index(hook)))
            follow_torch(again=True)
        outer, self._running = self._running, hook
        try:
            with self.placement.among_shards():
                method(self.runner, **arguments(self.placement.first_shard.local[0]))
        finally:
            self._running = outer

    def _warn_of_exchange(self, call: Call) -> None:
        hook = self._running
        # Upstream's own ask for no more than the most memory that a GPU has used.
        is_users = hook is not None and not is_upstreams(type(hook))
        if is_users and self._replica and id(hook) not in self._warned:
            self._warned.add(id(hook))
            warn(
                f"{type(hook).__name__} runs once in each process, and calls {call.name} in"
                f" {caller(call.frame)}. If it gives a shard's own value, the result depends on the"
                f" number of processes\nhint: give the hook the attribute `{FLAG} = True`"
            )
