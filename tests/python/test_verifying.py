"""Fingerprints, and the commands that must name a planted fault."""

import json
import platform
import re
import socket
import subprocess
import sys

import isotrain
import pytest
import torch
from helpers import (
    COMMAND,
    ENVIRONMENT,
    JOBS,
    Job,
    Small,
    in_order,
    launcher,
    log,
    weights,
)
from isotrain._data.hashing import digest_of
from isotrain._data.source import CPU
from jobs import planted

HOST = socket.gethostname()


def command(*words, status=0, env=ENVIRONMENT, **options):
    done = subprocess.run(
        [COMMAND, *map(str, words)],
        env=env,
        capture_output=True,
        text=True,
        timeout=240,
        check=False,
        **options,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def parting(first, second):
    found = json.loads(command("diff", first, second, "--json", status=1))
    return found["step"], found["part"], found["shards"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Crash(isotrain.Hook):
    def after_train_iter(self, runner):
        if runner.iter + 1 == 3:
            raise ZeroDivisionError


def test_diff_tells_the_data_the_forward_pass_and_the_gradient_apart(tmp_path):
    finished = planted.train(tmp_path / "sound")
    assert finished.fingerprint == log(tmp_path / "sound", "train")[-1]["fingerprint"]
    assert planted.train(tmp_path / "again") == finished
    assert finished.fingerprint in command("diff", tmp_path / "sound", tmp_path / "again")
    for fault, expected in [
        ("changed", (3, "data", [1])),
        ("clock-in-layer", (1, "forward", [])),
        ("flip-always", (3, "gradient", [])),
    ]:
        assert planted.train(tmp_path / fault, fault).fingerprint != finished.fingerprint
        assert parting(tmp_path / "sound", tmp_path / fault) == expected
    assert planted.train(tmp_path / "without", fingerprints=False).fingerprint is None
    assert "0 fingerprints and 2 checkpoints match" in command(
        "diff", tmp_path / "sound", tmp_path / "without"
    )


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("none", "step 3 was repeated, and matches its record"),
        (
            "changed",
            "at step 3: the data differs in shard 1. Shard 1 has 4 samples: 28, 29, 30, 31",
        ),
        ("flip-always", "at step 3: the gradient differs"),
    ],
)
def test_a_resume_compares_the_steps_that_it_repeats(fault, expected, tmp_path, caplog):
    with pytest.raises(ZeroDivisionError):
        planted.train(tmp_path, hooks=[Crash()])
    resumed = planted.train(tmp_path, fault, allow_new_model=True)
    assert expected in caplog.text and ("does not repeat" in caplog.text) == (fault != "none")
    assert resumed.fingerprint == planted.train(None, fault).fingerprint


def test_a_resume_names_the_variables_that_would_round_as_before(tmp_path, caplog, monkeypatch):
    with pytest.raises(isotrain.Interrupted):
        planted.train(tmp_path, time_limit=0)
    monkeypatch.setenv("MKL_CBWR", "COMPATIBLE")
    planted.train(tmp_path)
    assert "MKL_CBWR was not set, and is now COMPATIBLE" in caplog.text
    assert "start it with MKL_CBWR unset" in caplog.text


def test_a_rewound_run_skips_batches_as_a_loop_that_passes_over_them_does(tmp_path):
    def train(folder, passes_over=()):
        net = isotrain.DataParallel(Small(0.2), 2)
        adam = torch.optim.Adam(net.parameters())
        options = {"max_epochs": 2, "checkpoint_every": 2, "keep_last": 4, "progress": False}
        with isotrain.Run(net, in_order(), work_dir=folder, state={"adam": adam}, **options) as run:
            for batch in run.batches():
                if run.iter + 1 not in passes_over:
                    net.train_step(batch)
                    adam.step()
        return run.fingerprint

    first = train(tmp_path / "run")
    assert "rewound to step 2" in command("rewind", tmp_path / "run", "--skip", "4-5")
    assert first != train(tmp_path / "run") == train(tmp_path / "oracle", passes_over=[4, 5])
    assert weights(tmp_path / "run") == weights(tmp_path / "oracle")
    command("rewind", tmp_path / "run", "--to", 2)
    assert train(tmp_path / "run") == first


