"""A config's `custom_imports` names this, and variables say what it does to an isotrain run.

RECORD is a folder for each shard's batches and generators, for upstream's runner to replay.
KILL_AT is the step before which the last process is killed, and SIGNAL_IN a method after which it
is asked to stop.
"""

import os
import random
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch


def generators():
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def replay(step, shard):
    """Sets the generators as the recorded step found them, and returns its batch."""
    batch, states = torch.load(f"{os.environ['REPLAY']}/{step}-{shard}.pt")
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
            torch.save((batch, generators()), f"{os.environ['RECORD']}/{info.step}-{info.shard}.pt")
        return run(self, batch, trains, info)

    def killing(self, batch, info, trains):
        is_last = info.shard == self.settings.shards - 1
        if is_last and trains and os.environ.get("KILL_AT") == str(info.step):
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
