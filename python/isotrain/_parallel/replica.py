"""One rank's copy of the model: runs a training phase or a validation batch on its shards."""

import dataclasses
import json
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import _native
from .._base.context import StepInfo
from .._base.errors import Error, logger
from .._data.batches import ShardBatch
from .._data.source import Place
from .._device.device import Device, PendingValues
from .._device.kernels import prepare_kernels
from .._distributed.group import Group, divide
from .._distributed.link import has_torch_group
from .._native import Summary
from .buffers import Buffers
from .flat import Flat, Layout, Span, broadcast_variables
from .gradients import Gradient, GradientTree
from .overlap import BucketQueue
from .settings import AUTOCAST_DTYPES, Phase, StepSettings
from .steps import StepResult, Steps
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
    summary: Summary
    """Complete only on the CPU. Values on a device count as zero in it."""
    norm: PendingValues


class Replica:
    def __init__(self, steps: Steps, group: Group, settings: StepSettings) -> None:
        """Checks that the ranks' models and settings agree, and gives them rank 0's weights."""
        self.steps, self.group, self.settings = steps, group, settings
        self.place = Place(settings.shards, group.job.rank, group.job.world_size)
        self.control = _native.StepControl(group.job, json.dumps(dataclasses.asdict(settings)))
        self._sum_plan = self.control.sum_plan()
        torch.set_num_threads(settings.threads)

        parameters, buffers = steps.variables.sort()
        names = [variable.names[0] for variable in parameters]
        self.control.compare_models(describe(parameters, buffers), names)
        self.buffer_names = [name for variable in buffers for name in variable.names]
        self.device = Device(steps.variables.device)
        self._prepare_device()
        cap = self.control.bucket_cap_bytes
        self.parameters = Layout(parameters, cap, self.device.torch)
        self._buffers = Buffers(Layout(buffers, cap, self.device.torch))
        broadcast_variables(self.parameters, group)
        broadcast_variables(self._buffers.layout, group)

        self.gradient: Gradient | None = None
        """That of the last phase. Each parameter's `grad` is a view of it."""
        self.hold: Tensor | None = None
        """On the device: true once a gradient that the CPU has not yet seen was not finite."""
        self._spare: list[Flat] = []
        is_sent_slowly = group.job.uses_network if self.device.is_cpu else self.place.ranks > 1
        self._may_overlap = is_sent_slowly or (
            not self.device.is_cpu and group.is_connected(self.device.torch)
        )
        self.go_to(0)

    def _prepare_device(self) -> None:
        device, settings = self.device, self.settings
        if settings.precision == "fp16" and device.is_cpu and torch.__version__ < "2.2":
            raise ValueError("precision='fp16' on the CPU needs torch 2.2 or later: use 'bf16'")
        device.make_current()
        self.control.compare_devices(device.type, device.model())
        warnings = prepare_kernels(device, settings.deterministic)
        if why := self.group.connect(device.torch):
            warnings.append(f"gradients travel through the host's memory, which is slower: {why}")
        for warning in warnings if self.place.rank == 0 else []:
            logger.warning("%s", warning)

    def go_to(self, step: int, phases: int = 0) -> None:
        """Continues after so many steps, with the random draws of a run that got there."""
        self.control.go_to(step, phases)
        self.device.seed(self.control.seed_between())

    @property
    def crosses_shards(self) -> bool:
        """True if a step may call collectives. Shards without samples must then run too."""
        if self.settings.cross_shard or self.steps.updates_itself:
            return True
        return self.place.shards == self.place.ranks and has_torch_group()

    @property
    def can_run_ahead(self) -> bool:
        """True if the CPU can queue the next step without reading this step's loss."""
        return (
            self.device.has_streams
            and self.control.always_stops_on_non_finite
            and not self.steps.updates_itself
        )

    def autocast(self) -> AbstractContextManager[object]:
        dtype = AUTOCAST_DTYPES[self.settings.precision]
        return torch.autocast(self.device.type, dtype) if dtype else nullcontext()

    def train(self, phase: Phase, batches: list[ShardBatch]) -> Summary:
        """Leaves a phase's gradient in the parameters, unless it is not finite."""
        with self._training(phase):
            pending, _ = self._sum_gradients(phase, batches)
            summary, is_finite = self._read(pending)
            if is_finite:
                self.control.accept_phase()
            else:
                self._clear_gradient()
                if not self.control.skip_overflow(summary):
                    self._reject(pending, summary)
            self._end_phase(is_finite, None)
        return summary

    def train_ahead(self, phase: Phase, batches: list[ShardBatch]) -> PendingPhase:
        """Like `train`, without waiting for the device. It sets `hold`, and `check` must follow."""
        with self._training(phase):
            pending, norm = self._sum_gradients(phase, batches)
            is_bad = ~torch.as_tensor(norm).isfinite()
            self.hold = is_bad if self.hold is None else self.hold | is_bad
            self._end_phase(True, self.hold)
        return pending

    def check(self, pending: PendingPhase) -> Summary:
        """Waits for a phase that ran ahead, and fails if its numbers are not finite."""
        summary, is_finite = self._read(pending)
        if not is_finite:
            self.go_to(*pending.position)
            with self._training(pending.phase):
                self._reject(pending, summary)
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
        control, parameters = self.control, self.parameters.tensors
        tree = GradientTree(self.parameters, self._spare)
        buckets = self._overlap_buckets()

        # Run this rank's shards, and add their gradients as far as the tree allows.
        values: list[ShardValues | None] = []
        has_late_gradient = False
        for (_, pushes, folds), batch in zip(self._sum_plan, self._line_up(batches), strict=True):
            tree.begin_shard(pushes, folds)
            if buckets and len(values) + 1 == len(self._sum_plan):
                queue = BucketQueue(tree, buckets, self.device, self._sum_over_ranks)
                with queue.during_backward(self.steps, parameters, self.group.job):
                    values.append(self._train_shard(phase, batch) if batch else None)
                has_late_gradient = queue.has_late_gradient
            else:
                values.append(self._train_shard(phase, batch) if batch else None)
                tree.add(range(len(parameters)))
            # Letting autograd accumulate would add in another order.
            for parameter in parameters:
                parameter.grad = None

        # Exchange the losses and counts, and which parameters got a gradient.
        name = control.name_phase(phase.name)
        summary, divisor, used, has_late_gradient = control.total(
            name, reports(values, waits=False), tree.used(), has_late_gradient
        )
        if has_late_gradient:
            # A step can be repeated, since it depends on nothing that it changes.
            self._may_overlap = False
            return self._sum_gradients(phase, batches)

        # Finish the tree with the other ranks, and divide by the total count.
        if not buckets:
            tree.sum_over_ranks(used, self._sum_over_ranks, divisor)
        gradient = self.gradient = tree.result(used)
        for span in gradient.spans() if buckets else []:
            divide(span, divisor)
        for slot, parameter in enumerate(parameters):
            if used[slot]:
                parameter.grad = gradient.values.slot(slot)
        norm = gradient.norm()
        read_later = PendingValues([norm], self.device)
        pending = PendingPhase(phase, batches, control.position, name, values, summary, read_later)
        return pending, norm

    def _train_shard(self, phase: Phase, batch: ShardBatch) -> ShardValues:
        with torch.enable_grad():
            result = self._forward(batch, phase.name, trains=True)
            values = ShardValues(result, len(batch.indices), self.device)
            # Each shard's mean loss is multiplied by its sample count. The total is divided later.
            loss, scale = result.loss, result.count * self.control.loss_scale
            if scale != 1:
                self._refuse_own_backward_pass()
            if loss is not None and loss.requires_grad and (scale or self.steps.crosses_shards):
                self.steps.backward(loss if scale == 1 else loss * scale)
        # Only now, since the backward pass may need a buffer's old values.
        self.steps.variables.take_back_buffers()
        self._buffers.end_shard(keeps=batch.shard == self._sum_plan[0][0])
        return values

    def _refuse_own_backward_pass(self) -> None:
        """What it left in `grad` would be added without the shard's weight."""
        for name, parameter in zip(self.parameters.names, self.parameters.tensors, strict=True):
            if parameter.grad is not None and parameter.grad.to_dense().any():
                raise Error(
                    f"the step has left a gradient in `{name}`, but the engine runs the backward"
                    " pass\nhint: return the whole loss, and call no backward(). For a gradient"
                    " that the step itself needs, use torch.autograd.grad, or zero_grad() after it"
                )

    def _forward(self, batch: ShardBatch, phase: str, trains: bool) -> StepResult:
        # Another library's collectives may not take an empty batch, so those keep the placeholder.
        if not batch.indices and self.settings.cross_shard:
            batch = batch.emptied(self.settings.dim)
        data, samples = batch.on_device(self.device), len(batch.indices)
        self.device.seed(self.control.shard_seed(batch.shard, trains))
        info = StepInfo(step=self.control.step, phase=phase, shard=batch.shard, samples=samples)
        with self.autocast():
            return self.steps.run(data, trains, info)

    def _sum_over_ranks(self, partials: list[Tensor], divisor: float) -> None:
        if self.settings.reduce == "tree":
            self.group.sum_shards(self.place.shards, partials, divisor)
        else:
            self.group.sum_natively(partials[0], divisor)

    def _overlap_buckets(self) -> list[tuple[Span, list[int]]]:
        """Empty unless the sum is to overlap the last backward pass, which changes no bit."""
        # A step that calls collectives needs the group for itself.
        if not self._may_overlap or self.steps.crosses_shards:
            return []
        is_connected = self.group.is_connected(self.device.torch)
        peers = self.place.ranks if is_connected else self.group.job.hosts
        trained = [parameter.requires_grad for parameter in self.parameters.tensors]
        buckets = self.parameters.native.overlap_buckets(peers, trained)
        return buckets if len(buckets) > 1 else []

    def _line_up(self, batches: list[ShardBatch]) -> list[ShardBatch | None]:
        """One entry for each of this rank's shards."""
        self.steps.crosses_shards = self.crosses_shards
        by_shard = {
            batch.shard: batch for batch in batches if batch.indices or self.steps.crosses_shards
        }
        lined_up = [by_shard.pop(shard, None) for shard, _, _ in self._sum_plan]
        if by_shard:
            raise Error(
                f"rank {self.place.rank} got a batch for shard {min(by_shard)}, which it does not"
                " run\nhint: take the batches from this model's own `batches`"
            )
        return lined_up

    @contextmanager
    def _training(self, phase: Phase) -> Iterator[None]:
        """Begins a phase. Within it, only the phase's own parameters need a gradient."""
        self._clear_gradient()
        self.steps.crosses_shards = self.crosses_shards
        self._take_back_variables()
        self._buffers.begin_phase()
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

    def _take_back_variables(self) -> None:
        """A hook may have assigned to a buffer, or to a tensor's `data`."""
        self.steps.variables.take_back_buffers()
        self.parameters.copy_assigned_data()
        self._buffers.layout.copy_assigned_data()

    def _end_phase(self, is_finite: bool, hold: Tensor | None) -> None:
        if self.steps.is_ranks_only_shard:
            # Then so may the step.
            self.parameters.copy_assigned_data()
        group = self.group if self.settings.broadcast_buffers else None
        self._buffers.end_phase(is_finite, hold, group)
        self.control.end_phase()
        self.device.seed(self.control.seed_between())

    def _clear_gradient(self) -> None:
        for parameter in self.parameters.tensors:
            parameter.grad = None
        if self.gradient:
            self._spare.append(self.gradient.values)
            self.gradient = None

    def _read(self, pending: PendingPhase) -> tuple[Summary, bool]:
        """A phase's values, and whether its loss and its gradient are finite."""
        summary = pending.summary
        if self.device.has_streams:
            summary = self.control.total(pending.name, reports(pending.values, waits=True))[0]
        return summary, math.isfinite(summary.loss) and math.isfinite(pending.norm.read()[0])

    def _reject(self, pending: PendingPhase, summary: Summary) -> None:
        """Runs the phase again to find the shard at fault, so that finite steps need not look."""
        faults = []
        for batch, values in zip(self._line_up(pending.batches), pending.values, strict=True):
            if batch and values:
                self._train_shard(pending.phase, batch)
                bad = (
                    name
                    for name, tensor in zip(
                        self.parameters.names, self.parameters.tensors, strict=True
                    )
                    if tensor.grad is not None and not tensor.grad.to_dense().isfinite().all()
                )
                faults.append((batch.shard, batch.indices, values.loss(), next(bad, None)))
                self._clear_gradient()
        self.control.reject_phase(pending.phase.name, summary, faults)

    def validate(
        self, batches: list[ShardBatch], outputs: list[dict[str, Tensor]] | None = None
    ) -> Summary:
        """If all ranks pass `outputs`, rank 0's gets those of every shard's step, in order."""
        self._take_back_variables()
        self.share_buffers()
        self._buffers.begin_phase()
        values: list[ShardValues | None] = []
        own_outputs = []
        for batch in self._line_up(batches):
            if batch is None:
                values.append(None)
                continue
            with torch.no_grad():
                result = self._forward(batch, "val", trains=False)
            values.append(ShardValues(result, len(batch.indices), self.device))
            if outputs is not None:
                # Encoded at once, since an output may be a view of a buffer, or of reused memory.
                own_outputs.append(_native.encode_tensors(result.outputs))
            self.steps.variables.take_back_buffers()
            self._buffers.end_shard(keeps=False)
        if outputs is not None:
            outputs.extend(map(_native.decode_tensors, self.group.job.gather_parts(own_outputs)))
        name = self.control.end_validation_batch()
        self.device.seed(self.control.seed_between())
        return self.control.total(name, reports(values, waits=True))[0]

    def share_buffers(self) -> None:
        """Gives every rank rank 0's buffers, if training does not."""
        if not self.settings.broadcast_buffers:
            broadcast_variables(self._buffers.layout, self.group)

    def check_ranks_are_equal(self) -> None:
        if self.place.ranks > 1:
            checksums = (f"{_native.checksum(tensor):016x}" for tensor in self.parameters.tensors)
            self.group.job.same_weights(dict(zip(self.parameters.names, checksums, strict=True)))

    def save(self, path: str) -> None:
        """Has rank 0 write the weights, and returns once the file is whole."""
        self.check_ranks_are_equal()
        if self.place.rank == 0:
            _native.save_tensors(path, self.steps.variables.tensors)
        self.group.job.barrier()
