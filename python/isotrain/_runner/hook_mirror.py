"""Keeps on every rank the state that the user's hooks have on rank 0, in case that is lost."""

import pickle

import numpy as np
from torch import Tensor

from .. import _native
from .._data.digest import digest
from .._distributed.group import all_gather_json
from .._distributed.job import warn
from .._state import state_dict as state_codec
from .hook_adapter import HookAdapter
from .hook_state import numbers_of
from .hooks import LoopHook
from .schedulers import TorchScheduler

# More than this is not worth sending after each call.
MOST_BYTES = 1 << 20


def _encoded(hook: HookAdapter) -> bytes | None:
    try:
        return _native.encode_tensors(state_codec.encode(hook.hook.state_dict(), hook.name))
    except Exception:  # noqa: BLE001
        # A checkpoint asks only rank 0, so a hook need not have a state on the others.
        return None


def _describe_attributes(hook: object) -> dict[str, str]:
    """Those that hold numbers, in a form that ranks can compare."""
    if not hasattr(hook, "__dict__"):
        return {}
    arrays = {key: own for key, own in vars(hook).items() if isinstance(own, Tensor | np.ndarray)}
    return {key: digest(own).exact for key, own in (numbers_of(hook) | arrays).items()}


class HookMirror:
    def __init__(self, hooks: list[LoopHook], job: _native.Job) -> None:
        adapters = (hook for hook in hooks if isinstance(hook, HookAdapter))
        self._hooks = [hook for hook in adapters if not isinstance(hook.hook, TorchScheduler)]
        self._job = job
        self._of_master: dict[str, bytes | None] = {}
        """By key, the states that differ between the ranks. None is one that is too large."""
        self._unsent: list[HookAdapter] = [hook for hook in self._hooks if hook.has_state]
        self._point = "before_run"
        self._changes_at: dict[tuple[str, str], bool] = {}
        """For a hook's key and a point, whether a call there has changed its state on rank 0."""
        self._last: dict[str, bytes | None] = {}
        self.unconfirmed: str | None = None
        """The point at which hooks were called, if no collective has followed."""

    def note_call(self, point: str) -> bool:
        """After the hooks have been called. Returns whether `exchange` must follow."""
        if called := [hook for hook in self._hooks if point in hook.points]:
            self.unconfirmed = self._point = point
            self._unsent += [hook for hook in called if hook.has_state and hook not in self._unsent]
        self._unsent = [
            hook for hook in self._unsent if self._of_master.get(hook.key, b"") is not None
        ]
        return bool(self._unsent)

    def exchange(self) -> None:
        """Every rank must call it."""
        states = (_encoded(hook) or b"" for hook in self._unsent)
        own = [state if len(state) <= MOST_BYTES else None for state in states]
        first, *others = map(pickle.loads, self._job.all_gather_bytes(pickle.dumps(own)))
        for at, hook in enumerate(self._unsent):
            differs = first[at] is None or any(theirs[at] != first[at] for theirs in others)
            has_changed = first[at] != self._last.get(hook.key)
            place, self._last[hook.key] = (hook.key, self._point), first[at]
            self._changes_at[place] = has_changed or self._changes_at.get(place, False)
            if differs or hook.key in self._of_master:
                self._of_master[hook.key] = first[at]
        self._unsent = []

    def _is_state_lost(self, hook: HookAdapter) -> bool:
        """True if the old rank 0 may have had a state of this hook that no other rank has."""
        changes = self._changes_at.get((hook.key, self._point))
        # This was the method's first call, so it is not known whether it changes the state.
        if hook in self._unsent and changes is None:
            return True
        if hook.key not in self._of_master:
            return False
        return not self._of_master[hook.key] or (hook in self._unsent and bool(changes))

    def take_over(self) -> str | None:
        """Gives a new rank 0 the last one's states. Returns why it cannot, if so."""
        for hook in self._hooks:
            if self._is_state_lost(hook):
                return f"the state of {hook.name} on rank 0 is gone with it"
            if self._job.rank == 0 and (state := self._of_master.get(hook.key)):
                hook.hook.load_state_dict(state_codec.decode(_native.decode_tensors(state)))
        if self.unconfirmed:
            point, self.unconfirmed = self.unconfirmed.replace("_step", "_iter"), None
            warn(
                f"rank 0 may have been lost in the hooks' {point}:"
                " what they do there on rank 0 alone may be missing"
            )
        return None

    def copy_from_rank_0(self, is_newcomer: bool) -> None:
        """For newcomers, whose other attributes are as the script has made them."""
        job, unsent = self._job, [hook.key for hook in self._unsent]
        first = job.all_gather_bytes(
            pickle.dumps((self._of_master, self._changes_at, self._last, unsent))
        )[0]
        self._of_master, self._changes_at, self._last, unsent = pickle.loads(first)
        self._unsent = [hook for hook in self._hooks if hook.key in unsent]
        plain = [hook for hook in self._hooks if type(hook) is HookAdapter and not hook.has_state]
        values = {
            f"{hook.name}.{key}": value
            for hook in plain
            for key, value in _describe_attributes(hook.hook).items()
        }
        by_rank = all_gather_json(job, [is_newcomer, values])
        old, new = ([own for is_new, own in by_rank if is_new == which] for which in (False, True))
        for name, value in old[0].items():
            if all(own.get(name) == value for own in old) and new[0].get(name) != value:
                warn(
                    f"`{name}` has another value in the process that has joined\n"
                    "hint: if it affects the result, give the hook state_dict and load_state_dict"
                )
