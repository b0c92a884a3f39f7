"""The promises on an accelerator: the tests' own plug-in, or the one of ISOTRAIN_TEST_DEVICE."""

import mock_device
import pytest
import torch
from helpers import DEVICE, launcher, run, weights

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        DEVICE == "mock" and torch.__version__ < "2.11", reason="the plug-in needs torch 2.11"
    ),
]


def results(folder):
    return {
        name: weights(folder / name)
        for name in ["own", "torch", "bf16", "fp16", "penalty", "synchronised"]
    }


@pytest.fixture(scope="module", autouse=True)
def plugin():
    if DEVICE == "mock":
        mock_device.library()


@pytest.fixture(scope="module")
def on_one_rank(tmp_path_factory):
    out = tmp_path_factory.mktemp("one-rank")
    run(launcher(0), "on_device.py", "train", out)
    return results(out)


def test_one_rank_runs_ahead_stops_on_bad_numbers_and_keeps_the_scripts_settings(tmp_path):
    run(launcher(0), "on_device.py", "alone", tmp_path)


def test_a_run_that_two_ranks_began_ends_on_one_with_the_same_bits(on_one_rank, tmp_path):
    run(launcher(2), "on_device.py", "stop", tmp_path)
    assert results(tmp_path) != on_one_rank
    assert "from step" in run(launcher(0), "on_device.py", "train", tmp_path)
    assert results(tmp_path) == on_one_rank


@pytest.mark.parametrize("options", [[], ["split"]], ids=["whole", "split"])
def test_the_devices_own_back_end_gives_the_same_bits(on_one_rank, tmp_path, options):
    ranks = min(2, torch.cuda.device_count()) if DEVICE == "cuda" else 2
    said = run(
        launcher(ranks, *(["--backend=nccl"] if DEVICE == "cuda" else [])),
        "on_device.py",
        "over its own back end",
        tmp_path,
        *options,
    )
    assert "through the host's memory" not in said
    assert results(tmp_path) == on_one_rank
