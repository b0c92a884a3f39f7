"""`isotrain launch --min-nproc` and `--min-nnodes`, and `isotrain resize`."""

import os
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
from helpers import COMMAND, ROOT, Job, launcher, log, run, weights

pytestmark = pytest.mark.slow
TIMED = {"log.jsonl", "starts.jsonl", "run.json", "state.json", "index.json"}
NEW_START = "again, from the last checkpoint"


def outputs(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    found = {
        str(path.relative_to(folder)): path.name in TIMED or path.read_bytes()
        for path in files
        if path.parent.name != "tensorboard"
    }
    timings = {"samples_per_s", "seconds", "wall_time"}
    lines = log(folder, "train") + log(folder, "val")
    return found | {"log": [{key: line[key] for key in line.keys() - timings} for line in lines]}


def assert_as_unbroken(folder, kind, steps, messages):
    unbroken = folder.with_name(f"unbroken-{kind}")
    if not unbroken.exists():
        run(launcher(1), "elastic.py", unbroken, kind, steps)
    own, expected = outputs(folder), outputs(unbroken)
    assert own.keys() == expected.keys(), messages
    assert not [name for name in own if own[name] != expected[name]], messages


def children(job):
    pid = job.process.pid
    try:
        return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))
    except OSError:
        return []


def wait_for_steps(job, folder, steps):
    """Returns False if the job ends first."""
    record = folder / "fingerprints.bin"
    before, began = record.stat().st_size if record.exists() else 0, time.monotonic()
    while not record.exists() or record.stat().st_size < before + 40 * steps:
        assert time.monotonic() - began < 200
        if job.process.poll() is not None:
            return False
        time.sleep(0.005)
    return True


@pytest.mark.parametrize(
    ("kind", "kills"),
    [
        ("stream", ["step:3:0", "change:3:1", "val:12:0"]),
        pytest.param("stream", ["save:8:0", "metric:12:0", "hook:15:0"], marks=pytest.mark.long),
        pytest.param("sampled", ["step:2:3", "step:7:0", "val:12:1"], marks=pytest.mark.long),
    ],
    ids=str,
)
def test_the_survivors_go_on_to_the_files_of_an_unbroken_run(kind, kills, tmp_path):
    job = Job(launcher(4, "--min-nproc", "1"), "elastic.py", tmp_path / "run", kind, 20, *kills)
    messages = job.end()
    assert messages.count("was killed by signal") == 3 and NEW_START not in messages, messages
    assert job.stdout.count("started") == 4 and job.stdout.endswith("rank 0 of 1\n")
    assert_as_unbroken(tmp_path / "run", kind, 20, messages)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["stream", "sampled", "heavy"])
def test_a_job_grows_and_shrinks_and_only_the_newcomers_stay(kind, tmp_path):
    folder, slowly = tmp_path / "run", {"STEP_SECONDS": "0.25"}
    job = Job(launcher(2, "--min-nproc", "1"), "elastic.py", folder, kind, 120, variables=slowly)
    assert wait_for_steps(job, folder, 2)
    first = children(job)
    for nproc in [4, 3]:
        words = [COMMAND, "resize", folder, f"--nproc={nproc}"]
        assert not subprocess.run(words, check=False, timeout=200).returncode, job.end()
        assert wait_for_steps(job, folder, 3) and len(children(job)) == nproc
    for pid in [] if kind == "heavy" else first:
        os.kill(pid, signal.SIGKILL)
        assert wait_for_steps(job, folder, 3)
    messages = job.end()
    assert NEW_START not in messages and job.stdout.count("started") == 4, messages
    assert_as_unbroken(folder, kind, 120, messages)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["stream", "sampled"])
