"""Notes what is changed in a data set, a sampler or another object of the script's.

What the script or a hook changes must reach the workers, and be there after a resume. What the
object changes itself, such as a cache, is kept apart from that.
"""

import functools
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._distributed.job import warn
from .cells import (
    ABSENT,
    GENERATORS,
    ArrayCell,
    AttributesCell,
    Cell,
    GeneratorCell,
    HooksCell,
    TensorCell,
    changed_keys,
    data_of,
    fingerprint,
    may_be_shared,
)
from .codec import Reader, Unsavable, Writer, are_alike
from .reach import LONG, SharedValueCell, reach
from .watch import Watch

# Beyond these, only an array's or a container's size is compared.
MOST_BYTES, MOST_ITEMS = 64 << 20, 1 << 20
SMALL_BYTES, MOST_KEPT = 4096, 16 << 20

# A cell's path, with the key if it holds attributes.
Place = tuple[str, Any]
# The JSON of `[changes, nodes]`, and the tensors that it names.
Encoded = dict[str, Any]
Snapshot = list[tuple[Cell, Any]]


def _quick_mark(cell: Cell) -> object:
    target = cell.target
    if isinstance(cell, TensorCell):
        return target._version
    if isinstance(cell, ArrayCell):
        return target.tobytes() if target.nbytes <= SMALL_BYTES else None
    return len(target) if cell.is_bulk else None


def _thorough_mark(cell: Cell) -> object:
    target = cell.target
    if isinstance(cell, TensorCell | ArrayCell):
        return fingerprint(cell) if target.nbytes <= MOST_BYTES else _quick_mark(cell)
    if isinstance(cell, GeneratorCell):
        state = cell.read()
        return state.tolist() if isinstance(state, Tensor) else repr(state)
    items = target.values() if isinstance(target, dict) else target
    return hash(tuple(map(id, items))) if len(target) <= MOST_ITEMS else len(target)


