"""OpenMMLab's stock configs keep their bits on any processes, and train as under upstream's DDP.

CI runs the names in `QUICK`, and `make test-stock-configs` runs all.
"""

import json
import os

import pytest
import torch
from helpers import COMMAND, log, weights
from safetensors.torch import load_file
from stock import STOCK, data_folder, start, train, train_under_ddp, with_new, with_old  # noqa: F401

QUICK = ["pspnet", "retinanet"]
NAMES = list(STOCK) if os.environ.get("ISOTRAIN_TEST_ALL_CONFIGS") else QUICK
pytestmark = pytest.mark.slow


def upstreams_log(folder):
    """The JSON lines of either generation, without their timings."""
    (file,) = [*folder.glob("*/vis_data/scalars.json"), *folder.glob("*.log.json")]
    lines = map(json.loads, file.read_text().splitlines())
    return [
        {key: value for key, value in line.items() if key not in ("time", "data_time")}
        for line in lines
        if "lr" in line or "step" in line
    ]


def rates_in(folder):
    lines = upstreams_log(folder)
    return [line["lr"] for line in lines if "loss" in line and line.get("mode") != "val"]


def last_pth(folder):
    files = [path for path in folder.rglob("*.pth") if path.stem.startswith(("epoch", "iter"))]
    return torch.load(max(files, key=lambda path: int(path.stem.partition("_")[2])))


def distance(first, second):
    floats = [name for name in first if first[name].is_floating_point()]
    return sum((first[name] - second[name]).double().square().sum() for name in floats).sqrt()


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[with_old, with_new][STOCK[name].generation - 1]) for name in NAMES],
)
def test_a_stock_config_keeps_its_bits_and_agrees_with_upstream(name, data, tmp_path):
    stock = STOCK[name]
    # `config_probes` looks for the package's name in the command line, also in that of a replay.
    one, two, upstream = (tmp_path / stock.package / own for own in ["1", "2", "upstream"])
    flags = ["--validate"] if stock.package == "mmaction" else []
    _, messages = train(stock, data, one, *flags, probes={"RECORD": str(tmp_path / "batches")})
    assert "warning" not in messages, messages

    # It dies in the last epoch, after any switch of the pipeline, and goes on in the middle of it.
    steps = log(one, "train")[-1]["step"]
    flags += ["--checkpoint-every", 1, *([] if NAMES is QUICK else ["--audit-every", 2])]
    probes = {"KILL_AT": str(steps - 2)}
    _, messages = train(stock, data, two, *flags, nproc=2, probes=probes, status=None)
    assert "killed" in messages and "warning" not in messages, messages
    _, messages = train(stock, data, two, *flags, nproc=2)
    assert f"from step {steps - 2}" in messages and "warning" not in messages, messages
    assert weights(two) == weights(one)
    start([COMMAND, "diff", one, two], data, {})
    if NAMES is not QUICK:
        live, at_two = (
            two.with_name("live"),
            probes | {"KILL_SHARD": "1", "KILL_ONCE": str(tmp_path / "killed")},
        )
        _, messages = train(stock, data, live, *flags, "--min-nproc=1", nproc=3, probes=at_two)
        print(name, "starts again" if "again, from the last" in messages else "goes on live")
        assert "was killed" in messages and weights(live) == weights(one), messages
        assert upstreams_log(live) == upstreams_log(one)
        output, messages = start([COMMAND, "verify", two], data, stock.variables)
        assert "warning" not in messages, messages
        assert f"verified: steps 1 to {steps}, on 1 rank: {steps} fingerprints" in output
    assert upstreams_log(two) == upstreams_log(one)
    torch.testing.assert_close(
        last_pth(two)["state_dict"], last_pth(one)["state_dict"], rtol=0, atol=0
    )

    train_under_ddp(stock, data, upstream, {"REPLAY": str(tmp_path / "batches")})
    initial, final = (torch.load(upstream / f"{own}.pt") for own in ["initial", "final"])
    ours = load_file(one / "model.safetensors")
    assert ours.keys() == final.keys()
    errors = json.loads((tmp_path / "batches/errors.json").read_text())
    print(name, distance(ours, final) / distance(initial, final), errors)
    assert len(errors) == steps and errors[0] == 0 and max(errors) < stock.tolerance
    assert distance(ours, final) < stock.tolerance * distance(initial, final)
    theirs = last_pth(upstream)["state_dict"]
    assert distance(last_pth(one)["state_dict"], theirs) < stock.tolerance * distance(
        initial, theirs
    )
    assert rates_in(one) == rates_in(upstream) and len(rates_in(one)) == steps


@with_old
@pytest.mark.skipif(NAMES is QUICK, reason="is for `make test-stock-configs`")
def test_a_gans_scores_are_the_same_after_a_resume(tmp_path):
    stock = STOCK["stylegan2"]
    metric = {"type": "MeansDistance", "num_images": 4}
    keys = {
        "_base_": str(stock.path),
        "custom_imports": {"imports": ["toy_gan_1", "config_probes"]},
        "model": {"generator": {"out_size": 16, "num_mlps": 1}, "discriminator": {"in_size": 16}},
        "data": {"_delete_": True, "samples_per_gpu": 2, "workers_per_gpu": 0}
        | {"train": {"type": "Noise"}, "val": {"type": "Noise"}},
        "evaluation": {"interval": 1, "metrics": {"_delete_": True, **metric}},
        "total_iters": 3,
        "log_config": {"interval": 1},
    }
    (tmp_path / "gan.py").write_text("".join(f"{key} = {own!r}\n" for key, own in keys.items()))
    words = [COMMAND, "train", "gan.py", "--shards", 2, "--checkpoint-every", 1, "--work-dir"]
    start([*words, "whole"], tmp_path, stock.variables)
    start([*words, "pieces"], tmp_path, stock.variables | {"KILL_AT": "2"}, status=None)
    assert "from step 2" in start([*words, "pieces"], tmp_path, stock.variables)[1]
    whole, pieces = (
        [line["fid"] for line in upstreams_log(tmp_path / own) if "fid" in line]
        for own in ["whole", "pieces"]
    )
    assert pieces == whole and len(set(whole)) == 3
    skipping = [*words, "skips", "--cfg-options", "isotrain.on_non_finite=skip"]
    assert "cannot undo the update" in start(skipping, tmp_path, stock.variables, status=2)[1]