def test_a_job_saves_before_a_newcomer_has_loaded_a_batch(kind, tmp_path):
    folder, variables = tmp_path / "run", {"STEP_SECONDS": "0.25", "STOP_AT_CHANGE": "1"}
    how = launcher(1, "--min-nproc", "1")
    job = Job(how, "elastic.py", folder, kind, 120, variables=variables)
    assert wait_for_steps(job, folder, 2)
    subprocess.run([COMMAND, "resize", folder, "--nproc=2"], check=False, timeout=200)
    assert "on 2 processes" in job.end(75)
    for out in [folder, tmp_path / "unbroken"]:
        run(launcher(1), "elastic.py", out, kind, 120)
    assert weights(folder) == weights(tmp_path / "unbroken")


@pytest.mark.long
@pytest.mark.skipif(torch.__version__ < "2.11", reason="the plug-in needs torch 2.11")
def test_ranks_on_devices_are_lost_at_random_and_replaced(tmp_path):
    how, folder = launcher(3, "--min-nproc=1", "--max-restarts=99"), tmp_path / "run"
    job = Job(how, "elastic.py", folder, "on a device", 300, variables={"STEP_SECONDS": "0.1"})
    draw = random.Random(0)
    for _ in range(4):
        assert wait_for_steps(job, folder, 4), job.end()
        time.sleep(draw.random())
        os.kill(draw.choice(children(job)), signal.SIGKILL)
        while "warning" in (line := job.process.stderr.readline()) or "3 processes" not in line:
            assert line and NEW_START not in line, job.end()
    assert_as_unbroken(folder, "on a device", 300, job.end())


@pytest.mark.long
def test_a_hooks_first_change_on_rank_0_alone_is_not_lost_with_it(tmp_path):
    how = launcher(2, "--min-nproc", "1")
    messages = run(how, "elastic.py", tmp_path / "run", "stream", 8, "scored:6:0")
    assert "the state of Watching on rank 0" in messages and NEW_START in messages, messages
    assert_as_unbroken(tmp_path / "run", "stream", 8, messages)


@pytest.mark.long
def test_state_that_is_too_large_to_mirror_sends_the_survivors_back_to_the_checkpoint(tmp_path):
    how = launcher(2, "--min-nproc", "1")
    messages = run(how, "elastic.py", tmp_path / "run", "heavy", 8, "step:6:1")
    assert "own attributes and buffers take 7 MiB, and rank 1 was killed" in messages
    assert f"starting 1 process {NEW_START}" in messages
    assert_as_unbroken(tmp_path / "run", "heavy", 8, messages)


@pytest.mark.long
def test_the_average_of_buffers_that_each_shard_has_its_own_of_stays_shard_0s(tmp_path):
    how, kills = launcher(4, "--min-nproc", "1"), ["val:6:1", "step:9:0"]
    messages = run(how, "elastic.py", tmp_path / "run", "own buffers", 14, *kills)
    assert "the moving average of shard 0's own `6.running_mean` is gone" in messages
    assert messages.count(NEW_START) == 1 and "changed between steps" not in messages
    assert_as_unbroken(tmp_path / "run", "own buffers", 14, messages)


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "restarts", "words"),
    [
        ("sound", 1, "`Meddling.total` has another value in the process that has joined"),
        ("global", 1, "goes on without it: it computes step"),
        ("twice", 1, "goes on without it: the program is past its first run"),
        ("early", 0, f"starting 2 processes {NEW_START}"),
    ],
    ids=["sound", "global", "twice", "early"],
)
def test_a_process_that_starts_late_leaves_the_weights_alone(kind, restarts, words, tmp_path):
    how = launcher(3, "--min-nproc=1", f"--max-restarts={restarts}")
    messages = run(how, "misfits.py", tmp_path / "run", kind, "kill")
    assert words in messages and messages.count(NEW_START) == (kind == "early"), messages
    assert ("cannot join" in messages) == (kind in ("global", "twice")), messages
    run(launcher(3), "misfits.py", tmp_path / "unbroken", kind)
    assert weights(tmp_path / "run") == weights(tmp_path / "unbroken")


