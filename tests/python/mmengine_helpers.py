"""What the tests of `isotrain.mmengine.Runner` share. Without mmengine, importing it skips them."""

import sys

import pytest
from helpers import JOBS

pytest.importorskip("mmengine")
sys.path.append(str(JOBS))
from isotrain.mmengine import Runner
from toy_parts import config

BEST = {"default_hooks.checkpoint.save_best": "toy/acc"}


@pytest.fixture(autouse=True)
def as_upstream_expects(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.setattr("mmengine.runner.runner.collect_env", dict)


def train(work_dir, by_epoch=True, shards=3, time_limit=None, **changes):
    engine = {"isotrain.shards": shards, "isotrain.time_limit": time_limit}
    runner = Runner.from_cfg(config(work_dir, by_epoch, **engine, **changes))
    runner.train()
    return runner
