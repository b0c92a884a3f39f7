"""`isotrain train CONFIG.py`, `eval` and `export`, and upstream's own tools on the results."""

import json
import shutil
import socket
import sys

import isotrain
import pytest
import torch
from helpers import COMMAND, FIXTURES, JOBS, Small, assert_same, in_order, log, torchrun, weights
from isotrain._runner.upstream_files import read_pth
from safetensors.torch import load_file
from stock import STOCK, data_folder, start, train, with_new, with_old  # noqa: F401

pytest.importorskip("mmengine")
sys.path.append(str(JOBS))
import toy_parts

pytestmark = pytest.mark.slow
VARIABLES = {"PYTHONPATH": str(JOBS), "PYTHONWARNINGS": "ignore"}
HOOKS = [
    {"type": "Restless"},
    {"type": "OnEachBatch"},
    {"type": "EMAHook", "momentum": 0.2, "update_buffers": True},
    {"type": "SyncBuffersHook"},
]
HOOKS_OFF_THE_BATCH = [HOOKS[0], {"type": "OnEachShard"}, *HOOKS[2:]]


def command(folder, *words, status=0, **variables):
    return start([COMMAND, *words], folder, VARIABLES | variables, status)


def write_config(path, **changes):
    cfg = toy_parts.config("", **changes)
    cfg.pop("work_dir")
    cfg.custom_imports.imports.append("config_probes")
    cfg.dump(path)


def test_a_configs_run_is_audited_rewound_and_verified(tmp_path):
    keys = {"isotrain.keep_last": 3, "default_hooks.checkpoint.interval": 1}
    keys["default_hooks.checkpoint.save_best"] = "auto"
    write_config(tmp_path / "toy.py", custom_hooks=HOOKS, **keys)
    words = "train", "toy.py", "--shards", 3, "--work-dir", "run", "--audit-every", 2
    assert "warning" not in command(tmp_path, *words, "--nproc", 2)[1]
    unbroken = weights(tmp_path / "run")
    command(tmp_path, "rewind", "run", "--skip", "5-7")
    assert sorted(path.name for path in tmp_path.glob("run/e*.pth")) == ["epoch_1.pth"]
    _, messages = command(tmp_path, *words)
    assert "step 4 was repeated, and matches" in messages and weights(tmp_path / "run") != unbroken
    elsewhere = "--set", "default_hooks.checkpoint.out_dir=bucket"
    # The checkpoint's hook knows the run's best file, and would replace it.
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("run/**/*")}
    output, _ = command(tmp_path, "verify", "run", "--nproc", 2, "--steps", "4-", *elsewhere)
    assert not (tmp_path / "bucket").exists()
    assert before == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("run/**/*")}
    assert "steps 4 to 9, on 2 ranks: 6 fingerprints and 2 checkpoints match" in output


def test_a_users_config_trains_as_its_name_says_on_any_processes_and_is_scored(tmp_path):
    best = {"default_hooks.checkpoint.save_best": "auto"}
    write_config(tmp_path / "toy_3xb4.py", custom_hooks=HOOKS, **best)
    output, messages = command(tmp_path, "train", "toy_3xb4.py")
    whole, other = tmp_path / "work_dirs/toy_3xb4", tmp_path / "other"
    assert messages.splitlines() == [
        "3 shards of 4 samples (the config's name says 3xb4), on 1 process",
        f"fingerprint after step 9: {log(whole, 'train')[-1]['fingerprint']}",
    ]
    assert output.endswith(f"weights: {whole}/epoch_3.pth\n")

    # The signal comes while the average is in the model's place.
    again = "train", "toy_3xb4.py", "--work-dir", other, "--nproc"
    output, messages = command(tmp_path, *again, 2, status=75, STOP_IN_VALIDATION="6")
    assert (
        output.count("the master was here") == 2 and "stopped by a signal after step 6" in messages
    )
    assert len(log(other, "val")) == 1
    _, messages = command(tmp_path, *again, 3)
    assert "warning" not in messages and weights(other) == weights(whole)
    scores = [[line["toy/acc"] for line in log(own, "val")] for own in (whole, other)]
    assert scores[0] == scores[1] and len(scores[0]) == 3

    for choice, expected in [("last", scores[0][-1]), ("best", max(scores[0]))]:
        output, _ = command(tmp_path, "eval", other, "--weights", choice, "--nproc", 2, "--json")
        assert json.loads(output)["metrics"] == {"toy/acc": expected, "toy/samples": 11}