@pytest.mark.long
def test_a_signal_ends_a_script_after_a_run_that_has_lost_a_process(tmp_path):
    job = Job(launcher(2, "--min-nproc=1"), "misfits.py", tmp_path / "run", "lingering", "kill")
    assert job.process.stdout.readline() == "finished\n"
    job.process.terminate()
    assert job.process.wait(30) == -signal.SIGTERM


@pytest.mark.long
def test_an_error_is_not_retried_and_deaths_at_one_step_are_diagnosed(tmp_path):
    how = launcher(4, "--min-nproc", "1")
    messages = run(how, "elastic.py", tmp_path / "a", "stream", 8, "error:2:1", status=1)
    assert "ZeroDivisionError" in messages and "going on" not in messages
    messages = run(how, "elastic.py", tmp_path / "b", "stream", 8, "step:2:0:always", status=1)
    assert "error: ranks have died 3 times at step 3, so the cause is in the job" in messages


@pytest.mark.long
@pytest.mark.parametrize("kind", ["stream", "overlapping"])
def test_a_host_is_cut_off_joins_again_loses_a_rank_and_leaves(kind, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    from hosts import MASTER, can_make_hosts, two_hosts

    if not can_make_hosts():
        pytest.skip("needs the right to make network namespaces")
    flags = "--nnodes=2", f"--master={MASTER}", "--min-nnodes=1", "--link-timeout=2s"
    folder, steps, slowly = tmp_path / "0", 200, {"STEP_SECONDS": "0.2"}
    with two_hosts(None) as hosts:

        def start(host):
            how = [*hosts[host], *launcher(2, *flags, f"--node-rank={host}")]
            return Job(how, "elastic.py", tmp_path / str(host), kind, steps, variables=slowly)

        def set_address(action):
            words = "ip", "address", action, "10.0.0.2/24", "dev", "eth0"
            subprocess.run([*hosts[1], *words], check=True)

        first, second = start(0), start(1)
        assert wait_for_steps(first, folder, 3), first.end()
        set_address("delete")
        assert "lost contact with the launcher of rank 0" in second.end(1)
        assert wait_for_steps(first, folder, 3), first.end()
        set_address("add")
        second = start(1)
        while "on 4 processes" not in (line := second.process.stderr.readline()):
            assert line, first.end()
        for job in [first, second]:
            assert wait_for_steps(first, folder, 3), first.end()
            os.kill(children(job)[0], signal.SIGKILL)
        assert wait_for_steps(first, folder, 3), first.end()
        second.process.terminate()
        assert "this host has left the job" in second.end(75)
        messages = first.end()
    assert NEW_START not in messages and "on 1 process of 1 host" in messages, messages
    assert not (tmp_path / "1").exists()
    assert_as_unbroken(folder, kind, steps, messages)


@pytest.mark.long
@pytest.mark.skipif("ISOTRAIN_TEST_KILLS" not in os.environ, reason="is for `make test-kills`")
def test_many_kills_at_random_moments_change_no_file(tmp_path):
    kills = new_starts = seed = 0
    while kills < 200:
        seed += 1
        draw, folder = random.Random(seed), tmp_path / str(seed)
        how = launcher(4, "--min-nproc", "1", "--max-restarts", "999")
        with (tmp_path / "messages").open("w+") as file:
            job = Job(
                how, "elastic.py", folder, "stream", 3000, stdout=subprocess.DEVNULL, stderr=file
            )
            while wait_for_steps(job, folder, 4):
                time.sleep(draw.random() / 2)
                file.seek(0)
                is_alone = file.read().rpartition(", on ")[2].startswith("1")
                if not is_alone and len(pids := children(job)) > 1:
                    os.kill(draw.choice(pids[:2] + pids[:3]), signal.SIGKILL)
                    kills += 1
            file.seek(0)
            messages = file.read()
        assert job.process.returncode == 0, messages
        assert_as_unbroken(folder, "stream", 3000, messages)
        new_starts += messages.count(NEW_START)
    print(f"{kills} kills in {seed} runs, and {new_starts} new starts")
    assert new_starts <= kills / 10
