"""Checks that TensorBoard's own reader finds in a run's events exactly what its log holds."""

import json
import sys
from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

run = Path(sys.argv[1])
events = EventAccumulator(str(run / "tensorboard"), size_guidance={"scalars": 0}).Reload()
lines = [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]
for mode, key in [("train", "loss"), ("train", "lr"), ("val", "accuracy")]:
    expected = [
        (line["step"], np.float32(line[key]), line["wall_time"])
        for line in lines
        if line["mode"] == mode
    ]
    found = [
        (event.step, event.value, event.wall_time) for event in events.Scalars(f"{mode}/{key}")
    ]
    assert expected and found == expected, (mode, key, found, expected)