@pytest.mark.long
@pytest.mark.parametrize(
    ("hooks", "flags", "new_start"),
    [
        (HOOKS, [], "starting 2 processes again, from the last checkpoint"),
        (HOOKS_OFF_THE_BATCH, [], None),
        (HOOKS_OFF_THE_BATCH, ["--max-restarts=1"], "saving, in order to start again on 3"),
    ],
    ids=["a hook on the batch", "live", "replaced"],
)
def test_a_config_that_loses_a_process_goes_on_with_the_rest(hooks, flags, new_start, tmp_path):
    keys = {"optim_wrapper.accumulative_counts": 3, "model.dropout": 0.2}
    write_config(tmp_path / "toy_3xb4.py", custom_hooks=hooks, **keys)
    command(tmp_path, "train", "toy_3xb4.py", "--work-dir", "whole")
    words = "train", "toy_3xb4.py", "--work-dir", "run", "--nproc", 3, "--min-nproc", 2, *flags
    _, messages = command(tmp_path, *words, KILL_AT="7", KILL_SHARD="1", KILL_ONCE="killed")
    assert ("going on after step 7, on 2 processes" in messages) == (hooks is not HOOKS), messages
    assert new_start in messages if new_start else "start" not in messages, messages
    run, whole = tmp_path / "run", tmp_path / "whole"
    assert weights(run) == weights(whole)
    assert (run / "fingerprints.bin").read_bytes() == (whole / "fingerprints.bin").read_bytes()


def test_a_split_optimizer_gives_upstreams_file_its_whole_state(tmp_path):
    write_config(tmp_path / "toy_3xb4.py", **{"default_hooks.checkpoint.interval": 1})
    words = "train", "toy_3xb4.py", "--work-dir"
    command(tmp_path, *words, "whole")
    command(tmp_path, *words, "split", "--split-optimizer", "--nproc", 2)
    whole, split = (read_pth(str(tmp_path / run / "epoch_3.pth")) for run in ["whole", "split"])
    assert whole["optimizer"]["state"] and weights(tmp_path / "whole") == weights(
        tmp_path / "split"
    )
    torch.testing.assert_close(
        split["optimizer"]["state"], whole["optimizer"]["state"], rtol=0, atol=0
    )


@pytest.mark.long
def test_a_configs_run_keeps_its_choice_of_kernels(tmp_path):
    write_config(tmp_path / "toy.py")
    words = "train", "toy.py", "--work-dir", "run"
    command(tmp_path, *words, "--fast-kernels")
    assert "`fast_kernels` was true" in command(tmp_path, *words, status=2)[1]
    command(tmp_path, "verify", "run")


def test_mistakes_end_with_one_message_and_status_2(tmp_path):
    write_config(tmp_path / "toy_2xb4.py")
    (tmp_path / "broken.py").write_text("model = dict(")
    no_last = "--cfg-options", "default_hooks.checkpoint.save_last=False"
    output, messages = command(tmp_path, "train", "toy_2xb4.py", *no_last)
    assert output.endswith("model.safetensors\n") and "went on after epoch_2.pth" in messages
    for words, message in [
        (["toy_2xb4.py", "--cfg-options", "model.dropout=0.5"], "model.dropout"),
        (["missing.py"], "there is no config missing.py"),
        (["broken.py"], "broken.py cannot be read: SyntaxError"),
        (["toy_2xb4.py", "--gpus", 2], "with --shards"),
        (["toy_2xb4.py", "--cfg-options", "max_epochs"], "takes KEY=VALUE, and not max_epochs"),
        (["toy_2xb4.py", "--auto-scale-lr"], "needs `auto_scale_lr.base_batch_size`"),
        (["toy_2xb4.py", "--nproc", 3], "3 processes are too many for 2 shards"),
    ]:
        _, messages = command(tmp_path, "train", *words, status=2)
        assert messages.count(message) == 1 and "Traceback" not in messages, messages


