"""Runs this rank's shards in turn, each with the state that a process of DDP would have."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.context import Generators, Now, StepInfo
from .._base.patching import patched
from .._device.device import Device
from .._distributed.averaging import in_one_piece
from .._distributed.group import Group, tensors_of_rank_0
from .._distributed.shard_world import ShardWorld
from .._distributed.torch_world import TorchWorld
from .._state.cells import storage_of
from .._state.reach import is_global_generator
from .._state.shards import ShardStates, Snapshot
from .buffer_check import BufferCheck
from .buffers import Buffers
from .flat import Layout
from .parameter_changes import ParameterChanges
from .settings import StepSettings
from .torch_globals import TorchGlobals
from .variables import Variables, buffer_places

_grad = attrgetter("grad")


class _Paused(NamedTuple):
    """What a shard that waits in a collective has in the process, beside the model's state."""

    step: StepInfo | None
    gradients: list[Tensor | None]
    generators: Generators
    torch_globals: TorchGlobals
    device_generator: Tensor | None


class Turns:
    """A pass is a training phase or a validation batch: `one_pass`, and then `end_pass`."""

    def __init__(
        self,
        variables: Variables,
        parameters: Layout,
        buffers: Layout,
        group: Group,
        settings: StepSettings,
        device: Device,
    ) -> None:
        self._module, self._parameters = variables.module, parameters
        self._group, self._device = group, device
        self.world = ShardWorld(group, settings.shards, device)
        self.torch_world = TorchWorld(self.world, device.type)
        self.local = self.world.local
        self.buffers = Buffers(buffers, buffer_places(self._module))
        is_elastic = group.job.is_elastic
        self.changes = ParameterChanges(parameters, len(self.local) > 1 or is_elastic, group)
        self.states = ShardStates({"": self._module}, len(self.local), self._is_engines, is_elastic)
        self.changes.expect_writes_through(self.states.objects.values())
        self.buffer_check = BufferCheck(self._module, self.buffers, group.job)
        self.buffer_check.is_on = settings.shards > 1 and settings.broadcast_buffers
        self.ranks_may_differ = True
        """False if no code of the user's runs between passes, so that buffers stay equal."""
        self.is_updating = self._repeats = False
        self._seen: set[str] = set()
        self._paused: dict[int, _Paused] = {}
        self.has_begun_pass = self.has_kept_changes = False
        """Since these were last cleared. A pass that has kept changes cannot be discarded."""

    def deal(self) -> None:
        """Between passes, takes the shards that the rank has now. All get the first one's state."""
        self.local = self.world.deal()
        self.states.recount(len(self.local))
        self._seen.clear()

    def _is_engines(self, value: Any) -> bool:
        if isinstance(value, torch.optim.Optimizer):
            return any(self._is_engines(own) for at in value.param_groups for own in at["params"])
        # The engine seeds these for each shard. A model may keep one, as mmdet's samplers do.
        if is_global_generator(value):
            return True
        return isinstance(value, Tensor) and (
            (storage := storage_of(value)) in self._parameters.storages
            or storage in self.buffers.layout.storages
        )

    @property
    def has_crossed_shards(self) -> bool:
        """True if the shards have met in a collective in this pass."""
        return self.world.collectives > 0

    def is_first(self, phase: str) -> bool:
        """True if this process has not run that phase on its present shards yet."""
        return phase not in self._seen

    @contextmanager
    def one_pass(
        self,
        phase: str,
        position: str,
        work: Callable[[int], Any],
        crosses_shards: bool,
        empty: set[int],
        is_trial: bool = False,
    ) -> Iterator[Callable[[int], Any]]:
        """Gives a function that runs a shard's `work`. It must be called for each shard in order.

        The shard's gradients are in the parameters until the next call. The `empty` shards have
        no samples, and run only to join the others' collectives.
        """
        shares_buffers = (
            self.ranks_may_differ and self._group.job.world_size > 1 and not self._repeats
        )
        self._parameters.copy_assigned_data()
        self.buffers.begin_pass(self._group if shares_buffers else None)
        self.states.begin_pass()
        self.changes.begin_pass(self.is_first(phase), is_trial)
        self.has_begun_pass = True
        self.buffer_check.begin_pass(None if is_trial or self._repeats else phase)
        self._running, self._has_ended, self.world.collectives = self.local[0], False, 0
        takes_turns = crosses_shards and not self.world.is_replaying

        def run(shard: int) -> Any:
            if takes_turns:
                result = self.world.run(shard)
            else:
                self.switch_to(shard)
                result = work(shard)
            self._end_shard(result.samples if result else 0)
            return result

        try:
            with ExitStack() as stack:
                if crosses_shards:
                    self._torch_globals = TorchGlobals()
                    stack.enter_context(self.torch_world.of_shards())
                if takes_turns:
                    stack.enter_context(
                        self.world.taking_turns(position, work, self.switch_to, empty)
                    )
                yield run
        except BaseException:
            self._abandon()
            raise
        if not is_trial:
            self._seen.add(phase)
        self.buffer_check.end_pass(self.has_crossed_shards)

    def share_buffers(self) -> None:
        """Does what `repeating` leaves out of a pass's start. Every rank must call it."""
        self.buffers.begin_pass(self._group if self.ranks_may_differ else None)

    def repeating(self) -> AbstractContextManager[None]:
        """Around a pass that only some ranks run again, and in which none may wait for another."""
        return patched(self, {"_repeats": True})

    def switch_to(self, shard: int) -> None:
        if shard == self._running:
            return
        tensors, device = self._parameters.tensors, self._device
        gradients = list(map(_grad, tensors))
        if not self._has_ended:
            self._paused[self._running] = _Paused(
                Now.step, gradients, Generators(), TorchGlobals(), device.generator_state()
            )
            self.buffers.pause(self._running)
            self.changes.leave(self._running, keeps=True, is_done=False)
            self.states.end_turn()
        self._running, self._has_ended = shard, False
        self.states.switch_to(shard - self.local[0])
        self.buffers.enter(shard)
        self.changes.enter(shard)
        paused = self._paused.pop(shard, None)
        Now.step = paused.step if paused else None
        # Letting autograd accumulate over the shards would add in another order.
        own = paused.gradients if paused else [None] * len(tensors)
        for tensor, old, new in zip(tensors, gradients, own, strict=True):
            if new is not old:
                tensor.grad = new
        if not paused and self._paused:
            self._torch_globals.restore_for_a_new_shard()
        if paused:
            paused.generators.restore()
            paused.torch_globals.restore()
            device.set_generator_state(paused.device_generator)

    def _end_shard(self, samples: int) -> None:
        """Only after the backward pass, which may need a buffer's old values."""
        is_first, is_inspected = (
            self._running == self.local[0],
            self.buffer_check.is_due and samples > 0,
        )
        values = self.buffers.end_shard(is_first, is_inspected)
        if is_inspected:
            self.buffer_check.note(values, samples)
        self.changes.leave(self._running, keeps=is_first, is_done=True)
        self.states.end_turn()
        self._has_ended = True

    def _abandon(self) -> None:
        """After an exception, leaves the model fit for a script that catches it and goes on."""
        Now.step = None
        self._paused.clear()
        try:
            if not self._has_ended:
                self._end_shard(samples=0)
        except RuntimeError:
            # The exception that is on its way says more.
            self.states.end_turn()
        self.discard_pass()

    def end_pass(self, changed: list[int], keeps_buffers: bool, hold: Tensor | None = None) -> None:
        """`changed` is what any rank has `changed`. See `Buffers.end_pass` too."""
        self.has_kept_changes |= bool(changed)
        has_reshaped = len(self._parameters.tensors) in changed[-1:]
        changed, reshaped = changed[: len(changed) - has_reshaped], self.buffers.reshaped
        self.states.end_pass()
        self.changes.end_pass(self.local[0])
        if changed:
            self.changes.share(changed, self._group)
        is_shared = keeps_buffers and self._group.job.world_size > 1
        self._end_buffers_pass(keeps_buffers, hold, self._group if is_shared else None)
        if has_reshaped and keeps_buffers:
            named = {str(slot): tensor for slot, tensor in reshaped.items()}
            shared = tensors_of_rank_0(self._group.job, named)
            self.buffers.reshape({int(slot): tensor for slot, tensor in shared.items()})

    def changed(self) -> list[int]:
        """The parameters that this rank's shards changed. One more stands for buffers' shapes."""
        reshapes = [len(self._parameters.tensors)] if self.buffers.reshaped else []
        return sorted(self.changes.changed) + reshapes

    def _end_buffers_pass(self, keeps: bool, hold: Tensor | None, group: Group | None) -> None:
        if replaced := self.buffers.end_pass(keeps, hold, group):
            self.states.replace_buffers({id(old): new for old, new in replaced})

    def between_passes(self) -> None:
        """Takes in what hooks have changed."""
        self._parameters.copy_assigned_data()
        self.buffers.begin_pass(None)
        self.states.begin_pass()
        self.states.end_pass()

    def snapshot(self) -> Snapshot:
        """The shards' attributes, between passes."""
        self.between_passes()
        return self.states.snapshot()

    def discard_pass(self, attributes: Snapshot | None = None) -> None:
        """Ends a pass, and leaves the parameters and the broadcast buffers as it found them."""
        self.states.end_pass()
        self.changes.end_pass(None)
        if attributes:
            self.states.restore(attributes)
        self._end_buffers_pass(False, None, None)

    def update_for_all(self, update: Callable[[], object]) -> object:
        """In a step, the first shard runs an optimizer for all, while the others wait."""
        self._begin_update()
        try:
            return update()
        finally:
            self._end_update()

    @contextmanager
    def outside_update(self) -> Iterator[None]:
        """Around an optimizer's closure, which every shard runs for itself."""
        self._end_update()
        try:
            yield
        finally:
            self._begin_update()

    def _begin_update(self) -> None:
        self.is_updating = True
        self.states.end_turn()
        self.changes.begin_update()

    def _end_update(self) -> None:
        self.is_updating = False
        self.changes.end_update()
        self.states.share_changes(by_step=True)

    def buffer_of_each_shard(self) -> str | None:
        """The name of a saved buffer that may differ between the shards."""
        layers = (own for own in self._module.modules() if isinstance(own, torch.nn.SyncBatchNorm))
        alike = {id(buffer) for layer in layers for buffer in layer.buffers()}
        alike |= set(map(id, self.buffers.layout.tensors))
        places = (at for at in buffer_places(self._module) if at.is_persistent)
        return next(
            (at.name for at in places if (own := at.get()) is not None and id(own) not in alike),
            None,
        )

    def share_statistics(self) -> None:
        """Gives every shard shard 0's running statistics, which training does not read."""
        places = buffer_places(self._module)
        tensors = [own for at in places if at.is_statistic and (own := at.get()) is not None]
        in_one_piece(tensors, self._group.broadcast)
        self.states.make_alike(tensors)
