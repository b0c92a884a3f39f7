"""A model's weights in a run's checkpoints: frozen ones once for the run, and tied ones once."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import _native
from .._base.errors import Error
from .._base.storable import is_storable, overwrite, restored, storable
from .._distributed.group import all_gather_json, of_rank_0, tensors_of_rank_0
from .._distributed.job import patiently, warn
from .._parallel.variables import Variables
from .._state.cells import place_of, set_data

# For less than this, each checkpoint had better be whole.
LEAST_FROZEN_BYTES = 1 << 20
UNDO = "hint: undo the change to the model, or choose another folder"


# Each frozen weight's file and checksum.
Places = dict[str, tuple[str, str]]
Split = tuple[dict[str, Tensor], Places, dict[str, str]]


def _as_places(listed: dict[str, list[str]]) -> Places:
    return {name: (file, checksum) for name, (file, checksum) in listed.items()}


def _checksum(tensor: Tensor) -> str:
    return f"{_native.checksum(tensor):016x}"


def _untied(weights: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Each tensor under its first name, and for each further name that one."""
    first: dict[object, str] = {}
    tied = {}
    for name, tensor in weights.items():
        if tensor.layout == torch.strided and tensor.numel() and tensor.data_ptr():
            place = place_of(tensor), tensor.device, tensor.is_conj()
            if first.setdefault(place, name) != name:
                tied[name] = first[place]
    return {name: own for name, own in weights.items() if name not in tied}, tied


class _Scored(NamedTuple):
    """The weights of the best validation."""

    tensors: dict[str, Tensor]
    frozen: dict[str, tuple[str, str]]