def test_a_scripts_run_is_exported_with_its_classes(tmp_path):
    model, options = Small(), {"max_epochs": 1, "meta": {"CLASSES": ["a", "b", "c"]}}
    isotrain.Runner(model, isotrain.SGD(0.1), work_dir=tmp_path / "run", **options).run(in_order())
    words = "export", "run", "--format", "mmcv", "--out", "out/model.pth"
    command(tmp_path, *words)
    saved, loaded = torch.load(tmp_path / "out/model.pth"), Small()
    loaded.load_state_dict(saved["state_dict"])
    assert_same(loaded, model)
    assert saved["meta"] == {
        "CLASSES": ["a", "b", "c"],
        "dataset_meta": {"classes": ["a", "b", "c"]},
    }
    assert "pass --force" in command(tmp_path, *words, status=2)[1]
    assert (
        "run has no ema weights"
        in command(tmp_path, *words, "--force", "--weights", "ema", status=2)[1]
    )


@with_new
@pytest.mark.long
def test_upstreams_tools_train_with_the_runner_type_and_read_the_folder(data, tmp_path):
    stock, ours, theirs = STOCK["faster-rcnn"], tmp_path / "ours", tmp_path / "theirs"
    best = {"default_hooks.checkpoint.save_best": "auto"}
    train(stock, data, ours, **best)

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    tools, variables = (
        stock.root / "tools",
        stock.variables | {"PORT": str(port), "MPLBACKEND": "agg"},
    )
    variables["PATH"] = f"{COMMAND.parent}:/usr/bin:/bin"
    options = stock.options(
        runner_type="isotrain.mmengine.Runner", **best, **{"isotrain.shards": 3}
    )
    words = ["bash", tools / "dist_train.sh", stock.path, 2, "--work-dir", theirs, "--cfg-options"]
    start([*words, *options], data, variables)
    assert weights(theirs) == weights(ours)

    # This dumped config names isotrain's runner, which tests as upstream's does.
    (best_file,), name = ours.glob("best_*.pth"), stock.path.name
    for config in (ours / name, theirs / name):
        words = [
            sys.executable,
            tools / "test.py",
            config,
            best_file,
            "--work-dir",
            tmp_path / "test",
        ]
        small = "--cfg-options", "test_dataloader.dataset.pipeline.1.scale=(133,80)"
        assert "coco/bbox_mAP" in start([*words, *small], data, variables)[0]
    (scalars,) = ours.glob("*/vis_data/scalars.json")
    words = [sys.executable, tools / "analysis_tools/analyze_logs.py", "plot_curve", scalars]
    start([*words, "--keys", "loss", "--out", tmp_path / "loss.png"], data, variables)
    assert (tmp_path / "loss.png").exists()
    code = "from mmdet.apis import *\n"
    code += f"model = init_detector('{ours / name}', '{best_file}', device='cpu')"
    output, _ = start(
        [sys.executable, "-c", f"{code}; print(model.dataset_meta['classes'])"], data, variables
    )
    assert "('person', 'bicycle'," in output


@pytest.mark.long
@with_new
def test_hooks_that_combine_the_gpus_values_do_as_under_ddp(tmp_path):
    precise = {"type": "mmpretrain.PreciseBNHook", "num_samples": 24, "interval": 2}
    write_config(tmp_path / "toy_3xb4.py", custom_hooks=[*HOOKS[1:], precise])
    for nproc in (1, 2):
        command(tmp_path, "train", "toy_3xb4.py", "--nproc", nproc, "--work-dir", nproc)
    assert weights(tmp_path / "1") == weights(tmp_path / "2")
    script = JOBS / "upstream_2.py", "toy_3xb4.py", "upstream", "randomness.seed=3"
    start([*torchrun(3), *script], tmp_path, VARIABLES)
    for name in ("epoch_2.pth", "epoch_3.pth"):
        ours, theirs = (torch.load(tmp_path / own / name) for own in ("1", "upstream"))
        for part in ("state_dict", "ema_state_dict"):
            torch.testing.assert_close(ours[part], theirs[part])


