"""A shard is a whole replica of DDP, on real processes."""

import pytest
import torch
from helpers import Job, launcher, run, weights
from isotrain._native import read_weights

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The folders of each model's run on one process."""
    out = tmp_path_factory.mktemp("alone")
    assert "\nwarning:" not in "\n" + run(launcher(0), "replicas.py", "isotrain", out)
    folders = sorted(out.iterdir())
    assert len(folders) >= 5
    return folders


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_same_bytes_on_more_ranks(ranks, alone, tmp_path):
    run(launcher(ranks), "replicas.py", "isotrain", tmp_path)
    assert [
        folder.name for folder in alone if weights(tmp_path / folder.name) != weights(folder)
    ] == []


def test_the_same_bytes_after_a_kill_and_a_resume_on_other_ranks(alone, tmp_path):
    for start in range(len(alone) + 1):
        is_last = start == len(alone)
        said = run(launcher(1 + start % 2), "replicas.py", "kill", tmp_path, status=1 - is_last)
        assert ("was killed" in said, "from step 2 of 5" in said) == (not is_last, start > 0)
        assert "warning: the model" not in said
    assert [
        folder.name for folder in alone if weights(tmp_path / folder.name) != weights(folder)
    ] == []


def test_the_weights_are_those_of_ddp_on_4_processes(alone, tmp_path):
    run(launcher(4), "replicas.py", "ddp", tmp_path)
    for folder in alone:
        ours = read_weights(str(folder / "model.safetensors"), None)[0]
        theirs = torch.load(tmp_path / f"{folder.name}.pt")
        # Llama's norms compute in f32, whatever the model's type.
        tolerance = 1e-6 if folder.name == "Llama" else 1e-11
        torch.testing.assert_close(ours, dict(theirs), rtol=0, atol=tolerance)


@pytest.mark.parametrize(("ranks", "group"), [(2, "none"), (2, "gloo"), (4, "gloo")])
def test_each_collective_gives_what_it_gives_on_processes(ranks, group):
    job = Job(launcher(ranks), "collectives.py", group)
    job.end()
    assert job.stdout.count("compared") == ranks


@pytest.mark.parametrize(
    ("fault", "messages"),
    [
        ("other call", ["shard 0 called all_reduce of [1]", "shard 3 called barrier, in step ("]),
        ("no call", ["shard 0 called all_reduce of [1]", "shard 2 called no collective"]),
        ("hook", ["rank 0 called torch.distributed's allreduce", "rank 1 called all_reduce"]),
        ("cached rank", ["`offset` has kept the process's rank"]),
        ("subgroup", ["calls allreduce for a subgroup, in step ("]),
        ("drift", ["`bias`"]),
    ],
)
def test_a_disagreement_ends_the_job_and_names_both_sides(fault, messages, tmp_path):
    said = run(launcher(2), "disagreements.py", fault, tmp_path, status=1)
    assert [message for message in messages if message not in said] == [], said
    assert not list(tmp_path.glob("checkpoints/step-*")), "no run may count as finished"
