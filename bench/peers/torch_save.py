"""Times `torch.save` of a ResNet-50 and its AdamW state into the given folder."""

import json
import statistics
import sys
import time
from pathlib import Path

import torch

from peers.models import build


def main() -> None:
    folder, classes = Path(sys.argv[1]), int(sys.argv[2])
    model = build("resnet50", classes)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(2, 3, 32, 32)).sum().backward()
    optimizer.step()
    seconds = []
    for _ in range(5):
        path = folder / "checkpoint.pth"
        start = time.perf_counter()
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
        seconds.append(time.perf_counter() - start)
        path.unlink()
    print(json.dumps({"seconds": statistics.median(seconds)}))


if __name__ == "__main__":
    main()
