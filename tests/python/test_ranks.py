"""The promises, on real processes."""

import gzip
import importlib.util
import signal
import time

import pytest
from helpers import (
    ROOT,
    TEST_DATA,
    Job,
    launcher,
    log,
    run,
    torchrun,
    weights,
    with_test_data,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "script", ["resnet.py", pytest.param("transformer.py", marks=pytest.mark.long)]
)
def test_the_same_bits_on_1_2_and_3_processes_and_after_a_kill(script, tmp_path):
    for nproc, workers in [(0, 0), (2, 2), (3, 1)]:
        run(launcher(nproc), script, tmp_path / str(nproc), workers, 0)
    killed = tmp_path / "killed"
    assert "rank 1 was killed" in run(launcher(2), script, killed, 1, 6, status=1)
    assert "from step 4 of 6" in run(launcher(1), script, killed, 0, 0)
    for other in [tmp_path / "2", tmp_path / "3", killed]:
        assert weights(other) == weights(tmp_path / "0")
        losses = [[line["loss"] for line in log(run, "val")] for run in [other, tmp_path / "0"]]
        assert losses[0] == losses[1] and len(set(losses[0])) == 2


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    run(launcher(0), "faults.py", "none", out)
    return weights(out)


def test_torchrun_and_a_scripts_own_group_give_the_same_bits(unbroken, tmp_path):
    run(torchrun(2), "faults.py", "none", tmp_path / "torchrun")
    run(launcher(0), "own_group.py", tmp_path / "own")
    assert weights(tmp_path / "torchrun") == weights(tmp_path / "own") == unbroken


def test_the_parts_work_alone_on_two_ranks():
    job = Job(launcher(2), "parts.py", "--nproc", "-m")
    job.end()
    assert job.stdout.count("['--nproc', '-m']") == 2


@pytest.mark.parametrize(
    ("how", "fault"), [(launcher(2), "backward"), (launcher(2), "swallowed"), (torchrun(2), "hook")]
)
def test_an_exception_on_one_rank_ends_the_job_with_its_traceback(how, fault, tmp_path):
    said = run(how, "faults.py", fault, tmp_path, status=1)
    assert "error: rank 1" in said and "in the_users_function" in said
    assert said.count('KeyError: "the user\'s own"') == 1


def test_a_killed_worker_ends_the_job(tmp_path):
    said = run(launcher(2), "faults.py", "worker", tmp_path, status=1)
    assert "rank 1" in said and "a worker of the loader was killed by SIGKILL" in said


def test_a_work_dir_on_rank_0_alone_is_refused_at_the_start(tmp_path):
    said = run(launcher(2), "faults.py", "no work_dir", tmp_path, status=1)
    assert "`work_dir` is given on rank 0, but missing on rank 1" in said


@pytest.mark.parametrize("nproc", [0, 2])
def test_ctrl_c_saves_and_the_run_goes_on_to_the_same_bits(nproc, unbroken, tmp_path):
    job = Job(launcher(nproc), "faults.py", "pause", tmp_path)
    job.wait_for("paused")
    job.ctrl_c()
    said = job.end(75)
    assert said.count("stopped by a signal after step 4") == 1 and "Traceback" not in said
    run(launcher(0), "faults.py", "none", tmp_path)
    assert weights(tmp_path) == unbroken


def test_a_second_ctrl_c_ends_a_run_that_waits_for_a_stuck_worker(tmp_path):
    job = Job(launcher(0), "faults.py", "stuck worker", tmp_path)
    job.wait_for("stuck")
    for _ in range(2):
        time.sleep(1)
        job.ctrl_c()
    assert "KeyboardInterrupt" in job.end(-signal.SIGINT)


@pytest.fixture
def fashion(tmp_path):
    if not importlib.util.find_spec("mmcls"):
        pytest.skip("needs mmcls, and so mmcv 1.x")
    for packed in (ROOT / "data/fashion-mnist-sample").glob("*.gz"):
        (tmp_path / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
    return tmp_path


def test_mmclassification_trains_unchanged(fashion):
    run(launcher(2), "mmcls_lenet.py", fashion, fashion / "run", "")
    last = log(fashion / "run", "val")[-1]
    assert (last["epoch"], last["count"]) == (4, 1000) and last["top-1"] > 50


@with_test_data
def test_mmclassification_continues_from_mmcvs_checkpoint(fashion):
    checkpoint = TEST_DATA / "checkpoints/mmcv-lenet5-mnist/epoch_5.pth"
    run(launcher(2), "mmcls_lenet.py", fashion, fashion / "run", checkpoint)
    rates = {line["epoch"]: line["lr"] for line in log(fashion / "run", "train")}
    assert rates == pytest.approx({6: 0.01, 7: 0.001})
    assert log(fashion / "run", "val")[-1]["top-1"] > 60
