"""What a benchmark reports."""

import statistics
import sys
from collections.abc import Iterable
from dataclasses import dataclass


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


def print_table(nproc: int, results: Iterable[Comparison]) -> None:
    print(f"| Work on {nproc} rank(s) | isotrain | PyTorch | Better by (median) | Range |")
    print("| --- | --- | --- | --- | --- |")
    for result in results:
        print(result.row(), flush=True)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