@with_old
@pytest.mark.parametrize("priority", [pytest.param(49, marks=pytest.mark.long), "NORMAL"])
def test_1x_goes_on_from_a_pth_with_its_average_and_is_scored(priority, data, tmp_path):
    stock, whole, resumed = STOCK["deit"], tmp_path / "whole", tmp_path / "resumed"
    options = {"evaluation.save_best": "accuracy_top-5"}
    hooks = [{"type": "EMAHook", "momentum": 0.3, "priority": priority}]
    (tmp_path / "own.py").write_text(f"_base_ = {str(stock.path)!r}\ncustom_hooks = {hooks}")
    words = [
        "train",
        tmp_path / "own.py",
        "--shards",
        3,
        "--cfg-options",
        *stock.options(**options),
    ]
    command(data, *words, "--work-dir", whole, **stock.variables)
    words += ["--work-dir", resumed, "--resume-from", whole / "epoch_1.pth", "--nproc", 2]
    command(data, *words, "--time-limit", "1s", status=None, **stock.variables)
    command(data, *words, **stock.variables)
    assert weights(resumed) == weights(whole) and list(whole.glob("best_*.pth"))

    output, _ = command(data, "eval", whole, "--weights", "best", "--json", **stock.variables)
    assert json.loads(output)["metrics"]["accuracy_top-5"] == max(
        line["accuracy_top-5"] for line in log(whole, "val")
    )
    meta = torch.load(resumed / "latest.pth")["meta"]
    assert (meta["epoch"], meta["iter"], len(meta["CLASSES"])) == (2, 6, 1000)


def train_toy_of_1x(work_dir, *flags, status=0):
    words = "train", JOBS / "toy_1_3xb4.py", "--work-dir", work_dir, *flags
    return command(work_dir.parent, *words, status=status, **STOCK["deit"].variables)


@with_old
def test_a_stored_run_of_1x_resumes(tmp_path):
    """The fixture was killed after its fourth step. Never change it: add one."""
    old, new = tmp_path / "old", tmp_path / "new"
    shutil.copytree(FIXTURES / "config-run-1.x", old)
    assert "from step 4" in train_toy_of_1x(old)[1]
    train_toy_of_1x(new)
    resumed, unbroken = (load_file(own / "model.safetensors") for own in (old, new))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=1e-6)


@with_old
def test_1x_takes_amp_and_keeps_its_bits(tmp_path):
    full, one, two = (tmp_path / name for name in ["full", "one", "two"])
    train_toy_of_1x(full)
    train_toy_of_1x(one, "--amp")
    train_toy_of_1x(two, "--amp", "--nproc", 2)
    assert weights(two) == weights(one) != weights(full)
    half, whole = (load_file(own / "model.safetensors") for own in (one, full))
    torch.testing.assert_close(half, whole, rtol=0, atol=0.02)


@with_old
def test_1x_follows_its_loaders_options_and_a_file_with_longer_epochs(tmp_path):
    whole, short = tmp_path / "whole", tmp_path / "short"
    options = (
        "--cfg-options",
        "checkpoint_config.interval=1",
        "data.train.count=40",
        "data.train_dataloader.drop_last=True",
    )
    output = "".join(train_toy_of_1x(whole, *options, "data.train_dataloader.shuffle=False"))
    assert "[3][3/3]" in output
    assert "data.shuffle" in train_toy_of_1x(whole, *options, status=2)[1]

    resume = "--resume", whole / "epoch_2.pth", "--cfg-options", "data.train.count=12"
    assert "took 6 iterations" in train_toy_of_1x(short, *resume)[1]
    assert 0.5 < log(short, "train")[-1]["loss"] < 2


def test_load_from_counts_if_there_is_nothing_to_resume(tmp_path):
    write_config(tmp_path / "toy_2xb4.py", **{"optim_wrapper.optimizer.lr": 0})
    initial = toy_parts.Toy().state_dict()
    torch.save(initial, tmp_path / "start.pth")
    for _ in range(2):
        command(tmp_path, "train", "toy_2xb4.py", "--load-from", "start.pth", "--resume")
    trained = load_file(tmp_path / "work_dirs/toy_2xb4/model.safetensors")
    assert torch.equal(trained["head.weight"], initial["head.weight"])
