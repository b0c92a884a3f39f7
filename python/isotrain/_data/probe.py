"""Reads a few samples before training, to compare them and to learn what they depend on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch.utils.data

from .._base.containers import map_leaves
from .._base.context import Now, seed_for
from .._state.codec import are_alike
from .._state.tracker import Place, name_of
from .digest import Digest, digest
from .reading import Request, SampleReader
from .worker_info import as_worker

SAMPLES = 8
# A transform may use earlier samples only by chance, and once it has enough of them.
FURTHER_SAMPLES = 32


@dataclass(frozen=True)
class Findings:
    samples: dict[int, Digest] = field(default_factory=dict)
    """By index. It is empty if they cannot be read, or if they come out differently each time."""
    could_read: bool = False
    is_repeatable: bool = True
    state: list[str] = field(default_factory=list)
    """What changes with every read."""
    writes: list[Place] = field(default_factory=list)
    """The arrays, containers and numbers that reading changes."""


def probe(reader: SampleReader, training: bool, indices: list[Any] | None) -> Findings:
    """An error is left to the real read of that sample, which a sampler may never ask for."""
    tracker = reader.tracker
    try:
        own = _Probe(reader, training, indices or range(len(reader.parts.dataset)))
        with tracker.preserving(own.reads_as_at_first):
            findings = own.run()
    except Exception:  # noqa: BLE001
        return Findings()
    finally:
        Now.sample = None
    # Any other attribute may be a transform that is built on first use, and that a hook replaces.
    writes = [
        place
        for place in filter(tracker.is_initial, dict.fromkeys(findings.writes))
        if place[1] is None or isinstance(tracker.value_at(place), int | float)
    ]
    return replace(findings, writes=writes)


class _Probe:
    def __init__(self, reader: SampleReader, training: bool, indices: Sequence[Any]) -> None:
        self._reader, self._request = reader, Request([], 0, 0, 0, training)
        self._indices = indices
        self._at_first: list[Digest] | None = None

    def reads_as_at_first(self) -> bool:
        with suppress(Exception):
            return _exact(self._read(self._spread(SAMPLES))) == _exact(self._at_first or [])
        return self._at_first is None

    def run(self) -> Findings:
        tracker, indices = self._reader.tracker, self._spread(SAMPLES)
        first = self._at_first = self._read(indices)
        changed = tracker.look(by_script=False, thoroughly=True)
        if changed:
            # Whatever is set up on first use is now there.
            first = self._read(indices)
            self._read(self._spread(FURTHER_SAMPLES))
            changed += tracker.look(by_script=False, thoroughly=True)
        with _as_another_worker(self._reader.parts.dataset):
            is_repeatable = _exact(self._read(indices)) == _exact(first)
        state = self._evolving(indices, changed) if changed else []
        if changed and not is_repeatable:
            state = state or [name_of(changed[0])]
        # What depends on earlier samples is still the same in every process.
        has_samples = is_repeatable or state
        samples = dict(zip(indices, first, strict=False)) if has_samples else {}
        return Findings(samples, True, is_repeatable, state, changed)

    def _spread(self, count: int) -> list[int]:
        return sorted({len(self._indices) * part // count for part in range(count)})

    def _read(self, indices: list[int]) -> list[Digest]:
        """Each sample's digest, and then that of a batch of the first two."""
        reader, digests, samples = self._reader, [], list[Any]()
        for index in indices:
            sample = reader.sample(self._request, self._indices[index], seed_for("probe", index))
            digests.append(digest(sample))
            # A collator may take its samples apart, and a list would give it the stored ones.
            samples += [map_leaves(sample, lambda leaf, _: leaf)][: 2 - len(samples)]
        with suppress(Exception):
            digests.append(digest(reader.collate(samples, seed_for("probe"))))
        return digests

    def _evolving(self, indices: list[int], changed: list[Place]) -> list[str]:
        """A cache or a note of the last sample is the same after the same one. A count is not."""
        tracker = self._reader.tracker
        places = list(filter(tracker.is_initial, dict.fromkeys(changed)))
        self._read(indices[:2])
        before = list(map(tracker.value_at, places))
        self._read(indices[:2])
        pairs = zip(places, before, strict=True)
        return [name_of(at) for at, old in pairs if not _is_same(old, tracker.value_at(at))]


def _is_same(old: Any, new: Any) -> bool:
    is_sized = isinstance(old, list | dict) and isinstance(new, list | dict)
    return old is new or (not (is_sized and len(old) != len(new)) and are_alike(old, new, {}))


def _exact(digests: list[Digest]) -> list[str]:
    return [own.exact for own in digests]


@contextmanager
def _as_another_worker(dataset: object) -> Iterator[None]:
    info = torch.utils.data.get_worker_info()
    place = (info.num_workers - 1, info.num_workers, info.seed + 1) if info else None
    with as_worker(place, dataset):
        yield
