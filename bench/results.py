"""What a benchmark reports."""

import statistics
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass
class Comparison:
    work: str
    unit: str
    more_is_better: bool
    # isotrain's figure and the peer's, from each round.
    rounds: list[tuple[float, float]]

    def row(self) -> str:
        ratios = [ours / peer if self.more_is_better else peer / ours for ours, peer in self.rounds]
        medians = [statistics.median(side) for side in zip(*self.rounds, strict=True)]
        ours, peer = (f"{median:,.{0 if median >= 100 else 1}f} {self.unit}" for median in medians)
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        return f"| {self.work} | {ours} | {peer} | {statistics.median(ratios):.2f}× | {spread} |"


def in_turn(rounds: int, sides: Mapping[str, Callable[[], T]]) -> dict[str, list[tuple[T, T]]]:
    """Pairs the first side's result in each round with that of each other side."""
    ours, *peers = sides
    found = [{name: measure() for name, measure in sides.items()} for _ in range(rounds)]
    return {peer: [(results[ours], results[peer]) for results in found] for peer in peers}


def print_table(nproc: int, results: Iterable[Comparison]) -> None:
    ranks = "1 rank" if nproc == 1 else f"{nproc} ranks"
    print(f"| Work on {ranks} | isotrain | The peer | Better by (median) | Range |")
    print("| --- | --- | --- | --- | --- |")
    for result in results:
        print(result.row(), flush=True)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