def test_a_batchs_digest_follows_order_shapes_and_text_but_no_path():
    def digest(value):
        return digest_of(value, CPU).read()

    a, b = torch.arange(4), torch.ones(4)
    unlike = [[a, b], [b, a], [a.view(2, 2), b], [a, b, "and/or so"], [a, b, "or/and so"]]
    assert len(set(map(digest, unlike))) == len(unlike)
    assert digest({"x": a, "y": b}) == digest({"y": b, "x": a}) != digest({"x": b, "y": a})
    assert digest([a, "/my data/1", "my data/1.png"]) == digest([a, "data/1", "/data/1.png"])


def test_diff_compares_an_average_that_no_step_reads(tmp_path):
    for decay in [0.5, 0.9]:
        planted.train(tmp_path / str(decay), hooks=[isotrain.Ema(decay)])
    assert "of ema.safetensors" in command("diff", tmp_path / "0.5", tmp_path / "0.9", status=1)


@pytest.mark.parametrize("options", [{"stateful": True}, {"manual_optimization": True}], ids=str)
def test_an_audit_on_one_rank_leaves_the_bits_alone_and_finds_the_clock(options):
    assert planted.train(None, audit_every=1, **options) == planted.train(None, **options)
    with pytest.raises(isotrain.Error, match="step 2: the model is not deterministic"):
        planted.train(None, "clock-in-layer", audit_every=2, **options)


@pytest.mark.slow
def test_an_audit_or_a_repeat_tells_the_machine_from_the_model_and_the_data():
    job = Job(launcher(3), "planted.py", "", "audits")
    messages = job.end()
    endings, last = json.loads(job.stdout), f"rank 2 on {HOST}"
    assert endings["none"] == endings["unaudited"] == planted.train(None).fingerprint
    assert endings["sync none"] == endings["sync unaudited"] != endings["none"]
    for kind in ["coupled", "manual", "teacher"]:
        assert endings[f"{kind} none"] == endings[f"{kind} unaudited"]
    sound = ["coupled none", "manual none", "teacher none", "kept rank", "rank_noise", "closure"]
    assert all(len(endings[name]) == 16 for name in sound), endings
    assert (
        messages.count("cannot compute a shard on another rank") == 3
        and "`2.last` holds a function" in messages
    )
    assert "since `3.1.rank` differs between the ranks" in messages
    for fault, expected in {
        "coupled flip-always": f"step 3: {last} is at fault: it gives shard 2 another gradient",
        "coupled skew-always": f"step 3: {last} is at fault: it gives shard 2 another loss",
        "coupled skew-once": f"step 3: {last} is at fault: it once gave shard 2 a loss",
        "teacher skew-always": f"step 3: {last} is at fault: it gives shard 2 another loss",
        "manual flip-always": f"step 3: {last} is at fault: it gives shard 2 another gradient",
        "manual skew-once": f"step 3: {last} is at fault: it once gave shard 2 a loss",
        "sync nan-on-a-rank": f"on {last}, but rank 0 on {HOST} finds it finite",
        "sync nan-in-data": "in shard 1, on samples [28, 29, 30, 31]. Rank 2 finds the same",
        "flip-once": f"step 3: {last} is at fault: it once gave shard 2 a gradient",
        "sync flip-once": f"step 3: {last} is at fault: it once gave shard 2 a gradient",
        "flip-always": f"step 3: {last} is at fault: it gives shard 2 another gradient",
        "clock-in-layer": "step 1: the model is not deterministic: the loss of shard 0",
        "nan-once": f"step 3: the loss was NaN in shard 2, on {last}, and is finite when",
        "nan-on-a-rank": f"on {last}, but rank 0 on {HOST} finds it finite",
        "nan-in-data": "in shard 1, on samples [28, 29, 30, 31]. Rank 2 finds the same",
    }.items():
        assert expected in endings[fault]
        assert endings[fault].startswith("NonFiniteError") == fault.endswith("nan-in-data")


