"""Real processes for the tests, and a small model for those that need none."""

import itertools
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import isotrain
import pytest
import torch
from torch import nn

ROOT = Path(__file__).resolve().parents[2]
JOBS = Path(__file__).parent / "jobs"
FIXTURES = Path(__file__).parent / "fixtures"
COMMAND = Path(sys.executable).with_name("isotrain")
TEST_DATA = Path(os.environ.get("ISOTRAIN_TEST_DATA", "/no test data"))
DEVICE = os.environ.get("ISOTRAIN_TEST_DEVICE", "mock")
# The command with the built-in models, which a portable wheel lacks.
ENGINE = ROOT / "target/release/isotrain"
ENVIRONMENT = os.environ | {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), str(ROOT / "bench")]),
}
with_engine = pytest.mark.skipif(
    not ENGINE.exists() or Path(torch.__file__).parent.resolve() != (ROOT / ".libtorch").resolve(),
    reason="needs `make build`, and its torch",
)
with_test_data = pytest.mark.skipif(not TEST_DATA.is_dir(), reason="needs ISOTRAIN_TEST_DATA")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def launcher(nproc, *flags):
    return [COMMAND, "launch", "--nproc", str(nproc), *flags] if nproc else [sys.executable]


def torchrun(nproc):
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={nproc}", *local]


class Job:
    """A script of `jobs`, none of whose processes outlives the test."""

    def __init__(self, how, script, *args, variables=None, **options):
        self.process = subprocess.Popen(
            [*how, JOBS / script, *map(str, args)],
            env=ENVIRONMENT | (variables or {}),
            text=True,
            start_new_session=True,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
        )

    def wait_for(self, line):
        assert self.process.stdout.readline().strip() == line, self.end(None)

    def ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def end(self, status=0):
        """Returns the standard error, whose end also shows that no worker is left."""
        try:
            self.stdout, stderr = self.process.communicate(timeout=240)
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)
            raise
        assert status in (None, self.process.returncode), f"{self.process.returncode}: {stderr}"
        return stderr


def run(how, script, *args, status=0, **options):
    return Job(how, script, *args, **options).end(status)


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def log(folder, mode):
    lines = map(json.loads, (folder / "log.jsonl").read_text().splitlines())
    return [line for line in lines if line["mode"] == mode]


class KillOnceSaved:
    """A hook that kills the last rank at a step, once there is a checkpoint to go back to."""

    def __init__(self, step):
        self.step = step

    def after_train_iter(self, runner):
        if runner.iter + 1 == self.step and runner.rank == runner.world_size - 1:
            while not any(Path(runner.work_dir).glob("checkpoints/step-*")):
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)


class Small(nn.Module):
    def __init__(self, dropout=0.0, norm=nn.BatchNorm1d):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(5, 8), norm(8), nn.ReLU(), nn.Dropout(dropout))
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.body(x))

    def train_step(self, batch, optimizer=None):
        logits = self(batch[0])
        loss = nn.functional.cross_entropy(logits, batch[1])
        accuracy = (logits.argmax(1) == batch[1]).float().mean()
        log_vars = {"loss": loss.item(), "accuracy": accuracy}
        outputs = {"logits": logits, "labels": batch[1]}
        return {"loss": loss, "log_vars": log_vars, "num_samples": len(logits), "outputs": outputs}

    val_step = train_step


def points(count=48):
    x = torch.randn(count, 5, generator=torch.Generator().manual_seed(1))
    return torch.utils.data.TensorDataset(x, x[:, :3].argmax(1))


def in_order():
    return isotrain.DataLoader(points(), 12, shuffle=False)


def linear():
    torch.manual_seed(0)
    return nn.Linear(5, 3).double()


def regress(model, batch):
    return (model(batch.double()) - 1).square().mean()


def in_pieces(train, most=200):
    """Starts a run again and again, with `time_limit=0`, so that it stops after every step."""
    for starts in range(most):
        try:
            result = train(time_limit=0)
        except isotrain.Interrupted:
            continue
        assert starts > 1
        return result
    raise AssertionError("the run does not end")


def batches_of(loader, shards, **options):
    """Trains on a loader. Returns each step's batches, by shard."""
    seen = {}

    def step(model, batch):
        info = isotrain.step_info()
        seen.setdefault(info.step, {})[info.shard] = batch.tolist()
        return model.weight.sum() + model.bias.sum()

    options = {"max_epochs": 1, "progress": False} | options
    isotrain.Runner(linear(), isotrain.SGD(0.1), step=step, shards=shards, **options).run(loader)
    return [list(step.values()) for step in seen.values()]


def assert_resumes(make_loader, folder, step=regress, hooks=list, **options):
    """The same weights without workers, with two, and with a resume after every step."""

    def train(workers, **more):
        model = linear()
        more = {"max_epochs": 2, "shards": 3, "progress": False, "hooks": hooks()} | options | more
        isotrain.Runner(model, isotrain.SGD(0.05), step=step, **more).run(make_loader(workers))
        return model

    whole, workers = train(0), itertools.cycle([0, 2, 0])
    assert not torch.equal(whole.weight, linear().weight)
    assert_same(train(2), whole)
    assert_same(in_pieces(lambda **more: train(next(workers), work_dir=folder, **more)), whole)
    return whole


def assert_same(first, second, tolerance=0):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=tolerance)
