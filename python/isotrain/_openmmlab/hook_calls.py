"""Calls upstream's hooks: most once in each process, and some on each shard.

A process runs a hook as the first of its shards, so `master_only` means one process, and what the
hook changes in the model reaches all shards. That is not enough for a hook that combines the GPUs'
values, as those for batch norm do, or that works on the batch. Such a hook runs on each shard, like
a step, and each shard has its own copy of the hook's attributes.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from .. import _native
from .._base.context import follow_torch, seed_for
from .._base.frames import caller
from .._base.upstream import is_upstreams
from .._distributed.job import warn
from .._distributed.world import Call
from .._native import Trial
from .._parallel.replica import Replica
from .._runner.hook_code import EXCHANGE, LOOP_POINTS, reach_of
from .._runner.hook_state import HookStates, names_of
from .options import ConfigError
from .placement import Placement

FLAG = "runs_on_each_shard"
# SwAV's hook keeps each GPU's queue from one epoch to the next.
WITH_STATE_FOR_EACH_GPU = {"SwAVHook"}
STEP_POINTS = "before_train_iter", "after_train_iter"
RANK_QUESTIONS = {"rank", "get_rank", "get_dist_info", "is_main_process"}
# Gives a shard's keyword arguments for a hook.
Arguments = Callable[[int], dict[str, Any]]


def _names_the_batch(hook: object) -> bool:
    return any("data_batch" in reach_of(hook, point).users_names for point in STEP_POINTS)


def _needs_each_shard(hook: object) -> bool:
    if (told := getattr(hook, FLAG, None)) is not None:
        return bool(told)
    # mmcv's CheckpointHook names a collective, and calls it only if it is asked to.
    if getattr(hook, "sync_buffer", None) is False:
        return False
    return (
        any(base.__name__ in WITH_STATE_FOR_EACH_GPU for base in type(hook).__mro__)
        or _names_the_batch(hook)
        or any(EXCHANGE.search(name) for at in LOOP_POINTS for name in reach_of(hook, at).names)
    )


class HookCalls:
    def __init__(self, runner: Any, placement: Placement) -> None:
        """Make it once the hooks are registered, and before any is called."""
        self.runner, self.placement = runner, placement
        for hook in runner.hooks if Trial.current() else []:
            if getattr(hook, "out_dir", None) and any(map(is_upstreams, type(hook).__mro__[:-2])):
                # Their default is the work folder, which is the trial's own.
                hook.out_dir = None
        self.states = HookStates(runner.hooks)
        self.states.add("runner", runner)
        self._replica: Replica | None = None
        self._optimizers: list[Any] = []
        self.on_each_shard: dict[str, Any] = {}
        self._running: object = None
        self._warned: set[int] = set()
        placement.first_shard.on_exchange = self._warn_of_exchange

    def choose_hooks_for_each_shard(self) -> None:
        """After `before_run`, in which a hook may register others."""
        hooks = names_of(self.runner.hooks) if self.placement.shards > 1 else {}
        self.on_each_shard = {name: hook for name, hook in hooks.items() if _needs_each_shard(hook)}

    def start(self, replica: Replica, shared: dict[str, Any], optimizers: dict[str, Any]) -> None:
        """Once the engine has the model. Hooks may refer to the `shared` objects."""
        self._replica = replica
        replica.turns.states.leave_alone(shared)
        if self.on_each_shard:
            replica.turns.states.add_roots(self.on_each_shard)
        self._optimizers = list(optimizers.values())
        users = {k: v for k, v in self.on_each_shard.items() if not is_upstreams(type(v))}
        for name, hook in users.items():
            if any("dataset" in reach_of(hook, point).users_names for point in LOOP_POINTS):
                warn(
                    f"{name} runs on each shard, and uses the data set, which a process's shards"
                    " share. If it changes that, the result may depend on the number of processes\n"
                    "hint: change the data set in a hook of its own"
                )

    def stop(self) -> None:
        self._replica, self.on_each_shard = None, {}

    def hook_on_the_batch(self) -> str | None:
        """What such a hook has done to a batch could not be repeated on another rank."""
        for name, hook in names_of(self.runner.hooks).items():
            is_told = getattr(hook, FLAG, False)
            acts = any(reach_of(hook, point).is_overridden for point in STEP_POINTS)
            if _names_the_batch(hook) or (is_told and acts):
                return name
        return None

    def after_ranks_changed(self) -> None:
        self.placement.deal()
        self.call("after_ranks_changed")

    def call(
        self, point: str, arguments: Arguments = lambda _: {}, hooks: Iterable[Any] | None = None
    ) -> None:
        # Upstream's hooks write and delete files by their paths.
        _native.check_folder(self.placement.work_dir)
        for hook in list(self.runner.hooks if hooks is None else hooks):
            method = getattr(hook, point, None)
            reach = reach_of(hook, point)
            if method and (reach.is_overridden or point in vars(hook)):
                # Each process's EMA has averaged other batch norm statistics. Broadcasting shard
                # 0's before and after the swap keeps those differences out of the model.
                swaps = "_swap_ema_parameters" in reach.names and point in LOOP_POINTS
                self._share_statistics(swaps)
                self._call_one(hook, point, method, arguments)
                self._share_statistics(swaps)

    def _optimizer_settings(self) -> list[object]:
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        return [str(own) for group in groups for key, own in group.items() if key != "params"]

    def _share_statistics(self, is_needed: bool) -> None:
        if is_needed and self._replica:
            self._replica.turns.share_statistics()
            self._replica.mirror_shards()

    def _call_one(
        self, hook: object, point: str, method: Callable[..., object], arguments: Arguments
    ) -> None:
        is_for_each = any(hook is own for own in self.on_each_shard.values())
        if self._replica and is_for_each and point in LOOP_POINTS:
            name = f"{type(hook).__name__}.{point}"
            before = self._optimizer_settings()
            self._replica.run_on_each_shard(
                name, lambda shard: method(self.runner, **arguments(shard))
            )
            if self._optimizer_settings() != before:
                raise ConfigError(
                    f"{name} runs on each shard, and changes the optimizer, which a process's"
                    " shards share\nhint: do that in a hook of its own, or give this one the"
                    f" attribute `{FLAG} = False`"
                )
            return
        if self._replica and point in LOOP_POINTS:
            # What an earlier hook has drawn, maybe on one process alone, must not matter.
            seed = self._replica.control.seed_between()
            self._replica.device.seed(seed_for(seed, point, self.runner.hooks.index(hook)))
            follow_torch(again=True)
        outer, self._running = self._running, hook
        try:
            with self._watching_the_model(hook, point), self.placement.among_shards():
                method(self.runner, **arguments(self.placement.first_shard.local[0]))
        finally:
            self._running = outer

    @contextmanager
    def _watching_the_model(self, hook: object, point: str) -> Iterator[None]:
        """Warns if a hook that checks its rank changes the model, as other processes may not."""
        asks = RANK_QUESTIONS & reach_of(hook, point).users_names and id(hook) not in self._warned
        if not (asks and self._replica and self.placement.shards > 1 and point in LOOP_POINTS):
            yield
            return
        self._replica.turns.between_passes()
        yield
        if name := self._replica.turns.states.first_change():
            self._warned.add(id(hook))
            warn(
                f"{type(hook).__name__}.{point} goes by the rank, and has changed `{name}`. If"
                " training reads that, the result depends on the number of processes\n"
                f"hint: change it on every rank, or give the hook the attribute `{FLAG} = True`"
            )

    def _warn_of_exchange(self, call: Call) -> None:
        hook = self._running
        # Upstream's loggers reduce the GPUs' peak memory, which does not affect training.
        is_users = hook is not None and not is_upstreams(type(hook))
        if is_users and self._replica and id(hook) not in self._warned:
            self._warned.add(id(hook))
            warn(
                f"{type(hook).__name__} runs once in each process, and calls {call.name} in"
                f" {caller(call.frame)}. If it gives a shard's own value, the result depends on the"
                f" number of processes\nhint: give the hook the attribute `{FLAG} = True`"
            )