class Tracker:
    def __init__(
        self,
        roots: dict[str, Any],
        stops_at: Callable[[Any], bool] = lambda _: False,
        enters_functions: bool = True,
        follows_generators: bool = False,
    ) -> None:
        """Unless it `follows_generators`, their states do not count, since they are seeded anew."""
        self._reach = functools.partial(reach, roots, stops_at, enters_functions)
        self._follows_generators = follows_generators
        self._marks: dict[Cell, tuple[object, object]] = {}
        self._cells: dict[tuple[int, type], Cell] = {}
        self._walk()
        # The objects that the script builds, and that a resumed run thus has at the same paths.
        self._objects, self._initial = self.objects, {c.path: c for c in self._cells.values()}
        self._paths = {id(value): path for path, value in reversed(self._objects.items())}
        self.by_script: dict[Place, None] = {}
        self.by_itself: dict[Place, None] = {}
        self.caches: set[Place] = set()
        """Changes there are never the script's, since a resume must not bring back half a cache."""
        self.unsaved: set[Place] = set()
        """The script's changes that `encode` has had to leave out."""

    def _walk(self) -> None:
        graph, known = self._reach(), self._cells
        found = {(id(cell.target), type(cell)): cell for cell in graph.cells}
        self.objects = graph.objects
        self.generators = {c.path: c for c in graph.cells if isinstance(c, GeneratorCell)}
        self._cells = {
            key: known.get(key, cell)
            for key, cell in found.items()
            if not isinstance(cell, HooksCell)
            if self._follows_generators or not isinstance(cell, GeneratorCell)
        }
        small = [
            cell
            for cell in self._cells.values()
            if isinstance(cell, AttributesCell) or (cell.is_bulk and len(cell.target) <= LONG)
        ]
        self._watch, watched = Watch(small), set(small)
        self._marks = {
            cell: self._marks.get(cell) or (_quick_mark(cell), _thorough_mark(cell))
            for cell in self._cells.values()
            if cell not in watched
        }
        # The rest are the items of containers, and mostly samples.
        self._named = [
            cell for cell in self._marks if not cell.path.removesuffix("[]").endswith("]")
        ]

    def look(self, by_script: bool, thoroughly: bool = False) -> list[Place]:
        """Notes what has changed since the last look. A quick one misses writes to large arrays."""
        places: list[Place] = []
        may_have_generators = False
        for cell in self._watch.changed():
            before, cell.known = cell.known, cell.read()
            if isinstance(cell, AttributesCell):
                keys = changed_keys(before, cell.known)
                keys = [
                    key
                    for key in keys
                    if not _equal(before.get(key, ABSENT), cell.known.get(key, ABSENT))
                ]
                places += [(cell.path, key) for key in keys]
                new = [cell.known.get(key) for key in keys]
                may_have_generators |= any(
                    isinstance(own, GENERATORS) or callable(own) for own in new
                )
            else:
                places.append((cell.path, None))
                if len(cell.target) > LONG:
                    # A cache would be copied at each look.
                    may_have_generators = True
        for cell in self._marks if thoroughly else self._named:
            quick, thorough = self._marks[cell]
            now = _quick_mark(cell)
            if now != quick or (
                thoroughly and thorough is not None and _thorough_mark(cell) != thorough
            ):
                places.append((cell.path, None))
            if thoroughly or now != quick:
                self._marks[cell] = now, _thorough_mark(cell) if thoroughly else None
        if by_script:
            places = [place for place in places if place not in self.caches]
        (self.by_script if by_script else self.by_itself).update(dict.fromkeys(places))
        if may_have_generators or (places and by_script):
            self._walk()
        return places

    @contextmanager
    def preserving(self, is_intact: Callable[[], bool] | None = None) -> Iterator[None]:
        """Undoes what the objects change themselves within it.

        With `is_intact`, it leaves out the bulk of a data set. That may undo half a cache, such as
        the rows without their flags, so all changes stay unless `is_intact` then agrees.
        """
        self.look(by_script=True, thoroughly=True)
        cells = [cell for cell in self._cells.values() if not is_intact or cell not in self._marks]
        cells += filter(_is_cheap_to_undo, self._named if is_intact else [])
        kept, by_itself = [(cell, cell.read()) for cell in cells], dict(self.by_itself)
        try:
            yield
        finally:
            after = {cell: cell.read() for cell, contents in kept if not cell.holds(contents)}
            _restore(kept)
            if after and is_intact:
                self._walk()
                if not is_intact():
                    kept = [(cell, after.get(cell, contents)) for cell, contents in kept]
                _restore(kept)
            self.look(by_script=False, thoroughly=True)
            self._walk()
            self.by_itself = by_itself

    def value_at(self, place: Place) -> Any:
        cell, key = self._initial[place[0]], place[1]
        if isinstance(cell, AttributesCell):
            return cell.read().get(key, ABSENT)
        if isinstance(cell, TensorCell | ArrayCell):
            return data_of(cell.target).clone() if isinstance(cell, TensorCell) else cell.read()
        return cell.read()

    def is_shared(self, place: Place) -> bool:
        """True for a value in shared memory, which a worker may have written."""
        return isinstance(self._initial.get(place[0]), SharedValueCell)

    def is_initial(self, place: Place) -> bool:
        """False within an object that was made later, and which is saved whole."""
        return place[0] in self._initial

    def encode(self, own_too: bool = False, warns: bool = True) -> Encoded:
        """The values of the places that the script has changed."""
        tensors: dict[str, Tensor] = {}
        writer, changes = Writer(self._paths, tensors), list[Any]()
        for place in filter(self.is_initial, self.by_script | (self.by_itself if own_too else {})):
            try:
                value = self.value_at(place)
                changes.append([*place] if value is ABSENT else [*place, writer.write(value)])
            except Unsavable as error:
                if warns and place in self.by_script and place not in self.unsaved:
                    self.unsaved.add(place)
                    warn(
                        f"`{name_of(place)}` was set during the run to a {error}, which no"
                        " checkpoint can hold\nhint: have a resumed run set it again, as in a"
                        " hook's `before_run`"
                    )
        return {"text": json.dumps([changes, writer.nodes]), "tensors": tensors} if changes else {}

    def _decode(self, encoded: Encoded) -> Iterator[tuple[Place, Any]]:
        changes, nodes = json.loads(encoded["text"]) if encoded else ([], [])
        reader = Reader(nodes, self._objects, encoded.get("tensors", {}), torch.device("cpu"))
        for path, key, *saved in changes:
            yield (path, key), reader.read(saved[0]) if saved and path in self._initial else ABSENT

    def holds(self, encoded: Encoded) -> bool:
        """True if `apply` would change nothing."""
        return all(
            self.is_initial(place) and self._is_alike(self.value_at(place), value)
            for place, value in self._decode(encoded)
        )

    def apply(self, encoded: Encoded) -> bool:
        """Sets what `encode` has given. Returns whether that changed anything."""
        self.look(by_script=True)
        has_changed = False
        for place, value in self._decode(encoded):
            if not self.is_initial(place):
                warn(f"the checkpoint has a value for `{name_of(place)}`, which is not there")
                continue
            self.by_script[place] = None
            if not self._is_alike(self.value_at(place), value):
                has_changed = True
                _write(self._initial[place[0]], place[1], value)
        if has_changed:
            self.look(by_script=True, thoroughly=True)
        return has_changed

    def apply_as_own(self, encoded: Encoded) -> None:
        """The same for what the objects had changed themselves."""
        self.look(by_script=True)
        by_script = dict(self.by_script)
        self.apply(encoded)
        self.by_itself |= {place: None for place in self.by_script if place not in by_script}
        self.by_script = by_script

    def _is_alike(self, own: Any, saved: Any) -> bool:
        try:
            Writer(self._paths, {}).write([own, saved])
        except Unsavable:
            return own is saved
        return are_alike(own, saved, self._paths)


def _is_cheap_to_undo(cell: Cell) -> bool:
    if isinstance(cell, TensorCell | ArrayCell):
        # Another rank may be filling shared memory at the same time.
        return cell.target.nbytes <= MOST_KEPT and not may_be_shared(cell.target)
    return cell.is_bulk and len(cell.target) <= MOST_ITEMS


def _restore(snapshot: Snapshot) -> None:
    for cell, contents in snapshot:
        if not cell.holds(contents):
            cell.write(contents)


def _equal(first: Any, second: Any) -> bool:
    return type(first) is type(second) and type(first) in (int, float, str) and first == second


def _write(cell: Cell, key: Any, value: Any) -> None:
    if isinstance(cell, AttributesCell):
        contents = cell.read() | {key: value}
        cell.write({name: own for name, own in contents.items() if own is not ABSENT})
    elif isinstance(cell, TensorCell):
        data_of(cell.target).copy_(value)
    else:
        cell.write(value)


def name_of(place: Place) -> str:
    path, key = place
    return f"{path}.{key}".lstrip(".") if key else path.removesuffix("[]")