class StoredWeights:
    def __init__(self, variables: Variables, job: _native.Job, work_dir: str) -> None:
        """Fails if a checkpoint could not hold the weights."""
        self._variables, self._job, self._work_dir = variables, job, work_dir
        weights = variables.weights()
        storable(weights)
        self._frozen: dict[str, tuple[str, str]] = {}
        self._may_write = job.keeps_masters_state
        """Any rank of an elastic job may become rank 0."""
        self._checksums = self._checksums_of(_untied(weights)[0]) if self._may_write else {}
        self._step: int | None = None
        self._scored: _Scored | None = None
        self._is_scored_saved = False
        self._saved: dict[str, Tensor] = {}
        self._saved_tied: dict[str, str] = {}
        self.non_finite = _non_finite(weights) if self._may_write else []
        """The weights that are so as the script builds them, such as a mask."""

    @staticmethod
    def _checksums_of(weights: dict[str, Tensor]) -> dict[str, str]:
        constants = (name for name, own in weights.items() if not own.requires_grad)
        return {name: _checksum(weights[name]) for name in constants if is_storable(weights[name])}

    def _freeze(self, weights: dict[str, Tensor], now: dict[str, str], step: int) -> Places:
        """Writes what has not changed since a look at an earlier step, and forgets what has."""
        before = self._checksums if step != self._step else {}
        frozen = {name: at for name, at in self._frozen.items() if now.get(name) == at[1]}
        new = {
            name: weights[name]
            for name in now
            if now[name] == before.get(name) and name not in frozen
        }
        if sum(tensor.nbytes for tensor in new.values()) >= LEAST_FROZEN_BYTES:
            frozen |= _native.store_frozen(self._work_dir, new)
        return frozen

    def split(self, step: int) -> Split:
        """A checkpoint's own weights, the frozen and the tied ones. The writer must be idle."""
        job = self._job
        with patiently(job, "writing the frozen weights"):
            weights, _ = _untied(self._variables.weights() if self._may_write else {})
            now = self._checksums_of(weights)
            frozen = self._freeze(weights, now, step) if job.rank == 0 else {}
        if job.is_elastic:
            frozen = _as_places(of_rank_0(job, frozen))
        self._frozen, self._checksums, self._step = frozen, now, step
        return self.as_last_split()

    def as_last_split(self) -> Split:
        """The same without writing. A newcomer gets a frozen weight that differs in another way."""
        weights, tied = _untied(self._variables.weights() if self._may_write else {})
        own = {name: tensor for name, tensor in weights.items() if name not in self._frozen}
        return storable(own), self._frozen, tied

    def copy_from_rank_0(self) -> None:
        """For newcomers. Every rank must call it."""
        own = [self._frozen, self._checksums, self._step]
        frozen, self._checksums, self._step = of_rank_0(self._job, own)
        self._frozen = _as_places(frozen)

    def keep_as_best(self, step: int) -> None:
        """Copies the weights, since the script may change them before they are saved."""
        own, frozen, _ = self.split(step)
        copies = {name: tensor.detach().to("cpu", copy=True) for name, tensor in own.items()}
        self._scored, self._is_scored_saved = _Scored(copies, dict(frozen)), False

    @property
    def holds_best(self) -> bool:
        return self._scored is not None

    def forget_best(self) -> None:
        """When training goes on. Until then, the best step may be saved again."""
        if self._is_scored_saved:
            self._scored = None

    def put_best(self, checkpoint: _native.Checkpoint) -> None:
        """After `split`, adds those weights of the best validation that the checkpoint lacks."""
        if not self._scored or not checkpoint.holds_best():
            return
        self._is_scored_saved = True
        if self._job.rank != 0:
            return
        tensors, frozen = self._scored
        thawed = {name: at for name, at in frozen.items() if self._frozen.get(name) != at}
        files = _native.FrozenFiles(self._work_dir, thawed)
        tensors |= {name: files.read(name) for name in thawed}
        self._scored = _Scored(tensors, {name: frozen[name] for name in frozen.keys() - thawed})
        now = storable(self._variables.weights())
        changed = {
            name: own
            for name, own in tensors.items()
            if name not in now
            or own.shape != now[name].shape
            or _checksum(own) != _checksum(now[name])
        }
        if changed:
            checkpoint.put_tensors(_native.SCORED, changed)

    def read(self, checkpoint: _native.Checkpoint) -> None:
        """`load` follows, once or more."""
        self._saved, self._frozen, self._saved_tied = checkpoint.take_weights()
        self._saved_frozen = dict(self._frozen)
        scored = checkpoint.take_tensors(_native.SCORED)
        if checkpoint.holds_best() and self._may_write:
            self._scored, self._is_scored_saved = (
                _Scored(self._saved | scored, dict(self._frozen)),
                True,
            )

    def load(self, reshaped: list[str], keeps: bool = False) -> None:
        """The `reshaped` buffers take the saved shapes. Unless it `keeps` them, the tensors go."""
        own, saved = self._variables.weights(), restored(self._saved)
        tied, frozen = self._saved_tied, self._saved_frozen
        for name in sorted(own.keys() ^ {*saved, *frozen, *tied}):
            raise _misfit(name, own.get(name), saved.get(name))
        for name in reshaped:
            is_buffer = name in saved and not isinstance(own[name], nn.Parameter)
            if is_buffer and own[name].shape != saved[name].shape:
                set_data(own[name], saved[name].to(own[name], copy=True))
        for name in (name for name in saved if own[name].shape != saved[name].shape):
            raise _misfit(name, own[name], saved[name])
        self._load_frozen(own, frozen)
        for name, values in saved.items():
            overwrite(own[name], values)
        for name, source in tied.items():
            if own[name].shape != own[source].shape:
                raise _misfit(name, own[name], own[source])
            if place_of(own[name]) != place_of(own[source]):
                overwrite(own[name], own[source].detach())
        if self._may_write:
            self._checksums = self._checksums_of(_untied(own)[0])
        if not keeps:
            self._saved = {}

    def _load_frozen(self, own: dict[str, Tensor], frozen: dict[str, tuple[str, str]]) -> None:
        """The script has usually built the same ones, and their file is then only checked."""
        if not frozen or self._job.is_joining:
            return
        job = self._job
        unlike = [
            name for name, (_, checksum) in frozen.items() if _checksum(own[name]) != checksum
        ]
        needed = sorted({name for names in all_gather_json(job, unlike) for name in names})
        files = _native.FrozenFiles(
            self._work_dir, {name: frozen[name] for name in needed if job.rank == 0}
        )
        for name in needed:
            read = {name: files.read(name)} if job.rank == 0 else {}
            values = tensors_of_rank_0(job, read)[name]
            if values.shape != own[name].shape:
                raise _misfit(name, own[name], values)
            overwrite(own[name], values)
        with patiently(job, "checking the frozen weights"):
            for file in sorted({file for file, _ in frozen.values()}) if job.rank == 0 else []:
                self._mend({name: at for name, at in frozen.items() if at[0] == file}, own)

    def _mend(self, places: dict[str, tuple[str, str]], own: dict[str, Tensor]) -> None:
        try:
            files = _native.FrozenFiles(self._work_dir, places)
            for name in places:
                files.read(name)
        except Error as error:
            warn(f"{str(error).splitlines()[0]}; the model has the same, so they are written again")
            self._frozen |= _native.store_frozen(
                self._work_dir, {name: own[name] for name in places}
            )


def _misfit(name: str, own: Tensor | None, saved: Tensor | None) -> Error:
    model = "missing" if own is None else f"of shape {list(own.shape)}"
    stored = "missing" if own is not None else "there"
    stored = stored if saved is None else f"of shape {list(saved.shape)}"
    return Error(
        f"the run cannot be resumed: `{name}` is {model} in the model, but {stored} in the saved"
        f" weights\n{UNDO}"
    )


def _non_finite(weights: dict[str, Tensor]) -> list[str]:
    parts = storable(weights).items()
    floats = {
        name: own.detach()
        for name, own in parts
        if (own.is_floating_point() or own.is_complex()) and own.element_size() > 1
    }
    # A sum needs no memory, and is finite for nearly all.
    suspects = (name for name, own in floats.items() if not own.sum().isfinite())
    return [name for name in suspects if not floats[name].isfinite().all()]
