"""Gives each of a rank's shards its own contents of the objects that they share.

Between steps the objects hold the first shard's, and what changes then goes to all shards. An
object that a step has made is its shard's alone, since no other can reach it.
"""

import copy
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._base.errors import logger
from .._base.patching import patched
from .cells import (
    ABSENT,
    AttributesCell,
    Cell,
    DictCell,
    GradientHooksCell,
    HooksCell,
    ListCell,
    TensorCell,
    changed_keys,
    fingerprint,
)
from .codec import are_alike
from .limits import warn_of_limits
from .walk import ATOMS, Graph, MembersCell, walk
from .watch import Watch

# Between steps, the items of a longer container that a step has made are not looked into. A rank
# with one shard does not watch such a container at all.
LONG = 256

# A cell, with the key if it holds attributes.
Place = tuple[Cell, Hashable]
Snapshot = list[list[tuple[Cell, Any]]]


class ShardStates:
    def __init__(
        self,
        roots: dict[str, Any],
        count: int,
        is_engines: Callable[[Any], bool],
        may_grow: bool = False,
    ) -> None:
        """`is_engines` is true for the tensors that the engine looks after in other ways.

        It `may_grow` if the rank may get further shards.
        """
        self.count, self.is_engines = count, is_engines
        self._may_swap = count > 1 or may_grow
        self.live = 0
        """The shard, counted on this rank, whose contents the objects hold."""
        self.paths: dict[int, str] = {}
        self.objects: dict[str, Any] = {}
        self.initial: dict[Cell, Any] = {}
        """Each cell's fingerprint from when it was found."""
        self.by_step: dict[Place, bool] = {}
        """For what has changed since, whether a step did so last, and not a hook."""
        self.has_changed_in_step = False
        self._own: dict[Cell, list[Any]] = {}
        # Each place that has objects of the first shard's alone, with its value and their cells.
        self._private: list[tuple[Place, Any, list[Cell]]] = []
        self._assigned: list[tuple[dict[str, Any], str]] = []
        self._warned: set[str] = set()
        self.add_roots(roots)

    def add_roots(self, roots: dict[str, Any]) -> None:
        """Between steps, adds objects that steps use beside the model."""
        if self.initial:
            self.begin_pass()
        graph = self._walk(roots.items())
        warn_of_limits(graph, is_swapped=self._may_swap)
        parameters = {
            path: value
            for path, value in graph.objects.items()
            if isinstance(value, nn.Parameter) and id(value) not in self.paths
        }
        graph.cells += [AttributesCell(vars(own), path) for path, own in parameters.items()]
        if parameters and not self.initial:
            graph.cells.append(GradientHooksCell([*parameters.values()], "parameters' hooks"))
        for path, value in graph.objects.items():
            if self.paths.setdefault(id(value), path) == path:
                self.objects[path] = value
        self.initial |= {cell: fingerprint(cell) for cell in graph.cells}
        self._watch = Watch(filter(self._is_watched, self.initial))
        for cell, contents in self._own.items():
            self._watch.expect_changes(cell)
            contents[0] = cell.known
        self.end_pass()

    def leave_alone(self, objects: dict[str, Any]) -> None:
        """Has all shards share these, even if later roots refer to them. They are not saved."""
        self.paths |= {id(value): path for path, value in objects.items()}
        self.objects |= objects

    def _is_watched(self, cell: Cell) -> bool:
        """With one shard nothing is swapped. A checkpoint only needs to know who wrote what."""
        if self._may_swap or isinstance(cell, HooksCell):
            return True
        # What lies within containers may be a whole data set's records.
        is_small = isinstance(cell, AttributesCell) or (cell.is_bulk and len(cell.target) <= LONG)
        return is_small and "[" not in cell.path.removesuffix("[]")

    def _walk(self, roots: Iterable[tuple[str, Any]], longest: int = 2**62) -> Graph:
        return walk(roots, lambda value: id(value) in self.paths or self.is_engines(value), longest)

    def begin_pass(self) -> None:
        """Gives all shards what hooks, or the script, have changed since the last pass."""
        self.has_changed_in_step = False
        private, self._private = self._private, []
        self.share_changes(by_step=False)
        self._share_assignments()
        for place, value, cells in private:
            changed = [cell for cell in cells if not cell.holds(cell.known)]
            if changed and (place[1] is None or self._value(place, 0) is value):
                self._share_private(place, changed)

    def recount(self, count: int) -> None:
        """Between passes, takes another number of shards. All have the first one's contents."""
        for cell in self._watch.changed():
            before, cell.known = cell.known, cell.read()
            self._note(cell, before, by_step=False)
        self.count, self._own, self._private = count, {}, []

    def first_change(self) -> str | None:
        """Names something that has changed since `begin_pass`, other than a module's mode."""
        for cell in self._watch.changed():
            if not isinstance(cell, AttributesCell):
                return cell.name(None)
            for key in changed_keys(cell.known, cell.read()):
                if key != "training":
                    return cell.name(key)
        return None

    def noting_assignments(self) -> AbstractContextManager[None]:
        """Around hooks. `model.count = 0` changes nothing visible if the first shard has 0."""
        if not self._own:
            return nullcontext()
        assign = nn.Module.__setattr__

        def note(module: nn.Module, name: str, value: Any) -> None:
            assign(module, name, value)
            self._assigned.append((vars(module), name))

        return patched(nn.Module, {"__setattr__": note})

    def _share_assignments(self) -> None:
        assigned, self._assigned = self._assigned, []
        cells = {id(cell.target): cell for cell in self._own} if assigned else {}
        for attributes, key in assigned:
            cell = cells.get(id(attributes))
            if cell and type(value := attributes.get(key, ABSENT)) in ATOMS:
                for shard, own in enumerate(versions := self._own[cell]):
                    if own.get(key, ABSENT) is not value:
                        self._check_overwrite(cell.name(key), value, own.get(key), value)
                        versions[shard] = own | {key: value}

    def share_changes(self, by_step: bool) -> None:
        """Gives all shards what has changed in the objects that they share. The first is live."""
        for cell in self._watch.changed():
            before, cell.known = cell.known, cell.read()
            self._note(cell, before, by_step)
            if self.count > 1:
                self._share(cell, before)

    def end_turn(self, by_step: bool = True) -> None:
        """Keeps what has changed as the live shard's own."""
        for cell in self._watch.changed():
            before, cell.known = cell.known, cell.read()
            self._note(cell, before, by_step)
            self.has_changed_in_step = True
            if self.count > 1:
                self._versions(cell, before)[self.live] = cell.known

    def switch_to(self, shard: int) -> None:
        """`end_turn` must have come first."""
        self.live = shard
        for cell, contents in self._own.items():
            if contents[shard] is not cell.known:
                cell.known = contents[shard]
                cell.write(cell.known)

    def end_pass(self) -> None:
        """Goes back to the first shard, and notes what is in the objects that are its alone."""
        self.switch_to(0)
        # What a shard has assigned in its turn is its own, even if a hook has begun the pass.
        self._private, self._assigned = [], []
        for place in self.by_step if self._own else []:
            if place[0] in self._own and (cells := self._private_cells(place, 0, LONG)):
                for cell in cells:
                    cell.known = cell.read()
                self._private.append((place, self._value(place, 0), cells))

    def replace_buffers(self, replacements: dict[int, Tensor]) -> None:
        """The engine has given buffers new tensors, which are listed by the ids of the old."""
        self.end_turn()
        for cell, versions in self._own.items():
            if isinstance(cell, MembersCell):
                versions[1:] = [
                    {key: replacements.get(id(value), value) for key, value in contents.items()}
                    for contents in versions[1:]
                ]

    def make_alike(self, tensors: Iterable[Tensor]) -> None:
        """Gives all shards the first one's values of these."""
        chosen = set(map(id, tensors))
        self._own = {cell: own for cell, own in self._own.items() if id(cell.target) not in chosen}

    def _versions(self, cell: Cell, shared: Any) -> list[Any]:
        if cell not in self._own:
            self._own[cell] = [shared] * self.count
            self._watch.expect_changes(cell)
        return self._own[cell]

    def _note(self, cell: Cell, before: Any, by_step: bool) -> None:
        if isinstance(cell, AttributesCell):
            for key in changed_keys(before, cell.known):
                self.by_step[cell, key] = by_step
                if key == "training" and not by_step:
                    # The modes that hooks set are saved on their own.
                    del self.by_step[cell, key]
        else:
            self.by_step[cell, None] = by_step or self.by_step.get((cell, None), False)
            if not self._is_watched(cell):
                self._watch.forget(cell)

    def _value(self, place: Place, shard: int) -> Any:
        """An attribute's value for a shard, or the list of a container's values."""
        cell, key = place
        contents = self._own[cell][shard] if cell in self._own else cell.known
        return list(cell.values(contents)) if key is None else contents.get(key, ABSENT)

    def _private_cells(self, place: Place, shard: int, longest: int = 2**62) -> list[Cell]:
        value = self._value(place, shard)
        if place[1] is None:
            roots = [(f"[{index}]", item) for index, item in enumerate(value[: longest + 1])]
            return self._walk(roots, longest).cells if 0 < len(value) <= longest else []
        is_shared = type(value) in ATOMS or value is ABSENT or id(value) in self.paths
        return [] if is_shared else self._walk([("", value)], longest).cells

    def _share(self, cell: Cell, before: Any) -> None:
        """A hook has changed an object that all shards see."""
        keys = changed_keys(before, cell.known) if isinstance(cell, DictCell) else None
        values = cell.values(cell.known) if keys is None else map(cell.known.get, keys)
        if cell not in self._own and all(type(value) in ATOMS for value in values):
            return
        versions = self._versions(cell, before)
        versions[1:] = [self._merged(cell, before, own, cell.name) for own in versions[1:]]
        versions[0] = cell.known

    def _share_private(self, place: Place, changed: list[Cell]) -> None:
        """A hook has changed an object of the first shard's. The others' are at the same path."""
        name = place[0].name(place[1])
        self.by_step[place] = True
        changes = [(cell, cell.known) for cell in changed]
        for cell in changed:
            cell.known = cell.read()
        for shard in range(1, self.count):
            own = {cell.path: cell for cell in self._private_cells(place, shard, LONG)}
            for cell, before in changes:
                other = own.get(cell.path)
                if other is None or not _can_take(other, cell):
                    self._warn(name)
                    continue
                contents = self._merged(cell, before, other.read(), lambda _=None: name)
                if isinstance(other, TensorCell):
                    contents = other.read()._replace(values=contents.values)
                other.write(contents)

    def _merged(self, cell: Cell, before: Any, own: Any, name: Callable[..., str]) -> Any:
        """Another shard's contents, once a change from `before` to what is known is applied."""
        if not isinstance(cell, DictCell):
            is_tensor = isinstance(cell, TensorCell)
            values = [each.values if is_tensor else each for each in (before, own, cell.known)]
            self._check_overwrite(name(), *values)
            return self._copy(name(), cell.known) if isinstance(cell, ListCell) else cell.known
        merged = dict(own)
        for key in changed_keys(before, cell.known):
            new = cell.known.get(key, ABSENT)
            self._check_overwrite(name(key), before.get(key), own.get(key), new)
            if new is ABSENT:
                merged.pop(key, None)
            else:
                merged[key] = self._copy(name(key), new)
        return merged

    def _copy(self, name: str, value: Any) -> Any:
        """For another shard. It refers to the same functions, parameters and initial objects."""
        if type(value) in ATOMS:
            return value
        kept = {id(opaque): opaque for opaque in self._walk([("", value)]).opaque}
        try:
            return copy.deepcopy(value, kept)
        except Exception as error:  # noqa: BLE001
            if name not in self._warned:
                self._warned.add(name)
                logger.warning(
                    f"`{name}` cannot be copied ({error!r}), so the shards of a rank share it, and"
                    " no step may change it"
                )
            return value

    def _check_overwrite(self, name: str, first: Any, own: Any, new: Any) -> None:
        may_differ = name not in self._warned and first is not own
        if may_differ and not _is_reset(new) and not are_alike(first, own, self.paths):
            self._warn(name)

    def _warn(self, name: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            logger.warning(
                f"`{name}` was changed between steps, and each shard has its own. The code that did"
                " so saw only the first shard of its rank, so the result may depend on the ranks\n"
                "hint: change it inside the step, or reset it to None, zeros or an empty container"
            )

    def snapshot(self) -> Snapshot:
        """All shards' contents, at any depth. It is taken and restored between passes."""
        shards = []
        for shard in range(self.count):
            self.switch_to(shard)
            values = (value for cell in self.initial for value in cell.values(cell.read()))
            cells = [*self.initial, *self._walk(("", value) for value in values).cells]
            shards.append([(cell, cell.read()) for cell in cells])
        self.switch_to(0)
        return shards

    def restore(self, snapshot: Snapshot) -> None:
        for shard, cells in enumerate(snapshot):
            self.switch_to(shard)
            for cell, contents in cells:
                if not cell.holds(contents):
                    cell.write(contents)
            self.end_turn()
        self.end_pass()


def _can_take(other: Cell, cell: Cell) -> bool:
    shapes = {getattr(each.target, "shape", None) for each in (other, cell)}
    return type(other) is type(cell) and len(shapes) == 1


def _is_reset(value: Any) -> bool:
    """True for a value that can hardly have been computed from the one that it replaces."""
    if isinstance(value, Tensor):
        return value.layout == torch.strided and not value.any()
    if isinstance(value, np.ndarray):
        return not value.any()
    if isinstance(value, list | tuple | dict):
        return all(map(_is_reset, value.values() if isinstance(value, dict) else value))
    return value is ABSENT or isinstance(value, bool) or (type(value) in ATOMS and not value)
