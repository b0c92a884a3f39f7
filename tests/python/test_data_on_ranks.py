"""Streams, samplers and evaluation on real processes."""

import signal

import pytest
from helpers import Job, launcher, run, weights

pytestmark = pytest.mark.slow


def test_every_kind_of_data_gives_the_same_bytes_on_any_ranks_and_after_a_resume(tmp_path):
    one, parts = tmp_path / "one", tmp_path / "parts"
    run(launcher(0), "any_data.py", "everything", one)
    run(launcher(3), "any_data.py", "everything", parts, variables={"STOP": "1"})
    said = run(launcher(2), "any_data.py", "everything", parts)
    files = [file.relative_to(one) for file in one.glob("*/model*.safetensors")]
    assert said.count("from step 2") == len(list(one.iterdir())) == 18
    assert not [own for own in files if (one / own).read_bytes() != (parts / own).read_bytes()]


def test_a_script_that_never_seeds_is_repeatable(tmp_path):
    for ranks in (0, 2):
        run(launcher(ranks), "any_data.py", "unseeded", tmp_path / str(ranks))
    assert weights(tmp_path / "0") == weights(tmp_path / "2")


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("split", "training data differs: sample 0 is another on rank 1"),
        ("sliced", "training data differs: `dataset.files` is another on rank 1"),
        ("asks", "streams begin with different samples"),
        ("sampler", "sampler gives them different indices in epoch 0"),
    ],
)
def test_data_that_differs_between_the_ranks_is_refused(case, message, tmp_path):
    assert message in run(launcher(2), "any_data.py", case, tmp_path, status=1)


def test_a_streams_scratch_array_and_its_unseeded_draws_are_only_named(tmp_path):
    said = run(launcher(2), "any_data.py", "doubtful", tmp_path)
    assert "`dataset.buffer` is another on rank 1" in said and "other samples each time" in said


def test_a_rank_that_saves_alone_before_a_barrier_ends_the_job(tmp_path):
    assert "torch.distributed's barrier" in run(
        launcher(2), "any_data.py", "alone", tmp_path, status=1
    )


def test_a_long_metric_is_not_taken_for_a_stuck_rank(tmp_path):
    run(launcher(2, "--timeout", "3s"), "any_data.py", "slow_metric", tmp_path)


class TestStuck:
    def test_a_stuck_data_set_times_out_on_one_rank(self, tmp_path):
        said = run(launcher(1, "--timeout", "3s"), "any_data.py", "stuck", tmp_path, 0, status=1)
        assert "the data set has been reading samples" in said and "seems stuck" in said

    def test_sigterm_ends_a_job_whose_worker_is_stuck(self, tmp_path):
        job = Job(launcher(0), "any_data.py", "stuck", tmp_path, 1)
        job.wait_for("stuck")
        while not any(tmp_path.glob("stuck/checkpoints/step-*")):
            assert job.process.poll() is None
        job.process.send_signal(signal.SIGTERM)
        said = job.end(None)
        assert "will go on from its last checkpoint" in said and job.process.returncode == 1