@pytest.mark.slow
def test_a_script_is_verified_on_other_ranks_and_one_step_is_shown(tmp_path):
    folder, script = tmp_path / "run", JOBS / "planted.py"
    finished, before = planted.train(folder), contents(folder)
    output = command("launch", "--verify", "--nproc", 2, script, folder, "none")
    assert "steps 1 to 8, on 2 ranks: 8 fingerprints and 2 checkpoints match" in output
    assert finished.fingerprint in output and "the script goes on" not in output

    flags = ["--step", 3, "--write-batches", tmp_path / "batches", "--pdb"]
    program = [sys.executable, script, "elsewhere", "changed"]
    asked = "p step * 1001\ncontinue\n"
    output = command("verify", folder, *flags, "--", *program, status=1, input=asked, cwd=tmp_path)
    assert "3003" in output and "at step 3: the data differs in shard 1" in output
    assert torch.load(tmp_path / "batches/step-3-shard-1.pt")["indices"] == [28, 29, 30, 31]
    assert contents(folder) == before and not (tmp_path / "elsewhere").exists()
    assert "launch --verify" in command("verify", folder, status=2)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the instruction sets are x86's")
def test_a_launched_script_is_started_again_with_its_runs_instruction_sets(tmp_path):
    launch, script = ["launch", "--nproc", 1], [JOBS / "planted.py", tmp_path, "none"]
    first = command(*launch, *script, env=ENVIRONMENT | {"ATEN_CPU_CAPABILITY": "default"})
    command("rewind", tmp_path, "--to", 6)
    resumed = command(*launch, *script)
    assert "starting again with ATEN_CPU_CAPABILITY=default" in resumed
    head = re.search("fingerprint after step 8: .*", first)[0]
    assert head in resumed and "may round" not in resumed
    assert "8 fingerprints and 2 checkpoints match" in command(*launch, "--verify", *script)


@pytest.mark.slow
def test_check_passes_a_sound_script_and_leaves_no_folder(tmp_path):
    output = command(
        "launch", "--check", "--nproc", 2, JOBS / "planted.py", tmp_path / "a", "saves"
    )
    assert output.splitlines() == [
        "trained 6 steps in 3 shards on 2 ranks",
        "the same on 1 rank",
        "the same with other workers",
        "the same resumed after step 3",
        "check passed",
        f"warning: {tmp_path}/a.safetensors is not written, since this is only a check or a replay",
    ]
    assert not list(tmp_path.iterdir())


def assert_check_names(fault, *expected):
    words = ["launch", "--check=4", "--nproc", 1, JOBS / "planted.py", "unused", fault]
    output = command(*words, status=1)
    assert all(part in output for part in expected), output


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        ("clock-in-data", "differs from itself", "step 3", "is sample 29, number 2"),
        ("clock-in-layer", "differs from itself", "step 1", "the module `2` (Noise)"),
        ("hook-on-one-rank", "differs on 2 ranks, at step 2", "shard 2", "begins: `2.gain`"),
    ],
    ids=lambda case: case[0],
)
def test_check_names_the_sample_the_module_or_the_attribute(case):
    assert_check_names(*case)


@pytest.mark.slow
@pytest.mark.long
def test_check_names_a_dependence_on_the_workers_on_lost_state_or_on_an_order():
    assert_check_names("order-by-rank", "another order: the module `3` (Dropout) comes in place")
    assert_check_names("by-worker", "differs with other workers, at step 1", "is sample 0,")
    assert_check_names("forgetful-hook", "differs resumed after step 2, at step 3", "`2.gain`")
