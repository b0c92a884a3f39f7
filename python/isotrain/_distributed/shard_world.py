"""The world of the shards, of which a rank may run several.

The rank's first shard runs on the caller's thread. Only when it reaches a collective do the others
start, each on a thread of its own, one at a time, and each as far as that collective. The rank then
does the collective for them all. If the first shard meets none, the others follow it one by one.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from typing import Any

import torch

from .._base.errors import Error
from .._base.frames import caller
from .._base.patching import patched
from .._device.device import Device
from .._native import even_cut
from .group import Group, all_gather_json
from .threads import Cancelled, Outcome, ShardThread, ThreadSettings
from .transcript import Transcript
from .world import Call, World

END = Call("no collective, and finished", frame=None)
IDLE = "nothing yet, for lack of samples"


class ShardWorld(World):
    noun = "shard"

    def __init__(self, group: Group, shards: int, device: Device) -> None:
        super().__init__(group, shards)
        self.deal()
        self._device = device
        self._threads: dict[int, ShardThread] = {}
        self.collectives = 0
        """How many there have been in this pass."""
        self.transcript: Transcript | None = None
        """Given while a pass is audited."""
        self._reply: Any = None
        self._failure: BaseException | None = None

    def deal(self) -> range:
        """Takes the shards that this rank has among the present ranks."""
        self.local = range(*even_cut(self.size, self.group.job.world_size, self.group.job.rank))
        return self.local

    @contextmanager
    def taking_turns(
        self,
        position: str,
        work: Callable[[int], Any],
        switch_to: Callable[[int], None],
        empty: set[int],
    ) -> Iterator[None]:
        """Around one pass, in which `run` must be called for each of the rank's shards in order.

        `switch_to` gives the process a shard's own state, before that shard starts or goes on.
        The `empty` shards are left out, unless the others call a collective.
        """
        self._position, self._work, self._switch_to = position, work, switch_to
        self.rank, self.collectives = self.local[0], 0
        self._is_first_running, self._empty = True, empty
        self._settings = ThreadSettings(self._device) if len(self.local) > 1 else None
        try:
            yield
        finally:
            self._cancel()
            self._reply = self._failure = None
            del self._work, self._switch_to

    def replaying(self, shard: int) -> AbstractContextManager[None]:
        """Around a pass of any one shard, whose collectives get the transcript's replies."""
        return patched(self, {"rank": shard, "is_replaying": True})

    def run(self, shard: int) -> Any:
        """Runs a shard's work to its end."""
        self._switch(shard)
        thread = self._threads.get(shard)
        if self._is_first_running and self._empty.issuperset(self.local):
            self._is_first_running = self._do_others_meet()
        if shard in self._empty and not (self._is_first_running or self.collectives):
            return None
        try:
            if thread and thread.is_paused:
                result = self._unwrap(thread.resume(self._reply))
            else:
                result = self._work(shard)
        except Cancelled:
            result = None
        # The step may have caught the exception, but the shards cannot go on together.
        if self._failure:
            raise self._failure
        if self._is_first_running:
            self._is_first_running = False
            self._compare([END])
        return result

    def _meet(self, call: Call) -> Any:
        if self._failure:
            raise Cancelled
        if self.transcript:
            self.transcript.note(self.rank, call)
        if self.transcript and self.is_replaying:
            torch.clear_autocast_cache()
            self.collectives += 1
            return self.transcript.reply_to(self.rank, call)
        if call.tensor is not None and len(self.local) > 1:
            # It may be an attribute or a buffer, which is about to get another shard's values.
            call.tensor = call.tensor.detach().clone()
        # The cache of cast weights is the process's, and any shard that leaves autocast clears it.
        torch.clear_autocast_cache()
        if not self._is_first_running:
            sides = [(self.local[0], END.name, None), (self.rank, call.name, caller(call.frame))]
            self._failure = self._disagreement(sides)
            raise self._failure
        if self.rank != self.local[0]:
            return self._threads[self.rank].pause(call)
        try:
            calls = [call, *map(self._advance, self.local[1:])]
            self._switch(self.local[0])
            torch.clear_autocast_cache()
            self._reply = self._finish(calls, self._compare(calls))
        except BaseException as error:
            self._failure = self._failure or error
            raise
        self.collectives += 1
        if self.transcript:
            self.transcript.replies.append((call.name, self._reply))
        return self._reply

    def _advance(self, shard: int) -> Call:
        """Runs one of the other shards as far as its next collective."""
        self._switch(shard)
        if shard not in self._threads:
            self._threads[shard] = ShardThread(f"isotrain-shard-{shard}")
        thread = self._threads[shard]
        if thread.is_paused:
            outcome = thread.resume(self._reply)
        else:
            assert self._settings
            work = functools.partial(self._work, shard)
            outcome = thread.start(functools.partial(self._settings.run, work))
        if outcome[0] == "raised":
            # `run` raises it, so that its traceback does not pass through the first shard's step.
            self._failure = outcome[1]
            self._switch(self.local[0])
            raise Cancelled
        call: Call = outcome[1] if outcome[0] == "paused" else END
        return call

    @staticmethod
    def _unwrap(outcome: Outcome) -> Any:
        if outcome[0] == "raised":
            raise outcome[1]
        return outcome[1]

    def _switch(self, shard: int) -> None:
        if shard != self.rank:
            self._switch_to(shard)
            self.rank = shard

    def _do_others_meet(self) -> bool:
        """A rank without samples asks whether the other ranks' first shards call a collective."""
        everyone = chain(*all_gather_json(self.group.job, [(IDLE, None)]))
        return any(name not in (IDLE, END.name) for name, _ in everyone)

    def _compare(self, calls: list[Call]) -> list[Any]:
        """Returns all shards' headers, if they have made the same call."""
        job = self.group.job
        own = [(call.name, call.header) for call in calls]
        everyone = own if job.world_size == 1 else list(chain(*all_gather_json(job, own)))
        if IDLE in (names := {name for name, _ in everyone}):
            # If there is a collective, those ranks now run their shards as far as that.
            return [] if names == {IDLE, END.name} else self._compare(calls)
        if all(name == calls[0].name for name, _ in everyone):
            return [header for _, header in everyone]
        sides = [
            (shard, call.name, caller(call.frame))
            for shard, call in zip(self.local, calls, strict=False)
        ]
        raise self._disagreement(list(chain(*all_gather_json(job, sides))))

    def _disagreement(self, sides: list[tuple[int, str, str | None]]) -> Error:
        """Each side is a shard, its call, and the place of that call."""
        first_of_each = {side[1]: side for side in reversed(sides)}
        lines = [
            f"\n  shard {shard} called {name}" + (f", in {place}" if place else "")
            for shard, name, place in sorted(first_of_each.values(), key=lambda side: side[0])
        ]
        return Error(
            f"the shards disagree at collective {self.collectives + 1} of {self._position}:"
            f"{''.join(lines)}\nhint: as under DDP, every shard must make the same calls, in its"
            " backward pass too"
        )

    def _cancel(self) -> None:
        """After a failure, unwinds the shards that still wait."""
        if any(thread.is_running for thread in self._threads.values()):
            # A second Ctrl-C has ended the wait for it, and it may never end.
            self._threads = {}
        self._failure = self._failure or Cancelled()
        for shard, thread in self._threads.items():
            if thread.is_paused:
                self._switch(shard)
                thread.resume(Cancelled())
