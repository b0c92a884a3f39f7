"""One rank's copy of the model: runs a training phase or a validation batch on its shards."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from .. import _native
from .._base import packing
from .._base.context import Now, StepInfo, follow_torch, seed_for
from .._base.errors import Error, logger
from .._base.step_hooks import restore_step_hooks
from .._base.storable import storable
from .._data.batches import ShardBatch
from .._data.hashing import PendingDigest
from .._data.source import Place
from .._device.device import Device, PendingValues
from .._device.kernels import prepare_kernels
from .._distributed.group import Group, all_gather_json, divide, gather_parts
from .._distributed.job import patiently
from .._native import Summary
from .._state.shards import Snapshot
from .arrivals import LetGoTooSoon, is_worth_adding_early
from .flat import Flat, Layout, Span, broadcast_variables
from .gradients import Gradient, GradientTree
from .mirror import Mirror
from .outputs import Outputs
from .overlap import BucketQueue
from .passes import Passes
from .recompute import Recomputing
from .settings import Phase, StepSettings
from .sparse import SparseRows
from .steps import Steps
from .turns import Turns
from .unused import UnusedParameters
from .values import ShardValues, reports
from .variables import describe


@dataclass(frozen=True)
class PendingPhase:
    """A phase whose loss and gradient norm have not been read yet."""

    phase: Phase
    batches: list[ShardBatch]
    position: tuple[int, int]
    """The finished steps and phases before it."""
    name: str
    values: list[ShardValues | None]
    totals: _native.Totals
    """Complete only on the CPU. Values on a device count as zero in it."""
    norm: PendingValues
    digest: Callable[[], int] | None
    """Reads this rank's share of the gradient's digest."""


class Replica:
    def __init__(
        self, steps: Steps, group: Group, settings: StepSettings, always_broadcast: list[Tensor]
    ) -> None:
        """Checks that the ranks' models and settings agree, and gives them rank 0's weights.

        The buffers in `always_broadcast` follow shard 0's even without `broadcast_buffers`.
        """
        self.steps, self.group, self.settings = steps, group, settings
        self.place = Place(settings.shards, group.job.rank, group.job.world_size)
        self.control = _native.StepControl(group.job, json.dumps(dataclasses.asdict(settings)))
        self._sum_plan = self.control.sum_plan()
        torch.set_num_threads(settings.threads)

        parameters, buffers = steps.variables.sort()
        names = [variable.names[0] for variable in parameters]
        self.control.compare_models(
            describe(parameters, buffers) | steps.variables.describe_sparse(), names
        )
        self.device = Device(steps.variables.device)
        self._prepare_device()
        cap, device = self.control.bucket_cap_bytes, self.device.torch
        self.parameters, all_buffers = Layout(parameters, cap, device), Layout(buffers, cap, device)
        broadcast_variables(self.parameters, group)
        broadcast_variables(all_buffers, group)
        chosen = set(map(id, always_broadcast))
        few = [variable for variable in buffers if id(variable.tensor) in chosen]
        shared = all_buffers if settings.broadcast_buffers else Layout(few, cap, device)
        self.turns = Turns(steps.variables, self.parameters, shared, group, settings, self.device)
        self.passes = Passes(
            steps, self.turns, self.parameters, self.control, settings, self.device
        )
        self._recomputing = Recomputing(self.passes, self._clear_gradient)

        self.gradient: Gradient | None = None
        """That of the last phase. Each parameter's `grad` is a view of it."""
        self.hold: Tensor | None = None
        """On the device: true once a gradient that the CPU has not yet seen was not finite."""
        self._spare: list[Flat] = []
        self.sparse = SparseRows(self.parameters.tensors, group.job)
        self.unused = UnusedParameters(self.parameters)
        self._may_overlap, self._may_add_early = self._is_sent_slowly(), True
        self._is_heap_trimmed = False
        self.mirror: Mirror | None = None
        """Given in a run that survives a lost rank."""
        self._unfinished: _native.RestorePoint | None = None
        self.go_to(0)

    def _is_sent_slowly(self) -> bool:
        if self.device.is_cpu:
            return self.group.job.uses_network
        return self.place.ranks > 1 or self.group.is_connected(self.device.torch)

    def _prepare_device(self) -> None:
        device, settings = self.device, self.settings
        if settings.precision == "fp16" and device.is_cpu and torch.__version__ < "2.2":
            raise ValueError("precision='fp16' on the CPU needs torch 2.2 or later: use 'bf16'")
        device.make_current()
        self.control.compare_devices(device.type, device.model(), torch.__version__)
        warnings = prepare_kernels(device, settings.deterministic)
        if why := self.group.connect(device.torch):
            warnings.append(f"gradients travel through the host's memory, which is slower: {why}")
        for warning in warnings if self.place.rank == 0 else []:
            logger.warning("%s", warning)

    @contextmanager
    def _repeatable(self) -> Iterator[None]:
        """Around a phase or a validation batch, which `settle` can undo until it has ended."""
        if self.group.job.is_joining:
            raise Error("the script takes steps before its run, which a new process cannot repeat")
        if not self.mirror:
            yield
            return
        self.turns.has_begun_pass = self.turns.has_kept_changes = False
        self.mirror.before_pass()
        self._unfinished = self.control.restore_point()
        yield
        self.mirror.after_pass()
        self._unfinished = None

    def mirror_shards(self) -> None:
        """After work that may have changed some shards alone. Every rank must call it."""
        if self.mirror:
            self.turns.between_passes()
            self.mirror.after_pass()

    def settle(self) -> str | None:
        """Undoes what a lost rank has cut short. Returns why the run cannot go on from memory."""
        point, self._unfinished, turns = self._unfinished, None, self.turns
        is_in_pass = bool(point) and turns.has_begun_pass
        if point:
            self.control.roll_back(point)
        if is_in_pass and turns.has_kept_changes:
            return "the step has changed a parameter or a buffer's shape"
        if is_in_pass:
            turns.discard_pass()
            self._clear_gradient()
            self._spare.clear()
        return self.mirror.obstacle(is_in_pass) if self.mirror else None

    def deal(self) -> None:
        """Takes the shards that this rank has among the present ranks."""
        job = self.group.job
        self.place = Place(self.settings.shards, job.rank, job.world_size)
        self._sum_plan = self.control.sum_plan()
        self._may_overlap = self._is_sent_slowly()
        self.turns.deal()
        if self.mirror:
            self.mirror.deal()

    def go_to(self, step: int, phases: int = 0) -> None:
        """Continues after so many steps, with the random draws of a run that got there."""
        self.control.go_to(step, phases)
        self.device.seed(self.control.seed_between())

    @property
    def can_run_ahead(self) -> bool:
        """True if the CPU can queue the next step without reading this step's loss."""
        return (
            self.device.has_streams
            and self.control.always_stops_on_non_finite
            and not self.steps.updates_itself
            # After a loss, a step that has been queued could not be taken back.
            and not self.group.job.is_elastic
        )

    def train(self, phase: Phase, batches: list[ShardBatch]) -> Summary:
        """Leaves a phase's gradient in the parameters, unless it is not finite."""
        with self._repeatable(), self._training(phase):
            summary = self.control.skipped_phase() or self._train(phase, batches)
        self._end_phase()
        return summary

    def _train(self, phase: Phase, batches: list[ShardBatch]) -> Summary:
        with self._recomputing.auditing(phase, batches):
            pending, _ = self._sum_gradients(phase, batches)
        totals, is_finite = self._read(pending)
        self.turns.end_pass(pending.totals.changed, keeps_buffers=is_finite)
        summary = self._note(pending, totals, is_finite)
        if is_finite:
            self.control.accept_phase()
        else:
            self._clear_gradient()
            if not self.control.skip_overflow(summary):
                self._recomputing.reject(phase, batches, summary, bool(pending.totals.changed))
        return summary

    @contextmanager
    def adding_to(self, earlier: dict[int, Tensor]) -> Iterator[None]:
        """Around a phase, to whose gradient some parameters' `earlier` ones are then added."""
        if not earlier:
            yield
            return
        # They lie in its memory, which the phase must not use.
        kept, self.gradient, rows = self.gradient, None, self.sparse.rows
        parameters = self.parameters.tensors
        try:
            yield
        except BaseException:
            for slot, gradient in earlier.items():
                parameters[slot].grad = gradient
            raise
        values = self.gradient.values if self.gradient else Flat(self.parameters)
        used = list(self.gradient.used) if self.gradient else [False] * len(parameters)
        for slot, gradient in earlier.items():
            own = values.slot(slot)
            (own.add_ if used[slot] else own.copy_)(gradient.detach().to_dense())
            used[slot], parameters[slot].grad = True, own
            if slot in rows and rows is not self.sparse.rows:
                self.sparse.rows.setdefault(slot, []).extend(rows[slot])
        self.gradient = Gradient(values, used)
        self._spare += [kept.values] if kept else []

    def train_ahead(self, phase: Phase, batches: list[ShardBatch]) -> PendingPhase:
        """Like `train`, without waiting for the device. It sets `hold`, and `check` must follow."""
        with self._training(phase):
            with self._recomputing.auditing(phase, batches):
                pending, norm = self._sum_gradients(phase, batches)
            is_bad = ~torch.as_tensor(norm).isfinite()
            self.hold = is_bad if self.hold is None else self.hold | is_bad
            self.turns.end_pass(pending.totals.changed, keeps_buffers=True, hold=self.hold)
        self._end_phase()
        return pending

    def check(self, pending: PendingPhase) -> Summary:
        """Waits for a phase that ran ahead, and fails if its numbers are not finite."""
        totals, is_finite = self._read(pending)
        summary = self._note(pending, totals, is_finite)
        if not is_finite:
            self.go_to(*pending.position)
            with self._training(pending.phase):
                has_changed = bool(pending.totals.changed)
                self._recomputing.reject(pending.phase, pending.batches, summary, has_changed)
        return summary

    def stop_running_ahead(self) -> None:
        """Lets go of the gradients' memory, in whose padding a bad step may have left NaN."""
        if self.hold is not None:
            self.hold = self.gradient = None
            self._spare.clear()

    def _sum_gradients(
        self, phase: Phase, batches: list[ShardBatch]
    ) -> tuple[PendingPhase, Tensor | float]:
        """The heart of a step. Also returns the gradient's norm."""
        control, turns = self.control, self.turns
        name = control.name_phase(phase.name)
        may_repeat = len(turns.local) > 1 and (self._may_overlap or self._adds_early())
        before = turns.snapshot() if may_repeat and turns.is_first(phase.name) else None

        # Run this rank's shards, and add their gradients as far as the tree allows.
        control.begin_weighing(max((len(batch.indices) for batch in batches), default=0))
        tree = GradientTree(self.parameters, self._spare)
        try:
            values, is_summed, has_late_gradient = self._run_shards(phase, batches, tree)
        except LetGoTooSoon as name_of_parameter:
            self._may_add_early = False
            why = f"the backward pass has come back to the gradient of `{name_of_parameter}`"
            self._undo_pass(why, before)
            tree = GradientTree(self.parameters, self._spare)
            with turns.repeating():
                values, is_summed, has_late_gradient = self._run_shards(phase, batches, tree)
        # Without a snapshot, such a step could not be repeated.
        self._may_add_early &= len(turns.local) == 1 or not turns.states.has_changed_in_step
        self._trim_heap_once()

        # Exchange the losses and counts, and which parameters got a gradient or were changed.
        known, changed = reports(values, waits=False), turns.changed()
        totals = control.total(name, known, tree.used(), changed, has_late_gradient)
        if totals.has_late_gradient:
            self._may_overlap = is_summed = False
            tree = self._add_again(phase, batches, tree.weight, before)
            totals = control.total(name, known, tree.used(), changed)

        # Finish the tree with the other ranks, and divide by the total weight.
        used = totals.used
        if not is_summed:
            tree.sum_over_ranks(used, self._sum_over_ranks, totals.divisor)
        gradient = self.gradient = tree.result(used)
        self.sparse.rows = tree.sparse_rows
        if not self.passes.manual:
            self.unused.note(control.step, used)
        for span in gradient.spans() if is_summed else []:
            divide(span, totals.divisor)
        for slot, parameter in enumerate([] if self.passes.manual else self.parameters.tensors):
            parameter.grad = gradient.values.slot(slot) if used[slot] else None
        norm = gradient.norm()
        later = PendingValues([norm], self.device)
        digest = (
            gradient.digest(self.device, self.group.job) if control.takes_fingerprints else None
        )
        pending = PendingPhase(
            phase, batches, control.position, name, values, totals, later, digest
        )
        return pending, norm

    def _trim_heap_once(self) -> None:
        """The first backward pass frees memory between the buckets that glibc never reuses."""
        if not self._is_heap_trimmed:
            self._is_heap_trimmed = True
            _native.release_freed_memory()

    def _run_shards(
        self, phase: Phase, batches: list[ShardBatch], tree: GradientTree
    ) -> tuple[list[ShardValues | None], bool, bool]:
        """Also says whether the sum overlapped the backward pass, and if a gradient was late."""
        parameters, values, queue = self.parameters.tensors, [], None
        adds_early = self._adds_early()
        with self.passes.training(phase, batches, tree) as run:
            for shard, pushes, folds in self._sum_plan:
                tree.begin_shard(pushes, folds)
                if shard == self.turns.local[-1] and (buckets := self._overlap_buckets()):
                    queue = BucketQueue(tree, buckets, self.device, self._sum_over_ranks)
                    self.turns.switch_to(shard)
                    with queue.during_backward(self.steps, parameters, self.group.job):
                        values.append(run(shard))
                else:
                    with self.passes.adding_gradients(tree, adds_early):
                        values.append(run(shard))
        return values, bool(queue), bool(queue and queue.has_late_gradient)

    def _add_again(
        self, phase: Phase, batches: list[ShardBatch], weight: float, before: Snapshot | None
    ) -> GradientTree:
        """Starts the sum anew, since a part of a gradient came after its bucket had left."""
        tree, turns = GradientTree(self.parameters, self._spare), self.turns
        if len(turns.local) == 1:
            tree.weight = weight
            tree.begin_shard(*self._sum_plan[0][1:])
            tree.add(range(len(self.parameters.tensors)))
            return tree
        self._undo_pass("a part of a gradient came late", before)
        with turns.repeating():
            self._run_shards(phase, batches, tree)
        return tree

    def _undo_pass(self, why: str, before: Snapshot | None) -> None:
        if before is None and self.turns.states.has_changed_in_step:
            raise Error(
                f"{why}, and the step cannot be repeated, since it has changed the model's"
                " attributes\nhint: pass use_reentrant=False to any checkpoint"
            ) from None
        self.turns.discard_pass(before)
        self._clear_gradient()

    def _adds_early(self) -> bool:
        """Audits read a shard's own gradient, and shards that meet take turns within a pass."""
        is_observed = any(observer.needs_whole_gradient for observer in self.passes.observers)
        is_ruled_out = is_observed or self.passes.crosses_shards
        return self._may_add_early and not is_ruled_out and is_worth_adding_early(self.parameters)

    def _sum_over_ranks(self, partials: list[Tensor], divisor: float) -> None:
        if self.settings.reduce == "tree":
            self.group.sum_shards(self.place.shards, partials, divisor)
        else:
            self.group.sum_natively(partials[0], divisor)

    def _overlap_buckets(self) -> list[tuple[Span, list[int]]]:
        """Empty unless the sum is to overlap the last backward pass, which changes no bit."""
        # A step that calls collectives needs the group for itself. Whether it does is known only
        # once a shard has run.
        has_shown = self.place.shards >= 2 * self.place.ranks and not self.turns.has_crossed_shards
        may_call_collectives = self.passes.crosses_shards and not has_shown
        if not self._may_overlap or self.passes.manual or may_call_collectives:
            return []
        is_connected = self.group.is_connected(self.device.torch)
        peers = self.place.ranks if is_connected else self.group.job.hosts
        trained = [parameter.requires_grad for parameter in self.parameters.tensors]
        buckets = self.parameters.native.overlap_buckets(peers, trained)
        return buckets if len(buckets) > 1 else []

    @contextmanager
    def _training(self, phase: Phase) -> Iterator[None]:
        """Begins a phase. Within it, only the phase's own parameters need a gradient."""
        restore_step_hooks()
        self._clear_gradient()
        frozen = []
        if phase.prefixes is not None:
            outside = self.parameters.native.slots_outside(phase.name, phase.prefixes)
            others = [self.parameters.tensors[slot] for slot in outside]
            frozen = [other.requires_grad_(False) for other in others if other.requires_grad]
        try:
            yield
        except RuntimeError:
            # If a variable has changed its form, that is the cause, and says more.
            self.steps.variables.check_unchanged()
            raise
        finally:
            for parameter in frozen:
                parameter.requires_grad_(True)

    def _end_phase(self) -> None:
        # The user's step may have just made the process's first call of `torch.compile`.
        restore_step_hooks()
        self.control.end_phase()
        self.device.seed(self.control.seed_between())

    def _clear_gradient(self) -> None:
        # A step that optimizes for itself may be accumulating.
        for parameter in [] if self.passes.manual else self.parameters.tensors:
            parameter.grad = None
        if self.gradient:
            self._spare.append(self.gradient.values)
            self.gradient = None

    def _read(self, pending: PendingPhase) -> tuple[_native.Totals, bool]:
        """A phase's values, and whether its loss and its gradient are finite."""
        totals = pending.totals
        if self.device.has_streams:
            totals = self.control.total(pending.name, reports(pending.values, waits=True))
        return totals, math.isfinite(totals.summary.loss) and math.isfinite(pending.norm.read()[0])

    def _note(self, pending: PendingPhase, totals: _native.Totals, is_finite: bool) -> Summary:
        """Gives the core what a fingerprint needs of a phase that has ended."""
        digest = pending.digest if is_finite else None
        if digest and (manual := self.passes.manual):
            # The step has used up its gradients, so the weights that it has left stand for them.
            own = list(enumerate(manual.optimized()))[self.place.rank :: self.place.ranks]
            digest = PendingDigest(self.device, own).read
        self.control.note_phase(totals, digest() if digest else 0)
        return totals.summary

    def rehearse(self, phase: Phase | None, batches: list[ShardBatch]) -> None:
        """Runs a training phase, or else a validation batch, and keeps only changed attributes."""
        with ExitStack() as stack:
            if phase:
                stack.enter_context(self._training(phase))
                run = stack.enter_context(self.passes.training(phase, batches, None))
            else:
                run = stack.enter_context(self.passes.validation(batches, None, is_trial=True))
            for shard in self.turns.local:
                run(shard)
        self.turns.discard_pass()
        self._clear_gradient()

    def validate(
        self,
        batches: list[ShardBatch],
        outputs: list[Outputs] | None = None,
        name: str | None = None,
    ) -> Summary:
        """If all ranks pass `outputs`, rank 0's gets those of every shard's step, in order."""
        own_outputs = None if outputs is None else dict[int, bytes]()
        with self._repeatable():
            summary = self._validate(batches, own_outputs, name)
            own = [part for _, part in sorted((own_outputs or {}).items())]
            parts = [] if outputs is None else gather_parts(self.group.job, own)
        if outputs is not None:
            outputs.extend(map(packing.loads, parts))
        self.device.seed(self.control.seed_between())
        return summary

    def _validate(
        self, batches: list[ShardBatch], own_outputs: dict[int, bytes] | None, name: str | None
    ) -> Summary:
        if not self.settings.broadcast_buffers:
            self.turns.share_statistics()
        self.passes.val_set = name
        gradients = [parameter.grad for parameter in self.parameters.tensors]
        with self.passes.validation(batches, own_outputs) as run:
            values = list(map(run, self.turns.local))
        for parameter, gradient in zip(self.parameters.tensors, gradients, strict=True):
            parameter.grad = gradient
        position, changed = self.control.end_validation_batch(), self.turns.changed()
        totals = self.control.total(position, reports(values, waits=True), [], changed)
        self.turns.end_pass(totals.changed, keeps_buffers=False)
        return totals.summary

    def run_on_each_shard(self, name: str, work: Callable[[int], object]) -> None:
        """Between steps, runs code as each process of DDP would: with its state, in its world."""
        turns, tensors = self.turns, self.parameters.tensors
        gradients = [parameter.grad for parameter in tensors]

        def as_a_step(shard: int) -> None:
            self.device.seed(seed_for(name, self.control.shard_seed(shard, training=False)))
            follow_torch(again=True)
            Now.step = StepInfo(step=self.control.step, phase="val", shard=shard, samples=0)
            try:
                work(shard)
            finally:
                Now.step = None

        with turns.one_pass(name, name, as_a_step, crosses_shards=True, empty=set()) as run:
            for shard in turns.local:
                run(shard)
        for parameter, gradient in zip(tensors, gradients, strict=True):
            parameter.grad = gradient
        changed = chain(*all_gather_json(self.group.job, turns.changed()))
        turns.end_pass(sorted(set(changed)), keeps_buffers=True)
        self.mirror_shards()
        self.device.seed(self.control.seed_between())

    def check_ranks_are_equal(self) -> None:
        if self.place.ranks > 1:
            checksums = (f"{_native.checksum(tensor):016x}" for tensor in self.parameters.tensors)
            self.group.job.same_weights(dict(zip(self.parameters.names, checksums, strict=True)))

    def save(self, path: str) -> None:
        """Has rank 0 write the weights, and returns once the file is whole."""
        self.check_ranks_are_equal()
        with patiently(self.group.job, "writing the weights"):
            if self.place.rank == 0:
                _native.save_tensors(path, storable(self.steps.variables.weights()))
        self.group.job.barrier()
