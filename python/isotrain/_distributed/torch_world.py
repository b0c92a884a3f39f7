"""Shows a step the shards as the world of `torch.distributed`, and watches the script's group."""

import functools
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist

from .._base.compiler import breaking_graphs_at, never_compiled
from .._base.context import Now
from .._base.errors import Error, count
from .._base.frames import caller, is_library
from .._base.patching import patched
from .job import InStep, warn
from .link import has_torch_group, own_call
from .shard_group import COLLECTIVES, POINT_TO_POINT, new_shard_group
from .world import World

# torch has no public way to change its default group.
_c10d: Any = sys.modules.get("torch.distributed.distributed_c10d")
# transformers' `generate` asks, to learn whether the model is split across devices.
HARMLESS_ASKERS = {"_is_torch_distributed_initialized", "is_fsdp_enabled"}
_names = (f"isotrain-shards-{number}" for number in itertools.count())


class TorchWorld:
    def __init__(self, world: World, device_type: str) -> None:
        self._world, self._job = world, world.group.job
        self._backend = "nccl" if device_type == "cuda" else "gloo"
        self._group: Any = None
        self._scripts_group: Any = None
        # The group and the thread for which its methods were last routed, and their stand-ins.
        self._routes: tuple[object, dict[str, Any]] = None, {}
        self._has_warned = False

    @contextmanager
    def watching(self, has_shard_world: bool) -> Iterator[None]:
        """Around a run, or one step of the script's own loop."""
        self._scripts_group = dist.group.WORLD if has_torch_group() else None
        with ExitStack() as stack:
            if has_shard_world and _c10d:
                # The compiler would take the first shard's rank for a constant.
                stack.enter_context(breaking_graphs_at([dist.get_rank]))
            if self._scripts_group is not None:
                methods = vars(dist.ProcessGroup)
                names = methods.keys() & {*COLLECTIVES, *POINT_TO_POINT, "rank", "size"}
                key = self._scripts_group, threading.get_ident()
                if self._routes[0] != key:
                    self._routes = key, {name: self._routed(name, methods[name]) for name in names}
                routed = self._routes[1]
                stack.enter_context(patched(dist.ProcessGroup, routed))
            elif _c10d and self._world.size > 1 and not (has_shard_world or self._has_warned):
                default = vars(_c10d._WorldMeta)["WORLD"]
                asked = property(functools.partial(self._on_asking, default.fget), default.fset)
                stack.enter_context(patched(_c10d._WorldMeta, {"WORLD": asked}))
            yield

    @contextmanager
    def of_shards(self) -> Iterator[None]:
        """Around a pass over this rank's shards."""
        with ExitStack() as stack:
            stack.enter_context(patched(InStep, {"world": self._world}))
            if _c10d and not self._can_keep_scripts_group:
                stack.enter_context(self._replacing_the_default_group())
            if self._scripts_group is not None and hasattr(_c10d, "_register_process_group"):
                stack.enter_context(self._taking_over_names())
            yield

    @property
    def _can_keep_scripts_group(self) -> bool:
        """With one shard a rank it has the right ranks, and can do more, such as `send`."""
        # The methods of a subclass are not routed to the shards.
        is_routed = type(self._scripts_group) is dist.ProcessGroup and not self._world.is_replaying
        return is_routed and len(self._ranks_of_script) == self._job.world_size == self._world.size

    @property
    def _ranks_of_script(self) -> dict[int, int]:
        ranks: dict[int, int] = _c10d._world.pg_group_ranks[self._scripts_group]
        return ranks

    @contextmanager
    def _replacing_the_default_group(self) -> Iterator[None]:
        state, scripts = _c10d._world, self._scripts_group
        backend = self._backend if scripts is None else dist.get_backend()
        group = self._shard_group()
        shards = {shard: shard for shard in range(self._world.size)}
        tables = [
            (state.pg_map, (backend, None)),
            (state.pg_names, "shards"),
            (state.pg_group_ranks, shards),
            (state.pg_backend_config, backend),
            (state.pg_to_tag, ""),
        ]
        ranks = None if scripts is None else self._ranks_of_script
        # A stand-in may be entered within itself, or within another.
        outer, is_listed = state.default_pg, group in state.pg_map
        for table, entry in tables:
            table[group] = entry
        if scripts is not None:
            # A model may have kept `dist.group.WORLD` from before.
            state.pg_group_ranks[scripts] = shards
        state.default_pg = group
        try:
            with patched(_c10d, {"_new_group_with_tag": self._new_subgroup}):
                yield
        finally:
            state.default_pg = outer
            if scripts is not None:
                state.pg_group_ranks[scripts] = ranks
            for table, _ in [] if is_listed else tables:
                del table[group]

    def _shard_group(self) -> Any:
        if not self._group:
            backend = self._backend if self._scripts_group is None else dist.get_backend()
            self._group = new_shard_group(self._world.size, backend, name := next(_names))
            if hasattr(_c10d, "_register_process_group"):
                _c10d._register_process_group(name, self._group)
        return self._group

    @contextmanager
    def _taking_over_names(self) -> Iterator[None]:
        """The functional collectives, which compiled code uses too, find a group by its name.

        That of the script's default group leads to the shards, and a subgroup's nowhere.
        """
        names = dict(_c10d._world.pg_names)
        names.pop(self._group, None)
        if self._can_keep_scripts_group:
            names = {self._scripts_group: names[self._scripts_group]}
        for name in names.values():
            _c10d._unregister_process_group(name)
        _c10d._register_process_group(names[self._scripts_group], self._shard_group())
        try:
            yield
        finally:
            _c10d._unregister_process_group(names[self._scripts_group])
            for group, name in names.items():
                _c10d._register_process_group(name, group)

    def _new_subgroup(self, ranks: list[int] | None = None, *_: object, **__: object) -> Any:
        if ranks is not None and sorted(ranks) != list(range(self._world.size)):
            raise self._subgroup_error("new_group")
        return self._group

    def _subgroup_error(self, name: str) -> Error:
        shards, ranks = self._world.size, self._job.world_size
        return Error(
            f"the step calls {name} for a subgroup, in {caller(sys._getframe())}, but a subgroup is"
            f" made of processes, and there are {count(shards, 'shard')} on {count(ranks, 'rank')}"
            f"\nhint: use the default group; or call init_process_group, on {shards} ranks"
        )

    def _routed(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        """Stands for a method of the script's own groups."""
        runner = threading.get_ident()
        is_compared = name in COLLECTIVES and len(self._ranks_of_script) == self._job.world_size

        def call(group: Any, *args: Any, **kwargs: Any) -> Any:
            if group is self._group or getattr(own_call, "is_running", False):
                return method(group, *args, **kwargs)
            is_default = group is self._scripts_group
            if Now.step and InStep.world is self._world:
                if is_default and name in COLLECTIVES:
                    return COLLECTIVES[name](group, *args, **kwargs)
                if dist.group.WORLD is self._group:
                    if not is_default:
                        raise self._subgroup_error(name)
                    return getattr(self._group, name)(*args, **kwargs)
            elif is_default and is_compared and threading.get_ident() == runner:
                # A rank that skips it goes on to one of the engine's, and the two are compared.
                self._job.meet(f"torch.distributed's {name}, outside a step")
            return method(group, *args, **kwargs)

        return never_compiled(call)

    def _on_asking(self, default: Callable[[type], object], owner: type) -> object:
        """`is_initialized()` reads the default group, however it was imported."""
        asker = sys._getframe(1)
        if Now.step and not self._has_warned and asker.f_code.co_name == "is_initialized":
            user = asker.f_back
            if user and not is_library(user) and user.f_code.co_name not in HARMLESS_ASKERS:
                self._has_warned = True
                warn(
                    f"{caller(user)} asks whether torch.distributed is initialised. It is not, so"
                    f" each of the {self._world.size} shards computes as if it were alone\n"
                    "hint: pass cross_shard=True, to compute what DDP would"
                )
        return default(owner)
