"""The shards' state in a checkpoint: what differs from the objects as the script builds them.

What hooks have set is loaded first. What steps have set is loaded after `before_run`, and after any
rehearsal: a pass whose only purpose is that set-up which cannot be saved happens again, such as
forward hooks that a model installs on first use. The flag that records it must not be there yet.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .._base.errors import Error, logger
from .._base.state import bytes_of, json_as_tensor
from .cells import (
    ABSENT,
    AttributesCell,
    Cell,
    HooksCell,
    is_plain_tensor,
)
from .codec import Reader, Unsavable, Writer
from .places import Setter, changed_in, value_at
from .shards import ShardStates, Snapshot

# A change is `[path, key, by_step, kind, value]`. The key is null but for an attribute.
SET, DELETED, UNSAVED, HOOKS = "set", "deleted", "unsaved", "hooks"
Change = list[Any]


class StateSaver:
    def __init__(
        self, states: ShardStates, local: Callable[[], range], device: torch.device
    ) -> None:
        """`local` gives this rank's shards, which may change."""
        self._states, self._shards, self._device = states, local, device
        self._warned: set[str] = set()
        self._tensors: dict[str, Tensor] = {}
        self._loaded: list[tuple[Reader, list[Change]]] = []
        self._inherited: list[Change] = []
        self._may_lack_set_up = self._keeps_hooks = False

    def encode(self) -> dict[str, Tensor]:
        """That of this rank's shards. The ranks' results can be merged into one dict."""
        states, tensors = self._states, dict[str, Tensor]()
        states.begin_pass()
        bases = list(filter(is_plain_tensor, states.objects.values()))
        for index, shard in enumerate(self._shards()):
            states.switch_to(index)
            writer = Writer(states.paths, tensors, bases)
            changes = [change for cell in states.initial for change in self._changes(cell, writer)]
            places = {(path, key) for path, key, *_ in changes}
            # A process that resumes a run on the model that it has trained sees no set-up happen.
            changes += [change for change in self._inherited if tuple(change[:2]) not in places]
            if changes:
                tensors[f"shard-{shard}"] = json_as_tensor([changes, writer.nodes])
        states.end_pass()
        return tensors

    def _changes(self, cell: Cell, writer: Writer) -> Iterator[Change]:
        states = self._states
        if not isinstance(cell, HooksCell):
            for key in changed_in(states, cell):
                yield self._change(cell, key, value_at(cell, key), writer)
        elif (hooks := len(cell.read())) != len(states.initial[cell]):
            yield [cell.path, None, states.by_step.get((cell, None), True), HOOKS, hooks]

    def _change(self, cell: Cell, key: Any, value: Any, writer: Writer) -> Change:
        by_step = self._states.by_step.get((cell, key), True)
        if value is ABSENT:
            return [cell.path, key, by_step, DELETED, None]
        try:
            return [cell.path, key, by_step, SET, writer.write(value)]
        except Unsavable as error:
            if by_step and not _is_set_up(value):
                self._warn(
                    cell.name(key),
                    f"holds a {error}, which no checkpoint can. A resumed run will make it anew,"
                    " and so may give other weights",
                )
            return [cell.path, key, by_step, UNSAVED, str(error)]

    def _warn(self, name: str, problem: str) -> None:
        if name not in self._warned and self._shards()[0] == 0:
            self._warned.add(name)
            logger.warning("the model's `%s` %s", name.removesuffix("[]"), problem)

    def load(self, tensors: dict[str, Tensor], saved_shards: int) -> None:
        """Sets what hooks had set. `finish` must follow."""
        self._loaded = []
        for shard in self._shards():
            text = tensors.get(f"shard-{shard % saved_shards}")
            changes, nodes = ([], []) if text is None else json.loads(bytes_of(text))
            reader = Reader(nodes, self._states.objects, tensors, self._device)
            self._loaded.append((reader, changes))
        self._states.begin_pass()
        self._apply(by_step=False)

    def load_released(self, attributes: list[tuple[object, str, Any]]) -> None:
        """Version 0.1 saved rank 0's numbers and strings, and nothing about lazy set-up."""
        changes = [
            [self._states.paths[id(owner)], key, value is True and key[0] == "_", SET, value]
            for owner, key, value in attributes
        ]
        self._may_lack_set_up = self._keeps_hooks = any(change[2] for change in changes)
        self._loaded = [(Reader([], {}, {}, self._device), changes)] * len(self._shards())
        self._states.begin_pass()
        self._apply(by_step=False)

    def needs_rehearsal(self) -> bool:
        is_unknown, self._may_lack_set_up = self._may_lack_set_up, False
        return is_unknown or bool(self._missing(by_step=True))

    def _missing(self, by_step: bool) -> list[str]:
        """What the checkpoint could not hold, and is not there yet."""
        states, cells, names = self._states, self._cells(), []
        states.begin_pass()
        for index, (_, changes) in enumerate(self._loaded):
            states.switch_to(index)
            for path, key, was_by_step, kind, value in changes:
                if kind in (UNSAVED, HOOKS) and was_by_step == by_step and path in cells:
                    cell = cells[path]
                    if not self._is_there(cell, key, value if kind == HOOKS else None):
                        names.append(cell.name(key).removesuffix("[]"))
        states.end_pass()
        return list(dict.fromkeys(names))

    def _is_there(self, cell: Cell, key: Any, hooks: int | None) -> bool:
        return (cell, key) in self._states.by_step if hooks is None else len(cell.read()) == hooks

    def _undo_rehearsal(self, before: Snapshot) -> None:
        """Goes back to a snapshot, but for set-up and for what `finish` is going to set."""
        for index, (cells, (_, changes)) in enumerate(zip(before, self._loaded, strict=True)):
            saved = {(path, key) for path, key, by_step, *_ in changes if by_step}
            paths = {path for path, _ in saved}
            self._states.switch_to(index)
            for number, (cell, contents) in enumerate(cells):
                is_kept = cell.path in paths or (self._keeps_hooks and isinstance(cell, HooksCell))
                if cell not in self._states.initial or not is_kept:
                    continue
                now = cell.read()
                if isinstance(cell, AttributesCell):
                    now = contents | {k: v for k, v in now.items() if (cell.path, k) in saved}
                cells[number] = cell, now
        self._states.restore(before)

    def finish(self, before_rehearsal: Snapshot | None) -> None:
        """Sets what steps had set, and names what is lost."""
        if before_rehearsal:
            self._undo_rehearsal(before_rehearsal)
        for name in self._missing(by_step=True) + self._missing(by_step=False):
            self._warn(
                name,
                "could not be saved, and has not been set up again, so the weights may differ from"
                " an unbroken run's\nhint: have a hook set it up in `before_run` too",
            )
        self._states.begin_pass()
        self._apply(by_step=True, has_rehearsed=bool(before_rehearsal))
        initial = {cell.path: contents for cell, contents in self._states.initial.items()}
        self._inherited = [
            change
            for _, changes in self._loaded[:1]
            for change in changes
            if change[3] == HOOKS and len(initial.get(change[0], ())) == change[4]
        ]
        self._loaded = []

    def _cells(self) -> dict[str, Cell]:
        return {cell.path: cell for cell in self._states.initial}

    def _apply(self, by_step: bool, has_rehearsed: bool = False) -> None:
        states, cells, setter = self._states, self._cells(), Setter(self._states, has_rehearsed)
        for index, (reader, changes) in enumerate(self._loaded):
            states.switch_to(index)
            for path, key, was_by_step, kind, value in changes:
                if was_by_step != by_step or kind not in (SET, DELETED):
                    continue
                # Rank 0 alone may have an object, such as a meter, and have run this shard before.
                if path not in cells and self._shards()[0] != 0:
                    continue
                if path not in cells:
                    raise Error(
                        f"the run cannot be resumed: the model has no `{path.removesuffix('[]')}`\n"
                        "hint: undo the change to the model, or choose another folder"
                    )
                setter.set(cells[path], key, reader.read(value) if kind == SET else ABSENT)
                states.by_step[cells[path], key] = by_step
            states.end_turn(by_step)
        states.end_pass()


def _is_set_up(value: Any) -> bool:
    """True for functions and hooks' handles, which have no state that a rehearsal would lose."""
    if isinstance(value, list | tuple | dict):
        return all(map(_is_set_up, value.values() if isinstance(value, dict) else value))
    return callable(value) or isinstance(value, RemovableHandle)
