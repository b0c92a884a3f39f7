"""A config's `custom_imports` names this, and variables say what it does to an isotrain run.

RECORD is a folder for each shard's batches and generators, for upstream's runner to replay.
KILL_AT is the step before which the process of KILL_SHARD, or else of the last, is killed.
KILL_ONCE is a file that marks that it has been. In the validation after step STOP_IN_VALIDATION,
the last is asked to stop.
"""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch

errors = []


def generators():
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def flat(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def replay(model, step, shard):
    """Sets the generators and the parameters as the recorded step found them. Returns its batch.

    Batch norm on a few samples amplifies rounding from step to step. So each update is compared by
    itself: `errors` gets the last one's difference, relative to its size.
    """
    folder = os.environ["REPLAY"]
    recorded = torch.load(f"{folder}/{step}.pt")
    moved = (recorded - torch.load(f"{folder}/{step - 1}.pt")).norm() if step else 0
    errors.append(float((flat(model) - recorded).norm() / (moved or 1e-30)))
    if shard == 0:
        Path(folder, "errors.json").write_text(json.dumps(errors))
    parameters = list(model.parameters())
    for own, values in zip(
        parameters, recorded.split([own.numel() for own in parameters]), strict=True
    ):
        own.data.copy_(values.view(own.shape))
    batch, states = torch.load(f"{folder}/{step}-{shard}.pt")
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
    return batch


def _watch_steps():
    import isotrain
    from isotrain._parallel.passes import Passes
    from isotrain._parallel.steps import Steps

    run, forward = Steps.run, Passes._forward

    def recording(self, batch, trains, info):
        if trains and "RECORD" in os.environ:
            isotrain._base.context.follow_torch(again=True)
            Path(os.environ["RECORD"]).mkdir(exist_ok=True)
            if info.shard == 0:
                torch.save(flat(self.module), f"{os.environ['RECORD']}/{info.step}.pt")
            torch.save((batch, generators()), f"{os.environ['RECORD']}/{info.step}-{info.shard}.pt")
        return run(self, batch, trains, info)

    def killing(self, batch, info, trains):
        is_last = info.shard == self.settings.shards - 1
        victim, mark = os.environ.get("KILL_SHARD"), os.environ.get("KILL_ONCE")
        may_die = (victim == str(info.shard) if victim else is_last) and not (
            mark and Path(mark).exists()
        )
        if may_die and trains and os.environ.get("KILL_AT") == str(info.step):
            if mark:
                Path(mark).touch()
            # The checkpoint before this step is written on another thread.
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)
        if is_last and not trains and os.environ.get("STOP_IN_VALIDATION") == str(info.step):
            os.kill(os.getpid(), signal.SIGTERM)
        return forward(self, batch, info, trains)

    Steps.run, Passes._forward = recording, killing


def _register_a_loader_for_biggan():
    """Its config is for CIFAR-10, which is in memory. The tests have files."""
    from mmcls.datasets import PIPELINES, pipelines

    @PIPELINES.register_module(force=True)
    class LoadAndNormalize(pipelines.Normalize):
        def __call__(self, results):
            return super().__call__(pipelines.LoadImageFromFile()(results))


def _import_mmocr():
    """It asserts that mmcv and mmdet are no newer than it is."""
    import mmdet  # noqa: F401

    with mock.patch("mmcv.__version__", "2.0.1"), mock.patch("mmdet.__version__", "3.1.0"):
        import mmocr  # noqa: F401


if "isotrain" in sys.modules:
    _watch_steps()
if "old_packages" in os.environ["PYTHONPATH"]:
    if "biggan" in " ".join(sys.argv):
        _register_a_loader_for_biggan()
elif "mmocr" in " ".join(sys.argv):
    _import_mmocr()
