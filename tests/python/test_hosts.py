"""Jobs that span hosts, which here are names for processes on loopback."""

import socket

import pytest
from helpers import Job, launcher, run, weights

pytestmark = pytest.mark.slow


def on_hosts(hosts, case, out):
    """Starts a rank for each letter, which names its host."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"WORLD_SIZE": str(len(hosts)), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    own = [{"RANK": str(rank), "ISOTRAIN_HOST": host} for rank, host in enumerate(hosts)]
    return [Job(launcher(0), "hosts.py", case, out, variables=shared | rank) for rank in own]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    out = tmp_path_factory.mktemp("alone")
    run(launcher(0), "hosts.py", "plain", out)
    return weights(out)


@pytest.mark.parametrize(("hosts", "case"), [("aab", "plain"), ("ab", "bare back end")])
def test_hosts_overlap_their_sums_and_give_the_bits_of_one_process(hosts, case, alone, tmp_path):
    for job in on_hosts(hosts, case, tmp_path):
        job.end()
    assert weights(tmp_path) == alone


def test_gradients_that_a_step_makes_and_clears_are_not_sent(tmp_path):
    run(launcher(0), "hosts.py", "own backward", tmp_path / "alone")
    for job in on_hosts("ab", "own backward", tmp_path / "hosts"):
        job.end()
    assert weights(tmp_path / "hosts") == weights(tmp_path / "alone")


@pytest.mark.parametrize(("case", "cause"), [("killed", "rank 1"), ("raises", "the user's own")])
def test_a_fault_on_one_host_ends_the_other_with_the_cause(case, cause, tmp_path):
    first, second = on_hosts("ab", case, tmp_path)
    second.end(None)
    said = first.end(1)
    assert "error: rank 1" in said and cause in said


def test_ctrl_c_within_a_collective_is_not_taken_for_a_fault_of_the_network(tmp_path):
    jobs = on_hosts("ab", "ctrl-c", tmp_path)
    for job in jobs:
        job.end(None)
    assert 7 in [job.process.returncode for job in jobs]
