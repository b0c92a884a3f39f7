"""How a runner's loop goes on when ranks are lost, let in or let out.

`crates/core/src/run/control/elastic.rs` has the scheme, and `crates/isotrain/src/runner/elastic.rs`
is the same in Rust.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import TypeVar

from .. import _native
from .._base.context import keeping_generators
from .._distributed.averaging import in_one_piece
from .._distributed.group import all_gather_json, of_rank_0
from .._parallel.mirror import Mirror
from .._parallel.replica import Replica
from .._state.cells import checksum, is_plain_tensor
from .checkpoints import Checkpoints
from .ema import Averaging
from .hook_mirror import HookMirror
from .hooks import LoopHook

T = TypeVar("T")


class Elastic:
    def __init__(
        self,
        control: _native.RunControl,
        replica: Replica,
        checkpoints: Checkpoints | None,
        hooks: list[LoopHook],
        is_newcomer: bool,
    ) -> None:
        """Every rank must make it, and then call `begin`."""
        self._control, self._replica, self._checkpoints = control, replica, checkpoints
        self._job, self._is_newcomer = replica.group.job, is_newcomer
        self._hooks = hooks
        self._has_average = any(isinstance(hook, Averaging) for hook in hooks)
        self._hook_mirror = HookMirror(hooks, self._job)
        self._mirror = replica.mirror = Mirror(replica.turns, self._job, replica.device.torch)
        # What is left to do of a change of the ranks, which a further loss may cut short.
        self._has_new_master = False
        self._is_dealt = True
        self._obstacle: str | None = None

    def begin(self) -> None:
        if self._is_newcomer:
            self._is_dealt = False
            self._finish_change(self._control.meet_after_pause)
        else:
            self._mirror_shards()
            self._hook_mirror.exchange()

    def _mirror_shards(self) -> None:
        self._replica.turns.between_passes()
        self._mirror.after_pass(at_any_cost=True)

    def surviving(self, work: Callable[[], T]) -> T:
        """Repeats `work` on the other ranks for as long as it fails because one is lost."""
        while True:
            try:
                result = work()
            except Exception:
                if not self._control.can_recover():
                    raise
            else:
                self._hook_mirror.unconfirmed = None
                return result
            self._finish_change(self._regroup_after_loss)

    def after_hooks(self, point: str) -> None:
        if self._hook_mirror.note_call(point):
            self.surviving(self._hook_mirror.exchange)

    def pause_for_other_ranks(self) -> None:
        """Between two steps, lets newcomers in or surplus ranks out."""
        control, checkpoints = self._control, self._checkpoints

        def prepare() -> None:
            self._mirror_shards()
            if checkpoints and self._mirror.unmovable:
                checkpoints.save(control)
            elif checkpoints:
                checkpoints.hand_over(control)

        def change() -> None:
            control.send_run(self._regroup())
            control.meet_after_pause()

        with self._keeping_generators():
            self.surviving(prepare)
        if self._mirror.unmovable:
            self._job.start_again(self._mirror.unmovable)
        self._finish_change(change)

    @contextmanager
    def _keeping_generators(self) -> Iterator[None]:
        device = self._replica.device
        state = device.generator_state()
        with keeping_generators():
            yield
        device.set_generator_state(state)

    def _regroup(self) -> bool:
        """Returns whether newcomers have come."""
        self._is_dealt = False
        has_newcomers, has_new_master = self._control.regroup(self._replica.control)
        self._has_new_master |= has_new_master
        return has_newcomers

    def _regroup_after_loss(self) -> None:
        if self._is_dealt:
            self._obstacle = self._replica.settle()
        self._regroup()

    def _finish_change(self, begin: Callable[[], None]) -> None:
        """The hooks that follow draw what they would in an unbroken run."""
        with self._keeping_generators():
            while True:
                try:
                    begin()
                    self._deal()
                    for hook in self._hooks:
                        hook.after_ranks_changed()
                    return
                except Exception:
                    if not self._control.can_recover():
                        raise
                begin = self._regroup_after_loss

    def _deal(self) -> None:
        job = self._job
        if self._has_new_master and not self._is_newcomer:
            self._obstacle = self._obstacle or self._lost_copy() or self._hook_mirror.take_over()
            self._has_new_master = False
        ranks = all_gather_json(job, [self._is_newcomer, self._obstacle])
        lacks_state = "only processes that had just joined are left" if ranks[0][0] else None
        if obstacle := next(filter(None, [lacks_state, *(own for _, own in ranks)]), None):
            job.start_again(obstacle)
        self._replica.group.reconnect(self._replica.device.torch)
        if any(is_newcomer for is_newcomer, _ in ranks):
            self._serve_newcomers()
        self._control.compare_machines(self._replica.control)
        self._replica.deal()
        self._is_newcomer, self._is_dealt, self._has_new_master = False, True, False

    def _lost_copy(self) -> str | None:
        """Each rank has copied the buffers of its first shard, and only shard 0's count."""
        has_best = self._checkpoints and self._checkpoints.model.weights.holds_best
        turns = self._replica.turns
        if (self._has_average or has_best) and (name := turns.buffer_of_each_shard()):
            copy = "the moving average of" if self._has_average else "the best validation's"
            return f"{copy} shard 0's own `{name}` is gone with rank 0"
        return None

    def _serve_newcomers(self) -> None:
        """Gives them what no checkpoint has, such as the base model that rank 0 has loaded."""
        job, replica = self._job, self._replica
        module, check = replica.steps.variables.module, replica.turns.buffer_check
        named = chain(module.named_parameters(), module.named_buffers())
        tensors = {name: own for name, own in named if is_plain_tensor(own)}
        own = {name: [list(tensor.shape), checksum(tensor)] for name, tensor in tensors.items()}
        first, *others = all_gather_json(job, own)
        for name, (shape, digest) in first.items():
            theirs = [other.get(name, [None, None]) for other in others]
            if all(own[0] == shape for own in theirs) and any(own[1] != digest for own in theirs):
                in_one_piece([tensors[name]], replica.group.broadcast)
        check.passes = Counter(of_rank_0(job, check.passes))
        self._mirror.copy_from_rank_0()
        self._hook_mirror.copy_from_rank_0(self._is_newcomer)
        if self._checkpoints:
            self._checkpoints.model.weights.copy_from_rank_0()
