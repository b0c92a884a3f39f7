"""Keeps a copy of every shard's own state on every rank, so that it survives its rank."""

import pickle

import torch

from .. import _native
from .._distributed.group import all_gather_json
from .._state.cells import HooksCell
from .._state.codec import Unsavable
from .._state.moving import NamedPlace, decode_shard, encode_shard, may_differ
from .._state.places import value_at
from .._state.tracker import name_of
from .._state.walk import MembersCell
from .turns import Turns

# More than this for one shard is not worth sending in every step.
MOST_BYTES = 4 << 20


class Mirror:
    def __init__(self, turns: Turns, job: _native.Job, device: torch.device) -> None:
        self._turns, self._states, self._job, self._device = turns, turns.states, job, device
        self._places: list[NamedPlace] = []
        """Where any shard has had a value of its own."""
        self._shards: list[bytes] = []
        self._too_large: str | None = None
        self.unmovable: str | None = None
        """Why a shard's state can never move to another rank."""

    def _new_places(self) -> list[NamedPlace]:
        """Those that this rank's shards have gained."""
        states, known = self._states, set(self._places)
        found = (place for place in states.by_step if (place[0].path, place[1]) not in known)
        return [
            (cell.path, key)
            for cell, key in found
            if (
                states.by_step[cell, key]
                if isinstance(cell, HooksCell)
                else may_differ(states, (cell, key))
            )
            if not (isinstance(cell, MembersCell) and states.is_engines(value_at(cell, key)))
        ]

    def _encode(self, places: list[NamedPlace]) -> list[bytes] | str:
        """This rank's shards, or why they cannot be."""
        states = self._states
        hooks = {cell.path for cell in states.initial if isinstance(cell, HooksCell)}
        if path := next((path for path, _ in places if path in hooks), None):
            return f"a step has added to `{path}`"
        try:
            shards = [encode_shard(states, at, places) for at in range(states.count)]
        except Unsavable as error:
            return str(error)
        return list(map(_native.encode_tensors, shards))

    def before_pass(self) -> None:
        """Takes in what hooks have changed. Every rank must call it."""
        if self._places and not (self._too_large or self.unmovable):
            self._states.begin_pass()
            self._states.end_pass()
            self._exchange(self._places)

    def after_pass(self, at_any_cost: bool = False) -> None:
        """Every rank must call it. If it fails, the mirror is as it was."""
        if self.unmovable or (self._too_large and not at_any_cost):
            return
        by_rank = all_gather_json(self._job, self._new_places())
        new = dict.fromkeys((path, key) for own in by_rank for path, key in own)
        if places := [*self._places, *new]:
            self._exchange(places)

    def _exchange(self, places: list[NamedPlace]) -> None:
        own = self._encode(places)
        by_rank = list(map(pickle.loads, self._job.all_gather_bytes(pickle.dumps(own))))
        self.unmovable = next((own for own in by_rank if isinstance(own, str)), None)
        if not self.unmovable:
            self._places, self._shards = places, [shard for own in by_rank for shard in own]
            if (size := max(map(len, self._shards))) > MOST_BYTES:
                self._too_large = f"a shard's own attributes and buffers take {size >> 20} MiB"

    def obstacle(self, is_in_pass: bool) -> str | None:
        """After a loss, why it does not have the shards as they are, or as the pass found them."""
        if cause := self.unmovable or self._too_large:
            return cause
        if not is_in_pass:
            self._states.begin_pass()
            self._states.end_pass()
        if new := self._new_places():
            return f"`{name_of(new[0])}` has only just been changed for the first time"
        own = [self._shards[shard] for shard in self._turns.local] if self._places else []
        if own and not is_in_pass and own != self._encode(self._places):
            return "a hook has just changed what each shard has its own of"
        return None

    def deal(self) -> None:
        """Gives the rank's new shards their state."""
        states, by_step = self._states, dict(self._states.by_step)
        for index, shard in enumerate(self._turns.local if self._places else []):
            states.switch_to(index)
            decode_shard(
                states, _native.decode_tensors(self._shards[shard]), self._device, refills=False
            )
        states.by_step |= by_step
        states.end_pass()

    def copy_from_rank_0(self) -> None:
        """For newcomers. Every rank must call it."""
        own = (self._places, self._shards, self._too_large) if self._job.rank == 0 else None
        first = self._job.all_gather_bytes(pickle.dumps(own))[0]
        self._places, self._shards, self._too_large = pickle.loads(first)
